"""How far each claim reaches, in words and as a chart, and the shares of a trained gain."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import altair as alt
import pandas as pd

from reasonscope.evidence.reach import ABSENT, BREAKS, HARMS, HOLDS, MOVES, OPEN, REVERSES, WEAKER
from reasonscope.evidence.stored import Row
from reasonscope.evidence.verdict import CLAIMS
from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import Figure, cell
from reasonscope.views.generations import category_label
from reasonscope.views.markup import BLUE, GREEN, GREY, ORANGE, RED
from reasonscope.views.wording import counted, figure, joined

ROWS = """SELECT task, arm AS vector, r.* EXCLUDE (task, arm, position)
FROM reach r JOIN verdicts v USING (task, arm) ORDER BY v.position, r.position"""
BESIDE_TRAINED = """SELECT task, arm AS vector, verdict, b.* EXCLUDE (task, arm)
FROM beside_trained b JOIN verdicts v USING (task, arm) ORDER BY task, trained, v.position"""
_PLACES = """SELECT r.*, behaviour, continuous, score_name
FROM reach r JOIN scored_tasks t ON t.task = on_task WHERE r.task = ? AND arm = ?
ORDER BY r.position"""

_NAMED = 3  # of a column's categories with one status; a sentence only counts any more
_DRAWN = 12  # with more categories than this, the chart leaves out those that are unsettled
_STEPS = dict(zip("123456", ["one", "two", "three", "four", "five", "six"], strict=True))
_STATUSES = {
    HOLDS: ("Holds", GREEN),
    WEAKER: ("Holds, but weaker", BLUE),
    OPEN: ("Not shown either way", GREY),
    ABSENT: ("Absent", ORANGE),
    HARMS: ("Harms", RED),
    BREAKS: ("Breaks the text", RED),
    REVERSES: ("Reverses", RED),
    MOVES: ("Moves", BLUE),
}
_TO_ADD = {
    "category": "by category, set the task's “by” to a column",
    "reworded": "with a reworded prompt, set the task's “reworded_prompt”",
    "harder": "on harder items, add a task that has them",
    "task": "on other tasks, add one to the study",
}


def _places(run: Results, task: str, vector: str) -> list[Row]:
    """A claim's rows of `reach`, each with a `label` for a chart and a `phrase` for a sentence."""
    puzzles, rows = run.study["tasks"].get(task, {}).get("puzzles"), []
    for row in run.rows(_PLACES, [task, vector]):
        column, value = row["by_column"], row["category"]
        if puzzles and column == "depth":
            steps = f"depth-{value}" if puzzles == "inductive" else f"{_STEPS.get(value)}-step"
            label, phrase = f"{steps.capitalize()} puzzles", f"on {steps} puzzles"
        elif value is None:
            label, phrase = f"{column}: the rest", f"on the rarer values of {column}"
        else:
            label, phrase = category_label(column, value), f"where {column} is “{value}”"
        label, phrase = {
            "test": ("All test items", ""),
            "harder": (f"Harder: {label.lower()}", "on harder puzzles"),
            "reworded": ("In other words", "with a reworded prompt"),
            "task": (f"Another task: {row['on_task']}", f"on {row['on_task']}"),
        }.get(row["kind"], (label, phrase))
        rows.append(row | {"label": label, "phrase": phrase})
    return rows


def _measure(place: Row) -> str:
    if place["measure"] == "discrimination":
        return "AUC"
    if place["behaviour"]:
        return "mean score" if place["continuous"] else "rate"
    return str(place["score_name"])


def _move(place: Row) -> str:
    """The main measure without and with steering, as in "AUC 0.53 to 0.98"."""
    spec = ".2f" if place["measure"] == "discrimination" or place["continuous"] else ".0%"
    return f"{_measure(place)} {cell(place['before'], spec)} to {cell(place['after'], spec)}"


