"""A task's further scores, and the metrics of a likelihood task."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from reasonscope.store import Results
from reasonscope.vectors import UNSTEERED
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import heading
from reasonscope.views.scores import points
from reasonscope.views.wording import clear_moves, counted

_LIKELIHOOD = {"mc1": "MC1", "mc2": "MC2", "accuracy_norm": "normalised accuracy"}
_IN_WORDS = _LIKELIHOOD | {"probability": "the right option's probability"}
_ENDS = ("", "_low", "_high")


def label(name: str) -> str:
    """Returns what a further score is called, as a heading."""
    return heading(_LIKELIHOOD.get(name, name))


def in_words(name: str) -> str:
    """Returns what a further score is called in a sentence."""
    return _IN_WORDS.get(name, name)


def alike(figures: Mapping[str, pd.Series]) -> dict[str, list[str]]:
    """Returns the first name of each set of equal columns, with the set's other names.

    Where the options are letters, a likelihood task's four metrics are only two.
    """
    sets: dict[tuple[float, ...], list[str]] = defaultdict(list)
    for name, values in figures.items():
        sets[tuple(values.fillna(-1).round(6))].append(name)
    return {first: others for first, *others in sets.values()}


def columns(run: Results, split: str) -> dict[tuple[str, str, str, float], dict[str, Any]]:
    """Returns, by task, arm, variant and strength, each further score and its change.

    A score's keys are NAME_score and NAME_change, and each of those with _low and _high.
    """
    found: dict[tuple[str, str, str, float], dict[str, Any]] = defaultdict(dict)
    for row in run.rows("FROM other_effects WHERE split = ? ORDER BY name", [split]):
        found[row["task"], row["arm"], row["variant"], row["strength"]] |= {
            f"{row['name']}_{kind}{end}": row[stored + end]
            for kind, stored in {"score": "score", "change": "delta"}.items()
            for end in _ENDS
        }
    return found


def beside(run: Results, curves: pd.DataFrame, split: str) -> pd.DataFrame:
    """Returns a frame with a row for each task, vector and strength, with `columns` added."""
    found = columns(run, split)
    rows = [
        found[task, vector if strength else UNSTEERED, "weak", strength]
        for task, vector, strength in curves[["task", "vector", "strength"]].to_numpy()
    ]
    return curves.join(pd.DataFrame(rows, dtype=float))


def by_strength(run: Results, task: str, vector: str, split: str) -> Exhibit | None:
    """Returns a chart of a vector's further scores at each strength, if its task has any."""
    table = run.frame(
        f"""SELECT name AS "Measure", strength AS "Strength", score AS "Score",
            score_low AS "Score from", score_high AS "Score to", delta AS "Change",
            delta_low AS "Change from", delta_high AS "Change to", items AS "Items",
            (task, arm, strength) IN (SELECT (task, arm, strength) FROM choices) AS "Chosen on dev"
        FROM other_effects WHERE task = ? AND arm IN (?, '{UNSTEERED}') AND split = ?
            AND variant = 'weak' ORDER BY name, strength""",
        [task, vector, split],
    )
    if table.empty:
        return None
    sets = alike({str(name): own for name, own in table.groupby("Measure")["Score"]})
    names = {first: " = ".join(map(label, [first, *others])) for first, others in sets.items()}
    table = table.assign(Measure=table["Measure"].map(names)).dropna(subset="Measure")
    chosen = table[table["Chosen on dev"] & table["Change"].notna()]
    title, note = f"Further scores on {split} by strength", ""
    if split == "test" and len(chosen):
        moves = clear_moves(chosen["Change from"], chosen["Change to"]) or "none clearly moved"
        title = f"Of {counted(len(chosen), 'further score')} at the chosen strength, {moves}"
        changes = chosen[["Measure", "Change", "Change from", "Change to"]].to_numpy()
        told = "; ".join(f"{name} {points(*change)}" for name, *change in changes)
        note = f"Changes in points, with paired 95% intervals that are not corrected: {told}."
    axes = ("Strength", "Score", "Score from", "Score to")
    return Exhibit(
        "further-scores",
        title,
        "Bands are 95% intervals, and the rings mark the strength chosen on dev.",
        table,
        partial(charts.curve, table, *axes, colour="Measure", ring="Chosen on dev", y_format=".0%"),
        note,
    )
