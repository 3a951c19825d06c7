"""Whether this dashboard runs studies, and on which models. A visitor chooses only among these."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import streamlit as st

from reasonscope.processes.policy import Policy, studies
from reasonscope.store import Results
from reasonscope.ui.runs import offered_runs, open_run

SMALL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
OFF = (
    "This dashboard does not run studies. Its owner can allow them by starting it with: "
    "reasonscope dashboard --studies"
)
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_RUNS_ASKED = 8  # for their models; each has to be opened

served: set[str] = set()  # the models that the live backend has named


def allowed() -> bool:
    """Whether visitors may start, stop and delete studies."""
    return Policy.given().allows(st.get_option("server.address"))


def models() -> list[str]:
    """Returns those that the owner listed; or else the runs', the backend's and two small ones.

    A run may have come from a larger machine, so its model is offered only if the weights are here.
    """
    if listed := Policy.given().models:
        return list(listed)
    own = studies()
    folders = (folder for name, folder in offered_runs().items() if name not in own)
    runs = [open_run(folder) for folder in islice(folders, _RUNS_ASKED)]
    named = [run.run["model"] for run in runs if isinstance(run, Results)] + sorted(served)
    here = [model for model in named if model and model not in SMALL_MODELS and _is_here(model)]
    return list(dict.fromkeys([*here, *SMALL_MODELS]))


def _is_here(model: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if Path(model).is_absolute():
        return Path(model).is_dir()
    with suppress(ValueError):  # it is no hub id
        return any(isinstance(try_to_load_from_cache(model, file), str) for file in _WEIGHTS)
    return False
