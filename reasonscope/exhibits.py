"""The tables and charts behind a verdict, and how each measure is named and written."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from reasonscope import charts, run_tables
from reasonscope.formats import Formats, cell
from reasonscope.score_tables import trial_name
from reasonscope.store import Results

Row = dict[str, Any]

PERCENT = ".1%"
# By exhibit, each measure's name and format. A format of None is the score's.
_MEASURES: dict[str, dict[str, tuple[str, str | None]]] = {
    "outcome": {
        "score": ("{score}", None),
        "parse_rate": ("the parse rate", PERCENT),
        "parsed_score": ("{score} over parsed replies", None),
        "shared_score": ("{score} on items parsed both times", None),
        "unrelated_score": ("the score against unrelated references", None),
        "own_score": ("the score beyond unrelated references", None),
        "cost": ("the score on {option}", PERCENT),
    },
    "readout": {
        "discrimination": ("discrimination (AUC)", ".3f"),
        "dprime": ("the d′ of forced choices", ".2f"),
        "stated_share": ("the share of stated answers for “{option}”", PERCENT),
        "forced_share": ("the share of forced choices for “{option}”", PERCENT),
    },
    "swap": {
        "swapped_score": ("{score}", None),
        "swapped_discrimination": ("discrimination (AUC)", ".3f"),
        "swap_agreement": ("the same choice in both orders", PERCENT),
    },
    "damage": {
        "collapsed": ("the share of looping or empty replies", PERCENT),
        "repetition": ("repetition", PERCENT),
        "length": ("length in tokens", ".1f"),
        "cut_off": ("the share of replies cut off", PERCENT),
        "kl": ("the KL divergence on neutral text", ".2f"),
    },
}
_ALL = {measure: style for group in _MEASURES.values() for measure, style in group.items()}
_HEADINGS = {
    "outcome": ("The score", "A reply without an answer scores 0."),
    "readout": (
        "Discrimination against preference",
        "Each reply is cut before its answer and made to choose. A preference for an option moves "
        "the shares; only telling the options apart moves AUC and d′.",
    ),
    "swap": (
        "With the options swapped",
        "Reasoning follows an option's meaning to its new place. A taste for a label does not.",
    ),
    "damage": ("Damage", "Fluency fails when replies collapse or neutral text is much disturbed."),
}
_CONTROLS = {
    "strong_prompt": "Strong prompt",
    "mean_difference": "Difference of means",
    "random_subspace": "Random subspace",
    "shuffled": "Shuffled labels",
    "random": "Random direction",
}
_BIAS, _FORMAT = "Bias (share of one option)", "Format (parse rate)"
_MAIN = {"discrimination": "Reasoning (AUC)", "score": "Score"}


@dataclass(frozen=True)
class Exhibit:
    name: str
    title: str
    how: str
    table: pd.DataFrame
    formats: Formats = field(default_factory=dict)
    chart: Callable[[], charts.Chart | None] = lambda: None


def name(verdict: Row, figure: Row) -> str:
    """What a row of `evidence` measures, to stand inside a sentence."""
    score = "METEOR" if verdict["scoring"] == "meteor" else "accuracy"
    score = "the behaviour's rate" if verdict["behaviour"] else score
    return _ALL[figure["measure"]][0].format(score=score, option=figure.get("option"))


def spec(verdict: Row, measure: str) -> str:
    return _ALL[measure][1] or (".3f" if verdict["scoring"] == "meteor" else PERCENT)


def size(value: float | None, spec: str, sign: str = "") -> str:
    """A difference; that of two percentages is in points."""
    return cell(value, sign + spec).replace("%", " points")


def change(figure: Row, spec: str) -> str:
    """With its 95% interval in brackets."""
    low, high = (cell(figure[f"change_{end}"], f"+{spec}").rstrip("%") for end in ("low", "high"))
    return f"{size(figure['change'], spec, '+')} [{low}, {high}]"


def summary(results: Results, verdicts: list[Row]) -> Exhibit:
    """For each row of `verdicts`, the changes that tell reasoning from bias and from format."""
    figures, rows = results.rows("FROM evidence"), []
    for verdict in verdicts:
        task, arm, main = verdict["task"], verdict["arm"], verdict["criterion"]
        own = [f for f in figures if (f["task"], f["arm"]) == (task, arm)]
        by_key = {(f["measure"], f["option"]): f for f in own}
        shares = [f for f in own if f["measure"].endswith("_share") and f["change"] is not None]
        largest = max(shares, key=lambda figure: figure["change"], default=None)
        decisive = by_key.get((verdict["measure"], verdict["option"]))
        shown = {
            _MAIN[main]: by_key[main, None],
            _BIAS: decisive if decisive in shares else largest,
            _FORMAT: None if verdict["scoring"] == "pattern" else by_key["parse_rate", None],
        }
        rows += [
            {"Verdict": f"{trial_name(arm, task)}: {verdict['verdict']}", "Kind": kind}
            | {"Measure": name(verdict, f), "Change": f["change"]}
            | {"From": f["change_low"], "To": f["change_high"], "Items": verdict["items"]}
            | {"Task": task, "Vector": arm, "Strength": verdict["strength"]}
            for kind, f in shown.items()
            if f
        ]
    table = pd.DataFrame(rows).astype(dict.fromkeys(["Change", "From", "To"], float))
    return Exhibit(
        "verdicts",
        run_tables.tally([verdict["verdict"] for verdict in verdicts]),
        "Steered minus unsteered on test, with paired 95% intervals. Better reasoning raises the "
        "AUC, which is how well the model tells right options from wrong; a bias only moves the "
        "share of one option. Ten points of AUC are 0.1.",
        table,
        chart=partial(_changes, table, "Verdict", "+.0%", pick=True),
    )


def _changes(table: pd.DataFrame, label: str, spec: str, pick: bool = False) -> charts.Chart:
    interval = "Change", "From", "To"
    return charts.intervals(table, label, *interval, colour="Kind", value_format=spec, pick=pick)


def behind(results: Results, verdict: Row) -> list[Exhibit]:
    """For a row of `verdicts`, with its task's `scoring` and `behaviour`."""
    key = [verdict["task"], verdict["arm"]]
    figures = results.rows("FROM evidence WHERE task = ? AND arm = ?", key)
    controls = results.rows("FROM controls WHERE task = ? AND arm = ? ORDER BY position", key)
    level = f"Significant means p < {verdict['alpha']:.2g}, which is 0.05 shared among verdicts."
    found = []
    for group, measures in _MEASURES.items():
        rows = [
            _row(verdict, f) for measure in measures for f in figures if f["measure"] == measure
        ]
        if rows:
            title, how = _HEADINGS[group]
            found.append(Exhibit(group, title, f"{how} {level}", pd.DataFrame(rows), {"P": ".2g"}))
    if controls:
        found.insert(0, _controls(verdict, figures, controls))
    return found


