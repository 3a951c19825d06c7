"""Each task's subspace: the SAE features that fire in its successes and not in its failures."""

from dataclasses import dataclass
from functools import reduce

from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.sources import sae_for
from reasonscope.backend.sae.tap import FeatureTap, Totals
from reasonscope.precompute.methods import refinement
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, chunks
from reasonscope.precompute.stages import saes
from reasonscope.precompute.sweep.replay import Stored, stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study

PAPER_SHARE = 3000 / 4096  # the paper's K over Llama's hidden size
ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Inputs:
    task: str
    sae: SaeInfo
    reading: saes.Reading
    replies: list[Stored]
    quantile: float
    cap: int
    least: float


def plan(study: Study, results: Tables) -> Plan:
    sae = sae_for(results, "subspace")
    if sae is None:
        return
    cap = study.refine.max_features or round(PAPER_SHARE * card_of(study).d_model)
    settings = study.refine.quantile, cap, study.sae.min_explained_variance
    paired = "reply_id IN (SELECT unnest([strong_reply, weak_reply]) FROM pairs WHERE task = ?)"
    parts = []
    for task in results.vectors(kind="naive"):
        replies = stored_replies(study, results, paired, [task])
        inputs = Inputs(task, sae, saes.reading(study), replies, *settings)
        parts.append(Part(build, inputs, study.model, len(replies), files=sae.files))
    yield parts


def build(inputs: Inputs, worker: Worker) -> Output:
    sae = saes.load(inputs.sae, worker)

    def measure(replies: list[Stored]) -> Totals:
        tap = FeatureTap(sae, [int(reply.variant == "strong") for reply in replies], 2)
        worker.engine.run([inputs.reading.row(reply, worker.card) for reply in replies], [tap])
        return tap.totals()

    totals = reduce(
        Totals.__add__, (measure(list(c)) for c in chunks(inputs.replies, ROWS_AT_ONCE))
    )
    fit = saes.fit_row("subspace", inputs.task, "pairs", len(inputs.replies), totals.of(0, 1))
    if notes := saes.misfit(fit, inputs.least, "its vector was not refined"):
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
        "rank": len(refinement.span(sae.directions(features))),
    }
    return {"sae_fit": [fit], "subspaces": [subspace]}


STAGE = Stage("subspace", plan, needs=("sae",), wanted=saes.refines)
