"""Write a workbook's numbers and dates as the sheet shows them, which is how its CSV has them."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from itertools import groupby

Moment = date | time | timedelta
Token = tuple[bool, str]  # whether it is literal text, and the text or the code

_TOKEN = re.compile(
    r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]'  # quoted text, an escaped character, a currency
    r"|[_*].|\[(?:black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]"  # only for looks
    r"|(general|am/pm|\[[^\]]*\]|e[+-]|([ymdhs])\5*|.)",
    re.IGNORECASE,
)
# These follow the reader's own system, so they are given in ISO form. The first two are the
# built-in formats 14 and 22, as openpyxl spells them.
_SYSTEM_FORMATS = {
    r"mm-dd-yy$|\[\$-(?:F800|x-sysdate)\]": "yyyy-mm-dd",
    r"m/d/yy h:mm$": "yyyy-mm-dd hh:mm",
    r"\[\$-(?:F400|x-systime)\]": "hh:mm:ss",
}
_FOREIGN_NAMES = re.compile(r"\[\$-(?![0-9a-f]*09\]|en).*(?:mmm|ddd)", re.IGNORECASE)
_SYMBOLS = "$€£¥+-():/ %"


class Formatted(str):
    """A number's text in a cell. Its `value` serves where that text is no number, as "(5 kg)"."""

    value: float


def shown(value: float | Moment, number_format: str) -> str:
    """`value` as `number_format` shows it. Raises ValueError if we cannot render that format."""
    for system, standard in _SYSTEM_FORMATS.items():
        if re.match(system, number_format, re.IGNORECASE):
            number_format = standard
    sections: list[list[Token]] = [[]]
    for quoted, escaped, currency, code, _ in _TOKEN.findall(number_format):
        if code == ";":
            sections.append([])
        else:
            sections[-1].append((False, code) if code else (True, quoted + escaped + currency))
    if isinstance(value, Moment):
        if _FOREIGN_NAMES.search(number_format):
            raise ValueError(number_format)
        return _moment(value, sections[0])
    if any(code.startswith("[") for tokens in sections for literal, code in tokens if not literal):
        raise ValueError(number_format)  # a condition chooses the section
    # The sections are for positive numbers, negative ones and zero.
    place = 1 if value < 0 else 2 if value == 0 else 0
    own = place < len(sections) and (False, "@") not in sections[place]
    with localcontext(prec=400, rounding=ROUND_HALF_UP):
        text = _number(abs(Decimal(f"{value:.15g}")), sections[place if own else 0]).strip()
    formatted = Formatted("-" * (value < 0 and not own and bool(re.search("[1-9]", text))) + text)
    formatted.value = value * 100 if (False, "%") in sections[0] else value
    return formatted


def _number(value: Decimal, tokens: list[Token]) -> str:
    codes = [(literal, code.casefold()) for literal, code in tokens]
    value *= 100 ** codes.count((False, "%"))
    digits = [n for n, (literal, code) in enumerate(codes) if not literal and _is_digits(code)]
    start, stop = (digits[0], digits[-1] + 1) if digits else (0, 0)
    around = tokens[:start] + tokens[stop:]
    if any(not literal and code.isascii() and code not in _SYMBOLS for literal, code in around):
        raise ValueError(tokens)
    pattern = "".join(code for _, code in codes[start:stop])
    before, after = ("".join(text for _, text in part) for part in (tokens[:start], tokens[stop:]))
    return before + _digits(value, pattern) + after


def _is_digits(code: str) -> bool:
    return code in ("general", "@", *"#?.,0123456789")


def _digits(value: Decimal, pattern: str) -> str:
    if pattern in ("general", "@"):
        return f"{float(value):.15g}"
    if found := re.fullmatch(r"0(?:\.(0+))?e\+(0+)", pattern):
        mantissa, power = f"{value:.{len(found[1] or '')}e}".split("e")
        return f"{mantissa}E{int(power) if value else 0:+0{len(found[2]) + 1}}"
    if found := re.fullmatch(r"(# )?[?#]+/(?:([?#]+)|([1-9]\d*))", pattern):
        if found[3]:
            top, bottom = int(f"{value * int(found[3]):.0f}"), int(found[3])
        else:
            nearest = Fraction(value).limit_denominator(10 ** len(found[2]) - 1)
            top, bottom = nearest.as_integer_ratio()
        if not found[1]:
            return f"{top}/{bottom}"
        whole, top = divmod(top, bottom)
        return f"{whole or ''} {top}/{bottom}".strip() if top else str(whole)
    if not (found := re.fullmatch(r"([#?0,]*?)(?:\.(0*)([#?]*))?(,*)", pattern)):
        raise ValueError(pattern)
    whole_part, needed, optional, thousands = found.groups("")
    number = f"{value / 1000 ** len(thousands):.{len(needed + optional)}f}"
    left, _, right = number.partition(".")
    left = left.lstrip("0").zfill(whole_part.count("0")) if pattern else ""
    if "," in whole_part:
        left = re.sub(r"\B(?=(?:\d{3})+$)", ",", left)
    right = right.rstrip("0").ljust(len(needed), "0")
    return f"{left}.{right}" if right else left


def _moment(value: Moment, tokens: list[Token]) -> str:
    start = datetime(1899, 12, 30)  # a sheet's day 0
    if isinstance(value, timedelta):
        if value < timedelta():
            return f"-{_moment(-value, tokens)}"
        at = start + value
    elif isinstance(value, time):
        at = datetime.combine(start, value)
    else:
        at = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [code.casefold() if not literal else "" for literal, code in tokens]
    seconds = int((at - start).total_seconds())
    hour = (at.hour - 1) % 12 + 1 if "am/pm" in codes else at.hour
    numbers = {"d": at.day, "m": at.month, "h": hour, "s": at.second}
    numbers |= {"[h": seconds // 3600, "[m": seconds // 60, "[s": seconds}
    # In English, whatever the locale, as Python sets none for dates.
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
    names["am/pm"] = "%p"
    units = [(n, code.lstrip("[")[0]) for n, code in enumerate(codes) if re.match(r"\[?\w", code)]
    pieces = []
    for n, ((_, text), code) in enumerate(zip(tokens, codes, strict=True)):
        unit, width = "".join(key for key, _ in groupby(code.rstrip("]"))), len(code.strip("[]"))
        if code in names:
            pieces.append(at.strftime(names[code]))
        elif unit in numbers and width <= 2:
            before = [kind for place, kind in units if place < n][-1:]
            after = [kind for place, kind in units if place > n][:1]
            minutes = unit == "m" and (before == ["h"] or after == ["s"])
            pieces.append(f"{at.minute if minutes else numbers[unit]:0{width}}")
        elif re.search(r"\w", code, re.ASCII):
            raise ValueError(tokens)
        else:
            pieces.append(text)
    return "".join(pieces)
