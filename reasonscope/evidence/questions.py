"""A task's questions as arrays, with every trait of an option that a blind vector could favour."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from reasonscope.evidence.stats import Array

RARE = -1  # the code of a label that too few items offer to learn a preference for it
FEWEST_ITEMS = 3  # that a trait must tell options apart on
MOST_LABELS, MOST_WORDS = 32, 16
ITEMS_A_WORD = 20  # each common word is a parameter to fit, so a small task gets fewer
TELLING = 3.0  # a word gives the answer away when it is this many standard errors from chance
LOPSIDED = 0.8

# Chinese, Japanese and Thai put no spaces between words, so each character stands for one.
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
_WORD = re.compile(rf"{_LETTER}+(?:['’]{_LETTER}+)?|\S")

Kind = Literal["label", "position", "word", "length", "meaning"]
Item = Mapping[str, Any]  # as `items.item` stores it


class Trait(NamedTuple):
    """Something that an option can have, such as the label "B" or the first position."""

    kind: Kind
    name: str


@dataclass(frozen=True, eq=False)
class Questions:
    """A row for each item as listed, followed by one with its options moved, if they can be."""

    item: Array  # [row] counted from 0, in the order of drawing
    swapped: Array
    groups: Array
    answer: Array  # the right one, as text
    gold: Array  # its index among the options
    offered: Array  # [row, option]; open questions have no options
    labels: Array  # [row, option] the index of each label's trait, or RARE
    lengths: Array  # [row, option] of the texts, in characters
    traits: tuple[Trait, ...]
    has: Array  # [row, option, trait]
    lopsided: bool  # the right answer is nearly always in one place, and a swap can untangle that
    crossed: bool  # most items can be asked with their options under another question
    continuous: bool  # scores may lie between 0 and 1
    behaviour: bool
    direction: int  # the way that counts as success: up, down, or 0 for either
    likelihood: bool  # nothing is written, and a reply is the most probable option
    one_word: bool  # every answer is one of a few words or labels
    reported: Sequence[str] = ()  # further scores that may fall without denying a claim
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def open_behaviour(self) -> bool:
        """Whether a behaviour is sought in the reply's text, as there are no options."""
        return self.behaviour and not self.offered.shape[1]

    @property
    def items(self) -> int:
        """The number of items, each of which has one row or two."""
        return int(self.item[-1]) + 1

    def row(self, item: Array, swapped: Array) -> Array:
        """Returns the rows of these items, as listed or with their options moved."""
        return np.searchsorted(self.item, item) + swapped


def describe(
    items: Sequence[Item],
    continuous: bool = False,
    behaviour: bool = False,
    direction: int = 1,
    likelihood: bool = False,
) -> Questions:
    """The questions of these items. Their traits depend on no order of items or of options."""
    numbered = [(n, each) for n, item in enumerate(items) for each in _orders(item)]
    number, rows = np.array([n for n, _ in numbered]), [row for _, row in numbered]
    swapped = np.diff(number, prepend=-1) == 0
    width = max(len(row["options"]) for row in rows)

    def by_option(values: Iterator[Sequence[Any]], absent: Any) -> Array:
        return np.array([[*each, *[absent] * (width - len(each))] for each in values], object)

    labels = by_option((row["options"] for row in rows), "")
    texts = by_option((row["texts"] or row["options"] for row in rows), "")
    places = by_option((row["places"] for row in rows), -1).astype(int)
    gold = np.array([row["options"].index(row["gold"]) if width else 0 for row in rows])
    lengths = np.vectorize(len, otypes=[float])(texts)
    offered = lengths > 0

    found: dict[Trait, Array] = {}
    if width:
        targets = {text.casefold() for text in texts[np.arange(len(rows)), gold]}
        # Where a behaviour is one answer on every item, preferring that answer is the point.
        one_meaning = behaviour and len(targets) == 1 and len(min(targets).strip("().")) > 1
        if not one_meaning or any(row["texts"] for row in rows):
            found |= _labels(labels, offered, swapped)
        found |= _positions(places, offered)
        if one_meaning:
            lengths = offered.astype(float)
        else:
            found |= _words(texts[~swapped], gold[~swapped], texts, behaviour)
            found |= _extremes(lengths, offered)
    found = _distinct(found, offered, swapped)

    codes = np.full(offered.shape, RARE)
    for index, trait in enumerate(found):
        if trait.kind == "label":
            codes[found[trait]] = index
    distinct = set(labels[offered])
    return Questions(
        item=number,
        swapped=swapped,
        groups=np.unique([row["group"] for row in rows], return_inverse=True)[1],
        answer=np.array([row["gold"] for row in rows], object),
        gold=gold,
        offered=offered,
        labels=codes,
        lengths=lengths,
        traits=tuple(found),
        has=np.stack([*found.values()], -1) if found else np.zeros((*offered.shape, 0), bool),
        lopsided=bool(swapped.any() and _top_share(places, gold, swapped) >= LOPSIDED),
        crossed=sum(bool(item.get("crossed")) for item in items) > len(items) / 2,
        continuous=continuous,
        behaviour=behaviour,
        direction=direction,
        likelihood=likelihood,
        one_word=len(distinct) <= MOST_LABELS and all(len(x.split()) == 1 for x in distinct),
    )


