"""Where a vector at each strength, and each random direction, stands in gain and in bias.

Every figure is steered minus unsteered on test. A vector's are stored. A random direction's bias is
not, nor is its gain if it stopped early, so they are measured here by the rules of the verdict.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from reasonscope.evidence.answers import TEST, Replies
from reasonscope.evidence.questions import Trait
from reasonscope.evidence.rounds import CURVE_ITEMS
from reasonscope.evidence.side_effects import SideEffects
from reasonscope.evidence.stored import Figures, Row
from reasonscope.evidence.verdict import IMPROVES
from reasonscope.store import Results
from reasonscope.vectors import UNSTEERED

_OF_VERDICT = "WHERE task = ? AND arm = ?"
# Format 1 knows one kind of bias: the share of a label among the stated or the forced choices.
_LABEL_SHIFTS = f"""
WITH chosen AS (
    SELECT arm, strength, item_id, unnest([0, 1]) AS forced, unnest([
        options[stated_option + 1], options[list_position(logprobs, list_max(logprobs))]
    ]) AS label
    FROM replies JOIN readouts USING (reply_id) JOIN items USING (task, split, item_id)
    WHERE task = ? AND split = 'test' AND variant = 'weak'
), paired AS (
    SELECT a.arm, a.strength, forced, a.label AS steered, b.label AS plain,
        count(*) OVER (PARTITION BY a.arm, a.strength, forced) AS items
    FROM chosen a JOIN chosen b USING (item_id, forced)
    WHERE b.arm = '{UNSTEERED}' AND a.label IS NOT NULL AND b.label IS NOT NULL
)
SELECT arm, strength, max(shift) AS bias FROM (
    SELECT arm, strength, abs(sum(way) / any_value(items)) AS shift
    FROM (SELECT *, unnest([steered, plain]) AS label, unnest([1, -1]) AS way FROM paired)
    GROUP BY arm, strength, forced, label
) GROUP BY ALL"""


@dataclass(frozen=True)
class Point:
    """One arm at one strength."""

    task: str
    arm: str
    strength: float
    items: int
    gain: float | None  # the change of the verdict's main measure
    bias: float | None  # the size of the clearest move of a preference
    fluent: bool = True


# An open file never changes, and a page asks again on every click.
_measured: WeakKeyDictionary[Results, dict[tuple[str, str], list[Point]]] = WeakKeyDictionary()
_lessened: WeakKeyDictionary[Results, dict[tuple[str, str], bool]] = WeakKeyDictionary()


def has_bias(figures: Figures) -> bool:
    """Returns whether a verdict's task has options or recurring answers to favour."""
    row = figures.verdict
    # Open answers that are right or wrong can recur, but format 1, without `settled`, never asked.
    recur = not (row["open_behaviour"] or row["continuous"] or row["settled"] is None)
    return recur or "bias" in figures.side_effects or bool(figures.get("discrimination"))


def lessens_bias(results: Results, figures: Figures) -> bool:
    """Returns whether a claim's bias is a share that came nearer to that of the right answers."""
    row, shift = figures.verdict, figures.side_effects.get("bias", {})
    if row["verdict"] != IMPROVES or not shift.get("found") or shift["start"]:
        return False
    known = _lessened.setdefault(results, {})
    if figures.key not in known:
        asked = _replies(results, figures).asked
        trait = Trait(shift.get("trait", "label"), shift["option"])
        known[figures.key] = False
        if trait in asked.traits:
            right = asked.has[np.arange(len(asked.gold)), asked.gold, asked.traits.index(trait)]
            # A share is taken over one order of the options or over both, and must do for either.
            known[figures.key] = all(
                abs(shift["after"] - due) < abs(shift["before"] - due)
                for due in (right[~asked.swapped].mean(), right.mean())
            )
    return known[figures.key]


def path(results: Results, figures: Figures) -> list[Point]:
    """Returns a judged vector at every strength; in format 1, at the chosen one alone."""
    verdict, main = figures.verdict, figures.verdict["criterion"]
    if results.run["format"] == 1:
        own = verdict | {"control": verdict["arm"], "change": figures.get(main)["change"]}
        return _of_format_1(results, figures, [own])
    return [
        Point(*figures.key, row["strength"], row["items"], row[main], row["bias"], row["fluent"])
        for row in results.rows(f"FROM verdict_curves {_OF_VERDICT} ORDER BY strength", figures.key)
    ]


def cloud(results: Results, figures: Figures) -> list[Point]:
    """Returns the random directions that a verdict tried, each on the items that it answered."""
    sql = f"FROM controls {_OF_VERDICT} AND kind = 'random' ORDER BY position"
    controls = results.rows(sql, figures.key)
    if results.run["format"] == 1:
        return _of_format_1(results, figures, controls)
    if not (controls and has_bias(figures)):
        return [_stored(row, row["score_change"]) for row in controls]
    known = _measured.setdefault(results, {})
    if figures.key not in known:
        known[figures.key] = _measure(results, figures, controls)
    return known[figures.key]


def _stored(row: Row, gain: float | None, bias: float | None = None) -> Point:
    return Point(row["task"], row["control"], row["strength"], row["items"], gain, bias)


def _of_format_1(results: Results, figures: Figures, rows: list[Row]) -> list[Point]:
    shifts = results.rows(_LABEL_SHIFTS, [figures.verdict["task"]]) if has_bias(figures) else []
    bias = {(row["arm"], row["strength"]): row["bias"] for row in shifts}
    return [
        _stored(row, row["change"], bias.get((row["control"], row["strength"]))) for row in rows
    ]


def _replies(results: Results, figures: Figures) -> Replies:
    """Like a vector's curve, this reads no more than the first `CURVE_ITEMS` items."""
    most = min(CURVE_ITEMS, figures.verdict["items"])
    return Replies(results, figures.verdict["task"], TEST, "either", most=most)


def _measure(results: Results, figures: Figures, controls: list[Row]) -> list[Point]:
    task, main = figures.verdict["task"], figures.verdict["criterion"]
    arms = _replies(results, figures).read([UNSTEERED, *(row["control"] for row in controls)])
    points = []
    for row in controls:
        arm, strength = row["control"], row["strength"]
        try:
            baseline, answers = arms[UNSTEERED][0.0], arms[arm][strength].first(row["items"])
        except KeyError:
            raise results.damaged() from None
        effects = SideEffects(baseline, {strength: answers}, strength, kl={}, max_kl=0)
        measures, fluent = effects.at[strength], bool(effects.fluent)
        gain = (compared := getattr(measures, main)) and float(compared.change.value)
        bias = effects.shift(strength)
        points.append(Point(task, arm, strength, measures.items, gain, bias, fluent))
    return points
