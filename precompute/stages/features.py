"""Which SAE features each vector moves, read from its test replies at the chosen strength."""

from reasonscope.backend.sae.sources import sae_for
from reasonscope.precompute.inside import explanations, features, saes
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, ready
from reasonscope.precompute.sweep.replay import TESTED, by_item, stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED

# The unsteered replies, and those under each judged vector that was made from the task.
_COMPARED = f"""task = $1 AND {TESTED} AND (arm = '{UNSTEERED}' OR (task, arm, strength) IN (
    SELECT task, arm, strength FROM judged_arms
    WHERE arm IN (SELECT name FROM judged_vectors WHERE task = $1)))"""


def plan(study: Study, results: Tables) -> Plan:
    """Measure each task's features, then explain them and relate them to the other tasks'."""
    if (sae := sae_for(results, "features")) is None:
        return
    parts = []
    for task in results.vectors(kind="naive"):
        replies = stored_replies(study, results, _COMPARED, [task])
        if items := by_item(replies)[: study.features.items]:
            inputs = task, sae, items, study.sae.min_explained_variance
            parts.append(Part(features.measure, inputs, study.model, len(items), files=sae.files))
    yield parts
    listed = "SELECT feature FROM feature_deltas UNION SELECT feature FROM top_features ORDER BY 1"
    yield [ready(explanations.explain(sae, results.column(listed)))]
    yield [explanations.neighbour_part(study, results, sae)]


STAGE = Stage("features", plan, needs=("sweep", "sae", "refine"), wanted=saes.analyses)
