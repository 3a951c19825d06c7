"""How well an SAE rebuilds a run's activations, and the note for one that does so badly."""

from typing import Any

from reasonscope.backend.sae.tap import Totals


def fit_row(role: str, task: str, setting: str, replies: int, totals: Totals) -> dict[str, Any]:
    """A row of `sae_fit`, from the totals of one group of replies."""
    tokens = int(totals.tokens)
    explained = float(totals.explained_variance) if tokens > 1 else None
    active = float(totals.active_per_token) if tokens else None
    about = {"role": role, "task": task, "setting": setting, "replies": replies, "tokens": tokens}
    return about | {"explained_variance": explained, "active": active}


def misfit(fit: dict[str, Any], least: float, so: str) -> list[dict[str, Any]]:
    """A note if `fit` explains under the `least` share of variance. `so` says what follows."""
    explained = fit["explained_variance"]
    if explained is not None and explained >= least:
        return []
    message = (
        f"The replies of {fit['task']} are too short to measure an SAE on, so {so}."
        if explained is None
        else f"The SAE explains {explained:.0%} of the variance on {fit['task']}, under the "
        f"{least:.0%} required, so {so}. Name another under [sae], or train one for longer."
    )
    return [{"task": fit["task"], "kind": "sae_misfit", "message": message}]
