"""Queries and sentences about the refinement: ablations, sensitivity, subspaces and transfer."""

import pandas as pd

from reasonscope.store import Results
from reasonscope.views.formats import cell
from reasonscope.views.wording import clear_moves, counted, extent

VARIANTS = {
    "naive": "Naive probe",
    "complementary": "Complementary",
    "no-complementary": "No complementary loss",
    "no-subspace": "No subspace loss",
    "neither": "Neither loss, only longer training",
    "random-subspace": "Random subspace of equal rank",
}
CHANGE = "Change from complementary"
MERGED = 0.95
_ORDER = f"position, list_position({list(VARIANTS)}, variant)"


def tasks(run: Results) -> list[str]:
    return run.column("SELECT task FROM tasks SEMI JOIN refinements USING (task) ORDER BY position")


def confound(run: Results, task: str | None = None) -> str:
    """A warning, if a task's naive and refined vectors got different strengths; by default, any."""
    rows = run.rows(
        """SELECT task, a.strength AS naive, b.strength AS refined
        FROM choices a JOIN choices b USING (task) JOIN tasks USING (task)
        WHERE a.arm = task AND b.arm = task || '/complementary' AND naive <> refined
            AND task = coalesce(?, task) ORDER BY position""",
        [task],
    )
    listed = "; ".join(
        f"{row['task']} from {cell(row['naive'], '+g')} to {cell(row['refined'], '+g')}"
        for row in rows
    )
    return listed and (
        f"The strength chosen on dev changes too ({listed}), so not all of the difference is "
        "refinement's."
    )


def ablations(run: Results) -> pd.DataFrame:
    return run.frame(
        f"""SELECT variant AS "Variant", task AS "Task", delta AS "{CHANGE}", delta_low AS "From",
            delta_high AS "To", score AS "Score", strength AS "Strength", items AS "Items",
            vector AS "Vector"
        FROM refinements JOIN ablations USING (task, vector) JOIN tasks USING (task)
        WHERE variant NOT IN ('grid', 'complementary') ORDER BY {_ORDER}"""
    ).replace({"Variant": VARIANTS})


def ablations_title(table: pd.DataFrame) -> str:
    if moves := clear_moves(table["From"], table["To"], "did better", "did worse"):
        return f"Of {counted(len(table), 'ablation')}, {moves}"
    return "No ablation differs clearly from the complementary vector"


def ablations_by_task(table: pd.DataFrame) -> pd.DataFrame:
    return table.pivot_table(CHANGE, "Variant", "Task", sort=False).rename_axis(columns=None)


def geometry(run: Results, task: str) -> pd.DataFrame:
    return run.frame(
        f"""SELECT variant AS "Variant", other_cosine AS "Cosine with the other tasks",
            naive_cosine AS "Cosine with the naive vector", outside AS "Outside its subspace"
        FROM refinements JOIN tasks USING (task) WHERE task = ? AND variant <> 'grid'
        ORDER BY {_ORDER}""",
        [task],
    ).replace({"Variant": VARIANTS})


def geometry_title(table: pd.DataFrame, task: str | None = None) -> str:
    before, after = table["Cosine with the other tasks"].iloc[:2]
    change = f"from {cell(before, '.2f')} to {cell(after, '.2f')}"
    merged = ": they have all but become one vector" if after > MERGED else ""
    cosine = f"the cosine of {task} with the other" if task else "the mean cosine between"
    return f"Refinement takes {cosine} tasks {change}{merged}"


def grid(run: Results) -> pd.DataFrame:
    return run.frame(
        """SELECT task AS "Task", complementary_weight::VARCHAR AS "Complementary weight",
            subspace_weight::VARCHAR AS "Subspace weight", score AS "Score", delta AS "Change",
            other_cosine AS "Cosine with the other tasks", outside AS "Outside its subspace",
            items AS "Items"
        FROM refinements JOIN ablations USING (task, vector) JOIN tasks USING (task)
        WHERE variant = 'grid' ORDER BY position, complementary_weight, subspace_weight"""
    )


