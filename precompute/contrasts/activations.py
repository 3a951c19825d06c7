"""Read a contrast's examples: every layer in one pass, pooled on the model's device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import GroupMeans, Groups
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row, Site, Span
from reasonscope.errors import UserError, located
from reasonscope.precompute.contrasts.examples import Example, Examples
from reasonscope.precompute.methods import Pairs
from reasonscope.precompute.runtime.stage import chunks
from reasonscope.study.core import Pool

ROWS_AT_ONCE = 512  # only their sums are on the device
NORM_TOKENS = 2**16  # the median norm is taken over about this many tokens at most

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Reading:
    """An example as tokens, with the positions whose mean stands for it."""

    prompt: Tokens
    reply: Tokens
    positions: Sequence[int]  # counted from the reply's first token, in order


def tokenise(
    card: ModelCard, examples: Examples, pool: Pool, template: dict[str, Any]
) -> list[Reading]:
    """A reading for each example, the positive ones first. One that does not fit is named."""
    both, n = [*examples.positive, *examples.negative], len(examples.positive)
    prompts: dict[str, Tokens] = {}
    texts = []
    for example in both:
        with located(example.where):
            if (key := repr(example.messages)) not in prompts:
                prompts[key] = tuple(card.prompt(example.messages, **template))
            reply = tuple(card.encode_reply(example.reply or ""))
            if (example.reply is not None and not reply) or len(
                prompts[key] + reply
            ) > card.context:
                raise UserError(
                    "It is empty or, with its prompt, longer than the model's context of "
                    f"{card.context:,} tokens. Remove or shorten it."
                )
        texts.append((prompts[key], reply))

    readings = []
    for index, (example, (prompt, reply)) in enumerate(zip(both, texts, strict=True)):
        positions = _in_spans(card, example, len(reply)) if example.spans else range(len(reply))
        if pool == "answer":
            other = texts[(index + n) % len(both)][1]
            # A reply that the other only continues has no such token, and gives its last.
            positions = positions[: _shared_length([reply, other]) + 1]
        if pool != "mean":
            positions = [-1] if pool == "last_prompt_token" else positions[-1:]
        if not positions:
            raise UserError(f"{example.where}: its spans hold no token. Remove or widen them.")
        readings.append(Reading(prompt, reply, positions))
    return readings


def _shared_length(sequences: Sequence[Tokens]) -> int:
    """How many tokens all the sequences begin with, which the first and last in order decide."""
    first, last = min(sequences), max(sequences)
    return next((n for n, token in enumerate(first) if token != last[n]), len(first))


def _in_spans(card: ModelCard, example: Example, n_tokens: int) -> list[int]:
    """The reply's tokens whose last character lies in one of the example's spans."""
    reply = example.reply or ""
    # As in `encode_reply`, a base model's reply is read after a word and a space.
    lead = ("a" if reply[0].isspace() else "a ") * card.is_base_model
    encoded = card.tokenizer(lead + reply, add_special_tokens=False, return_offsets_mapping=True)
    inside = np.zeros(len(lead + reply) + 1, bool)
    for start, stop in example.spans or ():
        inside[len(lead) + start + 1 : len(lead) + stop + 1] = True
    return [n for n, (_, end) in enumerate(encoded["offset_mapping"][-n_tokens:]) if inside[end]]


def whole_rows(readings: Sequence[Reading], most_tokens: int) -> list[Row]:
    """Rows that read each prompt once and every reply, up to about `most_tokens` in all."""
    # What all prompts begin with would be most of an SAE's data, and the first token is an outlier.
    opening = max(1, _shared_length([reading.prompt for reading in readings]))
    rows, seen = [], set()
    for prompt, reply in sorted({(each.prompt, each.reply) for each in readings}):
        start = 0 if prompt in seen else opening - len(prompt)
        rows.append(Row(prompt, reply, read=Span(start)))
        seen.add(prompt)
    tokens = sum(len(row.reply) - row.read.start for row in rows)
    return rows[:: max(1, -(-tokens // most_tokens))]


def read_pairs(
    engine: Engine, examples: Examples, readings: Sequence[Reading], sites: Sequence[Site]
) -> dict[Site, Pairs]:
    """The pooled activations at each site. A site "z" needs its layer's "resid", for the norm."""
    # Examples with the same tokens, such as a reply's two kinds of span, share one row.
    by_text: dict[tuple[Tokens, Tokens], list[int]] = {}
    for index, each in enumerate(readings):
        by_text.setdefault((each.prompt, each.reply), []).append(index)
    uses = Counter(prompt for prompt, _ in by_text)
    opening = _shared_length(list(uses))
    stride = 1 + sum(len(each.positions) for each in readings) // NORM_TOKENS

    pooled: dict[Site, NDArray[np.float32]] = {}
    norms: dict[Site, list[torch.Tensor]] = {site: [] for site in sites}
    for chunk in chunks(sorted(by_text), ROWS_AT_ONCE):  # sorted, so a prompt's rows run together
        rows, groups = [], []
        for prompt, reply in chunk:
            own = [readings[index].positions for index in by_text[prompt, reply]]
            # Tokens before the first that is read are shared, but they run through every layer.
            start = 0 if uses[prompt] > 1 else opening - len(prompt)
            start, stop = min(start, *(each[0] for each in own)), max(each[-1] for each in own) + 1
            rows.append(Row(prompt, reply[:stop], read=Span(start)))
            groups.append(own)
        layout = Groups(groups)
        taps = [GroupMeans(site, layout, stride) for site in sites]
        engine.run(rows, taps)
        indices = [index for text in chunk for index in by_text[text]]
        for tap in taps:
            means, lengths = tap.take()
            if tap.site not in pooled:
                pooled[tap.site] = np.empty((len(readings), means.shape[1]), np.float32)
            pooled[tap.site][indices] = means.numpy()
            norms[tap.site].append(lengths)

    sources = np.array([example.row for example in (*examples.positive, *examples.negative)])
    found = {}
    for site, x in pooled.items():
        if not np.isfinite(x).all():
            raise UserError(f'Layer {site[1]} overflows on these texts. Set dtype = "float32".')
        norm = torch.cat(norms["resid", site[1]]).quantile(0.5).item()
        positive, negative = np.split(x, [len(examples.positive)])
        found[site] = Pairs(positive, negative, site[1], norm, sources)
    return found
