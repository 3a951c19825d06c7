"""What the answer parsers share: how models announce an answer, and which statement counts.

They read text that `typography` has normalised. Every pattern looks at a bounded window around a
candidate, so parsing takes linear time.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

WINDOW = 320  # characters

MARKUP = r"""[*_`"']{0,6}"""
ADVERBS = (
    r"(?:,? ?(?:therefore|thus|then|indeed|actually|clearly|definitely|certainly|simply|still|also"
    r"|logically|in fact|most likely|likely|probably|of course|obviously|just)\b,? ?){0,2}"
)
LINK = (
    rf"(?:\b(?:is|(?:would|should|must|will|seems to|appears to|has to) be)\b{ADVERBS}{MARKUP}:?"
    r"|[:=→]|[-—](?= )|(?=\n))"
)
# "The final answer is", "**Answer:**", "### Answer", '"answer":', "The answer to the riddle is"
CUE = (
    rf"(?:#{{1,6}} )?{MARKUP}\b(?:(?:the|my|our) {MARKUP})?"
    r"(?:(?:final|correct|right|best)[ _]){0,2}"
    rf"answer(?: (?:to|for|I) [^.:\n]{{1,80}}?| here)?{MARKUP} ?{LINK}|<answer>"
)
BOXED = r"(?:\$\$?|\\[(\[])?\s?\\(?:boxed|fbox)\{"
# What announces a number or a text. GSM8K's own answers follow "####".
OPEN_CUE = re.compile(rf"(?i){CUE}|(?P<boxed>{BOXED})|####(?= ?[-$\d.]{{1,30}}(?:[,\d]|\s*$))")

_CLAUSE_END = re.compile(r"(?i)[.,;:!?\n]|\b(?:so|therefore|thus|hence|but)\b")
_UNASSERTED = re.compile(
    r"(?i)\b(?:if|whether|unless|suppose|assum\w+|neither|rather than|might|tempt\w+|format)\b"
    r"|\b(?:argue|I doubt|you said|no reason to|(?:false|not true|not the case) that)\b"
    r"|(?:not|n't) (?:\w+ ){0,2}(?:think|say|mean|conclude|sure|believe|follow|prove|imply)\b"
    r"|\b(?:than|wrong|incorrect|next|second|another|other|possible|example"
    r"|less \w+|least \w+) $"
)
_REVISING = re.compile(
    r"(?i)\b(?:wait|actually|correction|on (?:second thought|reflection)|reconsider\w*|mistake"
    r"|no,? sorry|I was wrong|scratch that)\b"
)
_CONCLUDING = re.compile(
    r"(?i)\b(?:therefore|thus|hence|so|overall|however|but|in (?:conclusion|summary))\b[^.\n]*\Z"
)
_INFERRING = re.compile(r"(?i)\b(?:therefore|thus|hence|so)\b[^.\n]*\Z")
_CONDITIONAL = re.compile(
    r"(?i)(?:^|[.\n(] ?|\b(?:but|however|note|and)[,:]? )(?:if|had|unless|otherwise|without)\b"
    r"(?:(?!\b(?:so|therefore|thus|hence)\b)[^.\n])*\Z"
)
_RETRACTING = re.compile(
    r"(?i)\b(?:wait,? no|no,? wait|scratch that|no,? sorry|I was wrong|I made a mistake"
    r"|(?:wait|actually),? I(?:'m| am) not sure"
    r"|(?:wait|no|actually),? that(?:'s| is) (?:wrong|incorrect|not right))\b"
)
_NEW_QUESTION = re.compile(rf"(?im)^[#* ]{{0,8}}(?:question|problem) ?\d{{0,3}}{MARKUP}:")
_ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "St", "e.g", "i.e", "U.S")
_SENTENCE_END = re.compile(
    "[.!?]"
    + "".join(rf"(?<!\b{re.escape(short)}\.)" for short in _ABBREVIATIONS)
    + r"""["')*]{0,3}(?=\s|\Z)|\n"""
)


@dataclass(frozen=True, slots=True)
class Statement:
    """One place where a reply commits to an answer."""

    answer: str | None  # None: it contradicts itself
    begins: int
    span: tuple[int, int]
    explicit: bool = True  # announced as the answer, not just said in passing
    hinted: bool = False  # no words call it the answer: a sentence only arrives at it


def settle(text: str, statements: Iterable[Statement]) -> Statement | None:
    """Return the statement that stands at the end of `text`, or None.

    Two that disagree, with no words of revision between them, leave the reply without an answer.
    """
    held, read = None, 0
    for new in statements:
        between, read = text[read : new.span[0]], new.span[1]
        if held and held.explicit and _NEW_QUESTION.search(between):
            break  # the model has gone on to a question of its own
        if new.explicit and conditional(text, new.begins):
            new = replace(new, explicit=False)
        if held is None or new.explicit or _REVISING.search(between):
            held = new
        elif new.hinted != held.hinted and not _INFERRING.search(between[-WINDOW:]):
            held = held if new.hinted else new  # "C is correct. The trap is option A."
        elif not held.explicit:
            agreed = new.answer == held.answer or _CONCLUDING.search(between[-WINDOW:])
            held = new if agreed else replace(new, answer=None)
    else:
        if _RETRACTING.search(text, read):
            return None
    return held if held and held.answer is not None else None


def asserted(text: str, begins: int) -> bool:
    """False where the clause only supposes or denies what begins here: "if the answer is B"."""
    clause = _CLAUSE_END.split(text[max(0, begins - 100) : begins])[-1]
    return not _UNASSERTED.search(clause)


def conditional(text: str, begins: int) -> bool:
    """Whether its sentence makes this depend on something: "If it had rained, I would say A"."""
    window = max(0, begins - WINDOW)
    sentence = max(window, *(text.rfind(end, window, begins) for end in ".\n"))
    return bool(_CONDITIONAL.search(text, sentence, begins))


def sentences(text: str) -> list[tuple[int, int]]:
    """The span of each sentence or line that holds a letter or a digit."""
    spans, start = [], 0
    for stop in [*(end.end() for end in _SENTENCE_END.finditer(text)), len(text)]:
        piece = text[start:stop]
        if any(map(str.isalnum, piece)):
            spans.append((stop - len(piece.lstrip()), start + len(piece.rstrip())))
        start = stop
    return spans
