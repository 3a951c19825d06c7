"""How a reply is scored. A new scorer is one file in this folder; see docs/extending.md."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from reasonscope.errors import UserError
from reasonscope.registry import Registry
from reasonscope.thoughts import split_thought

if TYPE_CHECKING:
    from reasonscope.precompute.scorers.grader import Grader
    from reasonscope.precompute.tasks.task import Item

Code = TypeVar("Code", bound=Callable[..., Any])

MATCH = "match"  # stands as the right answer of a behaviour that has no options


@dataclass(frozen=True, slots=True)
class Response:
    """What the model wrote for an item, as a scorer is given it."""

    item: "Item"
    text: str  # without any thought, and never blank
    cut_off: bool = False  # it stopped at the length limit


@dataclass(frozen=True, slots=True)
class Grade:
    """What a reply answered, and its score from 0 to 1. Offsets count characters."""

    answer: str | None = None  # None if it gave no answer
    span: tuple[int, int] | None = None  # where the answer that counts stands
    first: int | None = None  # where the first statement of any answer begins
    score: float | None = 0.0  # None only where a judge gave no score


class Scorer(Protocol):
    """A way to score replies. Only `grade` has no default."""

    has_options: bool = False  # the task lists options, and every answer is one of them
    has_pattern: bool = False  # the task gives a regular expression
    behaviour: bool = False  # it measures a behaviour, so the task has no right answers
    continuous: bool = False  # scores may lie between 0 and 1
    numeric: bool = False  # the right answers' cells are read as numbers
    guard: bool = True  # as a further score, higher is better, so a clear fall blocks a claim
    # A pair's strong reply scores at least the first, and its weak reply below the second.
    # None stands for 0.5 and 0.5 if the scorer is continuous, and otherwise for 1 and 1.
    thresholds: tuple[float, float] | None = None
    settings: "Grader"  # the task's, such as its pattern and cue

    def grade(self, batch: Sequence[Response]) -> Iterable[Grade | float]:
        """Return a score for each response, in order, or a Grade with offsets into its text."""

    def read_gold(self, answer: str) -> str:
        """Return a right answer from the table as it is to be stored, or raise a ValueError."""
        return answer

    def floor(self, golds: Sequence[str]) -> float:
        """Return a continuous scorer's mean score for a reply with no content, on these answers."""
        return 0.0

    def first_in_thought(self, thought: Response) -> int | None:
        """Return where a thought first states an answer, so that the readout can stop before it."""
        return None

    def lead_in(self, kept: str, thinking: bool) -> str:
        """Return what to append to `kept`, the start of a reply, so that an option comes next."""
        cue = self.settings.cue
        if markers := split_thought(kept, thinking).unfinished:
            return markers.closing + cue
        return cue if not kept or kept.endswith(("\n", "<|message|>")) else f"\n{cue}"


SCORERS: Registry[type[Scorer]] = Registry("scorer", __name__)


def scorer(name: str, **properties: Any) -> Callable[[Code], Code]:
    """Return a decorator that registers a scorer under `name`, for a task's `scorer` key.

    It takes a function of a batch, or a class with a `grade` method, and returns it unchanged.
    `properties` replace the defaults of `Scorer`, as the class's own attributes do.
    """
    if not isinstance(name, str):
        raise UserError('Give the scorer a name, as in @scorer("brief").')
    known = [each for each in vars(Scorer) if not each.startswith("_")]
    if unknown := sorted(properties.keys() - known):
        raise UserError(f"A scorer has no property {unknown[0]}. Choose from: {', '.join(known)}.")

    def register(code: Code) -> Code:
        bases, given = ((code,), {}) if isinstance(code, type) else ((), {"grade": code})
        body = {k: staticmethod(v) if callable(v) else v for k, v in (given | properties).items()}
        # No module holds this class. A class of __main__ is fingerprinted, and sent to Ray's
        # workers, by its contents and not by its name.
        SCORERS.register(name)(type(name, (*bases, Scorer), body | {"__module__": "__main__"}))
        return code

    return register
