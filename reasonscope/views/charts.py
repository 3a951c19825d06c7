"""The common charts, in one theme.

Name a frame's columns as the reader should see them: they become axis titles and tooltips. With
`pick`, a chart reports the row of its frame that was clicked (see `widgets.show`).
Give a channel as its class, because Altair is slow to find the class of a dict.
"""

import json
from functools import partial
from typing import Any

import altair as alt
import pandas as pd

from reasonscope.views import svg
from reasonscope.views.formats import cell, heading
from reasonscope.views.markup import BLUE, GREY, ORANGE
from reasonscope.views.palette import colours
from reasonscope.views.theme import CONFIG, LETTER, NARROW, PADDING, ROOM, legend

Chart = alt.LayerChart

PICK = alt.selection_point(name="pick", fields=["row"], toggle=False, empty=False)
INK = "currentColor"  # the page's text colour, in either theme


def curve(
    data: pd.DataFrame,
    x: str,
    y: str,
    low: str | None = None,
    high: str | None = None,
    *,
    colour: str | None = None,
    dash: str | None = None,
    baseline: float | None = None,
    ring: str | None = None,
    y_format: str = ".2f",
    y_domain: tuple[float, float] | None = None,
    pick: bool = False,
) -> Chart:
    """Lines with interval bands, one for each value of `colour` and `dash`.

    `baseline` is drawn as a grey rule. Points where the column `ring` is true are circled.
    """
    base, field, tooltip = _base(data, dict.fromkeys([y, low, high], y_format))
    x_axis = alt.Axis(grid=False, tickCount=8)
    if pd.api.types.is_integer_dtype(data[x]):
        x_axis.format, x_axis.tickMinStep = "d", 1
    y_scale = alt.Scale(domain=y_domain) if y_domain else alt.Scale(zero=False)
    y_axis = value_axis(y, y_format, 5)
    base = base.encode(
        x=alt.X(f"{field[x]}:Q", title=heading(x), axis=x_axis).scale(
            zero=False, nice=False, padding=16
        ),
        y=alt.Y(f"{field[y]}:Q", title=heading(y), axis=y_axis, scale=y_scale),
        color=_colour(data, colour),
        detail=[alt.Detail(f"{field[dash]}:N")] if dash else [],
    )
    line = base.mark_line(strokeWidth=2)
    if dash:
        key = legend(
            _unique(data[dash]), symbolType="stroke", symbolStrokeColor=GREY, symbolSize=300
        )
        line = line.encode(
            strokeDash=alt.StrokeDash(f"{field[dash]}:N", title=None, legend=key).scale(
                domain=_unique(data[dash]), range=[[1, 0], [6, 4], [2, 3], [9, 3, 2, 3]]
            )
        )
    layers = [line]
    if low and high:
        band = alt.Y(f"{field[low]}:Q", axis=y_axis, scale=y_scale)
        layers.insert(0, base.mark_area(opacity=0.13).encode(y=band, y2=alt.Y2(field[high])))
    if baseline is not None:
        layers.insert(0, rule(y=alt.YDatum(baseline, type="quantitative")))
    if ring:
        rings = base.mark_point(size=260, strokeWidth=1.5, opacity=1, filled=False)
        layers.append(rings.transform_filter(alt.datum[field[ring]]))
    # A line of many points would otherwise be all dots.
    return _finish(data, [*layers, _points(base, tooltip, pick, data[x].nunique() > 15)], 340)


# A curve of shares, on an axis from 0% to 100%.
share_curve = partial(curve, y_format=".0%", y_domain=(0, 1))


