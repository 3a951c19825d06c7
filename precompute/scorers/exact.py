"""The scorer for answers that are short texts."""

import re
from collections.abc import Iterator, Sequence

from reasonscope.precompute.scorers import Response, scorer
from reasonscope.precompute.scorers.parsing.stated_answer import StatedAnswer
from reasonscope.precompute.scorers.parsing.statements import (
    OPEN_CUE,
    WINDOW,
    Statement,
    asserted,
)
from reasonscope.precompute.scorers.parsing.typography import normal

_TEXT_END = re.compile(
    r'\n|</answer>|"\s*[,}]|(?<=\w{3})[*"]{0,2}[.!]\s|\*\*|,? because |, (?:since|as|which) | — '
)
_DECORATION = " \t\n*_`\"'.!"


@scorer("exact")
class Exact(StatedAnswer):
    """Scores 1 if the text that a reply states is a right answer, whatever its case and spacing."""

    def compare(self, answer: str, references: Sequence[str]) -> tuple[str, bool]:
        """Return the answer and whether it is right. An alias becomes the first right answer."""
        right = answer in map(_plain_text, references)
        return _plain_text(references[0]) if right else answer, right

    def statements(self, response: Response) -> Iterator[Statement]:
        """Yield what follows each cue up to its sentence's end, or else a reply of one line."""
        text, cut_off, announced = response.text, response.cut_off, False
        for cue in OPEN_CUE.finditer(text):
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


def _plain_text(text: str) -> str:
    return " ".join(normal(text).strip(_DECORATION).split()).casefold()


def _text(text: str, begins: int, start: int, stop: int) -> Statement | None:
    piece = text[start:stop]
    if not _plain_text(piece) or re.match(r"\s*<[^<>]*>", piece):  # "<your answer>" is an echo
        return None
    start += len(piece) - len(piece.lstrip(_DECORATION))
    return Statement(_plain_text(piece), begins, (start, start + len(piece.strip(_DECORATION))))
