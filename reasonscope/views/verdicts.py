"""The tables and charts behind a verdict, and how each measure is named and written."""

from collections import Counter
from functools import partial
from typing import Any

import pandas as pd

from reasonscope.evidence.stored import Row, read_figures
from reasonscope.evidence.verdict import MEANINGS
from reasonscope.store import Results
from reasonscope.views import charts, further_scores, wording
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import Figure, cell
from reasonscope.views.scores import trial_name

PERCENT = ".1%"
# By exhibit, each measure's name and format. A format of None is the score's.
_MEASURES: dict[str, dict[str, tuple[str, str | None]]] = {
    "outcome": {
        "score": ("{score}", None),
        "parse_rate": ("the share of replies with an answer", PERCENT),
        "parsed_score": ("{score} over parsed replies", None),
        "shared_score": ("{score} on items answered both times", None),
        "score_where": ("{score} where the {goal} is {option}", None),
        "unrelated_score": ("the score against unrelated references", None),
        "own_score": ("the score beyond unrelated references", None),
        "equal_length_score": ("{score} with length held equal", None),
        "other_score": ("{other}", ".3f"),
        "unscored": ("the share of replies that a judge left unscored", PERCENT),
        "cost": ("the score on {other}", PERCENT),
    },
    "readout": {
        "discrimination": ("discrimination (AUC)", ".3f"),
        "placed_discrimination": ("discrimination, position taken out too", ".3f"),
        "crossed_discrimination": ("discrimination under another item's question", ".3f"),
        "dprime": ("the d′ of choices", ".2f"),
        "stated_share": ("the share of answers for {option}", PERCENT),
        "forced_share": ("the share of forced choices for {option}", PERCENT),
        "readout_mass": ("the options' share of the readout's probability", PERCENT),
        "readout_agreement": ("the readout's agreement with the reply", PERCENT),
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
_LIKELIHOOD = {
    "outcome": "Only likelihoods were asked, and the most probable option counts as the answer.",
    "readout": "A preference for an option moves the shares; only telling the options apart moves "
    "AUC and d′.",
    "damage": "Fluency fails when neutral text is much disturbed.",
}
_BOTH_ORDERS = {
    "outcome": "Rows on items answered both times, or on one answer, count both orders of the "
    "options. The others count the items as listed.",
    "readout": "AUC, d′ and the shares of answers and choices count both orders of the options.",
}
_CONTROLS = {
    "strong_prompt": "Strong prompt",
    "mean_difference": "Difference of means",
    "random_subspace": "Random subspace",
    "shuffled": "Shuffled labels",
    "random": "Random direction",
}
_TRAITS = {
    "position": "the option shown {}",
    "length": "the {} option",
    "meaning": "options that seem right by themselves",
    "word": "options with the word “{}”",
}
_MAIN = {"discrimination": "Reasoning (AUC)", "score": "Score"}
_SIDES = {"bias": "Bias (share of one option)", "format": "Format (parse rate)"}


def favourite(figure: Row) -> str:
    """Returns words for the options whose share a figure is, such as “the longest option”."""
    return _TRAITS.get(figure.get("trait", ""), "“{}”").format(figure.get("option"))


def name(verdict: Row, figure: Row) -> str:
    """Returns what a row of `evidence` or `side_effects` measures, to stand in a sentence."""
    score, goal = verdict["score_name"], "answer"
    if verdict["behaviour"]:
        score = f"the behaviour's {'mean score' if verdict['continuous'] else 'rate'}"
        goal = "target"
    names = {"option": favourite(figure), "other": figure.get("option")}
    if figure["measure"] == "other_score":
        names["other"] = further_scores.in_words(figure["option"])
    return _ALL[figure["measure"]][0].format(score=score, goal=goal, **names)


def spec(verdict: Row, measure: str) -> str:
    """Returns the format in which a verdict's measure is written."""
    return _ALL[measure][1] or (".3f" if verdict["continuous"] else PERCENT)


def size(value: float | None, spec: str, sign: str = "") -> str:
    """Returns a difference as text. That of two percentages is in points."""
    return cell(value, sign + spec).replace("%", " points")


def change(figure: Row, spec: str) -> str:
    """Returns a figure's change as text, with its 95% interval in brackets."""
    low, high = (cell(figure[f"change_{end}"], f"+{spec}").rstrip("%") for end in ("low", "high"))
    return f"{size(figure['change'], spec, '+')} [{low}, {high}]"


def tally(labels: list[str]) -> str:
    """Returns a title that counts the verdicts with each label."""
    counts = Counter(labels).most_common()
    if len(counts) == 1:
        subject = "The verdict" if len(labels) == 1 else f"Each of the {len(labels)} verdicts"
        return f"{subject} is “{labels[0]}”"
    parts = [f"{count} say{'s' * (count == 1)} “{label}”" for label, count in counts]
    return f"Of {len(labels)} verdicts, {', '.join(parts)}"


def legend(labels: list[str]) -> str:
    """Returns a sentence on the meaning of each of these labels."""
    return " ".join(
        f"{key.capitalize()}: {text}." for key, text in MEANINGS.items() if key in labels
    )


def summary(run: Results) -> Exhibit:
    """Returns, for each verdict, the changes that tell reasoning from bias and from format."""
    rows, verdicts = [], read_figures(run)
    for figures in verdicts:
        verdict, (task, arm) = figures.verdict, figures.key
        shown = {_MAIN[verdict["criterion"]]: figures.get(verdict["criterion"])}
        for aspect, kind in _SIDES.items():
            side = not verdict["open_behaviour"] and figures.side_effects.get(aspect)
            if side and spec(verdict, side["measure"]) == PERCENT:
                shown[kind] = side
        rows += [
            {"Verdict": f"{trial_name(run, arm, task)}: {verdict['verdict']}", "Kind": kind}
            | {"Measure": name(verdict, f), "Change": f["change"]}
            | {"From": f["change_low"], "To": f["change_high"], "Items": verdict["items"]}
            | {"Task": task, "Vector": arm, "Strength": f.get("strength", verdict["strength"])}
            for kind, f in shown.items()
        ]
    table = pd.DataFrame(rows).astype(dict.fromkeys(["Change", "From", "To"], float))
    return Exhibit(
        "verdicts",
        "What each vector does to reasoning, bias and format",
        "Changes on test, with paired 95% intervals. Better reasoning raises the AUC, while a bias "
        "only moves the share of one option. "
        "Bias and format are shown where they moved most clearly. Ten points of AUC are 0.1.",
        table,
        partial(_changes, table, "Verdict", "+.0%", pick=True),
        "Each vector is fitted on train, gets its strength on dev, and is judged on test. "
        "A claim must also beat random directions. Click a point to read its replies.",
    )


def _changes(table: pd.DataFrame, label: str, spec: str, pick: bool = False) -> charts.Chart:
    interval = "Change", "From", "To"
    return charts.intervals(table, label, *interval, colour="Kind", value_format=spec, pick=pick)


def evidence(run: Results, task: str, vector: str) -> list[Exhibit]:
    """Returns the exhibits behind the verdict on one vector and task."""
    (judged,) = read_figures(run, task, vector)
    verdict, figures, where = judged.verdict, judged.evidence, "WHERE task = ? AND arm = ?"
    controls = run.rows(f"FROM controls {where} ORDER BY position", [task, vector])
    curve = run.rows(f"FROM verdict_curves {where} ORDER BY strength", [task, vector])
    level = f"At the chosen strength. Significant means p < {verdict['alpha']:.2g}."
    found = [_curve(verdict, curve)] if curve else []
    found += [_controls(verdict, figures, controls)] if controls else []
    swapped = run.run["format"] > 1 and bool(judged.get("swapped_score"))
    for group, measures in _MEASURES.items():
        if rows := [_row(verdict, f) for key in measures for f in figures if f["measure"] == key]:
            (title, how), table = _HEADINGS[group], pd.DataFrame(rows)
            how = _LIKELIHOOD.get(group, how) if verdict["likelihood"] else how
            how, note = f"{how} {level}", _BOTH_ORDERS.get(group, "") * swapped
            found.append(Exhibit(group, title, how, table, note=note, formats={"P": ".2g"}))
    return found


def _curve(verdict: Row, curve: list[Row]) -> Exhibit:
    changes = {"score": "Score change", "discrimination": "AUC change", "bias": "Bias moved"}
    changes |= {"parse_rate": "Change in answers found", "collapsed": "Change in loops or blanks"}
    names = {"strength": "Strength", "items": "Items", **changes, "fluent": "Fluent"}
    table = pd.DataFrame(curve)[list(names)].rename(columns=names).dropna(axis=1, how="all")
    return Exhibit(
        "curve",
        "At every strength",
        "Steered minus unsteered, on test. Bias is the size of the clearest move of a preference. "
        "A bias, a change of format or harm counts at any strength where the text is fluent.",
        table,
        formats=dict.fromkeys(changes.values(), "+.1%")
        | {"Strength": "+g", "AUC change": "+.3f", "Bias moved": PERCENT}
        | {"Score change": f"+{spec(verdict, 'score')}"},
    )


def _row(verdict: Row, figure: Row) -> dict[str, Any]:
    style, text = spec(verdict, figure["measure"]), name(verdict, figure).removeprefix("the ")
    moved, low, high = (figure[f"change{end}"] for end in ("", "_low", "_high"))
    row = {
        "Measure": text if text.startswith("d′") else text[0].upper() + text[1:],
        "Unsteered": Figure(cell(figure["before"], style), {"": figure["before"]}),
        "Steered": Figure(cell(figure["after"], style), {"": figure["after"]}),
        "Change [95% interval]": wording.figure(moved, low, high, style, change(figure, style)),
    }
    if figure["measure"] == "kl":  # any steering has some, so a test would say nothing
        return row
    return row | {"P": figure["p"], "Significant": figure["p"] < verdict["alpha"]}


def _controls(verdict: Row, figures: list[Row], controls: list[Row]) -> Exhibit:
    by_measure = {figure["measure"]: figure for figure in figures}
    main, score = by_measure[verdict["criterion"]], by_measure["score"]
    own = {**verdict, **main, "score": score["after"], "score_change": score["change"]}
    arms = [(verdict["arm"], "This vector", own)]
    for control in controls:
        kind = _CONTROLS[control["kind"]]
        number = control["control"].rpartition("-")[2]
        arms.append((f"{kind} {number}" if number.isdigit() else kind, kind, control))
    table = pd.DataFrame(
        {"Arm": label, "Kind": kind, "Strength": row["strength"], "Items": row["items"]}
        | {"Score": row["score"], "Score change": row["score_change"], "Change": row["change"]}
        | {"From": row["change_low"], "To": row["change_high"]}
        for label, kind, row in arms
    ).astype(dict.fromkeys(["Score change", "Change", "From", "To"], float))
    style, early = spec(verdict, verdict["criterion"]), int(table["Change"].isna().sum())
    title = f"It beat {verdict['beaten']} of {verdict['directions']} random directions"
    return Exhibit(
        "controls",
        title if verdict["directions"] else "Beside its controls",
        f"The change in {name(verdict, main)} on test, with paired 95% intervals."
        + f" Not drawn: {early} that stopped early, as their scores fell behind." * bool(early),
        table,
        partial(_changes, table.dropna(subset="Change"), "Arm", f"+{style}"),
        formats={"Strength": "+g", "Score": spec(verdict, "score")}
        | {"Score change": f"+{spec(verdict, 'score')}"}
        | dict.fromkeys(["Change", "From", "To"], f"+{style}"),
    )
