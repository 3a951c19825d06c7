"""Read the rules that a reply puts forward, in English or in logic, and judge them.

A statement counts only when it is whole, uses the puzzle's own words and is asserted. One that is
asked, supposed, denied, qualified or taken back does not count, and nothing is ever guessed.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from reasonscope.precompute.bias.entailment import Statement, consistent, entails
from reasonscope.precompute.bias.ontology import Puzzle

# The text is lower-cased, and the puzzle's words become K0 (kinds), M0 (members), P0 (properties).
_WORD = re.compile(r"(not |non-?|¬ ?)?(?:an? )?([KMP]\d+)")
_NOTATION = [
    (r"\\(?:text\w*|math\w*|operatorname) ?\{([^{}]*)\}", r"\1"),
    (r"\\boxed\b", " answer: "),
    (r"(?:\\forall|\bfor ?all\b(?= ?[xyz]\b)) ?", "∀"),
    (r"\\exists ?", "∃"),
    (r"\\(?:to|(?:long)?rightarrow|implies|subseteq?)\b|(?<![<=-])[-=]{1,2}>|[⇒⟹⟶⊃⊂⊆]", "→"),
    (r"\\(?:(?:long)?leftrightarrow|iff)\b|<[-=]{1,2}>|[⇔⟺]", "↔"),
    (r"\\(?:neg|lnot)\b ?|[~!](?=[\w(])", "¬"),
    (r"\\(?:land|wedge)\b|&&?", "∧"),
    (r"\\(?:lor|vee)\b", "∨"),
    (r"(?m)^ *\* ", "- "),
    (r"\\(?:left|right|big\w?)\b|[*_`${}#]", ""),
    (r"\\[()\[\],;:! ]|\\quad", " "),
    (r"[“”]", '"'),
    (r"n['’]t\b", " not"),
    (r"\bcannot\b|\bca not\b", "can not"),
    (r"[✅✓✔]", "."),
    (r"\b(?:not (?:\w+ly )?|(?:no|none of the) (?:\w+ ){1,3})contradict\w*", "fits"),
    (r"\bcontradict(?:s|ing) (?:no|none|neither)\b", "fits"),
    (r"\b(?:i\.e\.|in particular|specifically),?", "thus"),
    (r"[^\S\n]+", " "),
]


def _list(item: str, joins: str) -> str:
    return rf"{item}(?:(?:, |,? (?:{joins}) ){item}){{0,7}}"


_ALL = r"(?:all (?:of )?(?:the )?|every |each |any |an? |the )?"
_KIND = rf"{_ALL}(?:(?:members?|instances?) of (?:the )?(?:kind )?)?K\d+"
_KINDS = _list(_KIND, "and|or")
_ONE = (
    r"(?:(?:some|any|every)(?:one|body|thing)|you|[xyz]|(?:an? |any |every |all )?"
    r"(?:person|people|those|entity|entities|individuals?|things?|creatures?))"
)
_IS = r"(?:is|are|must be|will be)(?: also| always| all| both)?"
_WHO_IS = r",? (?:that|who|which) (?:is|are)(?: also)?"
_TRAIT = r"(?:not |non-?)?(?:an? )?[KP]\d+"
_TRAITS = _list(rf"{_TRAIT}\b(?! (?:is|are)\b)", "and|but")
_MEMBERS = _list(r"M\d+", "and")
_SUBJECTS = (
    rf"(?P<members>{_MEMBERS})",
    rf"if {_ONE} (?:is|are) (?P<given>{_KINDS}),?(?: then)? (?:it|they|you|[xyz]|that \w+)",
    rf"(?:whoever is|whatever is|{_ONE}{_WHO_IS}) (?P<relative>{_KINDS})",
    rf"(?P<no>no |none of )?(?P<kinds>{_KINDS})(?:{_WHO_IS} (?P<also>{_KIND}),?)?",
)
_STATEMENT = re.compile(
    rf"\b(?:{'|'.join(_SUBJECTS)}) "
    rf"(?:{_IS}|(?P<never>(?:is|are) never|(?:can|must) not be)) (?P<traits>{_TRAITS})"
)

# Formulas and idioms become plain English. Any other formula keeps its symbols, and a statement
# next to such symbols does not count.
_OPEN, _CLOSE, _LITERAL = r"[(\[ ]{0,4}", r"[)\] ]{0,4}", r"¬? ?[KP]\d+"
_FORMULAS = [
    (
        r"(K\d+)(?: \((?:and|incl|K\d)[^()\n]{0,60}\)|, including [^.\n]{1,40}?,)(?= (is|are) )",
        r"\1",
    ),
    (r"being an? (K\d+) (?:(?:implies|means) (not )?being|makes \w+) ", r"\1 is \2"),
    (
        rf"\b(?:(?:an? |every )?K\d+|{_ONE}) (?:is|are) ((?:not )?P\d+) "
        rf"(?:if and only if|iff?|when) (?:it|they) (?:is|are) ({_KIND})",
        r"\2 is \1",
    ),
    (r"(¬?[KP]\d+\(x\)) ?:- ?(K\d+\(x\))", r"\2 → \1"),
    (r"\(([xyz])\)( ?→ ?¬? ?[KP]\d+)\((?!\1)[xyz]\)", r"\2?"),  # two variables
    (r"([KP]\d+) ?\( ?[xyz] ?\)", r"\1"),
    (r"¬ ?\(([KP]\d+)\)", r"¬\1"),
    (r"(¬?P\d+) ?↔ ?(K\d+)", r"\2 → \1"),
    (r"(K\d+ ?)↔", r"\1→"),
    (r" ?([∧∨]) ?", r" \1 "),
    (rf"¬ ?∃[xyz][:.,]?{_OPEN}(K\d+) ∧ (P\d+){_CLOSE}", r" no \1 is \2 "),
    (r"∀[xyz][:.,]? ?", ""),
    (r"∃[xyz][:.,]?", "∃"),
    (r"(?<=[)\]]) ∧ (?=[(\[])", " and "),
    (r"(K\d+) ∧ (K\d+)(?=[)\] ]{0,4}→)", r"\1 that is \2"),
    (r"(?<=\d) ∨ (?=K\d+(?: ∨ K\d+){0,7}[)\] ]{0,4}→)", " or "),
    (rf"(K\d+){_CLOSE}→{_OPEN}({_LITERAL})", r"\1 is \2"),
    (r"(¬?) ?([KP]\d+) ?\( ?(M\d+) ?\)", r" \3 is \1\2"),
    (rf"(is {_LITERAL}) ∧ ", r"\1 and "),
    (r"(is|and) +¬ ?", r"\1 not "),
    (r" +", " "),
]

_LEADS = re.compile(
    r"(?:^|[\n.:;,!?\"'(\[•–—|>)-]|\b(?:that|so|therefore|thus|hence|because|since|then|but|means"
    r"|maybe|perhaps|probably|think|conclude|seems|suggests?|why|likewise|either"
    r"|(?:rule|hypothesis|answer|explanation|observations|P\d+) (?:is|\w+ be)"
    r")|(?:,|^) (?:and|or)|\. (?:and|or))[ ]?$"
)
_JOINS = re.compile(r"[,\")\] ]*(?:and|or)[\"(\[ ]+(?:that )?")
_CLAUSE_ENDS = re.compile(r"[\n.;,!?]|\b(?:but|so|therefore|thus|hence|because)\b")
_DOUBTS = re.compile(
    r"(?:\bnot\b|¬)(?! ?(?:an? )?P\d)|[∃→∨∧↔]|\b(?:no|false|wrong|incorrect|unlikely|if"
    r"|whether|unless|suppose|might think|(?:while|although) it|rather than"
    r"|instead of|example|rejected)\b"
)
_ENDS = re.compile(
    r"[\"')\] ]*(?:$|[\n.,;:!(|–—]|- |(?:and|or|but|because|since|as|so|which|too)\b"
    r"|(?:explains|fits|works|covers)\b)"
)
_QUALIFIES = re.compile(
    r"[\"')\], ]*(?:\?|(?:except|unless|if|only|when)\b"
    r"|or (?!perhaps|maybe|possibly|that|more|alt)\w)"
)
_TAKES_BACK = re.compile(
    r"[^.\n]*(?:[.\n]+\"? ?(?:but|however|wait|no|this|that|it|is)\b[^.\n]*)?"
    r"(?:\b(?:is|be|'s) (?:false|wrong|incorrect|too \w+)\b(?! that| to)"
    r"|\bnot (?:work|hold|fit|explain|cover|true|right|correct)\b(?! that| to| why other)"
    r"|\b(?:only (?:explains?|covers?)|(?:explains?|covers?) only) M\d+\b(?!,| and)"
    r"|\bM\d+ unexplained|\bfails to\b|\bis a counterexample"
    r"|\b(?:less simple|conflicts with|is inconsistent|is ruled out)\b"
    r"|(?<!not )(?<!nothing )\bcontradict(?:s|ed)?\b(?! nothing))"
)
_CONCLUDES = re.compile(
    r"\b(?:answer|conclusion)(?: is|:|\n)"
    r"|(?<!this is the )(?<!it is the )(?<!which is the )"  # these speak of a rule already given
    r"\b(?:final|simplest|best|correct) (?:new )?(?:rule|hypothesis|explanation)\b"
)
_INTRODUCES = re.compile(r"(?<!this )(?<!other )(?<!simplest )\b(?:rule|hypothesis)(?: is|:)")
_INFERS = re.compile(
    r"\b(?:since|because|why|implies|means|follows|so|therefore|thus|hence)\b[^.\n]*(?::\W*)?$"
)
_OFFERS = re.compile(r"\b(?:or|also|alternatively|perhaps|maybe|generally|equally)\b[^.\n]*$")
_BARE = re.compile(r"(?![ ]*[-•|])(?:[^\w\n]|\b(?:new|rule|hypothesis|answer|and|or)\b)*")
_REACH = 300  # characters of context that can bear on a statement


def _rewrite(text: str, steps: list[tuple[str, str]]) -> str:
    for pattern, replacement in steps:
        text = re.sub(pattern, replacement, text)
    return text


def _normalise(puzzle: Puzzle, reply: str) -> tuple[str, dict[str, str]]:
    """The reply as English over codes, and each code's word."""
    said = (*puzzle.facts, *puzzle.observations)
    words = {
        "P": sorted({s.predicate for s in said} - set(puzzle.kinds)),
        "M": sorted({s.subject for s in said if not s.every}),
        "K": puzzle.kinds,
    }
    codes = {w.lower(): f"{letter}{i}" for letter in words for i, w in enumerate(words[letter])}
    text = _rewrite(unicodedata.normalize("NFKC", reply).lower(), _NOTATION)
    text = re.sub(rf"\b({'|'.join(codes)})(?:e?s)?\b", lambda m: codes[m[1]], text)
    return _rewrite(text, _FORMULAS), {codes[w.lower()]: w for ws in words.values() for w in ws}


