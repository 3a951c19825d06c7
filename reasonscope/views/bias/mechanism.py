"""Figures and sentences on where a model's choice of child or parent is readable, and is used."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from reasonscope.evidence import stats
from reasonscope.store import Tables
from reasonscope.views.wording import extent

PROBES = {
    "answer": "Which level it will answer",
    "concept": "Whether a kind is child or parent",
    "subsumption": "Whether one kind is under another",
}
PUBLISHED = (
    "Kiron, on Gemma-2-9B with different prompts: plain accuracies of 94.1%, 93.2% and 93.9% from "
    "early to late layers, where over 90% of answers were one class, and no flips at layer 8."
)
FALSE_DISCOVERY = 0.05
USED = 0.5  # the share of answers that a patch must flip
BANDED = 10  # with fewer pairs, a band on flips would cover the whole chart


def probes(results: Tables) -> pd.DataFrame:
    table = results.frame(
        """SELECT probe AS "Probe", layer AS "Layer", balanced AS "Balanced accuracy",
            low AS "Low", high AS "High", shuffled AS "Shuffled labels", accuracy AS "Accuracy",
            majority AS "Majority rate", examples AS "Examples"
        FROM bias_probes ORDER BY probe, layer"""
    )
    return table.replace({"Probe": PROBES})


def beside_shuffled(probes: pd.DataFrame) -> pd.DataFrame:
    """Each probe's curve, then its baseline's."""
    kept = probes[["Probe", "Layer"]]
    shuffled = kept.assign(**{"Balanced accuracy": probes["Shuffled labels"]})
    real = probes.drop(columns="Shuffled labels")
    return pd.concat([real.assign(Labels="true labels"), shuffled.assign(Labels="shuffled labels")])


def best_layers(probes: pd.DataFrame) -> pd.DataFrame:
    return probes.loc[probes.groupby("Probe", sort=False)["Balanced accuracy"].idxmax()]


def best_title(best: pd.DataFrame) -> str:
    ours, shuffled = (extent(best[c], ".0%") for c in ("Balanced accuracy", "Shuffled labels"))
    return f"At their best layers the probes reach {ours}, against {shuffled} with shuffled labels"


def first_readable(probe: pd.DataFrame) -> int | None:
    """The first layer whose interval clears chance, widened for having looked at every layer."""
    margin = probe["Balanced accuracy"] - probe["Low"]
    widened = margin * ndtri(1 - 0.025 / max(len(probe), 1)) / ndtri(0.975)
    layers = probe["Layer"][probe["Balanced accuracy"] - widened > 0.5]
    return int(layers.min()) if len(layers) else None


def probes_title(probes: pd.DataFrame) -> str:
    count = sum(first_readable(rows) is not None for _, rows in probes.groupby("Probe"))
    total = probes["Probe"].nunique()
    return f"{count or 'None'} of the {total} probes beat{'s' * (count < 2)} chance at some layer"


def patching(results: Tables, donor: str | None = None) -> pd.DataFrame:
    """By site and layer, for donors with one answer or with either. A pair is one group."""
    rows = results.frame(
        "FROM bias_patches WHERE donor_answer = coalesce(?, donor_answer)", [donor]
    )
    return pd.DataFrame(
        row for site in ("residual", "attention") for row in _effects(rows[rows["site"] == site])
    )


def _effects(rows: pd.DataFrame) -> list[dict[str, Any]]:
    if rows.empty:
        return []
    wide = rows.pivot(index=["item", "donor_answer"], columns="layer")
    before, donor, after = (wide[c].to_numpy() for c in ("recipient", "donor", "patched"))
    pairs, towards = wide.index.get_level_values("item"), np.sign(donor - before)
    flips = stats.mean((after > 0) != (before > 0), pairs, stats.SHARE)
    # A ratio of means, since one pair's gap may be nearly nothing.
    moved, gap = towards * (after - before), np.abs(donor - before)
    recovered = stats.interval(lambda w: stats.average(w, moved) / stats.average(w, gap), pairs)
    low, high = (np.where(np.isfinite(end), end, np.nan) for end in (recovered.low, recovered.high))
    return [
        {"Site": rows["site"].iloc[0], "Layer": layer, "Pairs": pairs.nunique()}
        | {"Flips": flips.value[n], "Flips low": flips.low[n], "Flips high": flips.high[n]}
        | {"Logit difference recovered": recovered.value[n], "Low": low[n], "High": high[n]}
        for n, layer in enumerate(wide["patched"])
    ]


def _residual(patching: pd.DataFrame) -> pd.DataFrame:
    return patching[patching["Site"] == "residual"]


def control(patching: pd.DataFrame) -> str:
    last = _residual(patching).iloc[-1]
    return (
        f"Positive control: patching the last layer flips {last['Flips']:.0%} of answers and "
        f"recovers {last['Logit difference recovered']:.0%} of the logit difference, over "
        f"{last['Pairs']} pairs."
    )


def patching_title(patching: pd.DataFrame) -> str:
    attention = patching[patching["Site"] == "attention"]
    top = attention.loc[attention["Logit difference recovered"].fillna(0).idxmax()]
    return (
        f"Of the attention outputs, layer {top['Layer']}'s carries most: "
        f"{top['Logit difference recovered']:.0%} of the logit difference"
    )


def readable_and_used(probes: pd.DataFrame, patching: pd.DataFrame) -> pd.DataFrame:
    answer = probes[probes["Probe"] == PROBES["answer"]]
    series = [
        ("Readable: the probe's balanced accuracy", answer, "Balanced accuracy", "Low", "High"),
        ("Shuffled labels", answer, "Shuffled labels", None, None),
    ]
    if len(patching):
        used = "Used: answers flipped by patching the residual"
        low, high = (
            ("Flips low", "Flips high") if patching["Pairs"].max() >= BANDED else (None, None)
        )
        series.append((used, _residual(patching), "Flips", low, high))
    return pd.concat(
        pd.DataFrame(
            {"Measure": name, "Layer": rows["Layer"], "Share": rows[value]}
            | {"Low": rows.get(low, np.nan), "High": rows.get(high, np.nan)}
        )
        for name, rows, value, low, high in series
    )


def headline(probes: pd.DataFrame, patching: pd.DataFrame) -> str:
    answer, clauses = probes[probes["Probe"] == PROBES["answer"]], []
    if len(answer):
        layer = first_readable(answer)
        first = f"a probe first reads the coming answer at layer {layer}"
        clauses.append("no probe of the coming answer beats chance" if layer is None else first)
    if len(patching):
        residual = _residual(patching)
        layer = residual["Layer"][residual["Flips"] < USED].max()
        start = 0 if pd.isna(layer) else layer + 1
        where = f"from layer {start} on" if start <= residual["Layer"].max() else "at no layer"
        clauses.append(f"patching flips at least half of the answers {where}")
    return "; ".join(clauses).capitalize()


def lens(results: Tables) -> pd.DataFrame:
    return results.frame(
        """SELECT 'Answered with the ' || answer AS "Puzzles", layer AS "Layer",
            margin AS "Parent minus child, in logits", low AS "Low", high AS "High",
            items AS "Count"
        FROM bias_lens ORDER BY answer, layer"""
    )


def lens_title(lens: pd.DataFrame) -> str:
    if lens["Puzzles"].nunique() < 2:
        return "The logit lens, for the one answer that the model gives"
    child, parent = (rows.set_index("Layer") for _, rows in lens.groupby("Puzzles"))
    together = child.index[child["High"] >= parent["Low"]]
    start = together.max() + 1 if len(together) else 0
    if start > child.index.max():
        return "The logit lens does not clearly part the two answers"
    if start == child.index.max():
        return "The logit lens clearly parts the two answers only at the last layer"
    return f"The logit lens clearly parts the two answers from layer {start} on"


def features(results: Tables, sae: str) -> pd.DataFrame:
    return results.frame(
        """SELECT feature AS "Feature", d AS "Cohen's d", q AS "Adjusted p",
            parent AS "Mean if parent", child AS "Mean if child", peak AS "Fires most on"
        FROM bias_features WHERE sae = ? ORDER BY abs(d) DESC, feature""",
        [sae],
    )


def saes(results: Tables) -> list[dict[str, Any]]:
    """Those that have features to show, with how well they fit."""
    return results.rows(
        """SELECT s.*, explained_variance, active FROM saes s
        JOIN sae_fit f ON f.role = s.role AND setting = 'layer ' || layer
        WHERE s.role = 'bias' AND name IN (SELECT sae FROM bias_features) ORDER BY layer"""
    )


def features_title(features: pd.DataFrame, layer: int) -> str:
    count = int((features["Adjusted p"] < FALSE_DISCOVERY).sum())
    return (
        f"{count or 'None'} of the top {len(features)} SAE features at layer {layer} "
        f"differ{'s' * (count < 2)} at a false-discovery rate of {FALSE_DISCOVERY:.0%}"
    )


def notes(results: Tables) -> list[str]:
    return results.column("SELECT message FROM notes WHERE kind = 'mechanism'")


def sentences(results: Tables) -> list[str]:
    """For the report."""
    patched = patching(results)
    found = [f"{text}."] if (text := headline(probes(results), patched)) else []
    found += [control(patched)] if len(patched) else []
    return found + [
        f"{features_title(features(results, sae['name']), sae['layer'])}." for sae in saes(results)
    ]