def _row(verdict: Row, figure: Row) -> dict[str, Any]:
    style, text = spec(verdict, figure["measure"]), name(verdict, figure).removeprefix("the ")
    row = {
        "Measure": text if text.startswith("d′") else text[0].upper() + text[1:],
        "Unsteered": cell(figure["before"], style),
        "Steered": cell(figure["after"], style),
        "Change [95% interval]": change(figure, style),
    }
    if figure["measure"] == "kl":  # any steering has some, so a test would say nothing
        return row
    return row | {"P": figure["p"], "Significant": figure["p"] < verdict["alpha"]}


def _controls(verdict: Row, figures: list[Row], controls: list[Row]) -> Exhibit:
    by_measure = {figure["measure"]: figure for figure in figures}
    main = by_measure[verdict["criterion"]]
    own = {**verdict, **main, "score": by_measure["score"]["after"]}
    arms = [(verdict["arm"], "This vector", own)]
    for control in controls:
        kind = _CONTROLS[control["kind"]]
        number = control["control"].rpartition("-")[2]
        arms.append((f"{kind} {number}" if number.isdigit() else kind, kind, control))
    table = pd.DataFrame(
        {"Arm": label, "Kind": kind, "Strength": row["strength"], "Items": row["items"]}
        | {"Score": row["score"], "Change": row["change"]}
        | {"From": row["change_low"], "To": row["change_high"]}
        for label, kind, row in arms
    ).astype(dict.fromkeys(["Change", "From", "To"], float))
    style = spec(verdict, verdict["criterion"])
    title = f"It beat {verdict['beaten']} of {verdict['directions']} random directions"
    return Exhibit(
        "controls",
        title if verdict["directions"] else "Beside its controls",
        f"The change in {name(verdict, main)} on test, with paired 95% intervals. Each control "
        "chose its own strength on dev.",
        table,
        {"Strength": "+g", "Score": spec(verdict, "score")}
        | dict.fromkeys(["Change", "From", "To"], f"+{style}"),
        partial(_changes, table, "Arm", f"+{style}"),
    )
