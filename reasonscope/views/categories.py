"""What each vector does within each value of a task's `by` columns."""

from functools import partial

import pandas as pd

from reasonscope.evidence.categories import MOST_VALUES
from reasonscope.evidence.ranking import LEVEL
from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import Figure, cell
from reasonscope.views.generations import category_label
from reasonscope.views.ranking import NAME
from reasonscope.views.wording import counted, in_points

ROWS = f"""
SELECT task, by_column AS "column", category, {NAME} AS vector, strength, items, baseline, score,
    change, change_low, change_high, p, p_holm, p_holm < {LEVEL} AS clear
FROM categories c JOIN tasks t USING (task) ORDER BY t.position, c.position, variant DESC, arm
"""
_REST = f"(beyond the {MOST_VALUES} commonest)"
_EMPTY = "(empty)"
_CLEAR = "is clear after Holm's correction for all the categories and vectors of the task."
_BIAS = "A score can also move through a bias, so read it beside the vector's verdict."


def columns(run: Results) -> dict[str, list[str]]:
    """Returns, by task, the columns that its results are split by."""
    rows = run.frame(ROWS).groupby("task", sort=False)["column"]
    return {str(task): list(own.unique()) for task, own in rows}


def overview(run: Results, task: str, column: str) -> Exhibit:
    """Returns each vector's change in each category, as a heat map."""
    data = _of_column(run, task, column)
    drawn = data[["vector", "category", "change", "items", "baseline", "score", "clear"]]
    return Exhibit(
        "categories",
        _title(data),
        f"The change of the test score from no steering, the commonest category first. A starred "
        f"change {_CLEAR} Small categories swing widely by chance.",
        data,
        partial(
            charts.heatmap,
            drawn,
            "vector",
            "category",
            "change",
            star="clear",
            value_format="+.0%",
            pick=True,
        ),
        f"{_BIAS} Click a cell to read its replies.",
    )


def replies_of(run: Results, place: pd.Series) -> dict[str, object]:
    """Returns the selections with which Examples shows a cell of `overview`."""
    sql = f"SELECT arm, variant FROM categories WHERE task = ? AND {NAME} = ? LIMIT 1"
    (row,) = run.rows(sql, [place["task"], place["vector"]])
    value = {_REST: None, _EMPTY: ""}.get(place["category"], place["category"])
    arm = {"vector": row["arm"], "strength": place["strength"], "variant": row["variant"]}
    where = {"task": place["task"], "split": "test"}
    return where | arm | {"category": category_label(place["column"], value)}


def table(run: Results, task: str, column: str) -> Exhibit:
    """Returns a table with a row for each category, and each vector's change in it."""
    data, rows = _of_column(run, task, column), {}
    for row in data.sort_values("items", kind="stable").itertuples():
        # Where a judge left some replies unscored, the fullest arm gives the first columns.
        rows[row.category] = {"Items": row.items, "No steering (%)": 100 * row.baseline}
    for row in data.itertuples():
        change = cell(100 * row.change, "+.1f") + "*" * row.clear
        numbers = {"": 100 * row.change, ": clear": row.clear}
        rows[row.category][f"With {row.vector}"] = Figure(change, numbers)
    ordered = [{"Category": name} | rows[name] for name in data["category"].unique()]
    return Exhibit(
        "category-changes",
        _title(data),
        f"Changes of the test score are in points. One with an asterisk {_CLEAR} {_BIAS}",
        pd.DataFrame(ordered),
        formats={"No steering (%)": ".1f"},
    )


def of_vector(run: Results, task: str, column: str, vector: str) -> Exhibit:
    """Returns one vector's score, baseline and paired change in each category."""
    data = _of_column(run, task, column).query("vector == @vector")
    changes = data[["change", "change_low", "change_high"]].to_numpy()
    shown = data[["category", "items", "baseline", "score"]].assign(
        change_in_points=[in_points(*row) for row in changes],
        corrected_p=data["p_holm"],
        clear=data["clear"],
    )
    return Exhibit(
        "category-scores",
        f"{vector} clearly changes the score in {data['clear'].sum()} of {len(data)} categories",
        "Brackets hold paired 95% intervals, which are not corrected for their number.",
        shown,
        formats={"baseline": ".1%", "score": ".1%", "corrected_p": ".2g"},
    )


def _of_column(run: Results, task: str, column: str) -> pd.DataFrame:
    data = run.frame(ROWS)
    data = data[(data["task"] == task) & (data["column"] == column)].reset_index(drop=True)
    return data.assign(category=data["category"].fillna(_REST).replace("", _EMPTY))


def _title(data: pd.DataFrame) -> str:
    start, clear = f"On {data['task'][0]} by {data['column'][0]}", data[data["clear"]]
    if clear.empty:
        return f"{start}, no change within a category is clear"
    top = clear.loc[clear["change"].abs().idxmax()]
    largest = "; the largest is" if len(clear) > 1 else ":"
    return (
        f"{start}, the tests find {counted(len(clear), 'clear change')}{largest} "
        f"{cell(100 * top['change'], '+.1f')} points, with {top['vector']} where "
        f"{top['column']} is “{top['category']}”"
    )
