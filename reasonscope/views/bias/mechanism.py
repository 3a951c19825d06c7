"""Where a model's choice of child or parent is readable, and where it is used: the exhibits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from reasonscope.evidence.mechanism import first_readable, patching
from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.features import sae_sentence
from reasonscope.views.wording import bracketed, extent

PROBES = {
    "answer": "Which level it will answer",
    "concept": "Whether a kind is child or parent",
    "subsumption": "Whether one kind is under another",
}
FALSE_DISCOVERY = 0.05
USED = 0.5  # the share of answers that a patch must flip
BANDED = 10  # with fewer pairs, a band on flips would cover the whole chart
_BALANCED, _RECOVERED = "Balanced accuracy", "Logit difference recovered"


def _probes(run: Results) -> pd.DataFrame:
    return run.frame(
        """SELECT probe AS "Probe", layer AS "Layer", balanced AS "Balanced accuracy",
            low AS "Low", high AS "High", shuffled AS "Shuffled labels", accuracy AS "Accuracy",
            majority AS "Majority rate", examples AS "Examples"
        FROM bias_probes ORDER BY probe, layer"""
    ).replace({"Probe": PROBES})


def readable_and_used(run: Results) -> Exhibit | None:
    """Returns, by layer, how well a probe reads the answer and how often a patch flips it."""
    probes, patched, clauses = _probes(run), patching(run), []
    answer = probes[probes["Probe"] == PROBES["answer"]]
    series: list[tuple[Any, ...]] = [
        ("Readable: the probe's balanced accuracy", answer, _BALANCED, "Low", "High"),
        ("Shuffled labels", answer, "Shuffled labels", None, None),
    ]
    if len(answer):
        layer = first_readable(answer)
        first = f"a probe first reads the coming answer at layer {layer}"
        clauses.append("no probe of the coming answer beats chance" if layer is None else first)
    if len(patched):
        residual = patched[patched["Site"] == "residual"]
        band = ("Flips low", "Flips high") if patched["Pairs"].max() >= BANDED else (None, None)
        series.append(("Used: answers flipped by patching the residual", residual, "Flips", *band))
        layer = residual["Layer"][residual["Flips"] < USED].max()
        start = 0 if pd.isna(layer) else layer + 1
        where = f"from layer {start} on" if start <= residual["Layer"].max() else "at no layer"
        clauses.append(f"patching flips at least half of the answers {where}")
    if not clauses:
        return None
    table = pd.concat(
        pd.DataFrame({"Measure": name, "Layer": rows["Layer"], "Share": rows[value]}).assign(
            Low=rows.get(low, np.nan), High=rows.get(high, np.nan)
        )
        for name, rows, value, low, high in series
    )
    return Exhibit(
        "readable-and-used",
        "; ".join(clauses).capitalize(),
        "Both look at the position whose next token names the kind. If the probe is high and "
        "patching flips nothing, the answer can be predicted from that position but is not yet "
        "decided there. Chance is 50% for the probe and 0% for flips.",
        table,
        partial(charts.share_curve, table, "Layer", "Share", "Low", "High", colour="Measure"),
        f"{run.run['model']}; 95% bands, for flips given {BANDED} pairs or more.",
    )


def probes(run: Results) -> Iterator[Exhibit]:
    """Yields each probe's accuracy by layer, and then its baselines at its best layer."""
    table = _probes(run)
    real = table.drop(columns="Shuffled labels").assign(Labels="true labels")
    shuffled = table[["Probe", "Layer"]].assign(**{_BALANCED: table["Shuffled labels"]})
    both = pd.concat([real, shuffled.assign(Labels="shuffled labels")])
    count = sum(first_readable(rows) is not None for _, rows in table.groupby("Probe"))
    total = table["Probe"].nunique()
    lines = partial(charts.share_curve, both, "Layer", _BALANCED, "Low", "High")
    yield Exhibit(
        "probes",
        f"{count or 'None'} of the {total} probes beat{'s' * (count < 2)} chance at some layer",
        "Linear probes, tested on worlds that they were not fitted to. Dashed lines are the same "
        "probes with shuffled labels.",
        both,
        partial(lines, colour="Probe", dash="Labels"),
        f"{run.run['model']}; 95% bands. The title allows for having tried every layer.",
    )
    best = table.loc[table.groupby("Probe", sort=False)[_BALANCED].idxmax()]
    ours, chance = (extent(best[column], ".0%") for column in (_BALANCED, "Shuffled labels"))
    yield Exhibit(
        "probe-baselines",
        f"At their best layers the probes reach {ours}, against {chance} with shuffled labels",
        "Plain accuracy means little until it passes the majority rate. Picking the best layer "
        "flatters every figure here.",
        bracketed(best, (_BALANCED, "Low", "High"), ".0%"),
        note="Published by Kiron, on Gemma-2-9B with different prompts: plain accuracies of 94.1%, "
        "93.2% and 93.9% from early to late layers, where over 90% of answers were one class, and "
        "no flips at layer 8.",
        formats=dict.fromkeys(best.select_dtypes(float), ".0%"),
    )


