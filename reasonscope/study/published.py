"""Figures published by Wang and Lei, "Knowledge Vector of Logical Reasoning in Large Language
Models". They are shown beside a run's own and never mixed with them. Scores run from 0 to 1.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

LLAMA, GEMMA, GPT_OSS = "Llama-3.1-8B-Instruct", "Gemma-2-9B-it", "GPT-OSS-20B"
MODELS = [LLAMA, GEMMA, GPT_OSS]
TASKS = ("deductive", "inductive", "abductive")  # JustLogic, DEER (METEOR) and ART
SETTINGS = ("unsteered", "naive", "complementary")  # the paper calls naive steering "mono"
NOTE = (
    "Published by Wang and Lei; not measured here. They used different prompts, unless this study "
    "supplies theirs, and their accuracies leave out replies without an answer."
)

# A triple for each setting, with a figure for each task.
_TABLE_1 = {
    (LLAMA, "greedy"): [(48.95, 26.36, 32.27), (55.22, 27.13, 39.19), (56.46, 27.55, 40.95)],
    (LLAMA, "sampled"): [(47.45, 24.25, 39.01), (49.90, 24.48, 39.10), (51.36, 24.78, 42.07)],
    (GEMMA, "greedy"): [(56.86, 24.52, 54.67), (57.33, 26.49, 55.74), (59.05, 27.03, 58.20)],
    (GEMMA, "sampled"): [(49.74, 23.85, 54.92), (50.69, 24.51, 55.98), (54.64, 25.56, 57.53)],
    (GPT_OSS, "greedy"): [(56.12, 16.68, 45.09), (57.63, 17.24, 47.19), (58.43, 18.52, 50.50)],
    (GPT_OSS, "sampled"): [(51.12, 22.91, 41.69), (52.08, 23.16, 42.13), (53.67, 23.92, 46.89)],
}
_TABLE_2 = {"no-complementary": (-2.81, -0.46, -3.33), "no-subspace": (-4.58, -0.29, -2.09)}
_TABLE_3 = [(76.26, 76.26, 76.26), (78.31, 77.75, 78.24), (79.37, 78.33, 78.62)]
_TABLE_5 = {"Mean": (56.46, 27.55, 40.95), "Standard deviation": (0.85, 0.41, 0.62)}
# From the text of section 4.1, which gives only the two ends for the first pair.
_COACTIVATION = {
    ("deductive", "inductive"): (0.600, None, 0.655),
    ("deductive", "abductive"): (0.474, 0.457, 0.425),
    ("inductive", "abductive"): (0.441, 0.441, 0.414),
}


def short_name(model: str | None) -> str:
    """The same for every copy of a model, whoever hosts it."""
    return (model or "").rsplit("/", 1)[-1].lower().removeprefix("meta-")


def model_of(name: str | None) -> str | None:
    """The paper's name for a run's model, if it studied that model."""
    return {model.lower(): model for model in MODELS}.get(short_name(name))


def _by_task(rows: Mapping[str, Any]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(dict(rows), orient="index", columns=list(TASKS)) / 100


def scores(model: str, decoding: str) -> pd.DataFrame:
    """Table 1: a row for each setting and a column for each task."""
    return _by_task(dict(zip(SETTINGS, _TABLE_1[model, decoding], strict=True)))


def ablations() -> pd.DataFrame:
    """Table 2, on Llama: each ablation's change from the complementary vector."""
    return _by_task(_TABLE_2)


def gsm8k() -> pd.DataFrame:
    """Table 3, on Llama: GSM8K accuracy, with a column for each task's vector."""
    return _by_task(dict(zip(SETTINGS, _TABLE_3, strict=True)))


def sensitivity() -> pd.DataFrame:
    """Table 5, on Llama: the score's mean and standard deviation over the grid."""
    return _by_task(_TABLE_5)


def coactivation() -> pd.DataFrame:
    """On Llama: a row for each pair of tasks and a column for each setting."""
    pairs = {" and ".join(pair): values for pair, values in _COACTIVATION.items()}
    return pd.DataFrame.from_dict(pairs, orient="index", columns=list(SETTINGS))


def beside(ours: pd.DataFrame, theirs: pd.DataFrame | None, label: str) -> pd.DataFrame:
    """Two frames of one layout, with their rows named in the column `label` and marked."""
    if theirs is None:
        return ours.rename_axis(label).reset_index()
    both = pd.concat({"This run": ours, f"Published, {LLAMA}": theirs}, names=["Source", label])
    return both.reset_index()
