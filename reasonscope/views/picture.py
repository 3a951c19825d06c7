"""Reasoning gained against bias moved: each vector's path, in a cloud of random directions.

Verdicts that are measured differently never share an axis, so a run may have several pictures.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase
from typing import Any

import altair as alt
import pandas as pd

from reasonscope.evidence import interest, paths
from reasonscope.evidence.stored import Figures, read_figures
from reasonscope.store import Results
from reasonscope.views import charts, verdicts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.markup import GREY
from reasonscope.views.palette import colours
from reasonscope.views.wording import counted, extent, joined

RANDOM = "Random directions"
BIAS = "Bias moved"
PATHS = "Each line is a vector as its strength rises."
CLOUD = "The grey cloud is random directions."
MARKS = "A ring marks the strength chosen on dev, and a dashed line negative strengths."
# What a terminal's picture says in their place.
IN_LETTERS = {
    PATHS: "Each letter is a vector at one strength.",
    CLOUD: "The dots are random directions.",
    MARKS: "A capital marks the strength chosen on dev.",
}
_PATHS = 12  # there are no more colours than this
_CLOUD = 100  # once this many random directions are drawn, no further verdict's are measured
_HINT: dict[str, Any] = {"color": charts.INK, "opacity": 0.8, "fontSize": 13, "fontStyle": "italic"}
_ROWS, _COLUMNS = 13, 64  # of the picture as text


@dataclass(frozen=True)
class Plane:
    """The axes that some verdicts share."""

    up: str
    spec: str  # the format of a figure on that axis
    across: str
    higher: str  # what it means to stand higher


def planes(run: Results) -> dict[Plane, list[Figures]]:
    """Returns the verdicts that share each pair of axes, with the most telling first."""
    found: dict[Plane, list[Figures]] = {}
    for figures in sorted(read_figures(run), key=interest.rank):
        row, across = figures.verdict, BIAS if paths.has_bias(figures) else "Strength"
        if row["criterion"] == "discrimination":
            plane = Plane("Reasoning gained (AUC)", "+.2f", across, "better reasoning")
        else:
            score = verdicts.name(row, {"measure": "score"})
            higher = "more of the behaviour" if row["behaviour"] else "a better score"
            plane = Plane(
                f"Change in {score}", "+.2f" if row["continuous"] else "+.0%", across, higher
            )
        found.setdefault(plane, []).append(figures)
    return found


def exhibit(run: Results, plane: Plane, judged: Sequence[Figures], title: str) -> Exhibit:
    """Returns the picture of these verdicts. It has no chart if none of their points is fluent."""
    every, against = _points(run, plane, judged)
    table = every[every.pop("Fluent") & every[[plane.up, plane.across]].notna().all(axis=1)]
    table = table.reset_index(drop=True)
    random = table["Path"] == RANDOM
    how = f"Higher is {plane.higher}."
    if plane.across == BIAS:
        how += " Further right is more bias added or removed"
        lessens = paths.lessens_bias(run, judged[0])
        how += f"; “{judged[0].key[1]}” removes some." if lessens else "."
    how += f" {PATHS}" + f" {CLOUD}" * bool(random.any())

    notes = [f"All figures are changes from no steering, on test items. {MARKS}"]
    if run.run["format"] == 1:
        notes.append("An earlier version made this run, and judged one strength of each vector.")
    notes.append(_of_cloud(table[random], table[~random], against))
    if lost := len(every) - len(table):
        notes.append(
            f"Left out: {counted(lost, 'point')} where the text broke down or gave no figure."
        )
    if len(judged) > _PATHS:
        notes.append(f"The {_PATHS} most telling vectors are drawn, and the CSV has them all.")
    return Exhibit(
        "reasoning-and-bias" if plane.across == BIAS else "effect-by-strength",
        title,
        how,
        table,
        partial(_chart, table, plane) if len(table) else None,
        " ".join([*notes, "Click a point to read its replies."]),
        {plane.up: plane.spec, BIAS: ".0%", "Strength": "+g"},
    )


def _points(
    run: Results, plane: Plane, judged: Sequence[Figures]
) -> tuple[pd.DataFrame, list[str]]:
    """Returns every point, and the names of the paths whose random directions are among them."""
    tasks = Counter(figures.verdict["arm"] for figures in judged)
    listed: list[tuple[str, paths.Point, bool]] = []
    clouds: dict[paths.Point, str] = {}  # a refinement shares its parent's directions
    for figures in judged:
        (task, vector), chosen = figures.key, figures.verdict["strength"]
        name = vector if tasks[vector] == 1 and vector != RANDOM else f"{vector} on {task}"
        listed += [(name, point, point.strength == chosen) for point in paths.path(run, figures)]
        if len(clouds) < _CLOUD:
            clouds |= {point: name for point in paths.cloud(run, figures) if point not in clouds}
    listed += [(RANDOM, point, False) for point in clouds]
    columns = [
        "Path",
        "Task",
        "Vector",
        "Strength",
        "Items",
        plane.up,
        BIAS,
        "Chosen on dev",
        "Fluent",
    ]
    table = pd.DataFrame(
        [
            (name, p.task, p.arm, p.strength, p.items, p.gain, p.bias, chosen, p.fluent)
            for name, p, chosen in listed
        ],
        columns=columns,
    ).astype({plane.up: float, BIAS: float, "Fluent": bool})
    unused = [BIAS] * (plane.across != BIAS)
    return table.drop(columns=unused), list(dict.fromkeys(clouds.values()))


def _of_cloud(cloud: pd.DataFrame, own: pd.DataFrame, against: list[str]) -> str:
    """Fewer items scatter a point more, which a reader must know to compare it with a path."""
    if cloud.empty:
        return "There is no cloud, as random directions are tried only against a clear gain."
    told = (
        f"The cloud is {counted(len(cloud), 'random direction')}, tried against {joined(against)}"
    )
    rivals = own["Items"][own["Path"].isin(against)]
    if cloud["Items"].min() < rivals.min():
        return (
            f"{told}. Those that fall behind stop early, so they rest on "
            f"{extent(cloud['Items'], ',')} items, not {extent(rivals, ',')}, and scatter more."
        )
    return f"{told}."


def _drawn(table: pd.DataFrame) -> list[str]:
    return [name for name in table["Path"].unique() if name != RANDOM][:_PATHS]


def _chart(table: pd.DataFrame, plane: Plane) -> charts.Chart:
    names, by_bias = _drawn(table), plane.across == BIAS
    data = pd.DataFrame(
        {"path": table["Path"], "task": table["Task"], "arm": table["Vector"]}
        | {"x": table[plane.across], "y": table[plane.up], "strength": table["Strength"]}
        | {"items": table["Items"], "chosen": table["Chosen on dev"], "row": table.index}
        | {"random": table["Path"] == RANDOM, "negative": table["Strength"] < 0}
    )[table["Path"].isin([*names, RANDOM])]
    own = data[~data["random"]]
    starts = own.drop_duplicates(["path", "negative"]).assign(x=0, y=0, strength=0, chosen=False)
    data = pd.concat([data, starts.assign(row=None)]).sort_values("random", ascending=False)
    push = data["strength"].abs()
    data["size"] = (25 + 60 * push / push.groupby(data["path"]).transform("max")).mask(
        data["random"], 22
    )
    data["best"] = data["path"].isin(names[:1])

    # In this order, a task's own vector takes its colour before its refinement does.
    own_colours = colours(sorted(names), baselines=False)
    shades = {name: own_colours[name] for name in names} | (
        {RANDOM: GREY} if data["random"].any() else {}
    )
    scale = alt.Scale(domain=list(shades), range=list(shades.values()))
    colour = alt.Color("path:N", title=None, scale=scale, legend=charts.legend(shades))
    x_spec = "+.0%" if by_bias else "+~g"
    x_axis = charts.value_axis(plane.across, x_spec, 5)
    x_axis.grid = False
    x_axis.title += " (added or removed)" * by_bias
    # A null result must not fill the frame, and look like a finding.
    across = (0, max(0.5, data["x"].max())) if by_bias else (data["x"].min(), data["x"].max())
    low, high = min(-0.1, data["y"].min()), max(0.25, data["y"].max())
    up = low, high + 0.08 * (high - low) * by_bias  # so that the corner's words clear the paths
    base = alt.Chart().encode(
        alt.X("x:Q", axis=x_axis).scale(domain=across, nice=False, padding=18),
        alt.Y("y:Q", axis=charts.value_axis(plane.up, plane.spec, 5)).scale(
            domain=up, nice=False, padding=26
        ),
    )
    tips = {"arm:N": "Vector", "task:N": "Task", "strength:Q": "Strength", "items:Q": "Test items"}
    tooltip = [alt.Tooltip(field, title=title) for field, title in tips.items()]
    tooltip.append(alt.Tooltip("y:Q", title=plane.up, format=plane.spec))
    tooltip += [alt.Tooltip("x:Q", title=BIAS, format=".0%")] * by_bias
    lines = base.transform_filter("!datum.random").encode(colour)
    dots = base.transform_filter("isValid(datum.row)").encode(colour)
    best = dots.transform_filter("datum.best && datum.chosen").encode(alt.Text("path:N"))
    ink: dict[str, Any] = {"color": charts.INK, "opacity": 0.75}
    # A gradient would go blank when the page's URL changes, so faint discs make the haze.
    haze = partial(base.transform_filter("datum.random").mark_circle, color=GREY, opacity=0.035)
    layers = [
        *(haze(size=alt.ExprRef(f"pow({part} * (26 + width / 18), 2)")) for part in (1, 0.7, 0.4)),
        charts.rule(y=alt.YDatum(0, type="quantitative")),
        *(_corners(plane) if by_bias else ()),
        lines.mark_line(strokeJoin="round").encode(
            alt.Detail("negative:N"),
            alt.Order("size:Q"),
            _either(alt.StrokeDashValue, "datum.negative", [4, 3], [1, 0]),
            _either(alt.StrokeWidthValue, "datum.best", 3, 1.5),
        ),
        lines.transform_filter("datum.chosen").mark_point(size=240, strokeWidth=1.5, opacity=1),
        best.mark_text(dy=-19, fontSize=14, fontWeight=700, limit=180),
        base.transform_filter("datum.best && isValid(datum.row)")
        .mark_text(dx=-6, dy=18, align="right", **ink)
        .encode(alt.Text("strength:Q", format="+~g")),
        dots.mark_circle(cursor="pointer")
        .encode(
            alt.Size("size:Q", scale=None),
            _either(alt.OpacityValue, "datum.random", 0.6, 1),
            tooltip=tooltip,
        )
        .add_params(charts.PICK),
    ]
    return charts.layered(layers, 320, data)


def _corners(plane: Plane) -> list[alt.Chart]:
    """Says in the picture itself what each way means."""
    words = partial(alt.Chart(alt.InlineData([{"row": None}])).mark_text, **_HINT)
    up = words(text=f"↑ {plane.higher.capitalize()}", align="left", baseline="top")
    along = words(text="Flat: only a bias →", align="right", baseline="bottom")
    return [
        up.encode(alt.XValue(4), alt.YValue(0)),
        along.encode(alt.XValue("width"), alt.YValue("height")),
    ]


def _either(channel: Any, test: str, then: object, otherwise: object) -> Any:
    return channel(otherwise, condition={"test": test, "value": then})


def sketch(table: pd.DataFrame, plane: Plane) -> str:
    """Returns the table of `exhibit` as a picture in characters, for a terminal."""
    letters = dict(zip(_drawn(table), ascii_uppercase, strict=False))
    xs, ys = table[plane.across], table[plane.up]
    left, right = min(0, xs.min()), max(0.5 * (plane.across == BIAS), xs.max())
    low, high = min(-0.1, ys.min()), max(0.25, ys.max())
    step = (high - low) / (_ROWS - 1)
    top, bottom = round(high / step), round(low / step)
    grid = {row: ["-" if row == 0 else " "] * _COLUMNS for row in range(top, bottom - 1, -1)}
    # The most telling are written last, so that nothing covers them.
    for name, mark in [(RANDOM, "."), *reversed(letters.items())]:
        for index in table[table["Path"] == name].sort_values("Chosen on dev").index:
            column = round((xs[index] - left) / ((right - left) or 1) * (_COLUMNS - 1))
            chosen = table["Chosen on dev"][index]
            grid[round(ys[index] / step)][column] = mark if chosen else mark.lower()
    ends = [cell(x, ".0%" if plane.across == BIAS else "g") for x in (left, right)]
    lines = [plane.up]
    for row, marks in grid.items():
        label = cell(row * step, plane.spec) if row in (top, 0, bottom) else ""
        lines.append(f"{label:>6} |{''.join(marks)}".rstrip())
    middle = plane.across.center(_COLUMNS - len("".join(ends)))
    lines += [f"{'':>6} +{'-' * _COLUMNS}", f"{'':>8}{ends[0]}{middle}{ends[1]}"]
    key = [f"{letter} {name}" for name, letter in letters.items()]
    return "\n".join([*lines, *key, *[f". {RANDOM}"] * (RANDOM in set(table["Path"]))])
