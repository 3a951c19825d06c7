"""The fixed-bias study's figures: what each model answers, set by set."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from reasonscope.evidence import stats
from reasonscope.evidence.stats import Array, Estimate
from reasonscope.store import Tables
from reasonscope.vectors import UNSTEERED
from reasonscope.views.wording import estimate

SETS = {
    "h1": "Set 1 (H1: child)",
    "h2": "Set 1 (H2: parent)",
    "set2": "Set 2 (salient parent)",
    "set4": "Set 4 (one bridge)",
    "set5": "Set 5 (three bridges)",
    "siblings": "Siblings",
    "exception": "Exception",
}
CONTRASTS = {  # what a set adds to its baseline
    "Salience: Set 2 − Set 1": ("set2", "h2"),
    "One bridge: Set 4 − Set 2": ("set4", "set2"),
    "Three bridges: Set 5 − Set 2": ("set5", "set2"),
    "More bridges: Set 5 − Set 4": ("set5", "set4"),
}
# Kiron, "Is It Reasoning or Just a Fixed Bias?", Tables 2 and 3, with other prompts than ours.
PUBLISHED = {
    "Gemma-2-9B": (0.92, 0.025),
    "Gemma-3-27B": (0.85, 0.045),
    "GPT-4o": (0.84, 0.14),
    "DeepSeek V3": (0.61, 0.39),
    "Llama-3-70B": (0.42, 0.42),
}
PUBLISHED_SETS = {"h2": 0.035, "set2": 0.06, "set4": 0.475, "set5": 0.435}
TENDENCY, SENSITIVITY = "Tendency p", "Evidence sensitivity"
LIKELIHOOD = " (likelihood)"
FOLLOWS, FIXED = 0.5, 0.25  # the sensitivity's whole interval lies above one, or within the other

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
    def _arrays(self) -> dict[str, dict[str, Array]]:
        """By measure, then condition. Pandas takes a millisecond to look up each."""
        found: dict[str, dict[str, Array]] = {}
        columns = zip(self.answers.columns, self.answers.to_numpy(float).T, strict=True)
        for (measure, condition), values in columns:
            found.setdefault(measure, {})[condition] = values
        return found

    @property
    def conditions(self) -> list[str]:
        return list(self._arrays["strong"])

    def has(self, *conditions: str) -> bool:
        return set(conditions) <= set(self.conditions)

    def get(self, measure: str, *conditions: str) -> Array:
        """[condition, item]; of every condition if none is named."""
        return np.array([self._arrays[measure][each] for each in conditions or self.conditions])

    def share(self, measure: str, *conditions: str) -> Estimate:
        return _pooled(self.get(measure, *conditions))

    def by_item(self) -> dict[str, tuple[Array, stats.Bounds]]:
        """Each headline figure that these conditions give, before its mean is taken."""
        figures = {}
        if self.has("h1", "h2"):
            h1, h2 = self.get("strong", "h1", "h2")
            figures[TENDENCY] = (h2 + 1 - h1) / 2, stats.SHARE
        if self.has("siblings", "exception"):
            fits, fails = self.get("parent", "siblings", "exception")
            figures[SENSITIVITY] = fits - fails, stats.CHANGE
        return figures

    def figure(self, name: str) -> Estimate:
        values, bounds = self.by_item()[name]
        return stats.mean(values, bounds=bounds)

    def parent_share(self, *conditions: str) -> Estimate:
        """Among usable replies: those that name one level."""
        usable, parent = self.get("usable", *conditions), self.get("parent", *conditions)
        return _pooled(np.where(usable == 1, parent, np.nan))


def _pooled(values: Array) -> Estimate:
    """[condition, item]: an item's conditions share their names, and so count as one group."""
    return stats.mean(values.ravel(), np.indices(values.shape)[1].ravel(), stats.SHARE)


def responder_of(name: str, rows: pd.DataFrame) -> Responder:
    measures = rows.columns[rows.columns.get_loc("strong") :]
    return Responder(name, rows.pivot(index="item", columns="condition", values=measures))


def answers(results: Tables, where: str, *parameters: Any) -> pd.DataFrame:
    return results.frame(
        f"""SELECT model, readout, arm, strength, condition, item, {_MEASURES}
        FROM bias_answers WHERE split = 'test' AND {where}""",
        parameters,
    )


def formats(results: Tables) -> list[str]:
    return results.column(
        "SELECT DISTINCT format FROM bias_answers WHERE split = 'test' ORDER BY 1"
    )


def responders(results: Tables, format: str) -> list[Responder]:
    frame = answers(results, "format = ? AND arm = ?", format, UNSTEERED)
    models = frame["model"].unique()
    return [
        responder_of(label(str(model), str(readout), models), rows)
        for (model, readout), rows in frame.groupby(["model", "readout"])
    ]


def label(model: str, readout: str, among: Collection[str]) -> str:
    """Without its owner or folder, unless that is all that tells it from another."""
    short = model.rsplit("/", 1)[-1]
    unique = sum(other.rsplit("/", 1)[-1] == short for other in set(among)) == 1
    return (short if unique else model) + LIKELIHOOD * (readout == "likelihood")


def describe(condition: str) -> str:
    return SETS.get(condition) or f"Hidden {condition[:-1]}, height {condition[-1]}"


def _in_order(conditions: Collection[str]) -> list[str]:
    """The sets, then the trees."""
    return [name for name in SETS if name in conditions] + sorted({*conditions} - {*SETS})


def ends(name: str) -> tuple[str, str, str]:
    """The columns of a figure and of its interval."""
    return name, f"{name} low", f"{name} high"


def spread(name: str, figure: Estimate) -> dict[str, float]:
    return dict(zip(ends(name), (figure.value, figure.low, figure.high), strict=True))


