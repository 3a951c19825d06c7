"""Joint refinement of the tasks' vectors, the choice of its weights, and the sweep."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reasonscope.backend.sae.sources import sae_for
from reasonscope.evidence import claims
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.refinement import LEVEL, Arms, Lead, lead, winner
from reasonscope.evidence.stats import CHANGE
from reasonscope.precompute.inside import refining, saes
from reasonscope.precompute.methods.refinement import Weights
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, ready
from reasonscope.precompute.sweep.candidates import inherited
from reasonscope.precompute.sweep.pairs import training_pairs
from reasonscope.precompute.sweep.trials import Ask, Trial, dev_replies, sweep
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED, Vector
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
    inputs, grid = refining.Inputs(sae, members, *fitting), refining.grid(study.refine)
    tasks = [vector.name for vector, _, _ in members]
    tried: dict[Weights, list[Vector]] = {}
    if given := study.refine.given_weights:
        full = Weights(*given)
    else:
        yield [Part(refining.fit_candidates, (inputs, grid), study.model, files=sae.files)]
        rows, stored = results.rows("FROM _weights_tried ORDER BY position"), results.vectors()
        for weights in map(_weights, rows):
            tried[weights] = [stored[f"{task}/{refining.cell(weights)}"] for task in tasks]
        yield from choose(study, results, rows, list(tried.values()))
        full = _weights(results.rows("FROM weight_choice WHERE chosen")[0])
    variants = refining.variants(full, grid, start=next(iter(tried), None))
    job = inputs, variants, list(tried.items())
    yield [Part(refining.fit, job, study.model, files=sae.files)]

    refined = results.vectors(role="judged", method=refining.METHOD)
    compared = [*results.column("SELECT DISTINCT a FROM cosines"), *refined]
    cosines = cosine_rows(results.vectors(name=compared).values())
    yield [
        ready({"cosines": [row for row in cosines if {row["a"], row["b"]} & set(refined)]}),
        *(ready(inherited(results, refined[str(v.parent)], v)) for v in tried.get(full, [])),
    ]
    trials = [Trial(v, v.task, curve=True, sampled=True) for v in refined.values() if v.task]
    yield from sweep(study, results, trials)


def _weights(row: dict[str, Any]) -> Weights:
    return Weights(row["complementary_weight"], row["subspace_weight"])


def choose(
    study: Study, results: Tables, rows: list[dict[str, Any]], settings: Sequence[list[Vector]]
) -> Plan:
    """Compare settings on dev, and store their `rows` with the outcome as `weight_choice`.

    A setting is a vector for each task, and the first is the start. Its rivals answer as they will
    as ablations, so that with `refine.own_strength` those find their dev replies written.
    """
    with_dev = results.column("SELECT DISTINCT task FROM items WHERE split = 'dev'")
    start, *rivals = ({str(v.task): v for v in each if v.task in with_dev} for each in settings)
    yield from sweep(
        study, results, [], [Ask(task, "dev", v, study.strengths) for task, v in start.items()]
    )
    readers = {task: dev_replies(study, results, task) for task in start}

    def best(task: str, vector: Vector) -> tuple[float, Measures]:
        arms = readers[task].read([UNSTEERED, vector.name])
        return claims.choose(arms[vector.name], arms[UNSTEERED][0.0])

    starts = {task: best(task, vector) for task, vector in start.items()}
    own, items = study.refine.own_strength, study.refine.items
    asks = [
        Ask(task, "dev", vector, study.strengths if own else [starts[task][0]], items=items)
        for rival in rivals
        for task, vector in rival.items()
    ]
    yield from sweep(study, results, [], asks)

    def arms(task: str, vector: Vector) -> Arms:
        ours = starts[task][1]
        return Arms(ours.before, ours.after, best(task, vector)[1].after)

    leads = [lead([arms(*each) for each in rival.items()]) for rival in rivals if rival]
    for row, each in zip(rows[1:], leads, strict=False):  # Without dev items there are no leads.
        row |= _columns(each, LEVEL / len(leads))
    chosen = 0 if (won := winner(leads)) is None else won + 1
    yield [ready({"weight_choice": [row | {"chosen": row is rows[chosen]} for row in rows]})]


def _columns(lead: Lead, alpha: float) -> dict[str, Any]:
    gain, margin = float(lead.gain.value), float(lead.gain.margin(alpha))
    low, high = np.clip([gain - margin, gain + margin], *CHANGE).tolist()
    interval = {"gain": gain, "gain_low": low, "gain_high": high}
    return interval | {"items": lead.items, "sound": lead.sound}


STAGE = Stage("refine", plan, needs=("sweep", "subspace"), wanted=saes.refines)