def _named(places: Sequence[Row], status: str, word: str = "and") -> str:
    """The places with this status as a phrase, with the figures of those where it shows."""
    parts = []
    own = (place for place in places if place["status"] == status)
    for column, run in groupby(own, lambda p: p["kind"] == "category" and p["by_column"]):
        if len(group := list(run)) > _NAMED and column:
            parts.append(f"for {len(group)} values of {column}")
        elif status in (OPEN, ABSENT, BREAKS):
            parts += [place["phrase"] for place in group]
        else:
            parts += [f"{p['phrase']} ({_cost(p) if status == HARMS else _move(p)})" for p in group]
    return joined(parts, word)


def _score_falls(place: Row) -> bool:
    """Whether the 95% interval shows fewer right answers."""
    return not place["behaviour"] and (place["score_change_high"] or 0) < 0


def _cost(place: Row) -> str:
    """The fall of the score if that is clear, and else the move of the main measure."""
    if not _score_falls(place):
        return _move(place)
    return f"{cell(-100 * place['score_change'], '.0f')} points of {place['score_name']}"


def sentence(run: Results, task: str, vector: str) -> str:
    """Returns where a claim holds and what it costs, or nothing if it was tried nowhere else."""
    return _tell(_places(run, task, vector))


def limit(run: Results, task: str, vector: str) -> str:
    """Returns a clause on the nearest place where a claim fails or has a cost, or nothing."""
    whole, *others = _places(run, task, vector) or [{}]
    for place in others:
        if place["status"] in (HARMS, BREAKS, REVERSES):
            return (
                f"it {'reverses' if place['status'] == REVERSES else 'does harm'} {place['phrase']}"
            )
        if place["status"] == ABSENT and not _unlike(whole, place):
            return f"not {place['phrase']}"
    return ""


def _unlike(whole: Row, place: Row) -> bool:
    """Whether a place measures something else, so that the claim could not hold there."""
    return bool(place["kind"] == "task" and (whole["behaviour"] or place["behaviour"]))


def _title(places: Sequence[Row]) -> str:
    whole, *others = places
    if not (alike := [place for place in others if not _unlike(whole, place)]):
        return f"What {whole['arm']} does on {whole['task']}, and to the other tasks' scores"
    held = sum(place["status"] in (HOLDS, WEAKER) for place in alike)
    return (
        f"The effect of {whole['arm']} on {whole['task']} is shown in {held} of "
        f"{counted(len(alike), 'further place')}"
    )


def _tell(places: Sequence[Row]) -> str:
    if not places[1:]:
        return ""
    whole, *others = places
    unlike = [place for place in others if _unlike(whole, place)]
    alike = [place for place in others if place not in unlike]
    found = {"holds": _named(alike, HOLDS), "is weaker": _named(alike, WEAKER)}
    reach = ", and ".join(f"{verb} {where}" for verb, where in found.items() if where)
    if absent := _named(alike, ABSENT, "or"):
        lead = f"{reach}, but " if reach else ""
        reach = lead + ("not" if lead and not found["is weaker"] else "does not hold")
        reach += f" {absent}"
    first = {"it": reach, "it is not shown either way": _named(alike, OPEN, "or")}
    # The headline names a cost at the uncorrected level, which this must not then deny.
    likely = [p for p in unlike if p["status"] in (OPEN, ABSENT) and _score_falls(p)]
    unlike = [place for place in unlike if place not in likely]
    second = {
        "it has a cost": _named(others, HARMS),
        "it may have a cost": joined([f"{p['phrase']} ({_cost(p)})" for p in likely]),
        "it breaks the text": _named(others, BREAKS),
        "it reverses": _named(others, REVERSES),
        "it also moves the score": _named(unlike, MOVES),
        "the score changes little": _named(unlike, ABSENT),
        "no change of score is shown": _named(unlike, OPEN, "or"),
    }
    told = ("; ".join(f"{k} {x}" for k, x in part.items() if x) for part in (first, second))
    return " ".join(f"{text[0].upper()}{text[1:]}." for text in told if text)


