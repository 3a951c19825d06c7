"""The scorer for questions with options."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reasonscope.precompute.scorers import Grade, Response, scorer
from reasonscope.precompute.scorers.parsing.options import choice_statements, with_dashes
from reasonscope.precompute.scorers.parsing.stated_answer import StatedAnswer, prompt_of
from reasonscope.precompute.scorers.parsing.statements import Statement


@scorer("choice", has_options=True)
class Choice(StatedAnswer):
    """Scores 1 if the option that a reply commits to, by label or by text, is the right one."""

    def statements(self, response: Response) -> Iterator[Statement]:
        """Yield each place where the response chooses an option."""
        item, prompt = response.item, prompt_of(response)
        return choice_statements(response.text, item.options, item.texts, prompt, response.cut_off)

    def grade(self, batch: Sequence[Response]) -> Iterator[Grade]:
        """Yield a grade for each response, reading a dash after a label as punctuation."""
        return super().grade(
            [replace(r, text=with_dashes(r.text, r.item.options, r.item.texts)) for r in batch]
        )
