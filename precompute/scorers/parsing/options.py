"""Find where a reply chooses one of the options."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from reasonscope.precompute.scorers.parsing.statements import (
    ADVERBS,
    BOXED,
    CUE,
    LINK,
    MARKUP,
    WINDOW,
    Statement,
    asserted,
    conditional,
)
from reasonscope.precompute.scorers.parsing.typography import normal

_NOUN = r"(?:option|choice|hypothesis|explanation|rule|letter)"
_OPEN = r"""(?:[\s*_`"'(\[{}<$]|\\(?:text|textbf|mathbf|mathrm)\{|\\[(\[]){0,12}"""
_CLOSE = r"""(?:[*_`"')\]}>$]|\\[)\]]){0,8}"""
_NAMED = rf"{_OPEN}(?:(?:the )?{_NOUN}{_OPEN})?"
_BETTER = (
    r"(?:correct|right|best|better|closest|likelier|stronger|(?:more|most) (?:plausible|likely"
    r"|probable|reasonable|logical|appropriate|accurate|suitable|convincing|consistent|fitting))"
)

# What comes before an option.
_ANNOUNCEMENTS = (
    CUE,
    BOXED,
    rf"{MARKUP}\b(?:the )?(?:final )?(?:verdict|conclusion|decision|label|truth value)"
    rf"(?: of [^:\n]{{1,250}}?)?{MARKUP} ?{LINK}",
    rf"\b(?:the |a )?{_BETTER} (?:{_NOUN}|one|cause)(?: [^.:\n]{{1,80}}?)??{MARKUP} ?{LINK}",
    rf"\b(?:the )?{_NOUN} that (?:best|better|fits|is {_BETTER})[^.:\n]{{0,80}}? {LINK}",
    rf"\bmy (?:choice|pick) {LINK}",
    r"\bI(?: would| will|'d|'ll)? (?:(?:choose|pick|select|say|answer|go with):?"
    r"|(?:classify|categori[sz]e|label|rate) [^.\n]{1,40}? as|(?:think|believe) it(?:'s| is))",
    rf"{MARKUP}\b(?:sentiment|category|classification|diagnosis|prediction){MARKUP}:",
)
_ANNOUNCED = re.compile(rf"(?i)(?:{'|'.join(_ANNOUNCEMENTS)}){_NAMED}(?:{BOXED}{_OPEN})?\Z")
_IMPLIED = re.compile(
    r"(?i)(?:\b(?:the|this) (?:given )?(?:statement|conclusion|(?P<claim>claim))"
    rf"""(?P<quoted>,? ["'][^\n]{{1,280}}["'],?)? (?:{LINK}|(?:is|can be) considered)"""
    r"|\b(?:that|which) leaves(?: us with| only)?"
    r"|(?<!\w )\b(?:(?:so|therefore|thus|hence|actually|wait)\b[,:]?(?: it(?:'s| is| must be))?"
    rf"|it(?:'s| must be| has to be)))(?P<negated> ?{MARKUP}not)?{_NAMED}\Z"
)
# "The review is negative", "Is he tall? No": at the very end of a reply, that is its answer.
_DESCRIBED = re.compile(rf"(?i)\b(?:the|this) (?:\w+ ){{1,3}}is{ADVERBS}{_OPEN}\Z")
_POINTS = re.compile(
    rf"(?i)\b(?:is|be|gives|matches|(?:corresponds|closest) to|making)\b{ADVERBS} ?\Z"
)
_REST = re.compile(r"[^.?\n]{0,160}(?:([.\n])|\Z)")  # of a sentence that is no question
_NEW_SENTENCE = re.compile(rf"(?<=[.?!] ){MARKUP}\Z")
_NEGATED = re.compile(
    r"(?i)(?:\b(?:not|nothing|never|cannot|rul\w+ out|eliminat\w+|reject\w*|unlike|except|wrong\w*"
    r"|mistake\w*|incorrect|le(?:ss|ast))|n't)\b[\w *]*\Z"
    r"|\b(?:at|see|consider|(?:first|second|third|last|other|next best) \w+ is) \Z"
)
_NAME = re.compile(rf"(?i)[*_\"(]{{0,4}}(?P<noun>\b(?:{_NOUN}|answer) [*_\"(]{{0,4}})?\Z")
_BRACKETED = re.compile(r"(?<![\w}])\([A-Z]\)")
_LINE_START = re.compile(r"(?:\A|\n)[ \t>]*(?P<bullet>[-*•] |#+ |\d+[.)] )?[ \t*_`\"'(\[$]*\Z")

# What comes after an option. The article in "Answer: A man left" is followed by none of these.
_ENDS = re.compile(
    rf"{_CLOSE}(?:[.,;:!<]|[ \t]*(?:\n|\Z|[(—]|- )| (?:because|since|as|based|given|according"
    r"|due|here|which|so|but|and|with|in this)\b)|[)\]}]|\*\*(?![ ]?(?:\?|if\b|is\b))",
    re.IGNORECASE,
)
_ALONE = re.compile(rf"{_CLOSE}[.!]?{_CLOSE}[ \t]*(?:\n|\Z)")
_EN_DASH = re.compile(r"\b(\w+)–(?=[^\W\d]{2})")
_HEADING = re.compile(rf"{_CLOSE}:")
_PART = re.compile(r"\d|[a-z]\b\W+(?!because|since)\w")  # "1. First, ...", "(a) The area is ..."
_PRAISED = re.compile(
    rf"(?i){_CLOSE}(?: \([^)\n]{{1,120}}\))? "
    r"(?:(?:is|(?:seems|appears)(?: to be)?|would be|provides|offers|gives)"
    rf"{ADVERBS} ?(?:the |a |my )?(?:much |far |slightly )?{MARKUP}(?:{_BETTER}|answer)\b"
    r"|(?:better|best|more plausibly) (?:explains|fits|accounts)|makes (?:more|the most) sense"
    r"|(?:fits|explains)[^.,\n]{0,40} (?:better|best)\b)(?![^.,\n]*(?:\?|\b(?:if|unless)\b))"
)
_DENIED = re.compile(
    rf"(?i){_CLOSE}\.?,? (?:\((?:wrong|incorrect)"
    r"|is (?:not|less|wrong|incorrect|unlikely|implausible)|isn't|does not)\b"
)
_DISMISSED = re.compile(
    rf"(?i){_CLOSE}[ .:—-]{{1,4}}(?:this|that)(?: {_NOUN})? "
    r"(?:is (?:wrong|incorrect|unlikely|implausible)|(?:does not|doesn't) (?:explain|fit))"
)

# What comes between two options.
_EITHER = re.compile(rf"(?i){_CLOSE}\.?(?:,? (?:or|and|nor|vs\.?)\b| ?[/|]){_NAMED}")
_COMMA = re.compile(rf"(?i){_CLOSE},{_CLOSE}{_NAMED}")
_LABELLING = re.compile(rf"{_CLOSE} ?[.:,)—-]?{_CLOSE}[ \t*_\"'(]*")
_NEXT_LINE = re.compile(r"[^\w\n]{0,8}\n[\W\d]{0,12}(?:\w+ \W{0,3})?")


@dataclass(slots=True)
class _Mention:
    """An option's label, its text, or the one followed by the other."""

    option: str | None  # None: a label with another option's text
    span: tuple[int, int]
    end: int  # where it stops, counting the option's text after a label
    quotes_text: bool
    begins: int  # where it starts, counting a prefix such as "**Hypothesis "
    named: bool  # a noun such as "option" comes before it
    starts_line: bool
    bulleted: bool
    marked: bool  # plainly a label: "option C", "(C)" or "C. Wind"
    alone: bool = False  # nothing else is on its line
    opens_reply: bool = False
    closes_reply: bool = False
    listed: bool = False  # it is one of several in a row, as in "A or B"
    sole_small_label: bool = False  # the task's labels are small letters, and the reply has one

    @property
    def bare(self) -> bool:
        return self.alone and not (self.named or self.bulleted or self.quotes_text)


def choice_statements(
    text: str, options: tuple[str, ...], texts: tuple[str, ...], prompt: str, cut_off: bool
) -> Iterator[Statement]:
    """Yield each place where a normalised reply chooses an option.

    `options` are the labels and `texts` what they stand for. Words that only repeat the `prompt`
    choose nothing. `cut_off` says that the reply stopped at its length limit.
    """
    mentions = _mentions(text, options, texts)
    # Lines that open with different options go through them in turn, and choose none.
    heads = [m for m in mentions if m.starts_line and not m.bare]
    in_list = len({m.option for m in heads}) > 1
    opener = heads[0] if in_list and _precedes_list(text, *heads[:2]) else None
    last_label = max((m.span[0] for m in mentions[:-1] if m.marked), default=-1)
    previous, ending, stated = 0, len(text.rstrip()), False
    for m in mentions:
        start, after = m.span[0], text[m.end : m.end + 160]
        praised = _PRAISED.match(after)
        if m.listed or _DENIED.match(after) or not (praised or _ENDS.match(after)):
            continue
        if m.quotes_text and _DISMISSED.match(after):
            continue
        window = max(previous, start - WINDOW)
        window, previous = max(window, text.rfind(". ", window, start)), start
        option, begins, explicit, hinted = m.option, m.begins, False, False
        if cue := _ANNOUNCED.search(text, window, start):
            begins, explicit = cue.start(), True
        elif cue := _IMPLIED.search(text, window, start):
            of_a_premise = cut_off and (cue["quoted"] or cue["claim"])
            if of_a_premise or conditional(text, cue.end()):
                continue
            begins = cue.start()
            option = _opposite(option, options) if cue["negated"] else option
        elif m.starts_line and not praised:
            explicit = m.bare and m.closes_reply and (m.opens_reply or not cut_off)
            if not (explicit or _stands_as_answer(text, m, in_list and m is not opener, cut_off)):
                if m.bare and m.closes_reply and not stated:
                    yield Statement(None, begins, m.span, False)  # the readout must not copy it
                continue
        elif not cut_off and m.end > ending - 4 and (cue := _closing_word(text, m, window)):
            begins = cue.start()
        elif not praised:
            # The label that ends a reply needs no verb, unless its sentence has another.
            closes = not cut_off and m.end > ending - 4 and window > last_label
            if not _pointed_to(text, m, window, closes, cut_off):
                continue
            begins = min(window + 2 * text.startswith(". ", window), begins) if m.marked else begins
            hinted = True
        # A line that starts to quote an option's text copies the prompt, and still chooses.
        quoting = m.quotes_text or (m.starts_line and texts)
        if asserted(text, begins) and (quoting or not _echoes(text, m, prompt)):
            stated = True
            yield Statement(option, begins, m.span, explicit, hinted)


def with_dashes(written: str, options: tuple[str, ...], texts: tuple[str, ...]) -> str:
    """Return the reply with each en dash after a label made long.

    Normalising would turn it into a hyphen, which joins the label to the next word.
    """
    if "–" not in written:
        return written
    compounds = normal(" ".join(options + texts)).casefold()  # such as the text "B-cells"
    labels = {label for label in map(str.casefold, options) if f"{label}-" not in compounds}
    return _EN_DASH.sub(lambda m: f"{m[1]}—" if m[1].casefold() in labels else m[0], written)


def _pointed_to(text: str, m: _Mention, window: int, closes: bool, cut_off: bool) -> bool:
    """Whether a sentence arrives at this option, in whatever words: "which gives option C"."""
    if _NEGATED.search(text, window, m.begins) or not asserted(text, m.begins):
        return False
    if not cut_off and (text.endswith("**", 0, m.span[0]) or text.startswith("**", m.begins)):
        return True
    rest = _REST.match(text, m.end)
    if not (m.marked and rest and (rest[1] or not cut_off)) or conditional(text, m.begins):
        return False
    return closes or bool(_POINTS.search(text, max(0, m.begins - 32), m.begins))


def _precedes_list(text: str, first: _Mention, second: _Mention) -> bool:
    """Whether a reply opens with its answer and then discusses options, or only lists them."""
    between, after = text[first.end : second.begins], text[second.end : second.end + 160]
    if not first.opens_reply or first.named:
        return False
    if first.option == second.option or ":\n" in between or _DISMISSED.match(after):
        return True
    alike = all(
        getattr(first, key) == getattr(second, key) for key in ("named", "bulleted", "alone")
    )
    return not alike and ("\n\n" in between or str(first.option) > str(second.option))


def _closing_word(text: str, m: _Mention, window: int) -> re.Match[str] | None:
    """Find what leads up to an option that ends the reply, if that option is a whole word.

    A single letter could be the name of anything, and "true" could be said of a premise.
    """
    word, start = (m.option or "").casefold(), m.span[0]
    if not word[1:].isalpha():
        return None
    described = word not in ("true", "false") and _DESCRIBED.search(text, window, start)
    return described or _NEW_SENTENCE.search(text, window, start)


def _stands_as_answer(text: str, m: _Mention, in_list: bool, cut_off: bool) -> bool:
    """Whether an option that opens a line is an answer, and not a heading or a list's entry."""
    if in_list and not m.bare:
        return False
    whole = m.closes_reply and not cut_off
    if _HEADING.match(text, m.span[1]) and m.named:
        return whole
    if _PART.match(text, m.span[0]) and not (m.alone or m.quotes_text or m.sole_small_label):
        return False
    paragraph = m.alone and "\n\n" in text[max(0, m.begins - 4) : m.begins]
    return m.opens_reply or whole or (paragraph and not cut_off)


def _mentions(text: str, options: tuple[str, ...], texts: tuple[str, ...]) -> list[_Mention]:
    pattern, meanings = _option_pattern(options, texts)
    mentions: list[_Mention] = []
    for found in pattern.finditer(text):
        option, is_text = meanings[(found.lastindex or 0) - 1]
        start, last = found.start(), mentions[-1] if mentions else None
        if is_text and last and not last.quotes_text and _gap(_LABELLING, text, last.end, start):
            if _ENDS.match(text[found.end() : found.end() + 32]):
                last.option = option if option == last.option else None
                last.end, last.quotes_text, last.marked = found.end(), True, True
            continue
        name = _NAME.search(text, max(0, start - 24), start)
        assert name
        window = max(0, name.start() - 16)
        bracketed = _BRACKETED.match(text, max(0, start - 1))
        line = _LINE_START.search(text, window, name.start())
        mentions.append(
            _Mention(
                option,
                found.span(),
                found.end(),
                is_text,
                name.start(),
                named=bool(name["noun"]),
                starts_line=bool(line),
                bulleted=bool(line and line["bullet"]),
                marked=not is_text and bool(name["noun"] or bracketed),
            )
        )
    opening, ending = len(text) - len(text.lstrip()), len(text.rstrip())
    sole = len({m.option for m in mentions}) == 1
    for m in mentions:
        after = text[m.end : m.end + 32]
        m.sole_small_label = sole and (m.option or "").islower()
        m.starts_line = m.starts_line and bool(_ENDS.match(after))
        m.alone = m.starts_line and bool(_ALONE.match(after))
        m.opens_reply = m.begins - opening < 4
        m.closes_reply = m.alone and ending - m.end < 12 and "\n" not in text[m.end : ending]
    for a, b in reversed(list(pairwise(mentions))):
        gap = (text, a.end, b.span[0])
        if a.option != b.option and (
            _gap(_EITHER, *gap)
            or (_gap(_COMMA, *gap) and (b.listed or _ALONE.match(text[b.end : b.end + 32])))
            or (
                _gap(_NEXT_LINE, *gap)
                and b.alone
                and (a.quotes_text, a.marked) == (b.quotes_text, b.marked)
                and (a.alone or a.quotes_text)
            )
        ):
            a.listed = b.listed = True
    return mentions


def _gap(pattern: re.Pattern[str], text: str, start: int, stop: int) -> bool:
    return stop - start < 48 and bool(pattern.fullmatch(text, start, stop))


@lru_cache(maxsize=4096)
def _option_pattern(
    options: tuple[str, ...], texts: tuple[str, ...]
) -> tuple[re.Pattern[str], list[tuple[str, bool]]]:
    """One pattern for all labels and texts, and for each group its option and whether a text."""
    labels = [re.sub(r"^\(?(\w)\)$", r"\1", normal(option)) for option in options]  # "(A)" is A
    spellings = [(label, option, False) for label, option in zip(labels, options, strict=True)]
    bare = [normal(text).strip().rstrip(".!? ") for text in texts]
    taken = [spelling.casefold() for spelling in (*labels, *bare)]
    spellings += [
        (text, option, True)
        for text, option in zip(bare, options, strict=False)
        if text and taken.count(text.casefold()) == 1
    ]
    spellings.sort(key=lambda spelling: -len(spelling[0]))
    groups = [
        # A small letter is an option only where no word follows it.
        rf"((?-i:{word.upper()})|{word}(?! \w))"
        if len(word) == 1 and word.isalpha()
        else f"({re.escape(word)})"
        for word, *_ in spellings
    ]
    edges = r"(?<![^\W_])(?<!\w[-'.])(?:{})(?![^\W_]|[-'.]\w|,\d)"
    pattern = re.compile(edges.format("|".join(groups)), re.IGNORECASE)
    return pattern, [(option, is_text) for _, option, is_text in spellings]


def _opposite(option: str | None, options: tuple[str, ...]) -> str | None:
    """The option that "not `option`" means, which is known only for true and false."""
    if option is None or {o.casefold() for o in options} != {"true", "false"}:
        return None
    return options[1 - options.index(option)]


def _echoes(text: str, m: _Mention, prompt: str) -> bool:
    """Whether the words around an option's label are copied from the prompt."""
    before = text[max(0, m.span[0] - 40) : m.span[0]].rpartition("\n")[2]
    words = before + text[m.span[0] : m.end + 40].partition("\n")[0]
    return len(words) >= 30 and words.strip() in prompt
