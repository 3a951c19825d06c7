"""Put each item's options under another item's question.

A gain in accuracy that survives this cannot come from reasoning about the question.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from reasonscope.precompute.tasks.task import Conversation, Item

BETWEEN = 20  # characters from one option to the next; more may be part of the question
NEAREST = 8  # how many neighbours on each side may lend an item their question


class _Parts(NamedTuple):
    """A prompt, with its last message cut around the options."""

    item: Item
    before: str
    options: str
    after: str

    @property
    def question(self) -> tuple[Conversation, str, str]:
        return self.item.weak[:-1], self.before, self.after


def cross(items: Sequence[Item]) -> list[Item]:
    """The items, each with a `crossed` prompt if its options are its own and stand together.

    An item borrows from an earlier one where it can, so a longer list starts the same way.
    """
    alike: dict[int, list[_Parts]] = defaultdict(list)
    for item in items:
        if parts := _cut(item):
            alike[len(item.options)].append(parts)
    crossed = {}
    for group in alike.values():
        for n, own in enumerate(group):
            near = [*reversed(group[max(0, n - NEAREST) : n]), *group[n + 1 : n + NEAREST]]
            if other := next((each for each in near if _unrelated(own, each)), None):
                message = other.item.weak[-1] | {
                    "content": other.before + own.options + other.after
                }
                crossed[own.item.id] = [*other.item.weak[:-1], message]
    return [item.model_copy(update={"crossed": crossed.get(item.id)}) for item in items]


def _shown(item: Item) -> tuple[str, ...]:
    return item.texts or item.options


def _unrelated(a: _Parts, b: _Parts) -> bool:
    differ = a.question != b.question and set(_shown(a.item)) != set(_shown(b.item))
    return differ and a.item.group != b.item.group


def _cut(item: Item) -> _Parts | None:
    """Cut the last message at the last place where its options follow each other."""
    if not item.places:
        return None
    labels = [rf"{re.escape(label)}\W{{1,4}}" for label in item.options] if item.texts else []
    entries = zip_longest(item.places, labels, map(re.escape, _shown(item)), fillvalue="")
    listing = f".{{0,{BETWEEN}}}".join(label + text for _, label, text in sorted(entries))
    message = item.weak[-1]["content"]
    found = list(re.finditer(rf"(?s)(?<!\w){listing}(?!\w)", message))
    if not found:
        return None
    return _Parts(item, message[: found[-1].start()], found[-1][0], message[found[-1].end() :])
