"""How far a claim reaches, and how much of a trained vector's gain another vector has."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from reasonscope.evidence import claims
from reasonscope.evidence.answers import Answers
from reasonscope.evidence.categories import members_of
from reasonscope.evidence.claims import LEAST, SMALLEST, moved
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.stats import Comparison, Estimate
from reasonscope.evidence.stored import Row
from reasonscope.evidence.tables import figures
from reasonscope.vectors import Vector
from reasonscope.vectors.cosines import cosine_rows

LEVEL = 0.05  # two-sided, shared equally among the places of one claim
MOST_ITEMS = 256  # that a claim answers anew in one place
FEWEST_GROUPS = 10  # a place with fewer is not tested, and takes no share of the level

# The comment on the column `reach.status` explains each.
HOLDS, WEAKER, OPEN, ABSENT = "holds", "weaker", "not shown", "absent"
HARMS, BREAKS, REVERSES, MOVES = "harms", "breaks", "reverses", "moves"


@dataclass(frozen=True)
class Place:
    """Some items on which a claim is tried again, and what its vector did there."""

    kind: str  # test, category, harder, reworded or task
    on_task: str
    measures: Measures
    by_column: str | None = None
    category: str | None = None
    denied: bool = False  # a control of the vector's verdict on that task explains its gain there

    @property
    def testable(self) -> bool:
        """Whether it has enough groups of items for an interval to be trusted."""
        return len(np.unique(self.measures.before.groups)) >= FEWEST_GROUPS


def categories(whole: Place, cells: Mapping[str, Sequence[str]]) -> Iterator[Place]:
    """Yields a place for each category of the test items. `cells` gives their values by column."""
    before, after = whole.measures.before, whole.measures.after
    for column, value, members in members_of(cells):
        if (rows := members[before.asked.item[before.rows]]).any():
            measures = Measures(before[rows], after[rows])
            yield Place("category", whole.on_task, measures, column, value)


def describe(whole: Place, places: Sequence[Place]) -> list[Row]:
    """Returns a claim's rows of `reach`: first its `whole` test, then the other `places`."""
    claim, rows = whole.measures, []
    alpha = LEVEL / max(1, sum(place.testable for place in places))
    for position, place in enumerate([whole, *places]):
        measures = place.measures
        # A category that lacks the claim's measure has one right answer, which a bias could give.
        measure = claim.criterion if place.kind == "category" else measures.criterion
        main = getattr(measures, measure)
        alike = place.kind != "task" or not (claim.asked.behaviour or measures.asked.behaviour)
        half = abs(claim.main.change.value) / 2 if alike and measure == claim.criterion else 0
        row = {key: getattr(place, key) for key in ("kind", "on_task", "by_column", "category")}
        row |= {"position": position, "items": measures.items, "measure": measure}
        row |= _figures(main) | {f"score_{k}": x for k, x in _figures(measures.score).items()}
        if place is whole:
            rows.append(row | {"status": HOLDS})
            continue
        way = int(np.sign(claim.main.change.value)) if alike else 0
        worthwhile = max(SMALLEST, float(min(half, _room(main, way) / 2)))
        status = _status(place, main, way, worthwhile, alpha)
        rows.append(row | {"status": status, "worthwhile": worthwhile, "alpha": alpha})
    return rows


def _room(main: Comparison | None, way: int) -> float:
    """How far the measure could move in the claimed way, from where the unsteered model has it."""
    if main is None or not way:
        return 1.0
    return float(1 - main.before.value if way > 0 else main.before.value)


