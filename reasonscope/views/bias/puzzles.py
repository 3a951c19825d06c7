"""One puzzle of the fixed-bias study: its tree of kinds, and each model's answer."""

import json
from functools import partial
from itertools import count
from typing import Any

import altair as alt
import pandas as pd

from reasonscope.evidence.bias import label
from reasonscope.store import Tables
from reasonscope.vectors import UNSTEERED
from reasonscope.views import charts
from reasonscope.views.bias.behaviour import in_order
from reasonscope.views.charts import INK
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.markup import BLUE, GREEN, GREY, ORANGE

INTRODUCTION = (
    "A puzzle describes invented kinds, such as “every dorv is a kelb”, observes that some members "
    "are shy, and asks for the rule. A model can name the child kind (“every dorv is shy”) or "
    "generalise to the parent (“every kelb is shy”). H1 scores the child as right, H2 the parent."
)
LEVELS = ["child", "parent", "both", "neither", "missing"]
_ROLES = {"kind": GREY, "the hidden rule's kind": GREEN, "member": GREY + "66"}
_SEEN = {"observed, to be explained": BLUE, "observed to differ": ORANGE}


def arms(results: Tables) -> pd.DataFrame:
    """Returns a row for each way in which a set of test puzzles was answered, the sets in order.

    A row's `name` is that of its model and readout in the exhibits.
    """
    table = results.frame(
        """SELECT DISTINCT format, condition, model, readout, arm, strength FROM bias_answers
        WHERE split = 'test' ORDER BY ALL"""
    )
    among = table.groupby("format")["model"].unique()
    rows = table.to_dict("records")
    names = [label(row["model"], row["readout"], among[row["format"]]) for row in rows]
    order = in_order(set(table["condition"])).index
    return table.assign(name=names).sort_values("condition", key=lambda c: c.map(order))


def levels(results: Tables, chosen: pd.DataFrame) -> dict[str, list[int]]:
    """Returns the numbers of the puzzles by the level that they were answered with, and "any".

    `chosen` holds the rows of `arms` whose answers count.
    """
    given = results.frame(
        """SELECT model, readout, item, coalesce(level, 'missing') AS level FROM bias_answers
        WHERE (format, condition, split, arm, strength) = (?, ?, 'test', ?, ?) ORDER BY item""",
        chosen[["format", "condition", "arm", "strength"]].iloc[0].tolist(),
    ).merge(chosen[["model", "readout"]])
    found = {"any": given} | {level: given[given["level"] == level] for level in LEVELS}
    return {level: sorted(set(rows["item"].tolist())) for level, rows in found.items()}


def puzzle(
    results: Tables, format: str, condition: str, item: int, arm: str = UNSTEERED, at: float = 0.0
) -> dict[str, Any]:
    """Returns a row of `bias_puzzles` with its `answers`, each with a `name` and a `label`.

    They are the unsteered answers, and then any under the vector `arm` at the strength `at`.
    """
    where, key = "(format, condition, split, item) = (?, ?, 'test', ?)", [format, condition, item]
    given = results.rows(
        f"""FROM bias_answers WHERE {where} AND (arm = ? OR (arm, strength) = (?, ?))
        ORDER BY strength <> 0, model, readout""",
        [*key, UNSTEERED, arm, at],
    )
    models = results.column("SELECT DISTINCT model FROM bias_answers WHERE format = ?", [format])
    for answer in given:
        name = answer["name"] = label(answer["model"], answer["readout"], models)
        name += f", with {arm} at {cell(at, '+g')}" * bool(answer["strength"])
        fit = "exact" if answer["strong"] else "fits" if answer["weak"] else "does not fit"
        judged = f"{answer['level']}, {fit}" if answer["rules"] else "no new rule found"
        answer["label"] = f"{name}: {'missing' if answer['text'] is None else judged}"
    return results.rows(f"FROM bias_puzzles WHERE {where}", key)[0] | {"answers": given}


def tree(puzzle: dict[str, Any]) -> Exhibit:
    """Returns a picture of the kinds and members in a row of `bias_puzzles`."""
    how = "The hidden rule. Each kind branches into its sub-kinds and members."
    nodes = _nodes(puzzle["statements"])
    return Exhibit("puzzle", puzzle["rule"], how, nodes, partial(_chart, nodes))


def _nodes(statements: str) -> pd.DataFrame:
    """Returns each kind and member of a puzzle, placed under the kind that holds it."""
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
        text = "\n".join([name, *claims.get(name, [])])
        role = roles.get(name, "member")
        nodes.append({"Label": text, "Role": role, "depth": depth, "y": y, "leaf": not below})
        return nodes[-1]

    place(kinds[0], 0)["from"] = None
    return pd.DataFrame(nodes)


def _chart(nodes: pd.DataFrame) -> charts.Chart:
    """The tree lies on its side, so that a wide one grows taller and every label keeps its room."""
    colours = {role: c for role, c in (_ROLES | _SEEN).items() if role in set(nodes["Role"])}
    deepest, last = nodes["depth"].max(), nodes["y"].max()
    across = alt.Scale(domain=(-0.1 * deepest, 1.25 * deepest), nice=False)
    down = alt.Scale(domain=(last + 0.4, -0.7), nice=False)
    base = alt.Chart().encode(
        x=alt.X("depth:Q", axis=None, scale=across), y=alt.Y("y:Q", axis=None, scale=down)
    )
    colour = alt.Color("Role:N", title=None, legend=charts.legend(colours)).scale(
        domain=list(colours), range=[*colours.values()]
    )
    edges = base.transform_filter(alt.datum.depth > 0).transform_calculate(up=alt.datum.depth - 1)
    text = base.encode(alt.Text("Label:N"))
    style: dict[str, Any] = {"color": INK, "fontSize": 12, "lineBreak": "\n", "lineHeight": 13}
    extra = "13 * (length(split(datum.Label, '\\n')) - 1)"  # lines after the first grow downwards
    inner = text.mark_text(align="right", dx=-2, dy=alt.expr(f"-15 - {extra}"), **style)
    leaves = text.mark_text(align="left", dx=11, dy=alt.expr(f"-{extra} / 2"), **style)
    layers = [
        edges.mark_rule(color=GREY, opacity=0.5).encode(alt.X2("up:Q"), alt.Y2("from:Q")),
        base.mark_circle(size=170, opacity=1).encode(color=colour),
        inner.transform_filter(~alt.datum.leaf),
        leaves.transform_filter(alt.datum.leaf),
    ]
    return charts.layered(layers, int(48 * last + 150), nodes)
