"""Means of patching effects over items, with reasoning and preferences told apart.

Where B is usually right, a head that only favours B raises the right option's lead on average, and
a head that reasons seems to favour B. So both are fitted at once, by least squares on every
option's logit. Where the right answers are balanced, that gives the plain means.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from reasonscope.evidence import stats
from reasonscope.precompute.tasks.task import Item

RECURS = 0.2  # This share of a task's items must have a label, place or text for it to count.
FOR_LENGTH = 20  # With fewer patched items, a term for length makes the others too uncertain.
Preferences = Mapping[str, Mapping[str, int]]  # by name and item: an index of `Item.options`


class Mean(NamedTuple):
    """The mean effect of every cell on one question: the right option, or a preference."""

    estimate: stats.Estimate  # [cell]
    items: int
    separated: bool  # False if the items confound the questions, which makes it a plain mean


def _names(item: Item) -> Iterator[tuple[str, int]]:
    """The name of each preference that an item has, with the index of its option."""
    places = [place + 1 for place in item.places]
    for kind, values in (("label", item.options), ("place", places), ("text", item.texts)):
        for option, value in enumerate(values):
            yield f"{kind} {value}", option
    lengths = [len(text) for text in item.texts or item.options]
    if lengths.count(max(lengths)) == 1:
        yield "length longest", lengths.index(max(lengths))


def _kind(preference: str) -> str:
    return preference.split()[0]


def preferences(items: Sequence[Item], patched: Sequence[Item]) -> Preferences:
    """What recurs among the options of `items`, and each patched item's option for it.

    They are named like "label B", "place 1", "text Yes" and "length longest". One that only
    restates earlier kinds, as the first place does where A is always first, is left out.
    """
    counts = Counter(name for item in items for name in dict(_names(item)))
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for item in patched:
        for name, option in _names(item):
            if counts[name] >= max(2, RECURS * len(items)):
                found[name][item.id] = option
    rows = [(item.id, option) for item in patched for option in range(len(item.options))]
    _, centred = _design(rows, list(found.values()))
    columns, kept = dict(zip(found, centred.T, strict=True)), list[str]()
    for kind in ("label", "place", "text", *["length"] * (len(patched) >= FOR_LENGTH)):
        earlier = [columns[name] for name in kept]
        rank = np.linalg.matrix_rank(earlier) if earlier else 0
        for name in sorted(found):
            if _kind(name) == kind and np.linalg.matrix_rank([*earlier, columns[name]]) > rank:
                kept.append(name)
    return {name: found[name] for name in kept}


def _design(
    rows: Sequence[tuple[str, int]], questions: Sequence[Mapping[str, int]]
) -> tuple[stats.Array, stats.Array]:
    """Whether each question picks each row's option, [row, question], plain and item-centred."""
    picked = np.array(
        [[each.get(item) == option for each in questions] for item, option in rows], dtype=bool
    )
    by_item = pd.DataFrame(picked, dtype=float).groupby(np.array([item for item, _ in rows]))
    return picked, picked - by_item.transform("mean").to_numpy()


def means(
    leads: pd.DataFrame, items: Mapping[str, Item], preferred: Preferences
) -> dict[str | None, Mean]:
    """Each cell's mean effect on the right option's lead, under None, and on each preference.

    `leads` has a row for each item id and option, and a column for each cell that was patched.
    """
    rows, ids = leads.index.tolist(), leads.index.get_level_values(0)
    present = {name: each for name, each in preferred.items() if ids.isin(list(each)).any()}
    right = {id: items[id].options.index(items[id].gold) for id in ids.unique()}
    picked, design = _design(rows, [right, *present.values()])
    groups, values = np.array([items[id].group for id in ids]), leads.to_numpy(float)
    # An option's lead over the mean of the others is this multiple of its lead over that of all.
    scale = np.array([[len(items[id].options) / (len(items[id].options) - 1)] for id in ids])

    # A question's figure is the mean lead that the terms of its own kind give its option.
    kinds = np.array(["right", *map(_kind, present)])
    contrasts = picked.T @ (design * scale) / picked.sum(0)[:, None] * (kinds[:, None] == kinds)
    fitted, separated = _fit(design, values / scale, contrasts, groups)
    return {
        name: Mean(
            fitted[n] if separated[n] else stats.mean(values[own], groups[own]),
            int(own.sum()),
            bool(separated[n]),
        )
        for n, (name, own) in enumerate(zip([None, *present], picked.T, strict=True))
    }


def _fit(
    design: stats.Array, values: stats.Array, contrasts: stats.Array, groups: stats.Array
) -> tuple[stats.Estimate, stats.Array]:
    """Least-squares contrasts [question, cell], with errors from leaving out each group in turn.

    Also whether each question is still determined, whichever group is left out.
    """
    gram, moments = design.T @ design, design.T @ values
    solver = contrasts @ np.linalg.pinv(gram, 1e-9, hermitian=True)
    value, determined = solver @ moments, np.full(len(contrasts), True)
    squares, shares = np.zeros_like(value), []
    for rows in pd.Series(groups).groupby(groups).indices.values():
        own = design[rows]
        rest = gram - own.T @ own
        without = contrasts @ np.linalg.pinv(rest, 1e-9, hermitian=True)
        determined &= np.isclose(without @ rest, contrasts, atol=1e-6).all(1)
        squares += np.square(without @ (moments - own.T @ values[rows]) - value)
        shares.append(np.square(solver @ own.T).sum(1))
    # A rare right answer's few groups hold much of the variance, so they set the degrees of
    # freedom (Satterthwaite). One more is spent on the other question.
    effective = np.sum(shares, 0) ** 2 / np.square(shares).sum(0)
    n = np.broadcast_to(np.maximum(effective.round() - 1, 2).astype(int)[:, None], value.shape)
    return stats.Estimate(value, np.sqrt(squares * (1 - 1 / len(shares))), n), determined