def control(patched: pd.DataFrame) -> str:
    """Returns what patching the last layer does, given a frame from `patching`."""
    last = patched[patched["Site"] == "residual"].iloc[-1]
    return (
        f"Positive control: patching the last layer flips {last['Flips']:.0%} of answers and "
        f"recovers {last[_RECOVERED]:.0%} of the logit difference, over {last['Pairs']} pairs."
    )


def patches(run: Results, donor: str | None) -> Exhibit:
    """Returns how much each layer's patch recovers, from donors with one answer or with either."""
    table = patching(run, donor)
    title = "Only the residual stream was patched, as this model has no attention heads"
    if len(attention := table[_RECOVERED][table["Site"] == "attention"]):
        top = table.loc[attention.fillna(0).idxmax()]
        title = (
            f"Of the attention outputs, layer {top['Layer']}'s carries most: "
            f"{top[_RECOVERED]:.0%} of the logit difference"
        )
    lines = partial(charts.curve, table, "Layer", _RECOVERED, "Low", "High")
    return Exhibit(
        "patching",
        title,
        "One layer's residual stream or attention output is copied from a puzzle with the same "
        "kinds and the opposite answer. At 100% the recipient leans as the donor did.",
        table,
        partial(lines, colour="Site", baseline=0, y_format=".0%"),
        f"{run.run['model']}; 95% bands. {control(table)}",
    )


def lens(run: Results) -> Exhibit | None:
    """Returns the logit lens by layer, for the puzzles with each answer."""
    measure = "Parent minus child, in logits"
    table = run.frame(
        f"""SELECT 'Answered with the ' || answer AS "Puzzles", layer AS "Layer",
            margin AS "{measure}", low AS "Low", high AS "High", items AS "Count"
        FROM bias_lens ORDER BY answer, layer"""
    )
    if table.empty:
        return None
    lines = partial(charts.curve, table, "Layer", measure, "Low", "High")
    return Exhibit(
        "logit-lens",
        _lens_title(table),
        "What the model would say if it stopped at each layer. Above 0, the parent leads.",
        table,
        partial(lines, colour="Puzzles", baseline=0, y_format=".0f"),
        f"{run.run['model']}, {table.groupby('Puzzles')['Count'].max().sum()} puzzles; 95% bands.",
    )


def _lens_title(lens: pd.DataFrame) -> str:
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


def features(run: Results) -> Iterator[tuple[str, Exhibit]]:
    """Yields the name of each SAE, with its features that differ most between the two answers."""
    for sae in run.rows(
        """SELECT s.*, explained_variance, active FROM saes s
        JOIN sae_fit f ON f.role = s.role AND setting = 'layer ' || layer
        WHERE s.role = 'bias' AND name IN (SELECT sae FROM bias_features) ORDER BY layer"""
    ):
        table = run.frame(
            """SELECT feature AS "Feature", d AS "Cohen's d", q AS "Adjusted p",
                parent AS "Mean if parent", child AS "Mean if child", peak AS "Fires most on"
            FROM bias_features WHERE sae = ? ORDER BY abs(d) DESC, feature""",
            [sae["name"]],
        )
        count = int((table["Adjusted p"] < FALSE_DISCOVERY).sum())
        exhibit = Exhibit(
            f"features-{sae['layer']}",
            f"{count or 'None'} of the top {len(table)} SAE features at layer {sae['layer']} "
            f"differ{'s' * (count < 2)} at a false-discovery rate of {FALSE_DISCOVERY:.0%}",
            "A positive d favours the parent. The largest of so many can be large by chance, so go "
            "by the adjusted p. A feature fires most on the token in brackets. "
            f"{sae_sentence(run, sae)} It explains {sae['explained_variance']:.0%} of the variance "
            f"on these puzzles, with {sae['active']:.0f} active features a token.",
            table,
            formats={"Cohen's d": "+.2f"},
        )
        yield sae["name"], exhibit


def contexts(run: Results, peak: str) -> list[tuple[str, str, tuple[int, int]]]:
    """Returns a label, a text and the token's place in it, for a feature's "Fires most on".

    The first is those few tokens, which is all that a run keeps. The puzzles that hold them follow.
    """
    before, _, token = peak.removesuffix("]").rpartition("[")
    words = before + token
    found = [("It fires most on the marked token", words, (len(before), len(words)))]
    for row in run.rows(
        """SELECT DISTINCT prompt, level
        FROM bias_puzzles JOIN bias_answers USING (format, condition, split, item)
        WHERE split = 'train' AND readout = 'first_token' AND contains(prompt, ?)
        ORDER BY ALL""",
        [words],
    ):
        stop = row["prompt"].index(words) + len(words)
        label = f"A puzzle with these words, which the model answered with the {row['level']}"
        found.append((label, row["prompt"], (stop - len(token), stop)))
    return found


def notes(run: Results) -> list[str]:
    """Returns the run's warnings about this analysis."""
    return run.column("SELECT message FROM notes WHERE kind = 'mechanism'")


def sentences(run: Results) -> list[str]:
    """Returns the titles of the main exhibits and the positive control, for a report."""
    lines = [f"{shown.title}."] if (shown := readable_and_used(run)) else []
    lines += [control(patched)] if len(patched := patching(run)) else []
    return lines + [f"{exhibit.title}." for _, exhibit in features(run)]
