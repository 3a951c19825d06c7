"""The signed strength sweep: each task's vector on that task, and the baselines for every task."""

from collections.abc import Mapping, Sequence

from reasonscope.precompute.runtime.stage import Plan, Stage, ready
from reasonscope.precompute.sweep.candidates import candidates, inherited
from reasonscope.precompute.sweep.divergence import divergence_parts
from reasonscope.precompute.sweep.trials import Ask, Trial, sweep
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.verdict import OWN_STRENGTHS
from reasonscope.vectors import Vector


def trials(study: Study, vectors: Mapping[str, Vector]) -> list[Trial]:
    """Each of the study's vectors on each of its tasks. A task or a training may give no vector."""
    tried = [(task, task, study.strengths) for task in study.tasks if task in vectors]
    for name, contrast in study.contrasts.items():
        grid = contrast.strengths or study.strengths
        tried += [(each, task, grid) for each in contrast.methods(name) for task in contrast.tasks]
    for name, trained in study.trained.items():
        tasks = study.tasks_of_trained(name) if name in vectors else ()
        tried += [(name, task, trained.strengths) for task in tasks]
    for name, spec in sorted(study.vectors.items()):
        own_scale = spec.scale == "own" and vectors[name].residual_norm is None
        grid = spec.strengths or (OWN_STRENGTHS if own_scale else study.strengths)
        grid = (1.0,) if vectors[name].mode == "ablate" else grid
        tried += [
            (name, task, grid) for task in (study.tasks if spec.tasks is None else spec.tasks)
        ]
    return [
        Trial(vectors[name], task, grid, curve=True, sampled=True) for name, task, grid in tried
    ]


def baselines(study: Study, task: str) -> list[Ask]:
    """Later stages share these, so they are asked even of a task that has no vector."""
    sampled = Ask(task, "test", samples=range(study.samples + 1))
    return [Ask(task, "dev"), sampled, Ask(task, "test", variant="strong")]


def on_likelihood_tasks(study: Study, tried: Sequence[Trial]) -> list[Trial]:
    """Returns the trials that write no text, whose fluency dev can only tell from neutral text."""
    return [trial for trial in tried if study.tasks[trial.task].readout == "likelihood"]


def plan(study: Study, results: Tables) -> Plan:
    """Choose each judged vector's strength on dev, and test its whole curve."""
    judged = results.vectors(role="judged")
    yield [
        ready(inherited(results, judged[name], own[layer]))
        for name, own in candidates(results).items()
        if name in judged and (layer := min(judged[name].weights)) in own
    ]
    tried = trials(study, judged)
    yield divergence_parts(study, results, on_likelihood_tasks(study, tried))
    asks = [ask for task in study.tasks for ask in baselines(study, task)]
    yield from sweep(study, results, tried, asks)


STAGE = Stage("sweep", plan, needs=("vectors", "trained", "imports"))
