"""The SAE features that steering moves, how the tasks share them, and a Neuronpedia look-up."""

import textwrap
from typing import Any

import streamlit as st

from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.ui import feature_widgets, shell, widgets
from reasonscope.views import charts, feature_tables
from reasonscope.views.formats import cell
from reasonscope.views.refinement_tables import confound

CHANGE = "Change in mean activation"


@shell.panel
def show_deltas(run: Results, sae: dict[str, Any], comparisons: dict[str, dict[str, str]]) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        with st.container(width=260):
            task = shell.choose("task", "Task", comparisons)
        baselines = comparisons[task]
        setting = shell.choose(
            "change",
            "Change",
            baselines,
            describe=lambda setting: f"{setting.capitalize()} minus {baselines[setting]}",
            buttons=True,
        )
    deltas = feature_tables.deltas(run, task, setting)
    known = feature_tables.meanings(run, sae["name"], deltas["Feature"])
    labels = [f"#{feature} {known.label(feature)}" for feature in deltas["Feature"]]
    deltas["Meaning"] = [textwrap.shorten(label, 58, placeholder="…") for label in labels]
    fit = feature_tables.fit(run, "features").set_index(["Task", "Replies read"])
    explained = fit.loc[(task, setting), "Variance explained"]
    caveat = confound(run, task) if setting == "complementary" else ""
    bar = widgets.figure(
        charts.intervals(deltas, "Meaning", CHANGE, pick=True),
        deltas,
        title=feature_tables.deltas_title(deltas, task, setting),
        how="The largest rises and falls, over the tokens of each arm's own test replies at its "
        "chosen strength. They include the effect of the text having changed. Click a bar.",
        name="feature-deltas",
        note=f"{feature_tables.sae_sentence(run, sae)} It explains {cell(explained, '.0%')} of the "
        f"variance under {setting} steering. {caveat}",
    )
    feature_widgets.fetch_button(known, deltas["Feature"], "deltas")
    if bar is not None:
        shell.select_once(feature=bar["Feature"])
    with st.container(width=260):
        feature = shell.choose("feature", "Feature", deltas["Feature"].tolist())
    feature_widgets.details(known, feature, "deltas")
    if len(near := feature_tables.neighbours(run, task, feature)):
        feature_widgets.feature_table(
            run,
            sae["name"],
            near,
            title=feature_tables.neighbours_title(near, feature),
            how="The nearest among each other task's 100 most active features under naive "
            "steering: by direction, and by the words that explanations or contexts share.",
            name="neighbours",
        )


@shell.panel
def show_coactivation(run: Results, sae: dict[str, Any]) -> None:
    matrix, pairs = feature_tables.coactivation(run), feature_tables.between_tasks(run)
    axes = "Compared with", "Setting"
    picked = widgets.figure(
        charts.heatmap(matrix, *axes, "Co-activation", signed=False, limit=1, pick=True),
        matrix,
        title=feature_tables.coactivation_title(pairs),
        how="Overlap of two settings' 100 most active features, weighted by mean activation: 1 is "
        "identical and 0 is none shared. Click a cell to open the shared features.",
        name="coactivation",
        note=confound(run),
    )
    if picked is not None:
        first, second = picked["Setting"], picked["Compared with"]
        shared = feature_tables.shared(run, first, second)
        feature_widgets.feature_table(
            run,
            sae["name"],
            shared,
            title=f"{len(shared)} features are shared by “{first}” and “{second}”",
            how="Those that add most to the cell come first.",
            name="shared-features",
        )
    if len(pairs):
        beside = widgets.choose_published(run.run["model"], [published.LLAMA])
        widgets.table(
            published.beside(pairs, published.coactivation() if beside else None, "Tasks"),
            title=feature_tables.closest_title(pairs),
            how="Both tasks under the same setting. A rise means that they draw closer.",
            name="coactivation-pairs",
            note=published.NOTE * bool(beside),
        )


run = shell.start_without_run("Features", "Which SAE features does steering move?")
sae = feature_tables.sae_of(run, "features") if run else None
if run is not None:
    if shell.require(run, "top_features", "features", stop=False) and sae:
        if comparisons := feature_tables.comparisons(run):
            show_deltas(run, sae, comparisons)
        show_coactivation(run, sae)
    feature_widgets.sae_fit(
        run,
        "features",
        "On test replies. Steering pushes activations away from what the SAE has seen: the less "
        "it explains of an arm, the less its features say about that arm.",
    )
with st.expander("Look up any Neuronpedia feature", expanded=sae is None, icon=":material/search:"):
    feature_widgets.look_up()
