"""The two pictures that only the fixed-bias study needs: the conservation plot, a puzzle's tree."""

import json
from itertools import count
from typing import Any

import altair as alt
import pandas as pd

from reasonscope.views import charts
from reasonscope.views.bias.behaviour import PUBLISHED, TENDENCY
from reasonscope.views.charts import INK
from reasonscope.views.markup import BLUE, GREEN, GREY, ORANGE

_ROLES = {"kind": GREY, "the hidden rule's kind": GREEN, "member": GREY + "66"}
_SHAPES = ["diamond", "square", "triangle-up", "triangle-down", "cross"]
_SEEN = {"observed, to be explained": BLUE, "observed to differ": ORANGE}


def with_published(ours: pd.DataFrame) -> pd.DataFrame:
    theirs = pd.DataFrame(
        {"Model": name, "H1": h1, "H2": h2, TENDENCY: (h2 + 1 - h1) / 2, "Source": "published"}
        for name, (h1, h2) in PUBLISHED.items()
    )
    return pd.concat([ours.assign(Source="this run"), theirs], ignore_index=True)


def conservation(data: pd.DataFrame) -> alt.LayerChart:
    """Ours are filled, with crossed intervals; published figures are hollow, grey and named so."""

    def axis(channel: Any, field: str) -> Any:
        title = (
            "H1: accuracy if child is right" if "1" in field else "H2: accuracy if parent is right"
        )
        ticks = alt.Axis(format=".0%", tickCount=5, title=title)
        return channel(f"{field}:Q", scale=alt.Scale(domain=(0, 1), padding=10), axis=ticks)

    own, others = (data[data["Source"] == source] for source in ("this run", "published"))
    own = own.assign(Label=own["Model"] + own[TENDENCY].map(", tendency {:.2f}".format))
    colours = charts.colours(own["Label"], by_name=False)
    colour = alt.Color("Label:N", title=None).scale(domain=list(colours), range=[*colours.values()])
    place = {"x": axis(alt.X, "H1"), "y": axis(alt.Y, "H2")}
    tooltip = [
        alt.Tooltip("Model:N"),
        alt.Tooltip("Source:N"),
        *(alt.Tooltip(f"{c}:Q", format=".1%") for c in ("H1", "H2", TENDENCY)),
    ]
    ours = alt.Chart().encode(**place, color=colour.legend(columns=3))
    theirs = alt.Chart(others.assign(Name=others["Model"] + " (published)")).encode(**place)
    line = alt.Chart(pd.DataFrame({"H1": [0, 1], "H2": [1, 0]})).encode(**place)
    # Named in a key: beside their points, the names would run into each other and into ours.
    shape = alt.Shape("Name:N", title=None, sort=None).scale(range=_SHAPES)
    shape = shape.legend(
        orient="right", symbolStrokeColor=GREY, symbolStrokeWidth=1.5, rowPadding=6
    )
    layers = [
        line.mark_line(color=GREY, strokeDash=[4, 3], strokeWidth=1),
        theirs.mark_point(color=GREY, size=70, opacity=1).encode(shape, tooltip=tooltip),
        ours.mark_rule(strokeWidth=1.5).encode(x=axis(alt.X, "H1 low"), x2=alt.X2("H1 high:Q")),
        ours.mark_rule(strokeWidth=1.5).encode(y=axis(alt.Y, "H2 low"), y2=alt.Y2("H2 high:Q")),
        ours.mark_circle(size=110, opacity=1).encode(tooltip=tooltip),
    ]
    return charts.layered(layers, 420, own)


def tree_nodes(statements: str) -> pd.DataFrame:
    """From `bias_puzzles.statements`: each kind and member, placed under the kind that holds it."""
    puzzle = json.loads(statements)
    kinds, (subject, predicate, target, every) = puzzle["kinds"], puzzle["rule"]
    above = {fact[0]: fact[1] for fact in puzzle["facts"] if fact[1] in kinds}
    if not every:  # the membership to be found
        above[subject] = predicate
    roles = dict.fromkeys(kinds, "kind") | {subject if every else predicate: list(_ROLES)[1]}
    claims: dict[str, list[str]] = {}
    for name, claim, negated, general in puzzle["facts"] + puzzle["observations"]:
        if claim not in kinds:
            claims.setdefault(name, []).append("not " * negated + claim)
            if not general:
                roles[name] = list(_SEEN)[every and negated != target]
    nodes: list[dict[str, Any]] = []
    rows = count()

    def place(name: str, depth: int) -> dict[str, Any]:
        under = sorted(child for child, kind in above.items() if kind == name)
        below = [place(child, depth + 1) for child in under if above.pop(child, None)]
        y = sum(node["y"] for node in below) / len(below) if below else next(rows)
        for node in below:
            node["from"] = y
        label = "\n".join([name, *claims.get(name, [])])
        role = roles.get(name, "member")
        nodes.append({"Label": label, "Role": role, "depth": depth, "y": y, "leaf": not below})
        return nodes[-1]

    place(kinds[0], 0)["from"] = None
    return pd.DataFrame(nodes)


def tree(nodes: pd.DataFrame) -> alt.LayerChart:
    """On its side, so that a wide tree makes it taller and every label keeps its room."""
    colours = {role: c for role, c in (_ROLES | _SEEN).items() if role in set(nodes["Role"])}
    deepest, last = nodes["depth"].max(), nodes["y"].max()
    across = alt.Scale(domain=(-0.1 * deepest, 1.25 * deepest), nice=False)
    down = alt.Scale(domain=(last + 0.4, -0.7), nice=False)
    base = alt.Chart().encode(
        x=alt.X("depth:Q", axis=None, scale=across), y=alt.Y("y:Q", axis=None, scale=down)
    )
    colour = alt.Color("Role:N", title=None).scale(domain=list(colours), range=[*colours.values()])
    edges = base.transform_filter(alt.datum.depth > 0).transform_calculate(up=alt.datum.depth - 1)
    text = base.encode(alt.Text("Label:N"))
    style: dict[str, Any] = {"color": INK, "fontSize": 12, "lineBreak": "\n", "lineHeight": 13}
    extra = "13 * (length(split(datum.Label, '\\n')) - 1)"  # lines after the first grow downwards
    inner = text.mark_text(align="right", dx=-2, dy=alt.expr(f"-15 - {extra}"), **style)
    leaves = text.mark_text(align="left", dx=11, dy=alt.expr(f"-{extra} / 2"), **style)
    layers = [
        edges.mark_rule(color=GREY, opacity=0.5).encode(alt.X2("up:Q"), alt.Y2("from:Q")),
        base.mark_circle(size=170, opacity=1).encode(color=colour.legend(columns=2)),
        inner.transform_filter(~alt.datum.leaf),
        leaves.transform_filter(alt.datum.leaf),
    ]
    return charts.layered(layers, int(48 * last + 150), nodes)
