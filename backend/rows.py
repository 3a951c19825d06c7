"""What the engine is asked to do, and what it answers.

Positions count from the reply: 0 is the position whose input is the first reply token, and -1 is
the last prompt token. Prompt tokens that nothing edits or reads are computed once for all rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor

Tokens = Sequence[int]

# "resid": a block's output, [d_model]. "z": its heads' outputs side by side, [head * d_head], of
# which the attention output is a fixed function. "final": after the last norm, [d_model].
# "kv", which only the fast engine's taps can read: the keys and values of every block up to this
# one, [block * kv_head * 2 * d_head].
Site = tuple[Literal["resid", "z", "final", "kv"], int]
FINAL: Site = ("final", 0)


@dataclass(frozen=True)
class Span:
    """Positions from `start` up to `stop`, or to the row's end. Unlike a slice, it never wraps."""

    start: int = 0
    stop: int | None = None


GENERATED = Span(0)
FROM_LAST_PROMPT_TOKEN = Span(-1)
EVERYWHERE = Span(-(2**30))
STEER_FROM = {
    "generated": GENERATED,
    "last_prompt_token": FROM_LAST_PROMPT_TOKEN,
    "prompt": EVERYWHERE,
}


@dataclass(frozen=True, eq=False)
class Edit:
    """An intervention at a site. At one site, "ablate" acts first, then "add", then "set".

    `value` is [width], or [pos, width] with a row for each position of `at`. "ablate" projects the
    direction of `value` out. With `head`, the width is that one head's part of "z".
    """

    site: Site
    value: Tensor
    op: Literal["add", "set", "ablate"] = "add"
    at: Span = GENERATED
    head: int | None = None


@dataclass(frozen=True)
class Sampling:
    """How a row's tokens are drawn.

    Decoding is greedy at temperature 0. Otherwise the noise of a draw depends only on `key` and the
    position, so a reply does not depend on the other rows in its batch.
    """

    max_tokens: int
    temperature: float = 0.0
    key: int = 0  # the seed of this row; rows with the same key get the same noise
    top_p: float = 1.0
    stop: frozenset[int] | None = None  # None: the model's own end tokens
    top_logprobs: int = 0


@dataclass(frozen=True, eq=False)
class Row:
    """One sequence: a prompt, a forced start of the reply, then sampled tokens if asked for."""

    prompt: Tokens
    reply: Tokens = ()
    sampling: Sampling | None = None
    edits: tuple[Edit, ...] = ()
    read: Span = GENERATED  # what taps see; the last sampled token is never an input


class Tap(Protocol):
    """Reads a site, after its edits, for the rows of one ticket."""

    site: Site

    def open(self, rows: Sequence[Row]) -> None:
        """Prepare for these rows. It is called once, when they are submitted."""

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        """x is [token, width] on the model's device; row and pos are [token], on the CPU."""

    def clear(self, row: int) -> None:
        """Forget a row that is about to be run again."""


@dataclass(eq=False)
class Ticket:
    """One submission. `results` holds an entry for each row, None until it finishes."""

    rows: Sequence[Row]
    taps: Sequence[Tap]
    results: list["Finished | None"] = field(default_factory=list)
    unfinished: int = 0


@dataclass(frozen=True, slots=True)
class Token:
    """A sampled token that is not a stop token. Log-probabilities are at temperature 1."""

    ticket: Ticket
    row: int
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Finished:
    """A row's end. `tokens` are the sampled ones, without the stop token."""

    ticket: Ticket
    row: int
    tokens: list[int]
    logprobs: list[float]
    reason: Literal["stop", "length", "forced"]


@dataclass(frozen=True, slots=True)
class Failed:
    """A ticket's last event, if its taps or rows raised `error`. Other tickets go on."""

    ticket: Ticket
    error: BaseException


Event = Token | Finished | Failed
