"""Runs beside each other: the tables and sentences of the Compare page."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from reasonscope.store import Results
from reasonscope.views import findings, run_tables, score_tables
from reasonscope.views.formats import cell

Runs = Mapping[str, Results]


def check(run: Results) -> None:
    """Reads what a comparison will, so that one damaged run can be left out of it."""
    for read in (verdicts, changes, directions, settings):
        read({"": run})


def settings(runs: Runs) -> pd.DataFrame:
    layers = f"SELECT DISTINCT layer FROM vectors WHERE {score_tables.FEATURED} ORDER BY layer"
    return pd.DataFrame(
        {
            "Run": name,
            "Model": (run.run["model"] or "–") + " (random weights)" * run.run["random_weights"],
            "Precision": _as_run(run)["precision"] or "–",
            "Layer": ", ".join(map(str, run.column(layers))) or "–",
            "Seed": str(run.study.get("seed")),
            "Tasks": ", ".join(run.column("SELECT task FROM tasks ORDER BY position")),
            "Test items": run.value("SELECT count(*) FROM items WHERE split = 'test'"),
        }
        for name, run in runs.items()
    )


def _as_run(run: Results) -> dict[str, str | None]:
    """What the same settings can leave different. A file of format 1 records neither."""
    sql = "SELECT any_value(dtype) AS precision, any_value(weights) AS weights FROM models"
    return run.rows(f"{sql} WHERE model = ?", [run.run["model"]])[0]


def settings_title(runs: Runs) -> str:
    first, *others = (run.study for run in runs.values())
    differ = [key for key in first if any(study.get(key) != first[key] for study in others)]
    for key, setting in {"precision": "dtype", "weights": "model"}.items():
        if setting not in differ and len({_as_run(run)[key] for run in runs.values()} - {None}) > 1:
            differ.append(key)
    if not differ:
        return "These runs have the same settings" if others else "One run so far"
    more = f" and {len(differ) - 5} more" if len(differ) > 5 else ""
    return (
        f"These runs differ in their settings for {', '.join(differ[:5]).replace('_', ' ')}{more}"
    )


def changes(runs: Runs) -> pd.DataFrame:
    data = pd.concat(score_tables.changes(run).assign(Run=name) for name, run in runs.items())
    return data.reset_index(drop=True)


def verdicts(runs: Runs) -> pd.DataFrame:
    """A row for each vector on each task, and a column for each run that has verdicts."""
    table = pd.DataFrame(
        {
            f"In {name}": {score_tables.trial_name(f.vector, f.task): f.verdict for f in found}
            for name, run in runs.items()
            if (found := findings.verdicts(run))
        }
    )
    return table.rename_axis("Vector").reset_index()


def verdicts_title(data: pd.DataFrame) -> str:
    labels = data.drop(columns="Vector")
    if len(labels.columns) == 1:
        return run_tables.tally(labels.iloc[:, 0].tolist())
    shared = labels[labels.count(axis=1) > 1]
    if shared.empty:
        return "No vector has a verdict in more than one of these runs"
    agree = (shared.nunique(axis=1) == 1).sum()
    return f"The runs agree on {agree} of the {len(shared)} verdicts that they share"


def directions(runs: Runs) -> pd.DataFrame:
    """The cosine between a vector and its namesake in another run of the same model."""
    sql = f"""SELECT name, layer, weights FROM vectors WHERE {score_tables.FEATURED}
        QUALIFY count(*) OVER (PARTITION BY name) = 1 ORDER BY name"""
    vectors = {name: {row["name"]: row for row in run.rows(sql)} for name, run in runs.items()}
    rows = []
    for a, b in combinations(runs, 2):
        if any(runs[a].run[key] != runs[b].run[key] for key in ("model", "d_model")):
            continue
        for name in sorted(vectors[a].keys() & vectors[b].keys()):
            x, y = (np.array(vectors[run][name]["weights"]) for run in (a, b))
            if length := np.linalg.norm(x) * np.linalg.norm(y):
                rows.append({"Vector": name, "Runs": f"{a} and {b}", "Cosine": x @ y / length})
    return pd.DataFrame(rows)


def directions_title(data: pd.DataFrame) -> str:
    lowest = data.loc[data["Cosine"].idxmin()]
    cosine = cell(lowest["Cosine"], ".2f")
    if cosine == "1.00":
        return "Every vector keeps its direction from run to run"
    return f"From run to run, {lowest['Vector']} keeps its direction least: cosine {cosine}"
