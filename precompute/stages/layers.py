"""The layer sweep: fit each task's vector at every listed layer, and keep the best on dev."""

import numpy as np

from reasonscope.evidence import claims
from reasonscope.precompute.methods import Pairs
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, ready
from reasonscope.precompute.sweep.pairs import extraction_part, training_pairs
from reasonscope.precompute.sweep.trials import Trial, dev_replies, sweep
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED


def _candidate(study: Study, task: str, pairs: Pairs) -> Part:
    about = {"role": "candidate", "kind": "layer_candidate", "task": task, "parent": task}
    name = f"{task}/layer-{pairs.layer}"
    return extraction_part(study, study.extraction.method, pairs, name=name, **about)


def _gain(study: Study, results: Tables, task: str, name: str) -> float:
    """On dev, at the candidate's best strength. Text that collapses is worse than any loss."""
    arms = dev_replies(study, results, task).read([UNSTEERED, name])
    _, best = claims.choose(arms[name], arms[UNSTEERED][0.0])
    return claims.merit(best) if claims.holds_together(best) else -1.0


def plan(study: Study, results: Tables) -> Plan:
    yield [
        _candidate(study, task, pairs)
        for task in results.column("SELECT task FROM tasks WHERE extracts ORDER BY position")
        for layer in study.layers
        if (pairs := training_pairs(results, task, layer))
        and len(pairs.positive) >= study.extraction.min_pairs
    ]
    trials = [
        Trial(v, v.task, test=False) for v in results.vectors(role="candidate").values() if v.task
    ]
    yield from sweep(study, results, trials)

    gains: dict[int, list[float]] = {}
    for trial in trials:
        (layer,) = trial.vector.weights
        gains.setdefault(layer, []).append(_gain(study, results, trial.task, trial.vector.name))
    means = {layer: float(np.mean(gains[layer])) for layer in sorted(gains)}
    best = max(means, key=means.__getitem__, default=None)
    rows = [
        {"layer": layer, "gain": gain, "tasks": len(gains[layer]), "chosen": layer == best}
        for layer, gain in means.items()
    ]
    unswept = {
        "kind": "no_layer_sweep",
        "message": "No task gave a vector to compare layers with, so none was chosen."
        + f" Whatever has no layer of its own uses {study.layers[0]}."
        * bool(study.bias or any(each.layer is None for each in study.contrasts.values())),
    }
    yield [ready({"layer_choice": rows} if rows else {"notes": [unswept]})]


STAGE = Stage(
    "layers", plan, ("generate",), wanted=lambda study: study.tasks and len(study.layers) > 1
)
