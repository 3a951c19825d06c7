"""Vectors that are fitted by gradient. Dev stops each training, and chooses among its layers."""

from collections.abc import Iterator
from dataclasses import replace

from reasonscope.errors import UserError, located
from reasonscope.precompute.contrasts.examples import read_examples
from reasonscope.precompute.contrasts.held_out import HeldOut
from reasonscope.precompute.runtime.stage import Plan, Stage, card_of, ready
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.replies import Pooling
from reasonscope.precompute.sweep.scoring import check_fit, named_grader
from reasonscope.precompute.sweep.trials import answer
from reasonscope.precompute.tasks.shuffling import ONE_PLACE_ROWS
from reasonscope.precompute.tasks.task import SPLITS, Task
from reasonscope.precompute.training import plans
from reasonscope.precompute.training.examples import check_pairs
from reasonscope.precompute.training.rounds import no_vector
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.trained import Trained
from reasonscope.vectors.files import seen_text

FEWEST = 4  # examples to train on


def check(study: Study) -> None:
    """Refuse a layer that the model lacks, or an objective that does not suit its task."""
    card, tasks = card_of(study), load_tasks(study)
    for name, spec in study.trained.items():
        for layer in {layer for own in plans.placements(study, name, card) for layer in own}:
            check_layer(card, layer, f"trained.{name}.layer")
        if spec.task:
            with located(f"trained.{name}"):
                _check_task(study, spec, tasks[spec.task])
        if spec.contrast:
            held_out = HeldOut(tasks[task] for task in study.contrasts[spec.contrast].tasks)
            with located(f"trained.{name}"):
                check_pairs(read_examples(study, spec.contrast, held_out), study.thinking.steer)


def _check_task(study: Study, spec: Trained, task: Task) -> None:
    if spec.objective == "answer" and task.behaviour and not task.scorer.code.has_options:
        raise UserError(f'{task.name} has no right answers; set objective = "reward"')
    movable = all(item.texts for item in task.items) and any(item.swapped for item in task.items)
    one_label = len({item.gold for item in task.items}) == 1 and len(task.items) >= ONE_PLACE_ROWS
    if spec.objective == "answer" and movable and one_label:
        raise UserError(
            f"every answer of {task.name} is {task.items[0].gold}, so training could only teach "
            "that label; give the task shuffle = true"
        )
    if spec.objective == "reward" and task.readout == "likelihood":
        raise UserError(f"{task.name} writes no reply to reward; remove objective, or its readout")
    if spec.scorer:
        check_fit(named_grader(study, task.name, spec.scorer), task)


def preview(study: Study) -> Iterator[str]:
    """A dry run's line for each training."""
    tasks = load_tasks(study) if study.trained else {}
    for name, spec in study.trained.items():
        count = len(plans.placements(study, name, card_of(study)))
        line = f"{name} is trained for up to {spec.epochs} epochs"
        line += f", at each of {count} layers" * (count > 1)
        if spec.objective == "reward":
            train, dev = (len(tasks[str(spec.task)].split(split)) for split in SPLITS[:2])
            replies = count * (train * spec.samples + dev)
            line += f". An epoch writes and scores {replies:,} replies or a few more"
            if judge := study.scorers.get(spec.scorer or study.tasks[str(spec.task)].scorer or ""):
                line += f", with a call to {judge.model} at {judge.base_url} for each distinct one"
            if controls := study.verdict.shuffled_probes:
                line += f". A claim trains {controls} more on shuffled rewards"
        yield f"{line}."


def plan(study: Study, results: Tables) -> Plan:
    """Write the replies that the examples need, then train one section at a time."""
    asks = [ask for name in study.trained for ask in plans.asks(study, name)]
    yield from answer(study, results, asks, Pooling())
    tasks = load_tasks(study)
    for name, spec in study.trained.items():
        job = plans.job_of(study, results, name)
        if len(job.train) < FEWEST or not job.dev:
            counts = f"it has {len(job.train)} examples for train and {len(job.dev)} for dev"
            cause = f"{counts}. Add items, or for preference on a task, samples"
            yield [ready({"notes": [no_vector(name, cause)]})]
            continue
        seen = seen_text(tasks[spec.task].seen) if spec.task else job.seen
        yield from plans.run(study, results, replace(job, seen=seen))
        yield [ready({"example_prompts": [{"vector": name, "prompt": p} for p in spec.examples]})]


# It follows the stages that write unsteered replies to train and dev, and so reuses those.
STAGE = Stage("trained", plan, ("items", "generate", "layers"), lambda study: study.trained, check)