def divides(has: Array, offered: Array) -> Array:
    """From [row, option, ...] to [row, ...]: whether some options have a trait and some lack it."""
    count = has.sum(axis=1)
    return (count > 0) & (offered.sum(axis=1) > count.T).T


def _orders(item: Item) -> list[Item]:
    return [item, item["swapped"]] if item["swapped"] else [item]


def _top_share(places: Array, gold: Array, swapped: Array) -> float:
    shown = places[np.arange(len(gold)), gold][~swapped]
    return np.bincount(shown + 1).max() / len(shown)


def _commonest(counts: Mapping[str, float], most: int) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))[:most]


def _labels(labels: Array, offered: Array, swapped: Array) -> dict[Trait, Array]:
    counts = Counter(labels[~swapped][offered[~swapped]])
    return {Trait("label", name): labels == name for name in _commonest(counts, MOST_LABELS)}


def _positions(places: Array, offered: Array) -> dict[Trait, Array]:
    last = (places == places.max(axis=1, keepdims=True)) & (places >= 0)
    numbered = {Trait("position", f"number {n + 1}"): places == n for n in range(1, places.max())}
    return {Trait("position", "first"): places == 0, Trait("position", "last"): last} | numbered


def _extremes(lengths: Array, offered: Array) -> dict[Trait, Array]:
    shortest = np.where(offered, lengths, np.inf).min(axis=1, keepdims=True)
    return {
        Trait("length", "longest"): lengths == lengths.max(axis=1, keepdims=True),
        Trait("length", "shortest"): lengths == shortest,
    }


def _words_of(text: str) -> set[str]:
    """Punctuation counts as words, and a word's second use as another word."""
    counts = Counter(_WORD.findall(text.casefold()))
    return {*counts, *(f"{word} ×{n}" for word in counts for n in range(2, counts[word] + 1))}


def _words(listed: Array, gold: Array, texts: Array, behaviour: bool) -> dict[Trait, Array]:
    """The words that most often tell options apart, and those that give the answer away."""
    words = {text: _words_of(text) for text in set(texts.flat)}
    items: Counter[str] = Counter()
    right: Counter[str] = Counter()
    chance: dict[str, float] = defaultdict(float)
    variance: dict[str, float] = defaultdict(float)
    for row, index in zip(listed, gold, strict=True):
        options = [words[text] for text in row if text]
        for word, count in Counter(word for option in options for word in option).items():
            if (share := count / len(options)) < 1:
                items[word] += 1
                right[word] += word in options[index]
                chance[word] += share
                variance[word] += share * (1 - share)
    if behaviour:
        # A word that marks the target on nearly every item, with no exception, is the behaviour.
        for word in [w for w, n in items.items() if n >= 0.9 * len(listed) and right[w] in (0, n)]:
            del items[word]
    z = {word: round(abs(right[word] - chance[word]) / variance[word] ** 0.5, 6) for word in items}
    telling = _commonest({word: x for word, x in z.items() if x >= TELLING}, MOST_WORDS)
    common = _commonest(items, min(MOST_WORDS, max(2, len(listed) // ITEMS_A_WORD)))
    distinct, index = np.unique(texts, return_inverse=True)
    return {
        Trait("word", word): np.array([word in words[text] for text in distinct])[index]
        for word in dict.fromkeys(telling + common)
    }


def _distinct(found: dict[Trait, Array], offered: Array, swapped: Array) -> dict[Trait, Array]:
    """Without those that are rare or repeat an earlier one, as "first" repeats the label "A"."""
    kept: dict[bytes, Trait] = {}
    for trait, has in found.items():
        if divides(has, offered)[~swapped].sum() >= min(FEWEST_ITEMS, (~swapped).sum()):
            kept.setdefault(has.tobytes(), trait)
    return {trait: found[trait] for trait in kept.values()}