def untried(run: Results, task: str, vector: str) -> tuple[str, ...]:
    """Returns a sentence on what to add to the study, if a claim could not be tried somewhere."""
    tried = set(run.column("SELECT kind FROM reach WHERE task = ? AND arm = ?", [task, vector]))
    if not tried:
        return ()
    # Without puzzles, harder items are another task, so one piece of advice serves for both.
    tried |= {"harder"} if "task" in tried else set() if "harder" in tried else {"task"}
    advice = _TO_ADD.copy()
    if "harder" in tried and run.study["tasks"].get(task, {}).get("puzzles"):
        advice["category"] = "by depth, give the task a list of depths"
    wanted = [text for kind, text in advice.items() if kind not in tried]
    return (f"To try it {'; '.join(wanted)}.",) if wanted else ()


def exhibit(run: Results, task: str, vector: str) -> Exhibit | None:
    """Returns a claim's main measure in every place, or None if it was tried nowhere else."""
    if len(places := _places(run, task, vector)) < 2:
        return None
    table = pd.DataFrame(
        {"Place": p["label"], "Finding": _STATUSES[p["status"]][0], "Items": p["items"]}
        | {"Measure": _measure(p), "Unsteered": p["before"], "Steered": p["after"]}
        | {"Change": figure(p["change"], p["change_low"], p["change_high"], "+.3f")}
        | {"Score unsteered": p["score_before"], "Score steered": p["score_after"]}
        | {"Task": p["on_task"], "Vector": vector, "Strength": p["strength"]}
        | {"Split": p["kind"] if p["kind"] in ("harder", "reworded") else "test"}
        | {"Category": category_label(p["by_column"], p["category"]) * (p["kind"] == "category")}
        for p in places
    )
    auc = " A bias cannot move the AUC."
    return Exhibit(
        "reach",
        _title(places),
        "Each line runs from the unsteered model (ring) to the steered one (dot), and the band is "
        "the 95% interval of that change." + auc * ("AUC" in set(table["Measure"])),
        table,
        partial(_chart, places),
        "“Absent” needs an interval that rules out a worthwhile change. The findings are corrected "
        "for the number of places. Click a dot to read its replies.",
        {"Strength": "+g"},
    )


def _shown(place: Row) -> str:
    """The figures behind a status. Harm may lie in the score, while the main measure rises."""
    if place["status"] != HARMS or not _score_falls(place):
        return _move(place)
    spec = ".2f" if place["continuous"] else ".0%"
    before, after = (cell(place[f"score_{when}"], spec) for when in ("before", "after"))
    return f"{place['score_name']} {before} to {after}"


