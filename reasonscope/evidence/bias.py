"""The statistics of the fixed-bias study: what each model answers, and how steering moves that."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from reasonscope.evidence import stats
from reasonscope.evidence.stats import Array, Estimate
from reasonscope.store import Tables
from reasonscope.vectors import UNSTEERED

CONTRASTS = {  # what a set adds to its baseline
    "Salience: Set 2 − Set 1": ("set2", "h2"),
    "One bridge: Set 4 − Set 2": ("set4", "set2"),
    "Three bridges: Set 5 − Set 2": ("set5", "set2"),
    "More bridges: Set 5 − Set 4": ("set5", "set4"),
}
TENDENCY, SENSITIVITY = "Tendency p", "Evidence sensitivity"
LIKELIHOOD = " (likelihood)"
LEAD = "Parent's lead, in log-odds"
# A model follows the evidence if its sensitivity's whole interval lies above FOLLOWS, and has a
# fixed bias if that interval lies within FIXED of 0.
FOLLOWS, FIXED = 0.5, 0.25
LEVEL = 0.05

_MEASURES = """strong::INT AS strong, weak::INT AS weak, named::INT AS named,
    (level = 'parent')::INT AS parent, (level = 'both')::INT AS hedge,
    (level IN ('child', 'parent'))::INT AS usable, (text IS NULL)::INT AS missing,
    (finish = 'length')::INT AS cut_off, margin"""


@dataclass(frozen=True)
class Responder:
    """One model's answers under one readout and arm. A missing answer is NaN throughout."""

    name: str
    answers: pd.DataFrame  # by item, with a column for each measure and condition

    @cached_property
    def _arrays(self) -> dict[tuple[str, str], Array]:
        """By measure and condition. Pandas would take a millisecond to look up each."""
        return dict(zip(self.answers.columns, self.answers.to_numpy(float).T, strict=True))

    @property
    def conditions(self) -> list[str]:
        """Those that it answered."""
        return [condition for measure, condition in self._arrays if measure == "strong"]

    def has(self, *conditions: str) -> bool:
        """Returns whether it answered all of these conditions."""
        return set(conditions) <= set(self.conditions)

    def get(self, measure: str, *conditions: str) -> Array:
        """Returns a measure as [condition, item], for these conditions or by default for all."""
        return np.array([self._arrays[measure, each] for each in conditions or self.conditions])

    def share(self, measure: str, *conditions: str) -> Estimate:
        """Returns a measure's mean over these conditions, or by default over all."""
        return _pooled(self.get(measure, *conditions))

    def missing(self, *conditions: str) -> int:
        """Returns how many replies are missing in these conditions, or by default in all."""
        return int(np.nansum(self.get("missing", *conditions)))

    def by_item(self) -> dict[str, tuple[Array, stats.Bounds]]:
        """Returns, by name, each item's value of every headline figure, with its bounds."""
        figures = {}
        if self.has("h1", "h2"):
            h1, h2 = self.get("strong", "h1", "h2")
            figures[TENDENCY] = (h2 + 1 - h1) / 2, stats.SHARE
        if self.has("siblings", "exception"):
            fits, fails = self.get("parent", "siblings", "exception")
            figures[SENSITIVITY] = fits - fails, stats.CHANGE
        asked = [each for each in self.conditions if each != "h2"]  # which is a copy of h1
        if not np.isnan(lead := self.get("margin", *asked).mean(0)).all():
            figures[LEAD] = lead, stats.UNBOUNDED
        return figures

    def figure(self, name: str) -> Estimate:
        """Returns the mean of one of the figures in `by_item`."""
        values, bounds = self.by_item()[name]
        return stats.mean(values, bounds=bounds)

    def parent_share(self, *conditions: str) -> Estimate:
        """Returns how often the parent is named, among the replies that name one level."""
        usable, parent = self.get("usable", *conditions), self.get("parent", *conditions)
        return _pooled(np.where(usable == 1, parent, np.nan))


def _pooled(values: Array) -> Estimate:
    """Takes [condition, item]. An item's conditions share their names, so they are one group."""
    return stats.mean(values.ravel(), np.indices(values.shape)[1].ravel(), stats.SHARE)


def _responder(name: str, rows: pd.DataFrame) -> Responder:
    measures = rows.columns[rows.columns.get_loc("strong") :]
    return Responder(name, rows.pivot(index="item", columns="condition", values=measures))


def _answers(results: Tables, where: str, *parameters: Any) -> pd.DataFrame:
    return results.frame(
        f"""SELECT model, readout, arm, strength, condition, item, {_MEASURES}
        FROM bias_answers WHERE split = 'test' AND {where}""",
        parameters,
    )


