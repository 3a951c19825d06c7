"""What the fixed-bias study found, in words: each model's sentence, and the figures' titles."""

import numpy as np
import pandas as pd

from reasonscope.store import Tables
from reasonscope.views.bias import bias_steering, mechanism
from reasonscope.views.bias.behaviour import (
    LIKELIHOOD,
    SENSITIVITY,
    TENDENCY,
    Responder,
    formats,
    responders,
    verdict,
)
from reasonscope.views.formats import cell
from reasonscope.views.wording import extent

PUZZLES = (
    "A puzzle describes invented kinds, such as “every dorv is a kelb”, observes that some members "
    "are shy, and asks for the rule. A model can name the child kind (“every dorv is shy”) or "
    "generalise to the parent (“every kelb is shy”). H1 scores the child as right, H2 the parent."
)
CONSERVATION = (
    "H1 and H2 are the same prompt, and only the hidden label differs. A reply that names one "
    "level is right under one label and wrong under the other, so every such model lands on "
    "H1 + H2 = 100%, even an ideal reasoner. The line is no evidence of a bias, and nor is the "
    "overlap of H2 successes with H1 failures. Siblings and Exception are the real test, because "
    "their evidence differs."
)


def accuracy_title(accuracy: pd.DataFrame) -> str:
    means = accuracy.groupby("Puzzles", sort=False)["Strong accuracy"].mean().dropna()
    if means.nunique() < 2:
        return "Strong accuracy is the same in every condition"
    return (
        f"Mean accuracy runs from {means.min():.0%} on {means.idxmin()} "
        f"to {means.max():.0%} on {means.idxmax()}"
    )


def usable_title(accuracy: pd.DataFrame) -> str:
    usable, hedges = (extent(accuracy[column], ".0%") for column in ("Usable", "Hedges"))
    return f"{usable} of a condition's replies name one level, and {hedges} hedge"


def factorial_title(factorial: pd.DataFrame) -> str:
    found = factorial[factorial["Adjusted p"] < 0.05]
    if found.empty:
        return "Neither salience nor a bridge changes accuracy significantly"
    top = found.loc[found["Change"].abs().idxmax()]
    cause = top["Contrast"].partition(":")[0].lower()
    return f"{top['Model']} moves most with {cause}: by {top['Change'] * 100:+.0f} points"


def conservation_title(conservation: pd.DataFrame) -> str:
    total = extent(conservation["H1 + H2"], ".0%")
    return f"H1 + H2 is {total}; any model that names one level gives 100%, even an ideal reasoner"


def tendency_title(conservation: pd.DataFrame) -> str:
    return f"The tendency to name the parent is {extent(conservation[TENDENCY], '.2f')}"


def overlap_title(overlap: pd.DataFrame) -> str:
    won, lost = overlap["H2 successes"].sum(), overlap["Also H1 failures"].sum()
    if won < 2:
        return "Too few replies succeed on H2 to measure an overlap"
    return f"{lost} of {won} H2 successes are also H1 failures"


def sensitivity_title(sensitivity: pd.DataFrame) -> str:
    models = sensitivity["Model"].str.removesuffix(LIKELIHOOD)  # a local one may have two rows
    if models.nunique() == 1:
        return "; ".join(sensitivity["Model"] + " " + sensitivity["Verdict"])
    count = models[sensitivity["Verdict"] == "follows the evidence"].nunique()
    verb = "is" if count < 2 else "are"  # the rest may be unjudged, not biased
    return f"{count or 'None'} of {models.nunique()} models {verb} shown to follow the evidence"


def sentence(responder: Responder) -> str:
    r = responder
    if not r.has("siblings", "exception"):
        text = f"{r.name} has no verdict, which needs the Siblings and Exception sets."
    elif (change := r.figure(SENSITIVITY)).n == 0:
        text = f"{r.name} has no verdict, as it answered no pair of Siblings and Exception."
    else:
        fits, fails = (r.share("parent", c).value for c in ("siblings", "exception"))
        usable = r.share("usable", "siblings", "exception").value
        value, low, high = (cell(x, ".2f") for x in (change.value, change.low, change.high))
        text = (
            f"{r.name} {verdict(r)}: it names the parent in {fits:.0%} of puzzles whose evidence "
            f"supports that, and in {fails:.0%} of those whose evidence rules it out (sensitivity "
            f"{value}, 95% interval {low} to {high}, {change.n} pairs)."
        ) + (f" {usable:.0%} of those replies name one level." if usable < 0.9 else "")
    if missing := int(np.nansum(r.get("missing"))):
        text += f" {missing} missing replies are left out; running again retries the failed calls."
    if (cut_off := r.share("cut_off").value) > 0.2:
        text += f" {cut_off:.0%} of its replies were cut off at the token limit."
    return text


def sentences(results: Tables) -> list[str]:
    """For the report: one for each model, readout and format, then the rest."""
    found = formats(results)
    return (
        [
            (f"In {format}: " if len(found) > 1 else "") + sentence(responder)
            for format in found
            for responder in responders(results, format)
        ]
        + mechanism.sentences(results)
        + bias_steering.sentences(results)
    )
