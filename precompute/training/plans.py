"""From a `[trained.NAME]` section to its job, and the pieces of a plan that run one."""

from dataclasses import replace
from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.errors import located
from reasonscope.precompute.contrasts.examples import read_examples
from reasonscope.precompute.contrasts.held_out import HeldOut
from reasonscope.precompute.runtime.stage import Part, Plan, card_of, digest
from reasonscope.precompute.sweep.checks import longest_reply, reply_room, starts_in_thought
from reasonscope.precompute.sweep.scoring import named_grader
from reasonscope.precompute.sweep.tokens import prompt_tokens
from reasonscope.precompute.sweep.trials import Ask
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.precompute.tasks.task import SPLITS, Task
from reasonscope.precompute.training.examples import Steered, answers, best_and_worst, contrasting
from reasonscope.precompute.training.job import Job, Prompted, Scoring
from reasonscope.precompute.training.rounds import advance
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.base import listed_layers
from reasonscope.study.trained import TRAINED_STRENGTHS

# What is done with a vector afterwards stays out of its job, so that changing it trains nothing.
_LATER: dict[str, Any] = {"tasks": None, "strengths": TRAINED_STRENGTHS, "examples": ()}


def placements(study: Study, name: str, card: ModelCard) -> list[list[int]]:
    """The layers of each vector that is fitted, of which dev keeps one."""
    spec = study.trained[name]
    given = spec.layers or (study.layers if spec.layer is None else spec.layer)
    layers = listed_layers(given, card.n_layers)
    return [layers] if spec.layers else [[layer] for layer in layers]


def asks(study: Study, name: str) -> list[Ask]:
    """The unsteered replies that a job's examples are made from."""
    spec = study.trained[name]
    writes = spec.task and study.tasks[spec.task].readout == "generation"
    if not writes or spec.objective == "reward":
        return []
    samples = range(spec.samples if spec.objective == "preference" else 1)
    return [Ask(str(spec.task), split, samples=samples, read=False) for split in SPLITS[:2]]


def job_of(study: Study, results: Tables, name: str) -> Job:
    """The job of a section, once the replies that it `asks` for are in `results`."""
    spec, card, scoring, seen = study.trained[name], card_of(study), None, None
    steered = Steered(spec.steer_from, study.thinking.steer)
    train: list[Any]
    dev: list[Any]
    with located(f"trained.{name}"):
        task = read_task(results, spec.task) if spec.task else None
        if task is None:
            assert spec.contrast
            held_out = HeldOut(read_task(results, t) for t in study.contrasts[spec.contrast].tasks)
            pairs = read_examples(study, spec.contrast, held_out)
            train, dev = contrasting(pairs, study, steered, card)
            seen = pairs.seen
        elif spec.objective == "reward":
            scoring = _scoring(study, task, spec.scorer)
            train, dev = (
                [Prompted(i, prompt_tokens(card, i.weak, study.chat_template)) for i in items]
                for items in map(task.split, SPLITS[:2])
            )
        elif spec.objective == "preference" and task.readout == "generation":
            given = steered, card, spec.samples
            train, dev = (best_and_worst(study, results, task, s, *given) for s in SPLITS[:2])
        else:
            train, dev = (answers(study, results, task, s, steered, card) for s in SPLITS[:2])
    prompts = (x.prompt if isinstance(x, Prompted) else x.example.prompt for x in train + dev)
    longest = max(map(len, prompts), default=0) + (reply_room(study, task.name) if task else 0)
    settings = steered, study.chat_template, study.seed, longest, scoring, seen
    return Job(
        name, spec.model_copy(update=_LATER), placements(study, name, card), train, dev, *settings
    )


def _scoring(study: Study, task: Task, scorer: str | None) -> Scoring:
    grader = named_grader(study, task.name, scorer) if scorer else task.scorer
    sign = -1 if study.tasks[task.name].direction == "down" and not scorer else 1
    in_thought = starts_in_thought(card_of(study), study)
    return Scoring(grader, sign, longest_reply(study, task.name), study.thinking, in_thought)


def run(study: Study, results: Tables, job: Job) -> Plan:
    """Yield a job's rounds, until dev stops it or its epochs are spent."""
    key, state = digest(job), None
    for index in range(len(job.checks)):
        yield [Part(advance, (job, key, index, state), study.model, size=0)]
        sql = "SELECT state FROM _training_states WHERE job = ? AND round = ?"
        if (state := results.value(sql, [key, index])) is None:
            return


def shuffled_controls(study: Study, results: Tables, name: str) -> Plan:
    """Train a vector's controls: at its layers and for as many steps, but on shuffled labels."""
    if count := study.verdict.shuffled_probes:
        layers = list(results.vectors(name=name)[name].weights)
        steps = results.value("SELECT step FROM trained_vectors WHERE vector = ?", [name])
        job = replace(job_of(study, results, name), placements=[layers] * count, dev=[])
        yield from run(study, results, replace(job, shuffled=steps))
