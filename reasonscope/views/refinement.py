"""The refinement's exhibits: its weights, ablations, sensitivity, subspaces and transfer."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from reasonscope.evidence.claims import LEAST
from reasonscope.evidence.refinement import APART
from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.study.sae import PAPER_WEIGHTS
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.wording import clear_moves, counted, extent

VARIANTS = {
    "naive": "Naive probe",
    "complementary": "Complementary",
    "apart": "Weights that keep the vectors apart",
    "paper": "The paper's weights",
    "no-complementary": "No complementary loss",
    "no-subspace": "No subspace loss",
    "neither": "Neither loss, only longer training",
    "random-subspace": "Random subspace of equal rank",
}
CHANGE = "Change from complementary"
_FROM_UNSTEERED = "Change from unsteered"
MERGED = 0.95  # vectors with a larger cosine are all but one vector
_CLEARLY = "“Clearly”: the paired 95% interval excludes 0, uncorrected for the number of intervals."
_ORDER = f"position, list_position({list(VARIANTS)}, variant)"

# Each variant with its score, and with the full refinement that the score is set against.
_ABLATED = """refinements JOIN ablations USING (task, vector) JOIN tasks USING (task) JOIN (
    SELECT task, vector AS "Against", strength AS "Its strength"
    FROM refinements JOIN ablations USING (task, vector) WHERE variant = 'complementary'
) USING (task)"""


def tasks(run: Results) -> list[str]:
    """Returns the tasks whose vectors were refined."""
    return run.column("SELECT task FROM tasks SEMI JOIN refinements USING (task) ORDER BY position")


def confound(run: Results, task: str | None = None) -> str:
    """Returns a warning if dev chose different strengths for a vector and its refinement.

    It is about one task, or by default all. Without such a difference it is empty.
    """
    rows = run.rows(
        """SELECT task, a.strength AS naive, b.strength AS refined
        FROM judged_arms a JOIN judged_arms b USING (task) JOIN tasks USING (task)
        WHERE b.parent = a.arm AND naive <> refined AND task = coalesce(?, task)
        ORDER BY position""",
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


def _unequal(table: pd.DataFrame) -> str:
    """Returns a warning on the ablations that were not run at the full refinement's strength."""
    unlike = table[table["Strength"] != table["Its strength"]]
    listed = "; ".join(
        f"{row['Variant'].lower()} on {row['Task']}, {cell(row['Strength'], '+g')} against "
        f"{cell(row['Its strength'], '+g')}"
        + ", the opposite way"
        * (row["Strength"] * row["Its strength"] < 0)
        for row in unlike.to_dict("records")
    )
    return listed and f" Some differ in strength too, as each has its own choice on dev: {listed}."


def _by_task(
    name: str, title: str, how: str, ours: pd.DataFrame, theirs: pd.DataFrame | None, spec: str
) -> Exhibit:
    """Returns a table with a column for each task, and with the paper's rows under ours."""
    table = published.beside(ours.rename_axis(columns=None), theirs, ours.index.name)
    note, formats = published.NOTE * (theirs is not None), dict.fromkeys(table, spec)
    return Exhibit(name, title, how, table, note=note, formats=formats)


def weights(run: Results) -> Exhibit:
    """Returns which weights the complementary vectors have, and why."""
    table = run.frame(
        """SELECT complementary_weight AS "Complementary weight",
            subspace_weight AS "Subspace weight", chosen AS "Chosen", cosine AS "Largest cosine",
            gain AS "Gain on dev", gain_low AS "From", gain_high AS "To", sound AS "Sound"
        FROM weight_choice ORDER BY position"""
    )
    [used] = run.rows(
        """SELECT complementary_weight AS "Complementary weight",
            subspace_weight AS "Subspace weight", max(other_cosine) AS "Cosine with the other tasks"
        FROM refinements WHERE variant = 'complementary' GROUP BY ALL"""
    )
    complementary, subspace, _ = used.values()
    whose = "the paper's weights" if (complementary, subspace) == PAPER_WEIGHTS else "the weights"
    named = f"{whose} {complementary:g} (complementary) and {subspace:g} (subspace)"
    formats = {"Complementary weight": "g", "Subspace weight": "g"}
    if table.empty:
        how = (
            "They were not chosen on dev. To let dev choose, run the study with neither "
            "refine.complementary_weight nor refine.subspace_weight."
        )
        title = f"The study fixed {named}"
        return Exhibit("weights", title, how, pd.DataFrame([used]), formats=formats)
    start, items = table.iloc[0], run.value("SELECT max(items) FROM weight_choice")
    if not start["Chosen"]:
        title = f"Dev chose {named}, which steer clearly better than the start"
    else:
        apart = start["Largest cosine"] <= APART
        state = "keep the vectors apart" if apart else "add no pull to vectors that are alike"
        asked = "no others steer clearly better on dev" if items else "dev compared no others"
        title = f"Refinement uses {named}: they {state}, and {asked}"
    how = (
        "The first row is the start: the paper's weights, with the complementary one lowered until "
        f"no two vectors have a cosine above {APART}. Another row wins only if its gain over the "
        f"start is at least {LEAST}, its interval lies above 0, and it is sound: it keeps the "
        "fluency and the answers that the start keeps."
    )
    note = (
        f"{items or 0:,} dev items, and no test item. The gain is in the main measure, as a mean "
        "over tasks. Its paired 95% interval is widened for the number of rows compared."
    )
    formats |= dict.fromkeys(["Gain on dev", "From", "To"], "+.3f")
    return Exhibit("weights", title, how, table, note=note, formats=formats)


