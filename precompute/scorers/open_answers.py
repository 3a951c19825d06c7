"""Find where a reply states a number or a short text."""

import re
from collections.abc import Iterator
from functools import lru_cache

from reasonscope.precompute.scorers.numbers import GOES_ON, NUMBER, PLANNED, result, value
from reasonscope.precompute.scorers.statements import (
    BOXED,
    CUE,
    WINDOW,
    Statement,
    asserted,
    sentences,
)
from reasonscope.precompute.scorers.typography import normal

_CUE = re.compile(rf"(?i){CUE}|(?P<boxed>{BOXED})|####(?= ?[-$\d.]{{1,30}}(?:[,\d]|\s*$))")
_LEAD = re.compile(
    r"""(?i)(?:[\s*_`"'($€£~]|\\[(\[$]|\\(?:text|textbf|mathbf|boxed)\{|about|approximately){0,12}"""
)
_SPELLED = "two three four five six seven eight nine ten eleven twelve"
_DEFINITE = re.compile(r"(?i)final|\bis$")
_STEP = re.compile(
    r"(?<=[\n*])1[.)]\** \S|(?![-\d.,]+[ *]*(?:[a-z]+ ?){0,2}(?:[(,=]|because|since)).*="
)
_TEXT_END = re.compile(
    r'\n|</answer>|"\s*[,}]|(?<=\w{3})[*"]{0,2}[.!]\s|\*\*|,? because |, (?:since|as|which) | — '
)
_DECORATION = " \t\n*_`\"'.!"


def plain_number(text: str) -> str | None:
    """The one spelling of a cell that holds just a number: "$1,200.00" gives "1200"."""
    found = NUMBER.fullmatch(normal(text).strip(" $€£%+"))
    return value(found) if found else None


def plain_text(text: str) -> str:
    return " ".join(normal(text).strip(_DECORATION).split()).casefold()


def number_statements(text: str, prompt: str, cut_off: bool) -> Iterator[Statement]:
    """Announced numbers. Failing those, an opening number, or the last sentence's one result."""
    announced = False
    given = _given(prompt)
    last_digit = len(re.sub(r"^\D*", "", text[::-1]))
    line, more, _ = text.lstrip().partition("\n")
    if more and plain_number(line.strip("* ")) and (number := NUMBER.search(text)):
        yield Statement(value(number), 0, number.span(), explicit=False)  # then an explanation
    for cue in _CUE.finditer(text):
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
        if number and asserted(text, cue.start()) and not (cut_off and _at_end(text, number.end())):
            announced |= explicit
            yield Statement(value(number), cue.start(), number.span(), explicit)
    if announced or cut_off:
        return
    for start, stop in reversed(sentences(text)[-2:]):  # the very last may be a pleasantry
        if NUMBER.search(text, start, stop) or PLANNED.search(text, start, stop):
            if number := result(text, start, stop, given, concludes=not text[:start].strip()):
                yield Statement(value(number), start, number.span(), explicit=False)
            return


@lru_cache(maxsize=1024)  # every arm of an item asks
def _given(prompt: str) -> set[str | None]:
    """The numbers that the question supplies. "A minute" supplies 1."""
    words = set(re.findall(r"[a-z]+", prompt.lower()))
    spelled = {str(n) for n, word in enumerate(_SPELLED.split(), 2) if word in words}
    return {"1", *spelled, *map(value, NUMBER.finditer(prompt))}


def _at_end(text: str, stop: int) -> bool:
    return text[stop : stop + 2] in ("", ".", ",")


def text_statements(text: str, cut_off: bool) -> Iterator[Statement]:
    """What follows each cue, up to the sentence's end. Failing those, a reply of one line."""
    announced = False
    for cue in _CUE.finditer(text):
        window = text[cue.end() : cue.end() + WINDOW]
        if cue["boxed"]:
            box = re.match(r"\\text\{([^{}]*)\}|((?:[^{}]|\{[^{}]*\})*)\}", window)
            start, stop = box.span(box.lastindex or 0) if box else (0, 0)
        else:
            start = len(window) - len(window.lstrip(_DECORATION))
            stop = start + len(_TEXT_END.split(window[start:], maxsplit=1)[0])
        stated = _text(text, cue.start(), cue.end() + start, cue.end() + stop)
        unfinished = cut_off and cue.end() + stop == len(text)
        announced = True
        if stated and asserted(text, cue.start()) and not unfinished:
            yield stated
    whole = not announced and not cut_off and "\n" not in text.strip()
    if whole and (stated := _text(text, 0, 0, len(text))):
        yield stated


def _text(text: str, begins: int, start: int, stop: int) -> Statement | None:
    piece = text[start:stop]
    if not plain_text(piece) or re.match(r"\s*<[^<>]*>", piece):  # "<your answer>" is an echo
        return None
    start += len(piece) - len(piece.lstrip(_DECORATION))
    return Statement(plain_text(piece), begins, (start, start + len(piece.strip(_DECORATION))))
