"""`run --dry-run`: check a study, show its prompts and estimate its cost, without any weights."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from statistics import fmean

import numpy as np
import pandas as pd

from reasonscope.backend.model import ModelCard
from reasonscope.evidence.questions import describe
from reasonscope.evidence.rounds import FIRST_HEAT, Question, judge
from reasonscope.precompute.pipeline import STAGES, resolve
from reasonscope.precompute.runtime.stage import card_of
from reasonscope.precompute.stages import behaviour, evaluate, generate, imports
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.sweep.checks import check_context, prompt_lengths, reply_room
from reasonscope.precompute.sweep.trials import Ask, Trial, asks_on_dev, asks_on_test
from reasonscope.precompute.sweep.variants import conversation
from reasonscope.precompute.tasks.task import SPLITS, Task
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED, Vector

_ANY = {0: np.ones(1, np.float32)}  # the weights of a vector that is only counted


def preview(study: Study) -> Iterator[str]:
    """The lines of a dry run. A mistake in the study raises a UserError."""
    study = resolve(study)
    stages = [stage for stage in STAGES if stage.wanted(study)]
    for stage in stages:
        stage.check(study)
    if study.tasks:
        yield from _tasks(study, card_of(study))
    if study.bias:
        yield from behaviour.preview(study)
    yield f"Stages: {', '.join(stage.name for stage in stages)}"
    yield "The study is valid. The model's weights were not loaded."


def count_replies(study: Study, task: Task) -> tuple[int, int, int]:
    """The replies of extraction and the sweep, of the swap, and the fewest that confirm a claim.

    They are counted from what the stages ask, with stand-ins for the vectors and for dev's choices.
    """
    made = [each for name, contrast in study.contrasts.items() for each in contrast.methods(name)]
    made += [task.name] * task.extracts
    vectors = {name: Vector(_ANY, name) for name in made}
    vectors |= {name: imports.load(study, name) for name in study.vectors}
    trials = [trial for trial in evaluate.trials(study, vectors) if trial.task == task.name]
    dev, test = (describe([item.model_dump() for item in task.split(s)]) for s in SPLITS[1:])

    def sweep(trials: Sequence[Trial], also: Sequence[Ask] = ()) -> list[Ask]:
        chosen = (asks_on_test(study, t, (t.strengths or study.strengths)[0]) for t in trials)
        return [*also, *asks_on_dev(study, trials, also, dev.lopsided), *chain(*chosen)]

    def others(count: int, test: bool = True) -> list[Trial]:
        return [
            Trial(Vector(_ANY, f"/{n}"), task.name, test=test) for n in range(count * task.extracts)
        ]

    asks = sweep(trials, evaluate.baselines(study, task.name))
    asks += generate.train_asks(study, task.name)
    asks += sweep(others(len(study.layers) * (len(study.layers) > 1), test=False))
    for trial in trials:
        grid = trial.strengths or study.strengths
        question = Question(
            trial.vector.name,
            grid[0],
            grid,
            {},
            0,
            test.items,
            test.items,
            [],
            test,
            study.verdict.swap,
        )
        for arm, strength, items, variants in next(judge(question, lambda *_: {})):
            vector = vectors.get(arm)
            asks += [
                Ask(task.name, "test", vector, [strength], each, items=items) for each in variants
            ]
    replies = _replies(task, asks)
    swaps = sum(variant == "swapped" for variant, *_ in replies)

    settings = study.verdict
    refitted = settings.shuffled_probes + (
        settings.mean_difference and study.extraction.method != "mean_difference"
    )
    claim = sum(arm != UNSTEERED for _, arm, *_ in _replies(task, sweep(others(refitted))))
    claim += 2 * settings.directions * min(FIRST_HEAT, test.items)
    claim += 2 * sum(item.crossed is not None for item in task.split("test"))
    return len(replies) - swaps, swaps, claim


def _replies(task: Task, asks: Iterable[Ask]) -> set[tuple[str, str, str, float, int]]:
    """Each once, as it is written once: its variant, arm, item, strength and sample."""
    return {
        (ask.variant, ask.arm, item.id, *cell)
        for ask in asks
        for item in task.split(ask.split)[: ask.items]
        if conversation(item, ask.variant)
        for cell in product(ask.strengths, ask.samples)
    }


def _tasks(study: Study, card: ModelCard) -> Iterator[str]:
    counts, longest = {}, 0
    for name, task in load_tasks(study).items():
        lengths, reply = prompt_lengths(card, task, study.chat_template), reply_room(study, name)
        check_context(card, name, lengths, reply)
        longest = max(longest, max(lengths.values()) + reply)
        item = task.items[0]
        for variant in ("weak", "strong"):
            if messages := conversation(item, variant):
                yield f"--- {name}, item {item.id}, {variant} prompt (gold: {item.gold})"
                yield card.render(messages, **study.chat_template)
        replies, swaps, claim = count_replies(study, task)
        figures = [len(task.split(split)) for split in SPLITS]
        figures += [
            round(fmean(lengths.values())),
            replies,
            swaps,
            (replies + swaps) * reply,
            claim,
        ]
        counts[name] = [f"{figure:,}" for figure in figures]
    headings = ["Train", "Dev", "Test", "Prompt", "Replies", "Swapped", "Tokens", "Claim"]
    table = pd.DataFrame.from_dict(counts, orient="index", columns=headings)
    yield table.rename_axis(columns="Task").to_string()
    yield (
        "Prompt: its mean tokens. Replies: those of extraction and the sweep. Swapped: those with "
        "the options moved. Tokens: the most that both write. Claim: the fewest replies that a "
        "claim's controls add; a small gain takes several times as many. Refinement, transfer and "
        "extra puzzles come on top."
    )
    for dtype, size in {"float32": 4, "bfloat16": 2, "float16": 2}.items():
        if dtype == study.dtype or (study.dtype == "auto" and dtype != "float16"):
            yield (
                f"Memory in {dtype}: {card.parameters * size / 1e9:.3g} GB of weights, and up to "
                f"{longest * card.cache_width * size / 1e6:,.1f} MB for each row in the batch."
            )
