"""Apply a task's scorer to whole replies: set thoughts aside, and check what the scorer returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, SupportsFloat

from reasonscope.errors import UserError, located
from reasonscope.precompute.scorers import SCORERS, Grade, Response, Scorer
from reasonscope.precompute.scorers.judge import Judged, JudgedBehaviour
from reasonscope.study.scorers import Judge
from reasonscope.thoughts import split_thought

if TYPE_CHECKING:
    from reasonscope.precompute.tasks.task import Item


@dataclass(frozen=True)
class Grader:
    """The scorer registered as `kind`, or the `judge` of that name, with one task's settings.

    It holds the scorer's code, so a part's key follows that code, and Ray's workers receive it.
    """

    kind: str
    pattern: str | None = None
    cue: str = "Answer:"  # followed by a space and an option
    success: float = 1.0  # a pair's strong reply scores at least this
    failure: float = 1.0  # and its weak reply scores below this
    judge: Judge | None = None
    code: type[Scorer] = field(init=False)

    def __post_init__(self) -> None:
        if self.judge:  # It is a dict when it comes from stored settings.
            object.__setattr__(self, "judge", judge := Judge.model_validate(self.judge))
            code: type[Scorer] = Judged if "reference" in judge.fields else JudgedBehaviour
        else:
            code = SCORERS[self.kind]
        object.__setattr__(self, "code", code)

    @property
    def guard(self) -> bool:
        """Whether, as a further score, its clear fall blocks a claim."""
        return (self.judge or self.code).guard

    @property
    def scorer(self) -> Scorer:
        """A new instance of the scorer, so that threads share no state."""
        scorer = self.code()
        scorer.settings = self
        return scorer

    def settings(self) -> dict[str, Any]:
        """Return the plain data from which the same grader can be made again."""
        plain = {key: value for key, value in vars(self).items() if key not in ("code", "judge")}
        return plain | ({"judge": self.judge.model_dump()} if self.judge else {})

    def lead_in(self, kept: str, thinking: bool = False) -> str:
        """Return what to append to the start of a reply so that an answer comes next."""
        return self.scorer.lead_in(kept, thinking)

    def grade(
        self, reply: str, item: "Item", thinking: bool = False, cut_off: bool = False
    ) -> Grade:
        """Return the grade of a single reply, as `grade_all` gives it."""
        return self.grade_all([(item, reply, cut_off)], thinking)[0]

    def grade_all(self, replies: Sequence[tuple["Item", str, bool]], thinking: bool) -> list[Grade]:
        """Return a grade for each (item, reply, cut off), with offsets into the whole reply.

        `thinking` says that the prompt opened a thought. A reply that is blank after its thought
        has no answer, and the scorer is not asked about it.
        """
        scorer, batch, thoughts = self.scorer, {}, []
        for n, (item, reply, cut_off) in enumerate(replies):
            parts = split_thought(reply, thinking)
            # A thought only leads up to the answer, so it is read as if it were cut off.
            thoughts.append(Response(item, reply[: parts.start], cut_off=True))
            if (text := reply[parts.start : parts.stop]).strip():
                batch[n] = Response(item, text, cut_off)
        with located(f'The scorer "{self.kind}"'):
            given = dict(zip(batch, _checked_grades(scorer, list(batch.values())), strict=True))
        grades = []
        for n, thought in enumerate(thoughts):
            grade, offset = given.get(n, Grade()), len(thought.text)
            first = scorer.first_in_thought(thought) if offset else None
            if first is None and grade.first is not None:
                first = offset + grade.first
            span = grade.span and (offset + grade.span[0], offset + grade.span[1])
            grades.append(replace(grade, span=span, first=first))
        return grades


def _checked_grades(scorer: Scorer, batch: Sequence[Response]) -> list[Grade]:
    """A mistake in a user's scorer must stop the run, and not turn into a wrong verdict."""
    returned = scorer.grade(batch) if batch else []
    results = list(returned) if isinstance(returned, Iterable) else []
    if len(results) != len(batch):
        raise UserError(f"it must return a list of {len(batch)} scores, one for each response")
    grades = []
    for response, result in zip(batch, results, strict=True):
        item = response.item
        grade = result if isinstance(result, Grade) else Grade(response.text.strip(), score=result)
        if grade.score is None and scorer.settings.judge:
            grades.append(grade)
            continue
        if not isinstance(grade.score, SupportsFloat) or not 0 <= float(grade.score) <= 1:
            raise UserError(f"it gave item {item.id} the score {grade.score!r}; use 0 to 1")
        if grade.score not in (0, 1) and not scorer.continuous:
            raise UserError(f"it gave the score {grade.score}; register it with continuous=True")
        if scorer.has_options and grade.answer not in (None, *item.options):
            raise UserError(f"it must return a Grade whose answer is an option of item {item.id}")
        grades.append(replace(grade, score=float(grade.score)))
    return grades
