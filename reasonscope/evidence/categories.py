"""Each arm's change of score within each category of a task's items."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from reasonscope.evidence import stats
from reasonscope.evidence.answers import Answers
from reasonscope.evidence.ranking import BASELINE, Entrant, corrected, figures
from reasonscope.evidence.stats import Array
from reasonscope.evidence.stored import Row

MOST_VALUES = 100  # of a column; the rarer ones are taken together


def by_category(arms: Mapping[Entrant, Answers], cells: Mapping[str, Sequence[str]]) -> list[Row]:
    """Returns the rows of `categories` for a task's arms, `BASELINE` among them.

    `cells` gives each item's value, by column.
    """
    asked = arms[BASELINE].asked
    groups, scores = asked.groups[~asked.swapped], {each: _scores(arms[each]) for each in arms}
    baseline, rows = scores.pop(BASELINE), []
    for position, (column, value, members) in enumerate(members_of(cells)):
        about = {"by_column": column, "category": value, "position": position}
        for entrant, score in scores.items():
            if (both := members & ~np.isnan(score - baseline)).any():
                change = _change(baseline[both], score[both], groups[both])
                rows.append(about | entrant._asdict() | change)
    return corrected(rows)


def _scores(arm: Answers) -> Array:
    """[item]: the score with the options as listed, or NaN without one."""
    listed, scores = arm[~arm.swapped], np.full(arm.asked.items, np.nan)
    scores[arm.asked.item[listed.rows]] = listed.score
    return scores


def members_of(cells: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, str | None, Array]]:
    """Yields each column's commonest values and then the rest, with whether each item has it."""
    for column, values in cells.items():
        counts = Counter(values)
        kept = sorted(counts, key=lambda value: (-counts[value], value))[:MOST_VALUES]
        index = {value: n for n, value in enumerate(kept)}
        codes = np.array([index.get(value, len(kept)) for value in values])
        for code, value in enumerate([*kept, None]):
            yield column, value, codes == code


def _change(old: Array, new: Array, groups: Array) -> Row:
    change = stats.difference(new, old, groups, stats.SHARE)
    # Student's t is too sure of a few groups that all move one way, which a coin does this often.
    by_chance = min(1.0, 2.0 ** (1 - len(np.unique(groups[new != old]))))
    row = {"items": len(old), "baseline": float(old.mean()), "score": float(new.mean())}
    return row | figures("change", change) | {"p": max(float(change.p()), by_chance)}