def heatmap(
    data: pd.DataFrame,
    x: str,
    y: str,
    value: str,
    *,
    signed: bool = True,
    limit: float | None = None,
    chance: float = 0.0,
    star: str | None = None,
    cross: str | None = None,
    value_format: str = ".2f",
    pick: bool = False,
) -> Chart:
    """Cells in the frame's order, from orange through clear to blue, or blue alone if unsigned.

    Give maps that are compared the same `limit`, the size at which colour is deepest. Sizes
    up to `chance` stay clear. Cells where the column `star` or `cross` is true get that mark.
    """
    base, field, tooltip = _base(data, {value: value_format})
    limit = limit or float(data[value].abs().fillna(0).max()) or 1.0
    # Zero is clear, and the ends are not quite solid, so that cells and text suit either theme.
    domain = [-limit, -chance, chance, limit]
    shades = [ORANGE + "d0", "transparent", "transparent", BLUE + "d0"]
    if not signed:
        domain, shades = domain[2:], shades[2:]
    xs, ys = _unique(data[x]), _unique(data[y])
    # A name cannot be told from its neighbours, so names slant where numbers would be thinned out.
    named = isinstance(xs[0], str)
    needed = LETTER * (
        len(xs) * max(len(str(label)) + 1 for label in xs)
        + max(len(str(label)) for label in ys)
        + 8
    )
    level = f"{ROOM} > {needed:.0f}" if named else "true"
    slant = alt.ExprRef(f"{level} ? 0 : {NARROW} ? -60 : -35")
    align = alt.ExprRef(f"{level} ? 'center' : 'right'")
    base = base.encode(
        x=alt.X(f"{field[x]}:O", title=heading(x))
        .scale(domain=xs)
        .axis(labelAngle=slant, labelAlign=align, labelBaseline="top", labelOverlap=not named),
        y=alt.Y(f"{field[y]}:O", title=heading(y))
        .scale(domain=ys)
        .axis(labelOverlap=not isinstance(ys[0], str)),
        tooltip=tooltip,
    )
    # Swatches: Vega's gradient bar goes blank as soon as a selection changes the page's URL.
    sizes = [limit, (limit + chance) / 2, chance]
    steps = sorted({*sizes, *(0 - size for size in sizes if signed)})
    key = legend(
        [cell(step, value_format).replace("%", " pts") for step in steps],
        type="symbol",
        values=steps,
        labelExpr=_number("datum.value", value_format),
        symbolType="square",
        symbolSize=200,
        symbolStrokeColor=GREY + "60",
        symbolStrokeWidth=1,
    )
    cells = base.mark_rect(cursor="pointer" if pick else "default").encode(
        fill=alt.Fill(f"{field[value]}:Q", title=heading(value), legend=key).scale(
            domain=domain, range=shades, interpolate="rgb", clamp=True
        ),
        stroke=alt.StrokeValue(GREY + "30", **when_picked(INK) if pick else {}),
    )
    layers = [cells.add_params(PICK) if pick else cells]
    texts, marks = [""] * len(data), [""] * len(data)
    if len(xs) <= 12 and len(ys) <= 14:
        # Written here, as in the tables: Vega would round 62.5% the other way.
        unit = " pts" if value_format.startswith("+") else "%"
        texts = [cell(number, value_format).replace("%", unit) for number in data[value]]
    for column, mark in ((star, " ★"), (cross, " ×")):
        if column:
            marks = [text + mark * bool(on) for text, on in zip(marks, data[column], strict=True)]
    if any(texts + marks):
        data = data.assign(_text=texts, _mark=marks)
        cursor = "pointer" if pick else "default"
        layers.append(
            _cell_texts(base, data, len(xs), cursor).transform_filter(
                f"isValid(datum.{field[value]})"
            )
        )
    step = max(13, min(48, 330 // max(1, len(ys))))
    return _finish(data, layers, alt.Step(step))


def _cell_texts(base: alt.Chart, data: pd.DataFrame, across: int, cursor: Any) -> alt.Chart:
    """Where cells are narrow, a figure loses its unit, then shrinks, then leaves only its mark."""
    text, mark = (f"datum.{_fields(data)[column]}" for column in ("_text", "_mark"))
    whole = (data["_text"] + data["_mark"]).str.len().max()
    short = whole - len(" pts") * data["_text"].str.contains("pts").any()
    room = f"width / {across} / 0.58"  # for letters of size 1
    fitted = (
        f"{room} > {12 * whole} ? {text} : {room} > {8 * short} ? replace({text}, ' pts', '') : ''"
    )
    size = alt.ExprRef(f"clamp({room} / {short}, 8, 12)")
    numbers = base.mark_text(color=INK, fontSize=size, cursor=cursor)
    shown = alt.TextValue(alt.ExprRef(f"trim(({fitted}) + {mark})"))
    return numbers.transform_filter(f"{text} || {mark}").encode(shown)


def intervals(
    data: pd.DataFrame,
    label: str,
    value: str,
    low: str | None = None,
    high: str | None = None,
    *,
    colour: str | None = None,
    baseline: float | None = 0,
    value_format: str = ".2f",
    domain: tuple[float, float] | None = None,
    pick: bool = False,
) -> Chart:
    """A dot and its interval for each row, or a bar where there are no intervals.

    Rows that share a label are set one under another, told apart by `colour`.
    """
    base, field, tooltip = _base(data, dict.fromkeys([value, low, high], value_format))
    axis = value_axis(value, value_format, 6)
    scale = alt.Scale(domain=domain) if domain else alt.Scale(zero=not low, padding=10 * bool(low))
    base = base.encode(
        x=alt.X(f"{field[value]}:Q", title=heading(value), axis=axis, scale=scale),
        y=alt.Y(f"{field[label]}:N", title=None)
        .axis(labelOverlap=False)
        .scale(domain=_unique(data[label]), type="band"),
        color=_colour(data, colour, keyed=colour != label),
    )
    deepest = data[label].value_counts().max()
    step = 26 if deepest == 1 else 14 if deepest == 2 else 10
    if deepest > 1:
        base = base.transform_window(place="row_number()", groupby=[field[label]])
        base = base.encode(alt.YOffset("place:O"))
    layers = [] if baseline is None else [rule(x=alt.XDatum(baseline, type="quantitative"))]
    if low and high:
        whisker = alt.X(f"{field[low]}:Q", axis=axis, scale=scale)
        layers.append(base.mark_rule(strokeWidth=2).encode(x=whisker, x2=alt.X2(field[high])))
        return _finish(data, [*layers, _points(base, tooltip, pick)], alt.Step(step))
    bars = base.mark_bar(size=step * 0.6, opacity=0.85).encode(tooltip=tooltip)
    if colour is None:
        falls = {"test": f"datum.{field[value]} < 0", "value": ORANGE}
        bars = bars.encode(alt.ColorValue(BLUE, condition=falls))
    if pick:
        bars = bars.encode(alt.StrokeValue("transparent", **when_picked(INK))).add_params(PICK)
    return _finish(data, [*layers, bars], alt.Step(step))


def layered(layers: list[alt.Chart], height: int | alt.Step, data: pd.DataFrame) -> Chart:
    """Returns these layers as one chart. `data` is for those that have none of their own."""
    for layer in layers:  # Altair copies each four times, and a dict has no unset options to copy
        layer.encoding = alt.FacetedEncoding(**layer.encoding.to_dict(validate=False))
        layer.mark = layer.mark.to_dict(validate=False)
    rows = json.loads(data.to_json(orient="records", double_precision=15))
    return alt.LayerChart(data={"values": rows}, layer=layers, height=height)


def to_spec(chart: Chart) -> dict[str, Any]:
    """Returns the chart as Vega-Lite, in our theme."""
    # Only the width is fitted, so that a legend of several rows takes no room from the marks.
    fitted = {"type": "fit-x", "contains": "padding"}
    return chart.to_dict(validate=False) | {
        "config": CONFIG,
        "autosize": fitted,
        "padding": PADDING,
    }


def to_svg(chart: Chart) -> str:
    """Returns the chart as an SVG document that needs no script or network."""
    return svg.draw(to_spec(chart))


def _base(
    data: pd.DataFrame, specs: dict[str | None, str]
) -> tuple[alt.Chart, dict[str, str], list[alt.Tooltip]]:
    """Returns a layer without data, each column's field, and a tooltip."""
    field = _fields(data)
    tooltip = []
    for column, name in field.items():
        if pd.api.types.is_float_dtype(data[column]):
            spec = specs.get(column, ".3~f")
            spec = spec.replace(".0%", ".1%")  # an axis is rounder than its points
            tooltip.append(alt.Tooltip(f"{name}:Q", title=heading(column), format=spec))
        elif not pd.api.types.is_bool_dtype(data[column]):
            tooltip.append(alt.Tooltip(f"{name}:N", title=heading(column)))
    return alt.Chart(), field, tooltip


def _fields(data: pd.DataFrame) -> dict[str, str]:
    """Vega-Lite reads dots, brackets and colons in a field's name, so fields get plain ones."""
    return {column: f"c{i}" for i, column in enumerate(data.columns)}


def _number(value: str, spec: str) -> str:
    """A Vega expression for a number's text. Zero has no sign, and a signed share is in points."""
    text = f"replace(format({value}, '{spec}'), regexp('^[+](?=[0.]*%?$)'), '')"
    return f"replace({text}, '%', ' pts')" if spec.startswith("+") else text


def value_axis(column: str, spec: str, ticks: int) -> alt.Axis:
    """Returns an axis with about so many ticks, whose labels are numbers in the format `spec`."""
    labels = _number("datum.value", spec)
    count = alt.ExprRef(f"{NARROW} ? 4 : {ticks}")
    axis = alt.Axis(labelExpr=labels, tickCount=count, title=heading(column), grid=True)
    if spec.endswith(".0%"):  # closer ticks would repeat their labels
        axis.tickMinStep = 0.01
    return axis


def _colour(data: pd.DataFrame, column: str | None, keyed: bool = True) -> Any:
    if column is None:
        return alt.ColorValue(BLUE)
    names = _unique(data[column])
    palette = colours(map(str, names), by_name=column.lower() in ("task", "vector"))
    scale = alt.Scale(domain=names, range=list(palette.values()))
    shown = keyed and len(names) > 1
    key = legend(names) if shown else None
    return alt.Color(f"{_fields(data)[column]}:N", title=None, scale=scale, legend=key)


def _points(base: alt.Chart, tooltip: list[Any], pick: bool, small: bool = False) -> alt.Chart:
    if not pick:
        return base.mark_circle(size=18 if small else 55, opacity=1).encode(tooltip=tooltip)
    points = base.mark_circle(opacity=1, cursor="pointer")
    return points.encode(alt.SizeValue(80, **when_picked(200)), tooltip=tooltip).add_params(PICK)


def when_picked(value: object) -> dict[str, Any]:
    """Returns the keywords that give a channel this value on the row that was clicked."""
    return {"condition": {"param": PICK.name, "empty": False, "value": value}}


def rule(**at: Any) -> alt.Chart:
    """Returns a dashed grey line across the chart, at the given `x` or `y`."""
    line = alt.Chart(alt.InlineData([{"row": None}]))
    return line.mark_rule(color=GREY, strokeDash=[4, 3]).encode(**at)


def _finish(data: pd.DataFrame, layers: list[alt.Chart], height: int | alt.Step) -> Chart:
    rows = data.rename(columns=_fields(data)).assign(row=range(len(data)))
    return layered(layers, height, rows)


def _unique(column: pd.Series) -> list[Any]:
    return column.drop_duplicates().tolist()
