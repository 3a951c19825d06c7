"""The signed strength sweep: each task's vector on that task, and the baselines for every task."""

from reasonscope.precompute.runtime.stage import Plan, Stage
from reasonscope.precompute.stages.imports import imported_trials
from reasonscope.precompute.sweep.trials import Ask, Trial, sweep
from reasonscope.store import Tables
from reasonscope.study import Study


def plan(study: Study, results: Tables) -> Plan:
    vectors = results.vectors(kind=["naive", "contrast"])
    tried = [(task, task, study.strengths) for task in study.tasks if task in vectors]
    for name, contrast in study.contrasts.items():
        tried += [(name, task, contrast.strengths or study.strengths) for task in contrast.tasks]
    trials = [
        Trial(vectors[name], task, strengths, curve=True, sampled=True)
        for name, task, strengths in tried
    ]
    trials += imported_trials(study, results.vectors(kind="imported").values())
    # Later stages share these, so they are asked even of tasks that have no vector.
    baselines = [
        ask
        for task in study.tasks
        for ask in (
            Ask(task, "dev"),
            Ask(task, "test", samples=range(study.samples + 1)),
            Ask(task, "test", variant="strong"),
        )
    ]
    yield from sweep(study, results, trials, baselines)


STAGE = Stage("sweep", plan, needs=("vectors", "imports"))
