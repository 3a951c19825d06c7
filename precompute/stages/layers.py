"""The layer sweep: try each vector's candidate layers on dev, and keep the best."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reasonscope.evidence import claims, tables
from reasonscope.evidence.measures import Measures
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, ready
from reasonscope.precompute.stages import evaluate
from reasonscope.precompute.sweep.candidates import candidates
from reasonscope.precompute.sweep.divergence import divergence_parts
from reasonscope.precompute.sweep.pairs import extraction_part, training_pairs
from reasonscope.precompute.sweep.trials import Trial, dev_replies, sweep
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED, Vector, vector_rows


@dataclass(frozen=True)
class Tried:
    """What one candidate did on the dev items of one task."""

    trial: Trial
    curve: dict[float, Measures]  # by strength
    best: float

    @property
    def layer(self) -> int:
        """The candidate's layer."""
        return min(self.trial.vector.weights)

    @property
    def gain(self) -> float:
        """Its merit at the best strength. Text that collapses is worse than any loss."""
        best = self.curve[self.best]
        return float(np.nan_to_num(claims.merit(best))) if claims.holds_together(best) else -1.0


def _task_candidates(study: Study, results: Tables) -> Iterator[Part]:
    """Each task's own vector, fitted at every layer that the study lists."""
    for task in results.column("SELECT task FROM tasks WHERE extracts ORDER BY position"):
        about = {"role": "candidate", "kind": "layer_candidate", "task": task, "parent": task}
        for layer in study.layers if len(study.layers) > 1 else ():
            pairs = training_pairs(results, task, layer)
            if pairs and len(pairs.positive) >= study.extraction.min_pairs:
                name = f"{task}/layer-{layer}"
                yield extraction_part(study, study.extraction.method, pairs, name=name, **about)


def _read(study: Study, results: Tables, trials: Sequence[Trial]) -> list[Tried]:
    found = []
    for task in dict.fromkeys(trial.task for trial in trials):
        own = {trial.vector.name: trial for trial in trials if trial.task == task}
        arms = dev_replies(study, results, task).read([UNSTEERED, *own])
        for name, trial in own.items():
            curve = {s: Measures(arms[UNSTEERED][0.0], arm) for s, arm in arms[name].items()}
            found.append(Tried(trial, curve, claims.best_strength(curve)))
    return found


def _by_layer(tried: Sequence[Tried]) -> dict[int, list[Tried]]:
    layers = sorted({each.layer for each in tried})
    return {layer: [each for each in tried if each.layer == layer] for layer in layers}


def _leaders(tried: Sequence[Tried]) -> list[Tried]:
    """Those at the layer that ranks best on average over the tasks; of equals, the lowest."""

    def rank(own: list[Tried]) -> list[float]:
        return np.mean([claims.standing(each.curve[each.best]) for each in own], axis=0).tolist()

    return max(_by_layer(tried).values(), key=rank, default=[])


def _search(study: Study, results: Tables, trials: Sequence[Trial], shared: bool) -> Plan:
    """Choose one layer for these swept trials: those of one vector, or of all that are `shared`."""
    while True:
        leaders = _leaders(tried := _read(study, results, trials))
        # Neutral text costs as much as dev does, so it is read only for a layer that leads.
        unwritten = evaluate.on_likelihood_tasks(study, [each.trial for each in leaders])
        if not (unchecked := divergence_parts(study, results, unwritten)):
            break
        yield unchecked
    chosen = leaders[0].layer
    cells = [
        {"task": each.trial.task, "vector": each.trial.vector.parent, "layer": each.layer}
        | {"strength": strength, "best": strength == each.best, **tables.map_cell(measures)}
        | {"chosen": (each.layer, strength) == (chosen, each.best)}
        for each in tried
        for strength, measures in each.curve.items()
    ]
    means = [
        {"layer": layer, "gain": np.mean([each.gain for each in own])}
        | {"tasks": len(own), "chosen": layer == chosen}
        for layer, own in _by_layer(tried).items()
    ]
    yield [ready({"layer_map": cells, "layer_choice": means if shared else []})]


def _judged(study: Study, results: Tables, name: str, own: dict[int, Vector]) -> Vector:
    """A contrast's or an imported vector's chosen candidate, under the vector's own name."""
    layer = results.value("SELECT layer FROM layer_map WHERE chosen AND vector = ?", [name])
    kind = "imported" if name in study.vectors else "contrast"
    return replace(own[layer], name=name, role="judged", kind=kind, parent=None)


def plan(study: Study, results: Tables) -> Plan:
    """Sweep every candidate on dev, map what each did, and keep one layer for each vector."""
    yield list(_task_candidates(study, results))
    searched = candidates(results)
    stand_ins = {name: replace(own[min(own)], name=name) for name, own in searched.items()}
    searches: dict[str | None, list[Trial]] = defaultdict(list)
    for trial in evaluate.trials(study, results.vectors(role="judged") | stand_ins):
        # The tasks' own vectors share one search, since they are refined together in one layer.
        for candidate in searched.get(name := trial.vector.name, {}).values():
            own = Trial(candidate, trial.task, trial.strengths, test=False)
            searches[None if candidate.task else name].append(own)
    yield from sweep(study, results, [trial for own in searches.values() for trial in own])
    for key, trials in searches.items():
        yield from _search(study, results, trials, shared=key is None)

    chosen = [_judged(study, results, name, searched[name]) for name in searches if name]
    message = (
        "No task gave a vector of its own, so no layer was chosen for the study as a whole. "
        f"The bias study uses {study.layers[0]}."
    )
    unswept = study.bias and len(study.layers) > 1 and None not in searches
    notes = [{"kind": "no_layer_sweep", "message": message}] if unswept else []
    yield [ready({"vectors": vector_rows(chosen), "notes": notes})]


def _wanted(study: Study) -> bool:
    listed = [each.layer for each in (*study.contrasts.values(), *study.vectors.values())]
    several = any(not isinstance(layer, int | None) for layer in listed)
    return bool(study.tasks) and (several or len(study.layers) > 1)


STAGE = Stage("layers", plan, ("contrasts", "imports", "generate"), wanted=_wanted)
