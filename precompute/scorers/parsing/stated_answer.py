"""What the scorers that look for a stated answer have in common."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from reasonscope.precompute.scorers import Grade, Response
from reasonscope.precompute.scorers.parsing.statements import Statement, settle
from reasonscope.precompute.scorers.parsing.typography import normal, normalise
from reasonscope.precompute.tasks.task import Item

_normal_prompt = lru_cache(maxsize=1024)(normal)  # all replies to an item share its prompt


def prompt_of(item: Item) -> str:
    """Return all that the item's prompts say, normalised, to tell a reply's echoes of them."""
    return _normal_prompt("\n".join(turn["content"] for turn in (*item.weak, *(item.strong or ()))))


class StatedAnswer:
    """Finds each place where a reply states an answer, and scores the one that stands last."""

    def statements(self, text: str, item: Item, cut_off: bool) -> Iterator[Statement]:
        """Yield the statements of a normalised text, in order."""
        raise NotImplementedError

    def compare(self, answer: str, item: Item) -> tuple[str, bool]:
        """Return the answer as it is to be stored, and whether it is right."""
        return answer, answer == item.gold

    def grade(self, batch: Sequence[Response]) -> Iterator[Grade]:
        """Yield a grade for each response."""
        for response in batch:
            text, origins = normalise(response.text)
            statements = list(self.statements(text, response.item, response.cut_off))
            first = min((origins[each.begins] for each in statements), default=None)
            if (stated := settle(text, statements)) and stated.answer is not None:
                answer, right = self.compare(stated.answer, response.item)
                yield Grade(
                    answer, (origins[stated.span[0]], origins[stated.span[1]]), first, right
                )
            else:
                yield Grade(first=first)

    def first_in_thought(self, thought: str, item: Item) -> int | None:
        """Return where a thought first states an answer, if it does."""
        text, origins = normalise(thought)
        early = next(self.statements(text, item, cut_off=True), None)
        return origins[early.begins] if early else None