def grid_title(cells: pd.DataFrame, task: str) -> str:
    return f"Across {len(cells)} pairs of weights, {task} scores {extent(cells['Score'], '.1%')}"


def grid_by_task(cells: pd.DataFrame) -> pd.DataFrame:
    scores = cells.groupby("Task", sort=False)["Score"]
    return scores.agg(**{"Mean": "mean", "Standard deviation": "std"}).T.rename_axis(columns=None)


def spread_title(by_task: pd.DataFrame) -> str:
    deviations = extent(100 * by_task.loc["Standard deviation"], ".1f")
    return f"Over the grid, a task's score has a standard deviation of {deviations} points"


def subspaces(run: Results) -> pd.DataFrame:
    return run.frame(
        """SELECT task AS "Task", live AS "Live features", candidates AS "Past the quantile",
            cap AS "Cap", len(features) AS "Kept", rank AS "Rank"
        FROM subspaces JOIN tasks USING (task) ORDER BY position"""
    )


def subspaces_title(table: pd.DataFrame, d_model: int) -> str:
    if table["Rank"].min() == d_model:
        return f"Each subspace is all {d_model:,} dimensions, so it constrains nothing"
    ranks = extent(table["Rank"], ",")
    return f"The subspaces span {ranks} of the model's {d_model:,} dimensions"


def transfer(run: Results) -> pd.DataFrame:
    """Every task's vectors on every task, if any was tried away from its own."""
    table = run.frame(
        """SELECT arm AS "Vector", e.task AS "Task", delta AS "Change from unsteered",
            delta_low AS "From", delta_high AS "To", score AS "Score", strength AS "Strength",
            items AS "Items", v.task AS "Made from", kind AS "Kind"
        FROM effects e JOIN vectors v ON name = arm
        JOIN tasks source ON source.task = v.task JOIN tasks target ON target.task = e.task
        WHERE kind IN ('naive', 'complementary') AND chosen AND split = 'test'
            AND variant = 'weak' AND decoding = 'greedy'
        ORDER BY source.position, kind DESC, target.position"""
    )
    table["Clear"] = (table["From"] > 0) | (table["To"] < 0)
    return table if (table["Task"] != table["Made from"]).any() else table[:0]


def transfer_title(table: pd.DataFrame) -> str:
    away = table[table["Task"] != table["Made from"]]
    if moves := clear_moves(away["From"], away["To"]):  # a behaviour has no better or worse
        return f"Of {counted(len(away), 'score')} on another task, {moves}"
    return "No vector clearly changes the score of another task"


def unseen(run: Results, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each task that gives no vector: scores by setting, a column for each task's vector."""
    found = {}
    for task in run.column("SELECT task FROM tasks WHERE NOT extracts ORDER BY position"):
        if len(rows := table[table["Task"] == task]):
            scores = rows.pivot_table("Score", "Kind", "Made from", sort=False)
            baseline = (rows["Score"] - rows["Change from unsteered"]).iloc[0]
            unsteered = pd.DataFrame(baseline, ["unsteered"], scores.columns)
            found[task] = pd.concat([unsteered, scores]).rename_axis(columns=None)
    return found


def unseen_title(scores: pd.DataFrame, task: str) -> str:
    steered = extent(scores.drop("unsteered").stack(), ".1%")
    return f"{task} scores {scores.iloc[0, 0]:.1%} unsteered, and {steered} with others' vectors"


def sentences(run: Results) -> list[str]:
    lines = []
    if geometries := [geometry(run, task) for task in tasks(run)]:
        mean = pd.concat(geometries).groupby("Variant", sort=False).mean()
        lines.append(geometry_title(mean))
    if len(table := subspaces(run)):
        lines.append(subspaces_title(table, run.run["d_model"]))
    for table, title in ((ablations(run), ablations_title), (transfer(run), transfer_title)):
        if len(table):
            lines.append(f"{title(table)} (95% intervals, uncorrected)")
    return [f"{line}." for line in lines]
