"""Joint refinement of the tasks' vectors, and the sweep of the complementary ones."""

from reasonscope.backend.sae.sources import sae_for
from reasonscope.precompute.inside import refining, saes
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, ready
from reasonscope.precompute.sweep.pairs import training_pairs
from reasonscope.precompute.sweep.trials import Trial, sweep
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors.cosines import cosine_rows


def plan(study: Study, results: Tables) -> Plan:
    """Refine the vectors of the tasks that have a subspace, then choose and test strengths."""
    sae, own = sae_for(results, "subspace"), results.vectors(kind="naive")
    members = [
        (own[row["task"]], pairs, row["features"])
        for row in results.rows("FROM subspaces ORDER BY task")
        if sae and (pairs := training_pairs(results, row["task"], sae.layer))
    ]
    if sae is None or len(members) < 2:
        message = "Nothing was refined: that takes two tasks, each with a vector and a fitting SAE."
        yield [ready({"notes": [{"kind": "not_refined", "message": message}]})]
        return
    fitting = study.extraction.steps, study.extraction.learning_rate, study.seed
    inputs = refining.Inputs(sae, members, refining.variants(study.refine), *fitting)
    yield [Part(refining.fit, inputs, study.model, files=sae.files)]

    refined = results.vectors(role="judged", method=refining.METHOD)
    compared = [*results.column("SELECT DISTINCT a FROM cosines"), *refined]
    cosines = cosine_rows(results.vectors(name=compared).values())
    yield [ready({"cosines": [row for row in cosines if {row["a"], row["b"]} & set(refined)]})]
    trials = [Trial(v, v.task, curve=True, sampled=True) for v in refined.values() if v.task]
    yield from sweep(study, results, trials)


STAGE = Stage("refine", plan, needs=("sweep", "subspace"), wanted=saes.refines)
