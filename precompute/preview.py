"""`run --dry-run`: check a study, show its prompts and estimate its cost, without any weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from reasonscope.backend.model import ModelCard
from reasonscope.errors import located
from reasonscope.evidence.questions import describe
from reasonscope.evidence.rounds import FIRST_HEAT, Question, judge
from reasonscope.precompute.pipeline import STAGES, resolve
from reasonscope.precompute.runtime.stage import card_of
from reasonscope.precompute.stages import (
    behaviour,
    contrasts,
    evaluate,
    features,
    generate,
    imports,
    trained,
)
from reasonscope.precompute.stages.items import load_tasks, reading_once
from reasonscope.precompute.sweep.checks import check_context, prompt_lengths, reply_room
from reasonscope.precompute.sweep.option_tokens import as_question, encode
from reasonscope.precompute.sweep.readout import unrelated_references
from reasonscope.precompute.sweep.trials import Ask, Trial, asks_on_dev, asks_on_test
from reasonscope.precompute.sweep.variants import conversation
from reasonscope.precompute.tasks.task import SPLITS, Task
from reasonscope.precompute.training import plans
from reasonscope.study import Study
from reasonscope.study.base import listed_layers
from reasonscope.study.previews import DryRun, TaskPreview
from reasonscope.vectors import UNSTEERED, Vector

_ANY = {0: np.ones(1, np.float32)}  # the weights of a vector that is only counted


class Reply(NamedTuple):
    """What tells one of a task's replies from the others."""

    split: str
    variant: str
    arm: str
    item: str
    strength: float
    sample: int


def preview(study: Study) -> DryRun:
    """What a dry run finds. A mistake in the study raises a UserError."""
    study = resolve(study)
    stages = [stage for stage in STAGES if stage.wanted(study)]
    with reading_once(study):
        for stage in stages:
            stage.check(study)
        tasks, notes = _tasks(study, card_of(study)) if study.tasks else ([], [])
        notes += [*_contrasts(study), *trained.preview(study), *features.preview(study)]
    if study.bias:
        notes += behaviour.preview(study)
    return DryRun(tasks=tasks, notes=notes, stages=[stage.name for stage in stages])


def count_replies(study: Study, task: Task) -> tuple[int, int, int]:
    """The replies of extraction and the sweep, of the swap, and the fewest that confirm a claim."""
    replies, claim = _planned(study, task)
    swaps = sum(reply.variant == "swapped" for reply in replies)
    return len(replies) - swaps, swaps, claim


def count_calls(study: Study, task: Task) -> dict[str, int]:
    """The most calls that each of a task's judges gets, by name, before any claim's controls."""
    spec = study.tasks[task.name]
    if not (names := [name for name in (spec.scorer, *spec.scores) if name in study.scorers]):
        return {}
    replies, _ = _planned(study, task)
    greedy = [reply for reply in replies if not reply.sample and reply.split != "train"]
    calls = {str(name): len(greedy) for name in names}
    if task.scorer.judge:  # It also scores replies against another item's reference.
        others = unrelated_references(task)
        calls[task.scorer.kind] = len(replies) + sum(reply.item in others for reply in greedy)
    return calls


def _layers_tried(study: Study, vector: str) -> int:
    """Among how many layers dev chooses for a judged vector."""
    if vector in study.tasks:
        return len(study.layers)
    if vector in study.trained:  # Its training chooses the layer, and writes no reply for it.
        return 1
    if vector in study.vectors:
        return (
            1 if study.vectors[vector].layer is None else len(imports.load(study, vector).weights)
        )
    [contrast] = [each for name, each in study.contrasts.items() if vector in each.methods(name)]
    return len(listed_layers(contrast.layer, card_of(study).n_layers)) if contrast.layer else 1


