"""Runs beside each other: the exhibits of the Compare page."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations

import pandas as pd

from reasonscope.evidence.stored import read_figures
from reasonscope.store import Results
from reasonscope.vectors.cosines import between
from reasonscope.views import charts, scores
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.verdicts import tally

Runs = Mapping[str, Results]


def settings(runs: Runs) -> Exhibit:
    """Returns the main settings of each run, under a title that names all that differ."""
    layers = "SELECT DISTINCT layer FROM vectors SEMI JOIN judged_vectors USING (name) ORDER BY 1"
    table = pd.DataFrame(
        {
            "Run": name,
            "State": run.state().capitalize(),
            "Model": (run.run["model"] or "–") + " (random weights)" * run.run["random_weights"],
            "Precision": _as_run(run)["precision"] or "–",
            "Layer": ", ".join(map(str, run.column(layers))) or "–",
            "Seed": run.study.get("seed"),
            "Tasks": ", ".join(run.column("SELECT task FROM tasks ORDER BY position")),
            "Test items": run.value("SELECT count(*) FROM items WHERE split = 'test'"),
        }
        for name, run in runs.items()
    )
    how = "A difference can be put down to a setting only if no other setting differs."
    return Exhibit("runs", settings_title(runs), how, table)


def unfinished(name: str, run: Results) -> str | None:
    """Returns a warning if a run lacks results that the others may have."""
    if (state := run.state()) == "finished":
        return None
    lacking = ", ".join(row["stage"] for row in run.stages() if row["state"] != "done")
    told = {"running": "is still running", "failed": "has failed"}.get(state, f"was {state}")
    return (
        f"{name} {told}, so its figures may be missing or rest on fewer items."
        + f" These stages are not done: {lacking}." * bool(lacking)
    )


def _as_run(run: Results) -> dict[str, str | None]:
    """Returns what the same settings can leave different. Format 1 records neither."""
    sql = "SELECT any_value(dtype) AS precision, any_value(weights) AS weights FROM models"
    return run.rows(f"{sql} WHERE model = ?", [run.run["model"]])[0]


def settings_title(runs: Runs) -> str:
    """Returns a title that names the settings in which the runs differ."""
    first, *others = (run.study for run in runs.values())
    differ = [key for key in first if any(study.get(key) != first[key] for study in others)]
    for key, setting in {"precision": "dtype", "weights": "model"}.items():
        if setting not in differ and len({_as_run(run)[key] for run in runs.values()} - {None}) > 1:
            differ.append(key)
    if not differ:
        return "These runs have the same settings" if others else "One run so far"
    more = f" and {len(differ) - 5} more" if len(differ) > 5 else ""
    named = ", ".join(differ[:5]).replace("_", " ")
    return f"These runs differ in their settings for {named}{more}"


def changes(runs: Runs) -> Exhibit | None:
    """Returns each vector's change of score in each run."""
    tables = (scores.chosen_changes(run).assign(Run=name) for name, run in runs.items())
    if not (shown := scores.changes(pd.concat(tables, ignore_index=True), "Run")):
        return None
    strengths = shown.table.groupby("Trial", sort=False)["Strength"]
    opposed = ", ".join(str(trial) for trial, own in strengths if own.min() < 0 < own.max())
    warning = opposed and f" The runs chose strengths of opposite signs for {opposed}."
    return replace(shown, how=shown.how + warning)


def verdicts(runs: Runs) -> Exhibit | None:
    """Returns a row for each vector on each task, and a column for each run that has verdicts."""
    labels = pd.DataFrame(
        {
            f"In {name}": {scores.trial_name(run, v["arm"], v["task"]): v["verdict"] for v in found}
            for name, run in runs.items()
            if (found := [figures.verdict for figures in read_figures(run)])
        }
    )
    if labels.empty:
        return None
    title = "No vector has a verdict in more than one of these runs"
    if len(labels.columns) == 1:
        title = tally(labels.iloc[:, 0].tolist())
    elif len(shared := labels[labels.count(axis=1) > 1]):
        agree = (shared.nunique(axis=1) == 1).sum()
        title = f"The runs agree on {agree} of the {len(shared)} verdicts that they share"
    how = "Each run judges its own vector on its own test items. A dash: no verdict there."
    return Exhibit("verdicts", title, how, labels.rename_axis("Vector").reset_index())


def directions(runs: Runs) -> Exhibit | None:
    """Returns the cosine between a vector and its namesake in another run of the same model."""
    judged = "SELECT name FROM judged_vectors"
    held = {name: run.vectors(name=run.column(judged)) for name, run in runs.items()}
    table = pd.DataFrame(
        {"Vector": name, "Runs": f"{a} and {b}", "Cosine": between(held[a][name], held[b][name])}
        | {"Acts on": " against ".join(dict.fromkeys(held[r][name].place for r in (a, b)))}
        for a, b in combinations(runs, 2)
        if all(runs[a].run[key] == runs[b].run[key] for key in ("model", "d_model"))
        for name in sorted(held[a].keys() & held[b].keys())
    )
    if table.empty:
        return None
    moved = table[table["Acts on"].str.contains(" against ") | table["Cosine"].isna()]
    note = " ".join(
        f"In {pair}, {name} acts on {places}{', and has no cosine' * pd.isna(found)}."
        for name, pair, found, places in moved.itertuples(index=False)
    )
    if (table := table.dropna().astype({"Cosine": float})).empty:
        return Exhibit("directions", "No vector's direction can be compared", note, moved)
    vector, _, lowest, _ = table.loc[table["Cosine"].idxmin()]
    title = f"From run to run, {vector} keeps its direction least: cosine {cell(lowest, '.2f')}"
    bars = partial(charts.intervals, table, "Vector", "Cosine", domain=(-1, 1))
    cells = partial(charts.heatmap, table, "Runs", "Vector", "Cosine", limit=1)
    every = "Every vector" + " with a cosine" * bool(moved["Cosine"].isna().any())
    return Exhibit(
        "directions",
        f"{every} keeps its direction from run to run" if round(lowest, 2) == 1 else title,
        "The cosine between vectors of one name in two runs of one model. Near 1, the same "
        f"direction was found again. {note}",
        table,
        bars if len(runs) == 2 else cells,
    )


def exhibits(runs: Runs) -> list[Exhibit]:
    """Returns every comparison that these runs, by name, have results for."""
    return [shown for make in (verdicts, changes, directions, settings) if (shown := make(runs))]
