"""What each part of the refinement adds, and whether the vectors carry over to other tasks."""

import pandas as pd
import streamlit as st

from reasonscope.study import published
from reasonscope.ui import feature_widgets, shell, widgets
from reasonscope.ui.generation_widgets import open_replies
from reasonscope.views import charts, refinement_tables
from reasonscope.views.refinement_tables import CHANGE, VARIANTS
from reasonscope.views.wording import extent

CLEARLY = "“Clearly”: the paired 95% interval excludes 0, uncorrected for the number of intervals."

run = shell.start("Refinement", "Do the tasks' vectors gain from being refined together?")
beside = widgets.choose_published(run.run["model"], [published.LLAMA])
SHARE = ".2%" if beside else ".1%"  # the paper gives two decimals


def by_task(ours: pd.DataFrame, theirs: pd.DataFrame | None, spec: str, **text: str) -> None:
    """A table with a column for each task, and the paper's rows under ours if asked for."""
    theirs = theirs if beside else None
    table = published.beside(ours, theirs, "Row").rename(columns={"Row": text.pop("label")})
    formats = dict.fromkeys(table.select_dtypes(float), spec)
    widgets.table(table, formats=formats, note=published.NOTE * (theirs is not None), **text)


def show_geometry(task: str) -> None:
    table = refinement_tables.geometry(run, task)
    widgets.table(
        table,
        title=refinement_tables.geometry_title(table, task),
        how="The complementary loss should raise the first column, and the subspace loss should "
        "lower the last: the share of the vector's squared length outside its SAE subspace.",
        name="geometry",
        formats={"Outside its subspace": ".1%"},
    )


def show_ablations() -> None:
    table = refinement_tables.ablations(run)
    own = run.study["refine"]["own_strength"]
    borrowed = "" if own else " Refined variants take the complementary vector's strength."
    chart = charts.intervals(
        table, "Variant", CHANGE, "From", "To", colour="Task", value_format="+.0%", pick=True
    )
    open_replies(
        widgets.figure(
            chart,
            table,
            title=refinement_tables.ablations_title(table),
            how="Left of 0, the full refinement did better. Click a point to read its replies.",
            name="ablations",
            note=f"{table['Items'].max():,} test items, greedy decoding. {CLEARLY}{borrowed}",
        )
    )
    if beside:
        by_task(
            refinement_tables.ablations_by_task(table),
            published.ablations().rename(VARIANTS),
            "+.2%",
            label="Variant",
            title="Ablations beside the paper's Table 2",
            how="Each variant's score minus the complementary vector's.",
            name="table-2",
        )


def show_grid(task: str) -> None:
    grid = refinement_tables.grid(run)
    if not len(cells := grid[grid["Task"] == task]):
        return
    axes = "Subspace weight", "Complementary weight"
    limit = max(grid["Change"].abs().max(), 0.05)
    widgets.figure(
        charts.heatmap(cells, *axes, "Change", limit=limit, value_format="+.1%"),
        cells,
        title=refinement_tables.grid_title(cells, task),
        how="Each cell's score minus the score at the study's own weights.",
        name="sensitivity",
        note=f"{cells['Items'].max():,} test items, greedy decoding.",
    )
    spread = refinement_tables.grid_by_task(grid)
    by_task(
        spread,
        published.sensitivity(),
        SHARE,
        label="Score",
        title=refinement_tables.spread_title(spread),
        how="As in the paper's Table 5. All cells share their items, so the deviation is not the "
        "uncertainty of the mean.",
        name="table-5",
    )


def show_transfer(table: pd.DataFrame) -> None:
    change = "Change from unsteered"
    limit = max(table[change].abs().max(), 0.05)
    chart = charts.heatmap(
        table, "Task", "Vector", change, limit=limit, star="Clear", value_format="+.1%", pick=True
    )
    open_replies(
        widgets.figure(
            chart,
            table,
            title=refinement_tables.transfer_title(table),
            how="Every task's vectors on every task. Only a starred cell changed clearly, however "
            "deep another's colour. Hover for the interval; click a cell to read its replies.",
            name="transfer",
            note=f"{extent(table['Items'], ',')} test items, greedy decoding. {CLEARLY}",
        )
    )
    for target, scores in refinement_tables.unseen(run, table).items():
        is_gsm8k = run.study["tasks"][target].get("benchmark") == "gsm8k"
        by_task(
            scores,
            published.gsm8k() if is_gsm8k else None,
            SHARE,
            label="Steering",
            title=refinement_tables.unseen_title(scores, target),
            how="No vector was made from this task. A column names the task that one was made "
            "from, as in the paper's Table 3; the map above says which changes are clear.",
            name=f"transfer-{target}",
        )


if len(run.study["tasks"]) < 2:
    widgets.notice("Refinement and transfer take two or more tasks. Add one to the study file.")
    st.stop()
if shell.require(run, "refinements", "refine", stop=False):
    if shell.require(run, "ablations", stop=False):
        show_ablations()
    with st.container(width=260):
        chosen = shell.choose("task", "Task", refinement_tables.tasks(run))
    show_geometry(chosen)
    show_grid(chosen)
if len(transfer := refinement_tables.transfer(run)):
    show_transfer(transfer)
elif missing := run.missing("transfer"):
    widgets.notice(missing)
if len(subspaces := refinement_tables.subspaces(run)):
    widgets.table(
        subspaces,
        title=refinement_tables.subspaces_title(subspaces, run.run["d_model"]),
        how="Of the SAE features that fire on a task's pairs, those that favour success most pass "
        "the quantile, and the strongest of those are kept, up to the cap.",
        name="subspaces",
    )
feature_widgets.sae_fit(run, "subspace", "On the replies of each task's training pairs.")
