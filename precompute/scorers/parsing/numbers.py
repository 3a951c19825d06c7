"""How numbers are written, and which of a sentence's numbers is its result."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from reasonscope.precompute.scorers.parsing.statements import WINDOW, asserted
from reasonscope.precompute.scorers.parsing.typography import normal

Number = re.Match[str]

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SHARES = {"half": 2, "third": 3, "quarter": 4}
NUMBER = re.compile(
    r"(?<![\w.^])(?<!\^[-{])(?<!\^\{-)(?<!step )(?P<minus>(?:(?<![)%])-|negative )(?:\\?[$€£])?)?"
    r"(?:(?P<whole>\d{1,30})(?: {1,2}| and |(?=\\))(?=\d\d?/\d|\\[dt]?frac))?"
    r"(?:\\[dt]?frac(?P<top>\{-?\d{1,30}\}|\d)(?P<bottom>\{-?\d{1,30}\}|\d)"
    r"|(?P<digits>(?:\d{1,3}(?:(?:[, ]|\{,\}|,\\!|\\,)\d{3}(?!\d|-[a-z])){1,10}|\d{1,30})"
    r"(?:\.\d{1,30})?|\.\d{1,30})(?P<power>e[-+]?\d{1,2})?(?:/(?P<under>\d{1,30}))?)(?!\.?\d)"
    rf"(?: and (?:a|one)[ -](?P<share>{'|'.join(_SHARES)})\b)?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?",
    re.IGNORECASE,
)
_SYMBOLIC = r"\\(?:[dt]?frac|sqrt|pi)(?![a-z])|[π√]"
# A number that goes on is part of a formula, a range, a time or a pair of guesses.
GOES_ON = re.compile(
    r"(?i)[%* ]{0,3}(?:(?:[-+*×÷/^x:,]|\\times|\\cdot|or|to|and) ?\(?|\()?(?<! \()\\?[$€£]?\d"
    rf"|[% ]{{0,2}}[-+*×÷/x] \(| ?[=^?]| ?/?(?:{_SYMBOLIC})|(?-i:[kMB])\b"
    r"| ?(?:hour|minute|f[eo]+t|dollar|year|pound)s?,?(?: and)? \d+ ?(?:min|sec|inch|cent|mon|oun)"
)
_ASIDE = re.compile(
    r"(?i)(?<!\\)\([^()=]*\)|\d\d?:\d\d ?[ap]\.?m|(?:\b(?:since|because|if|when|after|before)"
    r"|(?:(?<=, )|(?-i:(?=[A-Z])))\b(?:given|with|to|as)) (?:[^,=:]|,\d)*(?:,|$)"
)
_ARRIVES = re.compile(
    r"(?i)[=≈]|\\approx|, or\b|\bi\.e\.|\b(?:equal\w*|which (?:is|rounds)|giv(?:es|ing)|leaving"
    r"|making|results in|resulting|total(?:s|l?ing)|(?:for|with) a (?:\w+ )?total|so|therefore|but"
    r"|yield(?:s|ing)|means|we (?:get|find)|(?:adds|sums) up to|amounts to|bringing|leaves)\b"
    r"|\.\d{1,9} or(?= [\d.]{1,9}(?:%| cents))"
)
# What may come just before a number.
_IS = re.compile(
    r"(?i)(?:\b(?:is|are|be|get|total of|equivalent to)|[:=≈]) (?:\w+ly )?[*$€£\\(]*\Z"
)
_DENIED = re.compile(r"(?i)(?:\bnot|n't|\bcannot) (?:\w+ )?[*$€£]*\Z")
_OPERATOR = re.compile(
    r"(?i)(?:[+×÷/]|(?<!\*)\*|\s[-x]|\\times|\\cdot|\b(?:divided|multiplied) by"
    r"|\b(?:plus|minus|times)) ?\\?[$€£]?\Z"
)
_CONCLUDES = re.compile(r"(?i)\b(?:so|therefore|thus|hence|since|gives|results)\b|=|\*\*")
# A step whose result is still to come, unlike that of "Adding these up, she has 15."
PLANNED = re.compile(
    r"(?i)\b(?:(?:we|to|then)\b(?:'ll|,)? (?:\w+ )?(?:add|subtract|multiply|divide|sum|calculate)"
    r"|(?:adding|subtracting|multiplying|dividing)(?![^,]{0,160}, (?!and|then)[^,\d]{1,160}\d))\b"
)
_BOLD = re.compile(r"\*\*[^*\n]{1,80}\*\*")


def value(number: Number) -> str | None:
    """Its one spelling: a decimal if that is exact, or else a fraction in lowest terms."""
    digits = number["top"] or re.sub(r"[^\d.]", "", number["digits"]) + (number["power"] or "")
    divisor = int((number["bottom"] or number["under"] or "1").strip("{}"))
    if not divisor:
        return None
    exact = int(number["whole"] or 0) + Fraction(digits.strip("{}")) / divisor
    exact += Fraction(1, _SHARES[number["share"].lower()]) if number["share"] else 0
    exact *= _SCALES.get((number["scale"] or "").lower(), 1) * (-1 if number["minus"] else 1)
    decimal = Decimal(exact.numerator) / exact.denominator
    return f"{decimal:f}" if decimal == exact else str(exact)


def plain_number(text: str) -> str | None:
    """The one spelling of a cell that holds just a number: "$1,200.00" gives "1200"."""
    found = NUMBER.fullmatch(normal(text).strip(" $€£%+"))
    return value(found) if found else None


def result(
    text: str, start: int, stop: int, given: set[str | None], concludes: bool
) -> Number | None:
    """The number that the sentence `text[start:stop]` arrives at, if only one can be meant.

    Each test in turn drops the numbers that fail it, unless all do. `given` are the question's
    numbers, which count only in a conclusion. `concludes` says that this sentence is one.
    """
    start = max(start, stop - 2 * WINDOW)
    numbers = list(NUMBER.finditer(text, start, stop))
    if not numbers or "?" in text[start:stop]:
        return None

    def narrow(test: Callable[[Number], object]) -> None:
        numbers[:] = list(filter(test, numbers)) or numbers

    def follows(pattern: re.Pattern[str], number: Number) -> object:
        return pattern.search(text, max(0, number.start() - 32), number.start())

    def inside(pattern: re.Pattern[str]) -> Callable[[re.Match[str]], bool]:
        spans = [found.span() for found in pattern.finditer(text, start, stop)]
        return lambda found: any(a <= found.start() < b for a, b in spans)

    def goes_on(number: Number) -> object:
        return GOES_ON.match(text, number.end(), stop)

    aside = inside(_ASIDE)
    narrow(lambda n: not aside(n))
    if reason := re.search(r"\d[^=\d]{0,80}?( because )", text[start:stop]):
        narrow(lambda n: n.start() < start + reason.start(1))
    narrow(lambda n: not follows(_DENIED, n))
    turns = [turn.end() for turn in _ARRIVES.finditer(text, start, stop) if not aside(turn)]
    arrives = max((turn for turn in turns if turn <= numbers[-1].start()), default=start)
    narrow(lambda n: n.start() >= arrives)
    if text.endswith(("=", "≈"), start, arrives) and not goes_on(numbers[0]):
        narrow(lambda n: n is numbers[0] or follows(_IS, n))
    narrow(inside(_BOLD))
    if follows(_OPERATOR, numbers[-1]):
        return None
    if follows(_IS, numbers[-1]) and (len(numbers) < 3 or value(numbers[-1]) not in given):
        del numbers[:-1]  # "half of 10 is 5"
    elif PLANNED.search(text, arrives, stop):
        return None
    if any(map(goes_on, numbers[-2:])) or re.search(_SYMBOLIC, NUMBER.sub("", text[arrives:stop])):
        return None
    earlier = NUMBER.finditer(text, max(0, start - WINDOW), start)
    worked_out = [value(n) for n in earlier if follows(_IS, n)][-1:]

    def derived(number: Number) -> bool:
        return value(number) not in given or value(number) in worked_out

    narrow(derived)
    number = numbers[-1]
    if len(set(map(value, numbers))) > 1 or follows(_DENIED, number):
        return None
    retold = not derived(number) and not concludes and not _CONCLUDES.search(text, start, stop)
    return None if retold or not asserted(text, number.start()) else number