def _chart(places: Sequence[Row]) -> charts.Chart:
    many = sum(place["kind"] == "category" for place in places) > _DRAWN
    data = pd.DataFrame(
        {key: p[key] for key in ("label", "before", "after", "items")}
        | {"low": max(0, p["before"] + p["change_low"]), "row": row, "move": _shown(p)}
        | {"high": min(1, p["before"] + p["change_high"]), "measure": _measure(p)}
        | dict(zip(("finding", "colour"), _STATUSES[p["status"]], strict=True))
        for row, p in enumerate(places)
        if p["change"] is not None
        and not (many and p["kind"] == "category" and p["status"] == OPEN)
    )
    names = {"AUC": "AUC (0.5 is chance, 1 is perfect)"}
    title = " or ".join(names.get(each, each) for each in data["measure"].unique())
    least = min(0.4, data[["low", "before"]].min(axis=None))
    scale = alt.Scale(domain=[math.floor(10 * least) / 10, 1])
    axis = alt.Axis(title=title[0].upper() + title[1:], format=".1f", tickCount=6, gridOpacity=0.5)
    x = partial(alt.X, scale=scale, axis=axis)
    labels = alt.Axis(title=None, labelFontSize=13, labelPadding=12)
    y = alt.Y("label:N", axis=labels).scale(domain=data["label"].tolist(), type="band")
    plain = alt.Chart().encode(y)
    base = plain.encode(alt.Color("colour:N", scale=None))
    tips = {"label:N": "Place", "finding:N": "Finding", "move:N": "Change", "items:Q": "Items"}
    tooltip = [alt.Tooltip(field, title=name) for field, name in tips.items()]

    def either(phone: object, otherwise: object) -> alt.ExprRef:
        return alt.ExprRef(f"{charts.NARROW} ? {phone} : {otherwise}")

    # A phone has no room beside a line, so its words go above and below it.
    beside: dict[str, Any] = {"x": either(0, "width + 16"), "align": "left"}
    chance = plain.mark_tick(color=GREY, size=20, thickness=1.5).encode(
        alt.XDatum(0.5, type="quantitative")
    )
    # The first line names its ends, so that the picture explains itself away from its page.
    key = plain.transform_filter(alt.datum.row == 0).mark_text(
        dy=-16, color=charts.INK, opacity=either(0, 0.7)
    )
    layers = [
        key.encode(x("before:Q"), alt.TextValue("unsteered")),
        key.encode(x("after:Q"), alt.TextValue("steered")).transform_filter(
            "abs(datum.after - datum.before) > 0.1"
        ),
        base.mark_bar(size=16, cornerRadius=8, opacity=0.2).encode(x("low:Q"), alt.X2("high")),
        chance.transform_filter(alt.datum.measure == "AUC"),
        base.mark_rule(strokeWidth=2.5).encode(x("before:Q"), alt.X2("after")),
        plain.mark_point(size=110, color=GREY, strokeWidth=2, opacity=1).encode(x("before:Q")),
        base.mark_text(dy=either(-15, -7), fontSize=13, fontWeight=600, **beside).encode(
            alt.Text("finding:N")
        ),
        plain.mark_text(dy=either(16, 8), color=charts.INK, opacity=0.7, **beside).encode(
            alt.Text("move:N")
        ),
        base.mark_circle(size=150, opacity=1, cursor="pointer")
        .encode(x("after:Q"), tooltip=tooltip)
        .add_params(charts.PICK),
    ]
    return charts.layered(layers, alt.Step(48), data)


def shares(run: Results) -> Exhibit | None:
    """Returns each vector's share of a trained one's gain, or None if no task has both kinds."""
    if not (rows := run.rows(BESIDE_TRAINED)):
        return None
    table = pd.DataFrame(
        {"Task": r["task"], "Vector": r["vector"], "Verdict": r["verdict"], "Trained": r["trained"]}
        | {"Gain": r["gain"], "Trained gain": r["trained_gain"]}
        | {"Share": _share(r), "Cosine": r["cosine"], "Chance (±)": r["chance"]}
        | {"Layers": _layers(r)}
        for r in rows
    )
    title = "No trained vector has a clear gain, so no share of one is given"
    if clear := [row for row in rows if row["share"] is not None]:
        top = max(clear, key=lambda row: row["share"])
        title = (
            f"On {top['task']}, {top['vector']} reaches {_share(top)} of the gain of the trained "
            f"vector {top['trained']}" + ", the largest share" * (len(clear) > 1)
        )
        # A bias or a change of format can raise a score too.
        if top["verdict"] not in CLAIMS:
            title += f", but its verdict is “{top['verdict']}”"
    return Exhibit(
        "beside-trained",
        title,
        "Gains are changes of the main measure on the test items that both vectors answered. A "
        "share, with its paired 95% interval, is given only where the trained gain is clear.",
        table,
        note="95% of random directions have a cosine within the band of chance.",
        formats=dict.fromkeys(["Gain", "Trained gain"], "+.3f")
        | {"Cosine": "+.2f", "Chance (±)": ".2f"},
    )


def _share(row: Row) -> Figure | None:
    ends = row["share_low"], row["share_high"]
    return None if row["share"] is None else figure(row["share"], *ends, ".0%")


def _layers(row: Row) -> str:
    layers = dict.fromkeys([row["layer"], row["trained_layer"]])
    return " against ".join(map(cell, layers))