def _planned(study: Study, task: Task) -> tuple[set[Reply], int]:
    """The replies that every run writes for a task, and how many a claim adds at the least.

    They are counted from what the stages ask, with stand-ins for the vectors and for dev's choices.
    """
    made = [each for name, contrast in study.contrasts.items() for each in contrast.methods(name)]
    made += [*study.trained, *[task.name] * task.extracts]
    vectors = {name: Vector(_ANY, name) for name in made}
    vectors |= {name: imports.load(study, name) for name in study.vectors}
    trials = [trial for trial in evaluate.trials(study, vectors) if trial.task == task.name]
    dev, test = ([item.model_dump() for item in task.split(split)] for split in SPLITS[1:])
    lopsided, tested = bool(dev) and describe(dev).lopsided, describe(test)
    layers = {trial.vector.name: _layers_tried(study, trial.vector.name) for trial in trials}

    def sweep(trials: Sequence[Trial], also: Sequence[Ask] = ()) -> list[Ask]:
        chosen = (asks_on_test(study, t, (t.strengths or study.strengths)[0]) for t in trials)
        return [*also, *asks_on_dev(study, trials, also, lopsided), *chain(*chosen)]

    asks = sweep(trials, evaluate.baselines(study, task.name))
    asks += generate.train_asks(study, task.name) * task.extracts
    asks += [a for name in study.trained for a in plans.asks(study, name) if a.task == task.name]
    for trial in trials:
        # The chosen layer's replies on dev are the vector's own, so only the others are added.
        name = trial.vector.name
        unchosen = (Vector(_ANY, f"{name}/{n}") for n in range(1, layers[name]))
        asks += sweep([replace(trial, vector=each, test=False) for each in unchosen])
        grid = trial.strengths or study.strengths
        question = Question(
            vector=name,
            strength=grid[0],
            strengths=grid,
            kl={},
            max_kl=study.verdict.max_kl,
            items=tested.items,
            budget=tested.items,
            directions=[],
            asked=tested,
            swap=study.verdict.swap,
        )
        for arm, strength, items, variants in next(judge(question, lambda *_: {})):
            vector = vectors.get(arm)
            asks += [
                Ask(task.name, "test", vector, [strength], each, items=items) for each in variants
            ]

    settings = study.verdict
    refitted = settings.shuffled_probes + (
        settings.mean_difference and study.extraction.method != "mean_difference"
    )
    others = [Trial(Vector(_ANY, f"/{n}"), task.name) for n in range(refitted * task.extracts)]
    claim = sum(reply.arm != UNSTEERED for reply in _replies(task, sweep(others)))
    # A random direction is tried at every layer that the vector was.
    directions = settings.directions * min(layers.values(), default=1)
    claim += 2 * directions * min(FIRST_HEAT, tested.items)
    claim += 2 * sum(item.crossed is not None for item in task.split("test"))
    return _replies(task, asks), claim


def _replies(task: Task, asks: Iterable[Ask]) -> set[Reply]:
    """Each once, as it is written once. A likelihood task has no sampled ones."""
    return {
        Reply(ask.split, ask.variant, ask.arm, item.id, strength, sample)
        for ask in asks
        for item in task.split(ask.split)[: ask.items]
        if conversation(item, ask.variant)
        for strength, sample in product(ask.strengths, ask.samples)
        if task.readout == "generation" or not sample
    }


def _contrasts(study: Study) -> Iterator[str]:
    for name, recipe in contrasts.recipes(study, card_of(study)).items() if study.contrasts else ():
        sides = recipe.examples.positive, recipe.examples.negative
        yield f"{name} is made from {len(sides[0]):,} texts against {len(sides[1]):,}."


def _task(study: Study, card: ModelCard, task: Task, lengths: Iterable[int]) -> TaskPreview:
    item, (replies, swaps, claim) = task.items[0], count_replies(study, task)
    asked = {variant: conversation(item, variant) for variant in ("weak", "strong")}
    written, scored = replies + swaps, []
    if task.readout == "likelihood":
        question = as_question(item, "weak", study.tasks[task.name].prefill)
        with located(f"Task {task.name}, item {item.id}"):
            written, scored = 0, encode(card, question, study.chat_template).replies
    return TaskPreview(
        name=task.name,
        split_note=task.split_note,
        item=item.id,
        gold=item.gold,
        prompts={name: card.render(m, **study.chat_template) for name, m in asked.items() if m},
        scored=[card.decode(reply) for reply in scored],
        figures={
            **{split.capitalize(): len(task.split(split)) for split in SPLITS},
            "Prompt": round(fmean(lengths)),
            "Replies": replies,
            "Swapped": swaps,
            "Tokens": written * reply_room(study, task.name),
            "Claim": claim,
        },
    )


def _further_costs(study: Study, task: Task, replies: int) -> Iterator[str]:
    if task.readout == "likelihood":
        options = fmean(len(item.options) + len(item.also_right) for item in task.items)
        yield (
            f"On {task.name} the model writes nothing, as each reply is its likeliest option. "
            f"That takes scoring {round(replies * options):,} options."
        )
    for scorer, calls in count_calls(study, task).items():
        endpoint = study.scorers[scorer]
        yield (
            f"On {task.name}, the judge {scorer} ({endpoint.model} at {endpoint.base_url}) gets up "
            f"to {calls:,} calls, and one for each reply that comes on top. Equal replies and "
            "cached ones cost nothing."
        )


def _tasks(study: Study, card: ModelCard) -> tuple[list[TaskPreview], list[str]]:
    """Each task's preview, and sentences on what its figures leave out."""
    previews, notes, longest = [], list[str](), 0
    for name, task in load_tasks(study).items():
        lengths, reply = prompt_lengths(card, task, study.chat_template), reply_room(study, name)
        check_context(card, name, lengths, reply)
        longest = max(longest, max(lengths.values()) + reply)
        previews.append(own := _task(study, card, task, lengths.values()))
        notes += _further_costs(study, task, own.figures["Replies"] + own.figures["Swapped"])
    for dtype, size in {"float32": 4, "bfloat16": 2, "float16": 2}.items():
        if dtype == study.dtype or (study.dtype == "auto" and dtype != "float16"):
            notes.append(
                f"Memory in {dtype}: {card.parameters * size / 1e9:.3g} GB of weights, and up to "
                f"{longest * card.cache_width * size / 1e6:,.1f} MB for each row in the batch."
            )
    return previews, notes
