"""Each task's subspace: the SAE features that fire in its successes and not in its failures."""

from reasonscope.backend.sae.sources import sae_for
from reasonscope.precompute.inside import saes, subspaces
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, card_of
from reasonscope.precompute.sweep.replay import stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study

PAPER_SHARE = 3000 / 4096  # The paper keeps 3,000 features for Llama's 4,096 dimensions.


def plan(study: Study, results: Tables) -> Plan:
    """Build a subspace for each task that has a vector, from the replies of its pairs."""
    if (sae := sae_for(results, "subspace")) is None:
        return
    cap = study.refine.max_features or round(PAPER_SHARE * card_of(study).d_model)
    settings = study.refine.quantile, cap, study.sae.min_explained_variance
    paired = "reply_id IN (SELECT unnest([strong_reply, weak_reply]) FROM pairs WHERE task = ?)"
    parts = []
    for task in results.vectors(kind="naive"):
        replies = stored_replies(study, results, paired, [task])
        inputs = subspaces.Inputs(task, sae, replies, *settings)
        parts.append(Part(subspaces.build, inputs, study.model, len(replies), files=sae.files))
    yield parts


STAGE = Stage("subspace", plan, needs=("sae",), wanted=saes.refines)
