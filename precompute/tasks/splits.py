"""Give every item a split, so that nothing which is fitted or tuned on is also tested."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from reasonscope.errors import UserError
from reasonscope.precompute.tasks.task import SPLITS, Conversation, Seen, Split

TEST_SHARE, DEV_SHARE = 0.3, 0.2
MAX_DEV_GROUPS = 500


@dataclass(frozen=True, slots=True)
class Unit:
    """What splitting needs to know of an item."""

    group: str
    content: str  # the same for the same question
    stratum: str  # the gold option, whose shares each split keeps
    split: Split | None  # as the table states it


def mark(cells: Iterable[str], history: Conversation, texts: Iterable[str] = ()) -> str:
    """A hash that is the same in any task or contrast whose prompt shows these cells."""
    asked = json.dumps([sorted(filter(None, cells)), history, sorted(texts)])
    return hashlib.sha256(asked.encode()).hexdigest()[:16]


def assign_splits(
    units: Sequence[Unit], seed: int, needs_train: bool, source: str, needs_dev: bool = True
) -> tuple[dict[Split, list[int]], str]:
    """Each split's units, as indices in a seeded order, and a sentence on how they were chosen."""
    stated = {
        split: _shuffled_groups(units, [n for n, u in enumerate(units) if u.split == split], seed)
        for split in SPLITS
    }
    train, dev, test = stated.values()
    if train and (dev or test):
        note = "Splits are the source's own"
        if not test:
            dev, test, note = [], dev, note + "; its dev rows serve as test"
        if needs_dev and not dev:
            count = min(max(1, round(DEV_SHARE * len(train))), MAX_DEV_GROUPS)
            dev, train, note = train[:count], train[count:], note + "; dev is held out of train"
    elif dev and test and not needs_train:
        note = "Splits are the source's own"
    elif dev and test:
        count = max(1, len(dev) // 3) if needs_dev else 0
        dev, train = dev[:count], dev[count:]
        note = "Test is the source's own; it has no training rows, so train is held out of dev"
    else:
        groups = _shuffled_groups(units, range(len(units)), seed)
        n_dev = max(1, round(DEV_SHARE * len(groups)))
        n_test = max(1, round(TEST_SHARE * len(groups))) if needs_train else len(groups)
        dev, test, train = groups[:n_dev], groups[n_dev:][:n_test], groups[n_dev + n_test :]
        if not needs_dev:
            dev, test = [], test + dev
        why = "The source has only one split" if units[0].split else "The source states no splits"
        how = (
            "it was divided at random into disjoint parts" if dev or train else "all of it is test"
        )
        note = f"{why}, so {how}"

    order: dict[Split, list[int]] = {}
    seen_groups: set[str] = set()
    seen_content: set[str] = set()
    for split, groups in zip(reversed(SPLITS), (test, dev, train), strict=True):
        # Every group's first item comes before any second one, so a short run spans many groups.
        ranked = sorted((k, g, n) for g, group in enumerate(groups) for k, n in enumerate(group))
        order[split] = [
            n
            for *_, n in ranked
            if units[n].group not in seen_groups and units[n].content not in seen_content
        ]
        seen_groups.update(units[n].group for n in order[split])
        seen_content.update(units[n].content for n in order[split])
        if not order[split] and {"train": needs_train, "dev": needs_dev, "test": True}[split]:
            raise UserError(
                f"{source} has too few different items or groups to fill the {split} split; "
                "add rows, or group them more finely"
            )
    if dropped := len(units) - sum(map(len, order.values())):
        note += f"; left out for repeating a later split's question or group: {dropped:,}"
    return order, note + "."


def leave_out_seen(
    units: Sequence[Unit],
    marks: Sequence[tuple[str, str]],
    order: dict[Split, list[int]],
    seen: Seen,
    source: str,
) -> str:
    """Take out of `order` each group that a vector met in an earlier split of another task.

    `marks` has each unit's. Returns a sentence for the note on the splits, or nothing if no group
    was taken out.
    """
    met, dropped = set[str](), 0
    for earlier, split in pairwise(SPLITS):
        known = seen.get(earlier, frozenset())
        met |= {u.group for u, own in zip(units, marks, strict=True) if not known.isdisjoint(own)}
        kept = [n for n in order[split] if units[n].group not in met]
        if order[split] and not kept:
            raise UserError(
                f"A vector was made from every {split} item of {source}; judge it on other rows"
            )
        dropped, order[split] = dropped + len(order[split]) - len(kept), kept
    return f" Left out because a vector was made from them: {dropped:,}." if dropped else ""


def _shuffled_groups(units: Sequence[Unit], indices: Sequence[int], seed: int) -> list[list[int]]:
    """Groups in an order that ignores the rows' own and spreads each stratum evenly."""

    def draw(text: str) -> bytes:
        return hashlib.sha256(f"{seed}/{text}".encode(errors="replace")).digest()

    groups = defaultdict(list)
    for n in sorted(indices, key=lambda n: draw(units[n].content)):
        groups[units[n].group].append(n)
    strata = defaultdict(list)
    for group in groups.values():
        strata[units[group[0]].stratum].append((draw(units[group[0]].group), group))
    spread = (
        ((rank + 0.5) / len(stratum), key, group)
        for stratum in strata.values()
        for rank, (key, group) in enumerate(sorted(stratum))
    )
    return [group for *_, group in sorted(spread)]