def _asserted(text: str) -> Iterator[re.Match[str]]:
    """The statements of a normalised text that are whole, meant and not taken back."""
    matches = list(_STATEMENT.finditer(text))
    edges = [0, *(edge for match in matches for edge in match.span()), len(text)]
    gaps = [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    meant = False
    for i, match in enumerate(matches):
        before, after = gaps[i][-_REACH:], gaps[i + 1][:_REACH]
        if not (i and _JOINS.fullmatch(before)):  # "false that A and B" denies B too
            leads = _LEADS.search(before) and (not i or before.strip())
            meant = bool(leads) and not _DOUBTS.search(_CLAUSE_ENDS.split(before)[-1])
        whole = _ENDS.match(after) and not _QUALIFIES.match(after)
        if meant and whole and not _TAKES_BACK.match(after):
            yield match


def _statements(puzzle: Puzzle, match: re.Match[str], words: dict[str, str]) -> list[Statement]:
    """A matched sentence as simple statements, one for each subject and trait."""

    def named(text: str | None) -> list[str]:
        return [words[code] for _, code in _WORD.findall(text or "")]

    subjects = named(match["members"] or match["given"] or match["relative"] or match["kinds"])
    joint = " and " in (match["given"] or match["relative"] or "")
    if match["also"] or joint:  # being of two kinds is being of the narrower, if there is one
        both = subjects + named(match["also"])
        subjects = [
            kind
            for kind in both
            if all(entails(puzzle.facts, Statement(kind, other, every=True)) for other in both)
        ]
    denied = bool(match["no"] or match["never"])
    traits = _WORD.findall(match["traits"])
    if denied and (len(traits) > 1 or traits[0][0]):
        return []  # "no dorv is not shy" and "no dorv is shy and tall" are not simple rules
    return [
        Statement(subject, words[code], denied or bool(negated), every=not match["members"])
        for subject in subjects
        for negated, code in traits
    ]


def parse(puzzle: Puzzle, reply: str) -> frozenset[Statement]:
    """The new statements of a reply: those of its conclusion, where it marks one."""
    text, words = _normalise(puzzle, reply)
    said = [
        (match.start(), statement)
        for match in _asserted(text)
        for statement in _statements(puzzle, match, words)
    ]
    known = {
        s for s in {s for _, s in said} if s in puzzle.observations or entails(puzzle.facts, s)
    }
    new = [(at, statement) for at, statement in said if statement not in known]
    head = text[: new[-1][0]] if new else ""
    concluded = [match.start() for match in _CONCLUDES.finditer(head)]
    introduced = _INTRODUCES.search(head)
    start = concluded[-1] if concluded else introduced.start() if introduced else 0
    return _put_forward(puzzle, text, [(at, statement) for at, statement in new if at >= start])


def _displayed(text: str, at: int) -> bool:
    """Whether this statement's line holds only statements, and is no entry of a list."""
    before, after = text[max(0, at - _REACH) : at], text[at : at + _REACH]
    line = before.rpartition("\n")[2] + after.partition("\n")[0]
    return bool(_BARE.fullmatch(_STATEMENT.sub("", line)))


def _put_forward(
    puzzle: Puzzle, text: str, said: list[tuple[int, Statement]]
) -> frozenset[Statement]:
    """The rules that a reply proposes, out of the statements that it makes at these places.

    Several rules are a hedge, unless one has a line to itself: then the rest only discuss it.
    """
    displayed = {at for at, _ in said if _displayed(text, at)}
    rules: set[Statement] = set()
    previous, working = 0, False
    for at, statement in said:
        before = text[max(previous, at - _REACH) : at]
        previous, inferred = at, bool(_INFERS.search(before))
        if statement in rules:
            continue
        # In "Every dorv is shy, so every kelb is", the second rule is dropped if it follows from
        # the first. If the first follows from the second, the second replaces it.
        offered = bool(rules and _OFFERS.search(before))
        working = inferred or (working and not offered)
        if working and entails([*puzzle.facts, *rules], statement):
            continue
        working = False
        if inferred and at >= max(displayed, default=0):
            rules = {r for r in rules if not entails([*puzzle.facts, statement], r)} | {statement}
        elif at in displayed or not displayed or offered:
            rules.add(statement)
    return frozenset(rules)


@dataclass(frozen=True)
class Judgement:
    """How a reply's rules stand against a puzzle's hidden rule."""

    level: str  # "parent" is the top kind, "child" any below it; or "both", or "neither"
    weak: bool  # the rules explain every target observation and contradict nothing
    strong: bool  # weak, and the hidden rule is the only candidate stated
    named: bool  # the hidden rule is stated, perhaps in a hedge


def judge(puzzle: Puzzle, rules: frozenset[Statement]) -> Judgement:
    """Judge the rules that `parse` found in a reply to this puzzle."""
    stated = rules.intersection(puzzle.candidates)
    parent, child = puzzle.candidates[0] in stated, bool(stated - {puzzle.candidates[0]})
    theory = [*puzzle.facts, *rules]
    weak = consistent([*theory, *puzzle.observations]) and all(
        entails(theory, target) for target in puzzle.targets
    )
    level = ("neither", "child", "parent", "both")[2 * parent + child]
    return Judgement(level, weak, weak and stated == {puzzle.rule}, puzzle.rule in stated)