def ablations(run: Results) -> Exhibit | None:
    """Returns what leaving out each part of the refinement does to the score."""
    table = run.frame(
        f"""SELECT variant AS "Variant", task AS "Task", delta AS "{CHANGE}", delta_low AS "From",
            delta_high AS "To", score AS "Score", strength AS "Strength", items AS "Items",
            vector AS "Vector", "Against", "Its strength"
        FROM {_ABLATED}
        WHERE variant NOT IN ('grid', 'complementary') ORDER BY {_ORDER}"""
    ).replace({"Variant": VARIANTS})
    if table.empty:
        return None
    moves = clear_moves(table["From"], table["To"], "did better", "did worse")
    none = "No ablation differs clearly from the complementary vector"
    borrowed = " Refined variants take the complementary vector's strength."
    borrowed *= not run.study["refine"]["own_strength"]
    dots = partial(charts.intervals, table, "Variant", CHANGE, "From", "To")
    return Exhibit(
        "ablations",
        f"Of {counted(len(table), 'ablation')}, {moves}" if moves else none,
        "Left of 0, the full refinement did better. Click a point to read its replies beside "
        f"the full refinement's.{_unequal(table)}",
        table,
        partial(dots, colour="Task", value_format="+.0%", pick=True),
        f"{table['Items'].max():,} test items, greedy decoding. {_CLEARLY}{borrowed}",
    )


def table_two(ablations: Exhibit) -> Exhibit:
    """Returns the changes in that exhibit beside the paper's."""
    ours = ablations.table.pivot_table(CHANGE, "Variant", "Task", sort=False)
    title = "Ablations beside the paper's Table 2"
    how = "Each variant's score minus the complementary vector's."
    how += _unequal(ablations.table)
    return _by_task("table-2", title, how, ours, published.ablations().rename(VARIANTS), "+.2%")


def geometry(run: Results, task: str | None = None) -> Exhibit:
    """Returns where each variant's vector points, for one task or as the mean over all."""
    table = run.frame(
        f"""SELECT variant AS "Variant", other_cosine AS "Cosine with the other tasks",
            naive_cosine AS "Cosine with the naive vector", outside AS "Outside its subspace"
        FROM refinements JOIN tasks USING (task)
        WHERE task = coalesce(?, task) AND variant <> 'grid' ORDER BY {_ORDER}""",
        [task],
    )
    table = table.replace({"Variant": VARIANTS}).groupby("Variant", sort=False).mean().reset_index()
    before, after = table["Cosine with the other tasks"].iloc[:2]
    merged = ": they have all but become one vector" if after > MERGED else ""
    what = f"the cosine of {task} with the other" if task else "the mean cosine between"
    return Exhibit(
        "geometry",
        f"Refinement takes {what} tasks from {cell(before, '.2f')} to {cell(after, '.2f')}{merged}",
        "The complementary loss should raise the first column, and the subspace loss should "
        "lower the last: the share of the vector's squared length outside its SAE subspace.",
        table,
        note=confound(run, task),
        formats={"Outside its subspace": ".1%"},
    )


def sensitivity(run: Results, task: str, beside: bool = False) -> list[Exhibit]:
    """Returns a task's scores over the grid of loss weights, and every task's spread over it.

    `beside` adds the paper's figures. A task without a grid gives no exhibits.
    """
    grid = run.frame(
        f"""SELECT task AS "Task", complementary_weight::VARCHAR AS "Complementary weight",
            subspace_weight::VARCHAR AS "Subspace weight", score AS "Score", delta AS "Change",
            other_cosine AS "Cosine with the other tasks", outside AS "Outside its subspace",
            items AS "Items", vector AS "Vector", strength AS "Strength", "Against"
        FROM {_ABLATED}
        WHERE variant = 'grid' ORDER BY position, complementary_weight, subspace_weight"""
    )
    if not len(cells := grid[grid["Task"] == task]):
        return []
    axes, limit = ("Subspace weight", "Complementary weight"), max(grid["Change"].abs().max(), 0.05)
    drawn = partial(charts.heatmap, cells, *axes, "Change")
    scores = Exhibit(
        "sensitivity",
        f"Across {len(cells)} pairs of weights, {task} scores {extent(cells['Score'], '.1%')}",
        "Each cell's score minus the complementary vector's. Click a cell to read its replies.",
        cells,
        partial(drawn, limit=limit, value_format="+.1%", pick=True),
        f"{cells['Items'].max():,} test items, greedy decoding.",
    )
    by_task = grid.groupby("Task", sort=False)["Score"]
    ours = by_task.agg(**{"Mean": "mean", "Standard deviation": "std"}).T.rename_axis("Score")
    deviations = extent(100 * ours.loc["Standard deviation"], ".1f")
    title = f"Over the grid, a task's score has a standard deviation of {deviations} points"
    how = (
        "As in the paper's Table 5. All cells share their items, so the deviation is not the "
        "uncertainty of the mean."
    )
    theirs, spec = (published.sensitivity(), ".2%") if beside else (None, ".1%")
    return [scores, _by_task("table-5", title, how, ours, theirs, spec)]