def bracketed(table: pd.DataFrame, columns: tuple[str, str, str], spec: str) -> pd.DataFrame:
    """With a figure and the ends of its interval in one column of text."""
    rows = table[list(columns)].to_numpy()
    texts = [estimate(value, low, high, spec) for value, low, high in rows]
    return table.assign(**{columns[0]: texts}).drop(columns=list(columns[1:]))


def _having(responders: list[Responder], *conditions: str) -> Iterator[Responder]:
    return (responder for responder in responders if responder.has(*conditions))


def conservation(responders: list[Responder]) -> pd.DataFrame:
    return pd.DataFrame(
        {"Model": r.name}
        | spread("H1", r.share("strong", "h1"))
        | spread("H2", r.share("strong", "h2"))
        | {"H1 + H2": r.share("strong", "h1").value + r.share("strong", "h2").value}
        | spread(TENDENCY, r.figure(TENDENCY))
        | {"Parent share of usable": r.parent_share("h1", "h2").value}
        | {"Hedges": r.share("hedge", "h1", "h2").value}
        | {"Usable": r.share("usable", "h1", "h2").value}
        for r in _having(responders, "h1", "h2")
    )


def overlap(responders: list[Responder]) -> pd.DataFrame:
    """As in the study, a hedge is a success under either label."""
    rows = []
    for r in _having(responders, "h1", "h2"):
        h1, h2 = r.get("named", "h1", "h2")
        won, hedged = (h2 == 1) & ~np.isnan(h1), r.get("hedge", "h1", "h2").any(0)
        lost = int((won & (h1 == 0)).sum())
        rows.append(
            {"Model": r.name, "H2 successes": int(won.sum()), "Also H1 failures": lost}
            | {"Overlap": lost / won.sum() if won.any() else np.nan}
            | {"Both, by a hedge": int((won & (h1 == 1) & hedged).sum())}
            | {"Both, by two replies": int((won & (h1 == 1) & ~hedged).sum())}
        )
    return pd.DataFrame(rows)


def accuracy(responders: list[Responder]) -> pd.DataFrame:
    seen = {condition for r in responders for condition in r.conditions}
    return pd.DataFrame(
        {"Model": r.name, "Puzzles": describe(condition)}
        | spread("Strong accuracy", r.share("strong", condition))
        | {
            "Weak accuracy": r.share("weak", condition).value,
            "Hedges": r.share("hedge", condition).value,
        }
        | {"Usable": r.share("usable", condition).value}
        | {"Missing": int(np.nansum(r.get("missing", condition)))}
        for condition in _in_order(seen)
        for r in _having(responders, condition)
    )


def beside_published(accuracy: pd.DataFrame) -> pd.DataFrame:
    theirs = pd.DataFrame(
        {"Model": "Gemma-2-9B (published)", "Puzzles": SETS[condition], "Strong accuracy": share}
        for condition, share in PUBLISHED_SETS.items()
        if SETS[condition] in set(accuracy["Puzzles"])
    )
    return pd.concat([accuracy, theirs], ignore_index=True)


def factorial(responders: list[Responder]) -> pd.DataFrame:
    """Paired by item. The p-values are adjusted for each model's several contrasts."""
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
    change = responder.figure(SENSITIVITY)
    # In each set: naming the parent in one and nothing usable in the other is not sensitivity.
    if not all(responder.share("usable", c).value >= 0.5 for c in ("siblings", "exception")):
        return "gives too few usable rules to judge"
    if change.low >= FOLLOWS:
        return "follows the evidence"
    if change.low >= -FIXED and change.high <= FIXED:
        return "has a fixed bias"
    if change.p() < 0.05:
        return "partly follows the evidence" if change.value > 0 else "goes against the evidence"
    return "cannot be judged on so few puzzles"


def sensitivity(responders: list[Responder]) -> pd.DataFrame:
    return pd.DataFrame(
        {"Model": r.name, "Verdict": verdict(r)}
        | {f"Parent in {SETS[c]}": r.share("parent", c).value for c in ("siblings", "exception")}
        | spread(SENSITIVITY, r.figure(SENSITIVITY))
        for r in _having(responders, "siblings", "exception")
    )


def conditions(results: Tables, format: str) -> list[str]:
    sql = "SELECT DISTINCT condition FROM bias_puzzles WHERE format = ? AND split = 'test'"
    return _in_order(results.column(sql, [format]))


def puzzles(results: Tables, format: str, condition: str, level: str | None) -> list[int]:
    """Those that some unsteered model answered with this level, or all."""
    return results.column(
        """SELECT DISTINCT item FROM bias_answers
        WHERE (format, condition, split, arm) = ($1, $2, 'test', $3)
            AND ($4 IS NULL OR coalesce(level, 'missing') = $4) ORDER BY 1""",
        [format, condition, UNSTEERED, level],
    )


def puzzle(results: Tables, format: str, condition: str, item: int) -> dict[str, Any]:
    """A row of `bias_puzzles`, with its unsteered `answers`, each with a `label`."""
    where, key = "(format, condition, split, item) = (?, ?, 'test', ?)", [format, condition, item]
    given = results.rows(
        f"FROM bias_answers WHERE {where} AND arm = ? ORDER BY model, readout", [*key, UNSTEERED]
    )
    for answer in given:
        name = label(answer["model"], answer["readout"], [each["model"] for each in given])
        fit = "exact" if answer["strong"] else "fits" if answer["weak"] else "does not fit"
        judged = f"{answer['level']}, {fit}" if answer["rules"] else "no new rule found"
        answer["label"] = f"{name}: {'missing' if answer['text'] is None else judged}"
    return results.rows(f"FROM bias_puzzles WHERE {where}", key)[0] | {"answers": given}
