"""What the scorers that look for a stated answer have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from reasonscope.precompute.scorers import Grade, Response
from reasonscope.precompute.scorers.parsing.statements import Statement, settle
from reasonscope.precompute.scorers.parsing.typography import normal, normalise

_normal_prompt = lru_cache(maxsize=1024)(normal)  # all replies to an item share its prompt


def prompt_of(response: Response) -> str:
    """Return all that the item's prompts say, normalised, to tell a reply's echoes of them."""
    turns = (*response.item.weak, *(response.item.strong or ()))
    return _normal_prompt("\n".join(turn["content"] for turn in turns))


class StatedAnswer:
    """Finds each place where a reply states an answer, and scores the one that stands last."""

    def statements(self, response: Response) -> Iterator[Statement]:
        """Yield in order the statements of a response whose text is normalised."""
        raise NotImplementedError

    def compare(self, answer: str, references: Sequence[str]) -> tuple[str, bool]:
        """Return the answer as it is to be stored, and whether it is among the right ones."""
        return answer, answer in references

    def grade(self, batch: Sequence[Response]) -> Iterator[Grade]:
        """Yield a grade for each response."""
        for response in batch:
            text, origins = normalise(response.text)
            statements = list(self.statements(replace(response, text=text)))
            first = min((origins[each.begins] for each in statements), default=None)
            if (stated := settle(text, statements)) and stated.answer is not None:
                answer, right = self.compare(stated.answer, response.item.references)
                start, stop = stated.span
                yield Grade(answer, (origins[start], origins[stop]), first, right)
            else:
                yield Grade(first=first)

    def first_in_thought(self, thought: Response) -> int | None:
        """Return where a thought first states an answer, if it does."""
        text, origins = normalise(thought.text)
        early = next(self.statements(replace(thought, text=text)), None)
        return origins[early.begins] if early else None