def subspaces(run: Results) -> Exhibit | None:
    """Returns how many SAE features each task's subspace keeps, and its rank."""
    table = run.frame(
        """SELECT task AS "Task", live AS "Live features", candidates AS "Past the quantile",
            cap AS "Cap", len(features) AS "Kept", rank AS "Rank"
        FROM subspaces JOIN tasks USING (task) ORDER BY position"""
    )
    if table.empty:
        return None
    width = run.run["d_model"]
    title = f"The subspaces span {extent(table['Rank'], ',')} of the model's {width:,} dimensions"
    if table["Rank"].min() == width:
        title = f"Each subspace is all {width:,} dimensions, so it constrains nothing"
    how = (
        "Of the SAE features that fire on a task's pairs, those that favour success most pass the "
        "quantile, and the strongest of those are kept, up to the cap."
    )
    return Exhibit("subspaces", title, how, table)


def transfer(run: Results) -> Exhibit | None:
    """Returns every task's vectors on every task, if any was tried away from its own."""
    table = run.frame(
        f"""SELECT arm AS "Vector", e.task AS "Task", delta AS "{_FROM_UNSTEERED}",
            delta_low AS "From", delta_high AS "To", score AS "Score", strength AS "Strength",
            items AS "Items", v.task AS "Made from", kind AS "Kind"
        FROM effects e JOIN judged_vectors v ON name = arm
        JOIN tasks source ON source.task = v.task JOIN tasks target ON target.task = e.task
        WHERE chosen AND split = 'test' AND variant = 'weak' AND decoding = 'greedy'
        ORDER BY source.position, kind DESC, target.position"""
    )
    if not len(away := table[table["Task"] != table["Made from"]]):
        return None
    table["Clear"] = (table["From"] > 0) | (table["To"] < 0)
    moves = clear_moves(away["From"], away["To"])  # a behaviour has no better or worse
    none = "None of these vectors clearly changes the score of another task"
    limit = max(table[_FROM_UNSTEERED].abs().max(), 0.05)
    # Dev may choose opposite strengths for a vector and its refinement, so a row names its own.
    tried = table.groupby("Vector")["Strength"].agg(_strengths)
    table.insert(0, "Steering", table["Vector"] + " at " + table["Vector"].map(tried))
    cells = partial(charts.heatmap, table, "Task", "Steering", _FROM_UNSTEERED)
    return Exhibit(
        "transfer",
        f"Of {counted(len(away), 'score')} on another task, {moves}" if moves else none,
        "Every task's vectors on every task. Only a starred cell changed clearly, however deep "
        "another's colour. Hover for the interval; click a cell to read its replies.",
        table,
        partial(cells, limit=limit, star="Clear", value_format="+.1%", pick=True),
        f"{extent(table['Items'], ',')} test items, greedy decoding. {_CLEARLY}",
    )


def _strengths(strengths: pd.Series) -> str:
    return " or ".join(cell(strength, "+g") for strength in sorted(set(strengths)))


def unseen(run: Results, transfer: Exhibit, beside: bool = False) -> Iterator[Exhibit]:
    """Yields the scores in that exhibit for each task that gives no vector of its own."""
    for task in run.column("SELECT task FROM tasks WHERE NOT extracts ORDER BY position"):
        if len(rows := transfer.table[transfer.table["Task"] == task]):
            scores = rows.pivot_table("Score", "Kind", "Made from", sort=False)
            baseline = (rows["Score"] - rows[_FROM_UNSTEERED]).iloc[0]
            unsteered = pd.DataFrame(baseline, ["unsteered"], scores.columns)
            steered = extent(scores.stack(), ".1%")
            is_gsm8k = run.study["tasks"][task].get("benchmark") == "gsm8k"
            yield _by_task(
                f"transfer-{task}",
                f"{task} scores {baseline:.1%} unsteered, and {steered} with others' vectors",
                "No vector was made from this task. A column names the task that one was made "
                "from, as in the paper's Table 3; the map above gives each vector's strength, "
                "which may differ in sign, and says which changes are clear.",
                pd.concat([unsteered, scores]).rename_axis("Steering"),
                published.gsm8k() if beside and is_gsm8k else None,
                ".2%" if beside else ".1%",  # the paper gives two decimals
            )


def sentences(run: Results) -> list[str]:
    """Returns the titles of the main exhibits, for a report."""
    refined = [weights(run), geometry(run)] if tasks(run) else []
    described = filter(None, [*refined, subspaces(run)])
    tested = filter(None, [ablations(run), transfer(run)])
    lines = [f"{each.title}." for each in described]
    return lines + [f"{each.title} (95% intervals, uncorrected)." for each in tested]
