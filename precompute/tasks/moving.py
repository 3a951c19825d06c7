"""Find where a prompt shows its options, and whether they can change places.

A wrong swap would be scored against a wrong answer, so every doubt here ends in no swap.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from string import ascii_uppercase
from typing import TypeVar

T = TypeVar("T")

_STYLES = (r"\(({})\)[.:]?", r"({})\)", r"({})\.", r"({}):")
_BETWEEN = r"(?:[ ]?[,;/&+][ ]?|,? (?:and|or|nor) )"  # in "A, B or C"
_SEPARATOR = re.compile(r"(?:[,;|] ?)?(?:(?<!\S)(?:or|and|OR))?$")
_INSTRUCTION = re.compile(
    r"(?:(?:Your|The|My|Final|The correct|Correct) answer|Answer|Choose|Select|Pick|Reply|Respond"
    r"|Give|Write|State|Say|Output|Return|Explain|Think|Please|Which|Let's think)\b"
)
_SENTENCE_END = re.compile(r"[.?!](?= |$)")
_ABOUT_OTHERS = re.compile(
    r"\b(?:the|all|none|both|as|of) (?:above|below|foregoing|aforementioned)\b"
    r"(?! (?:the|an?|all|\d))"
    r"|\bthe (?:former|latter|preceding|previous|following|others)\W*$"
    r"|^\W*(?:all|none|both|neither|either|any|each|one|two) (?:of )?(?:these|those|them)\b"
    r"|^\W*(?:both|neither|either|all)(?: (?:is|are) (?:true|false|correct|right|wrong))?\W*$"
    r"|\b(?:first|second|third|fourth|last|other|previous|preceding|next|above|all|both|neither"
    r"|of the|of these) (?:\w+ )?(?:option|choice|answer|alternative)s?\b"
    r"|\b(?:option|choice|answer|listed|mentioned|given)s? (?:above|below)\b"
    r"|\bthe (?:first|last) (?:two|three)\W*$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    """Labelled options that are written in a message. Each field follows the message's order."""

    message: str
    labels: tuple[str, ...]  # as the task spells them
    spans: tuple[tuple[int, int], ...]  # of the texts
    movable: bool

    @property
    def texts(self) -> tuple[str, ...]:
        """The options' texts, without their labels."""
        return tuple(self.message[start:stop] for start, stop in self.spans)

    def with_texts(self, texts: Sequence[str]) -> str:
        """The message with `texts` in place of its own, and all else as it was."""
        message = self.message
        for (start, stop), text in reversed(list(zip(self.spans, texts, strict=True))):
            message = message[:start] + text + message[stop:]
        return message


def bare(label: str) -> str:
    """A label without its brackets or full stop."""
    return label.strip("().:")


def rotated(values: Sequence[T], steps: int) -> tuple[T, ...]:
    """`values`, each moved on by `steps` places, with the last coming round to the front."""
    return tuple(values[(n - steps) % len(values)] for n in range(len(values)))


def steps_for(content: str, count: int) -> int:
    """How far to move `count` options: from 1 to `count` - 1, evenly over different `content`."""
    digest = hashlib.sha256(f"swap/{content}".encode(errors="replace")).digest()
    return 1 + int.from_bytes(digest) % (count - 1)


def refer_to_each_other(texts: Iterable[str], labels: Sequence[str]) -> bool:
    """Whether any option's text speaks of other options or their places, as "both A and B" does."""
    label = _any_label(labels)
    by_label = re.compile(
        rf"(?i:{label}{_BETWEEN}{label})|{_mention(labels)}|\b(?i:same as|but not) {label}"
        rf"|^(?i:(?:only|not) {label}|{label} (?:only|alone|is (?:true|false|correct)))\W*$"
    )
    return any(_ABOUT_OTHERS.search(text) or (labels and by_label.search(text)) for text in texts)


