"""The scorer for answers that are numbers."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from reasonscope.precompute.scorers import Response, scorer
from reasonscope.precompute.scorers.parsing.numbers import (
    GOES_ON,
    NUMBER,
    PLANNED,
    plain_number,
    result,
    value,
)
from reasonscope.precompute.scorers.parsing.stated_answer import StatedAnswer, prompt_of
from reasonscope.precompute.scorers.parsing.statements import (
    OPEN_CUE,
    WINDOW,
    Statement,
    asserted,
    sentences,
)

_LEAD = re.compile(
    r"""(?i)(?:[\s*_`"'($€£~]|\\[(\[$]|\\(?:text|textbf|mathbf|boxed)\{|about|approximately){0,12}"""
)
_SPELLED = "two three four five six seven eight nine ten eleven twelve"
_DEFINITE = re.compile(r"(?i)final|\bis$")
_STEP = re.compile(
    r"(?<=[\n*])1[.)]\** \S|(?![-\d.,]+[ *]*(?:[a-z]+ ?){0,2}(?:[(,=]|because|since)).*="
)


@scorer("number", numeric=True)
class Number(StatedAnswer):
    """Scores 1 if the number that a reply states equals a right answer."""

    def read_gold(self, answer: str) -> str:
        """Return the one spelling of a right answer, which must be a number."""
        if (number := plain_number(answer)) is None:
            raise ValueError(f"{answer[:40]!r} is not a number; write it like 1200 or -0.5")
        return number

    def compare(self, answer: str, references: Sequence[str]) -> tuple[str, bool]:
        """Return the answer, and whether it equals a right one in value."""
        return answer, answer in map(plain_number, references)

    def statements(self, response: Response) -> Iterator[Statement]:
        """Yield announced numbers, or else an opening number or the last sentence's result."""
        text, cut_off, announced = response.text, response.cut_off, False
        given = _given(prompt_of(response))
        last_digit = len(re.sub(r"^\D*", "", text[::-1]))
        line, more, _ = text.lstrip().partition("\n")
        if more and plain_number(line.strip("* ")) and (number := NUMBER.search(text)):
            yield Statement(value(number), 0, number.span(), explicit=False)  # then an explanation
        for cue in OPEN_CUE.finditer(text):
            lead = _LEAD.match(text, cue.end())
            assert lead
            start = lead.end()
            window = text[start : start + WINDOW]
            stop = start + next((end for _, end in sentences(window)), 0)
            number = NUMBER.match(text, start, start + WINDOW)
            direct = number and not GOES_ON.match(text, number.end())
            # With more figures to come, "Answer:" may only head the working.
            final = bool(cue["boxed"] or _DEFINITE.search(cue[0])) or stop >= last_digit
            if not final and _STEP.match(text, start, stop + 2):
                continue
            explicit = final or bool(direct)
            if not direct:
                complete = not cut_off or (explicit and stop < len(text.rstrip()))
                number = result(text, start, stop, given, concludes=True) if complete else None
            if (
                number
                and asserted(text, cue.start())
                and not (cut_off and _at_end(text, number.end()))
            ):
                announced |= explicit
                yield Statement(value(number), cue.start(), number.span(), explicit)
        if announced or cut_off:
            return
        for start, stop in reversed(sentences(text)[-2:]):  # the very last may be a pleasantry
            if NUMBER.search(text, start, stop) or PLANNED.search(text, start, stop):
                if number := result(text, start, stop, given, concludes=not text[:start].strip()):
                    yield Statement(value(number), start, number.span(), explicit=False)
                return


@lru_cache(maxsize=1024)  # all replies to an item share its prompt
def _given(prompt: str) -> set[str | None]:
    """The numbers that the question supplies. "A minute" supplies 1."""
    words = set(re.findall(r"[a-z]+", prompt.lower()))
    spelled = {str(n) for n, word in enumerate(_SPELLED.split(), 2) if word in words}
    return {"1", *spelled, *map(value, NUMBER.finditer(prompt))}


def _at_end(text: str, stop: int) -> bool:
    return text[stop : stop + 2] in ("", ".", ",")