def _status(place: Place, main: Comparison | None, way: int, enough: float, alpha: float) -> str:
    """`way` is the sign of the claimed change, or 0 on a task that measures something else."""
    measures = place.measures
    if not place.testable:
        return OPEN
    # A cost may show in the score or in the main measure, so each has half of the level.
    falls = (moved(each.change, alpha / 2, LEAST) < 0 for each in (measures.score, main) if each)
    if not measures.asked.behaviour and any(falls):
        return HARMS
    # Replies that loop can leave a behaviour's rate, or a score at chance, as it was.
    if moved(measures.collapsed.change, alpha, claims.COLLAPSE) > 0:
        return BREAKS
    if main is None:
        return OPEN
    change = main.change
    clear = moved(change, alpha, LEAST)
    most = (way * change.value if way else abs(change.value)) + change.margin(alpha)
    if clear and not way:
        return MOVES
    if not way:  # A bias can cost score and leave the AUC alone, so both must stay put.
        score = measures.score.change
        most = max(most, abs(score.value) + score.margin(alpha))
    if clear and clear != way:
        return REVERSES if measures.asked.behaviour else ABSENT
    if not clear:
        return ABSENT if most < enough <= _room(main, way) else OPEN
    found = claims.examine(measures, alpha, claims.holds_together(measures))
    if place.denied or not found.stands or found.way != way:
        return OPEN
    return WEAKER if most < enough else HOLDS


def _figures(compared: Comparison | None) -> Row:
    return figures(compared) if compared and np.isfinite(compared.change.value) else {}


def share_of_gain(baseline: Answers, extracted: Answers, trained: Answers, claimed: bool) -> Row:
    """Returns two vectors' gains on the rows that both answered, and the share that the first has.

    There is no share unless the trained vector's gain is `claimed` by its verdict, and is clear on
    those rows too.
    """
    extracted, trained = extracted.shared_with(trained), trained.shared_with(extracted)
    own, full = Measures(baseline, extracted), Measures(baseline, trained)
    gain, whole = own.main.change, full.main.change
    row: Row = {"items": full.items, "measure": full.criterion}
    if not np.isfinite(gain.value + whole.value):
        return row
    row |= {"gain": float(gain.value), "trained_gain": float(whole.value)}
    if not (claimed and moved(whole, LEVEL, LEAST)):
        return row
    low, high = _ratio_interval(gain, whole, Measures(trained, extracted).main.change)
    return row | {"share": float(gain.value / whole.value), "share_low": low, "share_high": high}


def _ratio_interval(top: Estimate, bottom: Estimate, gap: Estimate) -> tuple[float, float]:
    """Fieller's 95% interval of top / bottom, where bottom is clearly not zero.

    It holds each ratio r at which top - r * bottom could be zero. The error of `gap`, which is
    top - bottom on the same rows, gives their covariance.
    """
    limit = top.se * bottom.se
    covariance = np.clip((top.se**2 + bottom.se**2 - gap.se**2) / 2, -limit, limit)
    t = bottom.margin(LEVEL) / bottom.se
    a = bottom.value**2 - (t * bottom.se) ** 2
    b = top.value * bottom.value - t**2 * covariance
    root = math.sqrt(max(0, b**2 - a * (top.value**2 - (t * top.se) ** 2)))
    return float((b - root) / a), float((b + root) / a)


def angle(extracted: Vector, strength: float, trained: Vector, trained_strength: float) -> Row:
    """Returns the cosine of what two vectors add at these strengths, with its band of chance.

    It is taken at their nearest layers; of several such, where the extracted one is longest.
    Vectors that act on different parts of a block have none.
    """
    ours, theirs = extracted.at(strength), trained.at(trained_strength)
    if not (ours and theirs) or (extracted.site, extracted.head) != (trained.site, trained.head):
        return {}
    layer, other = min(
        product(ours, theirs), key=lambda n: (abs(n[0] - n[1]), -np.linalg.norm(ours[n[0]]), n)
    )
    _, pair, *_ = cosine_rows([Vector({layer: ours[layer]}), Vector({layer: theirs[other]})])
    found = {"cosine": pair["cosine"], "chance": pair["chance"]}
    return found | {"layer": layer, "trained_layer": other}