def singles_out(text: str, labels: Sequence[str]) -> bool:
    """Whether `text` names some of the labels and not the rest, as "I think it is (B)" does."""
    label = rf"[\"'(]{{0,2}}{_any_label(labels)}[\"')]{{0,2}}"
    harmless = rf"{label}(?:(?:{_BETWEEN}| ?- ?| to ){label})+"
    harmless += rf"|(?:e\.g\.|such as|for example|like)[,:]? [\"']?(?:Answer: )?{label}"
    named = re.findall(_mention(labels), re.sub(harmless, "", text))
    return 0 < len({re.findall(r"\w+", each)[-1].upper() for each in named}) < len(labels)


def settles_labels(earlier: str, labels: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether `earlier` turns use the labels for these texts, and not for a worked example."""
    if listing := find_listing(earlier, labels, ()):
        return set(listing.texts) == set(texts)
    return singles_out(earlier, labels)


def places_of_words(prompt: str, options: Sequence[str]) -> tuple[int, ...]:
    """Each option's place where `prompt` shows them closest together; empty if one is missing."""
    # The longest comes first, so that "not sure" is no mention of "sure". "a" is no mention of A.
    order = sorted(range(len(options)), key=lambda n: -len(options[n]))
    words = (f"((?{'i' * (len(options[n]) > 1)}:{re.escape(options[n])}))" for n in order)
    latest: dict[int, int] = {}
    closest: list[int] = []
    for match in re.finditer(rf"(?<!\w)(?:{'|'.join(words)})(?!\w)", prompt):
        latest[order[(match.lastindex or 1) - 1]] = match.start()
        if len(latest) == len(options):
            starts = [latest[n] for n in range(len(options))]
            if not closest or max(starts) - min(starts) <= max(closest) - min(closest):
                closest = starts
    return tuple(sorted(closest).index(start) for start in closest)


def find_listing(message: str, options: Sequence[str], cells: Iterable[str]) -> Listing | None:
    """The last list in `message` of the first two or more `options`, if these are short labels.

    `cells` are the texts that were put into the message: a list ends with the cell that holds it.
    """
    labels = _in_sequence(options)
    lists = sorted(_lists(message, labels), key=lambda marks: (marks[-1].end(), len(marks)))
    if not lists:
        return None
    marks = lists.pop()
    if len(marks) > len(labels):
        return None
    labels = labels[: len(marks)]
    start, stop = marks[0].start(), len(message)
    for cell in cells:
        at = message.find(cell, max(0, marks[-1].end() + 1 - len(cell)), start + len(cell))
        if at >= 0:
            stop = min(stop, at + len(cell))
    if not (spans := _spans(message[:stop], marks)):
        return None
    texts = [message[begin:end] for begin, end in spans]
    before, after = message[:start], message[spans[-1][1] :]
    if bare(labels[0]).isdigit():  # facts and steps are numbered too
        rest = after.lstrip(" \n.?!")
        if re.search(r"(?i)how many", message) or (rest and not _INSTRUCTION.match(rest)):
            return None
    if lists and before[lists[-1][-1].end() :].count("\n") == 1 and marks[0][0].endswith(": "):
        return None  # two speakers take turns
    stuck = (
        refer_to_each_other(texts, labels)
        or singles_out(after, labels)
        # A worked example names its answer. Without one, a label before the list is about it.
        or (not lists and singles_out(before, labels))
        or any(_repeats(before, earlier, texts) for earlier in lists[-1:])
    )
    return Listing(message, tuple(labels), tuple(spans), not stuck)


def _any_label(labels: Sequence[str]) -> str:
    return rf"(?<!\w)(?:{'|'.join(re.escape(bare(label)) for label in labels)})(?!\w)"


def _mention(labels: Sequence[str]) -> str:
    label = _any_label(labels)
    return rf"(?<!\w)\((?i:{label})\)|\b(?i:option|choice|answer)s?(?: is)?:? {label}"


def _in_sequence(options: Sequence[str]) -> list[str]:
    """The options in order if they are A, B, ... or count from 0 or 1, and otherwise none."""
    labels = sorted(options, key=lambda label: (len(bare(label)), bare(label).upper()))
    names, count = [bare(label).upper() for label in labels], len(labels)
    numbers = [str(n) for n in range(count + 1)]
    return labels if names in (list(ascii_uppercase[:count]), numbers[1:], numbers[:-1]) else []


def _lists(message: str, labels: Sequence[str]) -> Iterable[list[re.Match[str]]]:
    """Every run of two or more marks, such as "(A) " and "(B) ", of one style and in order."""
    if not labels:
        return
    first = bare(labels[0])
    if first.isdigit():
        alphabets = [[str(int(first) + n) for n in range(len(labels) + 1)]]
    else:
        alphabets = [list(ascii_uppercase), list(ascii_uppercase.lower())]
    for style in _STYLES:
        for alphabet in alphabets:
            # One label more than the task has shows a list that is too long for it.
            names = alphabet[: len(labels) + 1]
            mark = rf"(?<![^\s,;])(?:Option |Choice )?{style.format('|'.join(names))}[ \t]+(?=\S)"
            runs: list[list[re.Match[str]]] = []
            for match in re.finditer(mark, message):
                if match[1] == names[0]:
                    runs.append([match])
                elif runs and names.index(match[1]) == len(runs[-1]):
                    runs[-1].append(match)
            for run in runs:
                between = (message[a.end() : b.start()] for a, b in pairwise(run))
                # "(A) or (B)" only names the labels.
                if len(run) > 1 and all(map(_without_separator, between)):
                    yield run


def _without_separator(text: str) -> str:
    text = text.rstrip(" \t\n-*•") if "\n" in text else text.rstrip()
    tail = text[-6:]
    return (text[: -len(tail)] + _SEPARATOR.sub("", tail, count=1)).rstrip()


def _spans(message: str, marks: list[re.Match[str]]) -> list[tuple[int, int]]:
    """Where each option's text is; empty if that is in doubt."""
    gaps = [message[a.end() : b.start()] for a, b in pairwise(marks)]
    texts = [_without_separator(gap) for gap in gaps]
    by_line = all("\n" in gap for gap in gaps)
    if any("\n" in text for text in (texts if by_line else gaps)):
        return []
    last, _, below = message[marks[-1].end() :].partition("\n")
    if by_line and below.partition("\n")[0].strip()[:1].islower():
        return []  # the last option may go on
    if not by_line:
        lead = message[: marks[0].start()].rstrip(" ")
        if ")" not in marks[0][0] and lead[-1:] not in "\n:?.!":
            return []  # "... vitamin A. It is ..."
        if re.match(r"(?:if|for|when|means)\b", texts[0]):
            return []  # "Say (A) if ..." explains the labels of another list
    separated = all(text != gap.strip() for text, gap in zip(texts, gaps, strict=True))
    texts.append(_last_text(last.rstrip(), texts, by_line, separated))
    if not texts[-1] or any(marks[0].re.search(text) for text in texts):
        return []
    return [(mark.end(), mark.end() + len(text)) for mark, text in zip(marks, texts, strict=True)]


def _last_text(line: str, others: list[str], by_line: bool, separated: bool) -> str:
    """The last option without what follows it on its line; empty if its end is in doubt."""
    for found in _INSTRUCTION.finditer(line, 1):
        breaks = (" ",) if "nswer" in found[0] else (". ", "? ", "! ", "  ")
        if line.endswith(breaks, 0, found.start()):
            line = line[: found.start()].rstrip()
            break
    if by_line and not separated:
        return line
    if not any(text[-1] in ".?!" for text in others):
        line = line.partition("? ")[0].rstrip(".?!")  # this ends the sentence, not the option
    if by_line:
        return line
    for mark in (_SENTENCE_END, re.compile(r"[,;:(]| [-\u2013\u2014] ")):
        if len(mark.findall(line)) > max(len(mark.findall(text)) for text in others):
            return ""
    return "" if len(line.split()) > 2 * max(len(text.split()) for text in others) + 2 else line


def _repeats(message: str, marks: list[re.Match[str]], texts: list[str]) -> bool:
    """Whether an earlier list repeats these options with no answer of its own after it."""
    repeats = len(marks) == len(texts) and all(
        message.startswith(text, mark.end()) for mark, text in zip(marks, texts, strict=True)
    )
    return repeats and not re.search(r"(?i)answer(?: is|:)|\nA: ", message[marks[-1].end() :])
