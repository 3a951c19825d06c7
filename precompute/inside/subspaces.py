"""A task's subspace: the SAE features that fire in its successes and not in its failures."""

from dataclasses import dataclass
from functools import reduce

from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.fit import fit_row, misfit
from reasonscope.backend.sae.tap import Totals
from reasonscope.precompute.inside import saes
from reasonscope.precompute.methods import refinement
from reasonscope.precompute.runtime.stage import Output, Worker, chunks
from reasonscope.precompute.sweep.replay import StoredReply

ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Inputs:
    """The strong and weak replies of a task's pairs, and how to choose features from them."""

    task: str
    sae: SaeInfo
    replies: list[StoredReply]
    quantile: float
    cap: int  # the most features to keep
    min_explained_variance: float


def build(inputs: Inputs, worker: Worker) -> Output:
    """The task's rows of `sae_fit` and `subspaces`. An SAE that fits badly gives a note instead."""
    batches = (
        saes.read(inputs.sae, some, [int(r.variant == "strong") for r in some], 2, worker).totals()
        for some in chunks(inputs.replies, ROWS_AT_ONCE)
    )
    totals = reduce(Totals.__add__, batches)
    fit = fit_row("subspace", inputs.task, "pairs", len(inputs.replies), totals.of(0, 1))
    if notes := misfit(fit, inputs.min_explained_variance, "its vector was not refined"):
        return {"sae_fit": [fit], "notes": notes}
    failure, success = totals.mean_square
    candidates = refinement.candidates(success, failure, inputs.quantile)
    features = refinement.strongest(candidates, totals.mean[1], inputs.cap)
    subspace = {
        "task": inputs.task,
        "live": int((success + failure > 0).sum()),
        "candidates": len(candidates),
        "cap": inputs.cap,
        "features": features,
        "rank": len(refinement.span(saes.load(inputs.sae, worker).directions(features))),
    }
    return {"sae_fit": [fit], "subspaces": [subspace]}