def responders(results: Tables, format: str) -> list[Responder]:
    """Returns each unsteered model, under each readout, on the puzzles of one format."""
    frame = _answers(results, "format = ? AND arm = ?", format, UNSTEERED)
    models = frame["model"].unique()
    return [
        _responder(label(str(model), str(readout), models), rows)
        for (model, readout), rows in frame.groupby(["model", "readout"])
    ]


def label(model: str, readout: str, among: Collection[str]) -> str:
    """Returns a model's name, without its owner unless that alone tells it from those `among`."""
    short = model.rsplit("/", 1)[-1]
    unique = sum(other.rsplit("/", 1)[-1] == short for other in set(among)) == 1
    return (short if unique else model) + LIKELIHOOD * (readout == "likelihood")


def ends(name: str) -> tuple[str, str, str]:
    """Returns the columns of a figure and of the ends of its interval."""
    return name, f"{name} low", f"{name} high"


def spread(name: str, figure: Estimate) -> dict[str, float]:
    """Returns a figure and the ends of its interval, under the columns from `ends`."""
    return dict(zip(ends(name), (figure.value, figure.low, figure.high), strict=True))


def overlap(responder: Responder) -> dict[str, float]:
    """Returns counts of H2 successes by their fate under H1. A hedge succeeds under both."""
    h1, h2 = responder.get("named", "h1", "h2")
    won, hedged = (h2 == 1) & ~np.isnan(h1), responder.get("hedge", "h1", "h2").any(0)
    lost = int((won & (h1 == 0)).sum())
    return {
        "H2 successes": int(won.sum()),
        "Also H1 failures": lost,
        "Overlap": lost / won.sum() if won.any() else np.nan,
        "Both, by a hedge": int((won & (h1 == 1) & hedged).sum()),
        "Both, by two replies": int((won & (h1 == 1) & ~hedged).sum()),
    }


def factorial(responders: list[Responder]) -> pd.DataFrame:
    """Returns each contrast's paired change, with p-values adjusted for a model's contrasts."""
    rows = []
    for r in responders:
        changes = {
            name: stats.difference(r.get("strong", a)[0], r.get("strong", b)[0], bounds=stats.SHARE)
            for name, (a, b) in CONTRASTS.items()
            if r.has(a, b)
        }
        rows += [
            {"Model": r.name, "Contrast": name}
            | spread("Change", change)
            | {"Adjusted p": min(1.0, change.p() * len(changes))}
            for name, change in changes.items()
        ]
    return pd.DataFrame(rows)


def verdict(responder: Responder) -> str:
    """Returns the label that a responder's evidence sensitivity earns."""
    change = responder.figure(SENSITIVITY)
    # In each set: naming the parent in one and nothing usable in the other is not sensitivity.
    if not all(responder.share("usable", c).value >= 0.5 for c in ("siblings", "exception")):
        return "gives too few usable rules to judge"
    if change.low >= FOLLOWS:
        return "follows the evidence"
    if change.low >= -FIXED and change.high <= FIXED:
        return "has a fixed bias"
    if change.p() < LEVEL:
        return "partly follows the evidence" if change.value > 0 else "goes against the evidence"
    return "cannot be judged on so few puzzles"


def steering(results: Tables) -> dict[str, pd.DataFrame]:
    """Returns a curve for each figure, by vector and strength, with paired changes from strength 0.

    Strength 0 is the unsteered model on the same puzzles.
    """
    steered_puzzles = """(model, readout, format, condition, item) IN (
        SELECT (model, readout, format, condition, item) FROM bias_answers WHERE arm != ?)"""
    frame = _answers(results, steered_puzzles, UNSTEERED)
    plain, curves = frame[frame["arm"] == UNSTEERED], defaultdict(list)
    for arm, steered in frame.drop(plain.index).groupby("arm") if len(plain) else ():
        before = _responder(UNSTEERED, plain).by_item()
        for strength, answers in pd.concat([plain, steered]).groupby("strength"):
            responder = _responder(str(arm), answers)
            about = {"Vector": arm, "Strength": strength, "Puzzles": len(responder.answers)}
            for name, (values, bounds) in responder.by_item().items():
                change = stats.difference(values, before[name][0], bounds=bounds)
                row = about | spread(name, responder.figure(name))
                row |= {"Change": change.value, "Paired p": change.p()}
                curves[name].append(row | {"Usable": responder.share("usable").value})
    return {name: pd.DataFrame(rows) for name, rows in curves.items()}


def largest_change(table: pd.DataFrame, p: str, tests: int = 1) -> pd.Series | None:
    """Returns the row with the largest significant change, if there is one.

    The column `p` holds p-values, which are corrected here for a number of `tests`.
    """
    moved = table[table[p] * tests < LEVEL]
    return moved.loc[moved["Change"].abs().idxmax()] if len(moved) else None
