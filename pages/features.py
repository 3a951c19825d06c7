"""The SAE features that steering moves, which of them fire together, and a Neuronpedia look-up."""

from typing import Any

import pandas as pd

from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.features import LOOK_UP, details, feature_table, fetch_button, look_up
from reasonscope.ui.runs import has_rows
from reasonscope.ui.selection import select, selected
from reasonscope.views import cofiring, features, spans
from reasonscope.views.features import Meanings

OF_FEATURE = ("companions", "neighbours")  # selections in the tables about one feature


def open_feature(row: pd.Series) -> None:
    select(feature=row["Feature"], **dict.fromkeys(OF_FEATURE))


@shell.panel
def show_moved(run: Results) -> None:
    full = spans.vectors(run, "feature_changes")
    task, vector, _ = controls.choose_trial(run, spans.vectors(run), full=full, clears=OF_FEATURE)
    if not (sae := features.sae_for_vector(run, task, vector)):
        widgets.notice(features.why_none(run, task, vector))
        return
    deltas = features.deltas(run, sae, task, vector)
    listed = deltas.table["Feature"].tolist()
    known = features.meanings(run, sae["name"], listed)
    picked = {"Feature": selected("feature") or listed[0]}
    widgets.show(features.as_bars(deltas, known), open_feature, picked)
    fetch_button(known, listed, "deltas")
    widgets.show(cofiring.shared_tokens(run, known.sae, deltas, known), open_feature, picked)
    feature = controls.choose("feature", "Feature", listed, width=260, clears=OF_FEATURE)
    details(known, feature, "deltas")
    show_related(run, task, vector, feature, known)


def show_related(run: Results, task: str, vector: str, feature: int, known: Meanings) -> None:
    with controls.expander("related", f"Features that are like feature {feature}") as is_open:
        if is_open:
            related = (
                cofiring.companions(run, known.sae, feature),
                features.neighbours(run, task, vector, feature),
            )
            for exhibit in filter(None, related):
                feature_table(run, known.sae, exhibit)
            if not any(related):
                widgets.notice("No other feature that this run recorded fires on its tokens.")


@shell.panel
def show_coactivation(run: Results, sae: dict[str, Any]) -> None:
    grid = features.coactivation(run)
    cell = widgets.pick(grid, setting="Setting", beside="Compared with")
    if cell is not None:
        feature_table(run, sae["name"], features.shared(run, *cell[["Setting", "Compared with"]]))
    if features.between_tasks(run):
        beside = widgets.choose_published(run.run["model"], [published.LLAMA])
        widgets.show(features.between_tasks(run, bool(beside)))


run = shell.start_without_run("Features", "Which SAE features does steering move?")
if run is not None:
    if shell.require(run, "judged_arms", "features", stop=False):
        show_moved(run)
    if has_rows(run, "top_features") and (sae := features.sae_of(run, "features")):
        show_coactivation(run, sae)
    if fit := features.fit(run, "features"):
        with controls.expander("fit", "How well the SAE fits") as is_open:
            widgets.show(fit if is_open else None)
wanted = run is None or not has_rows(run, "saes") or bool(selected(LOOK_UP))
with controls.expander(
    "look-up", "Look up any Neuronpedia feature", wanted, icon=":material/search:"
):
    look_up()
