"""`run --dry-run`: check a study, show its prompts and estimate its cost, without any weights."""

from statistics import fmean

from rich.console import Console
from rich.table import Table

from reasonscope.backend.model import ModelCard
from reasonscope.evidence.questions import describe
from reasonscope.evidence.rounds import CURVE_ITEMS, FIRST_HEAT
from reasonscope.precompute.pipeline import STAGES
from reasonscope.precompute.runtime.runner import resolve
from reasonscope.precompute.runtime.stage import card_of
from reasonscope.precompute.stages import behaviour, imports
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.sweep.checks import check_context, prompt_lengths, reply_room
from reasonscope.precompute.sweep.variants import conversation
from reasonscope.precompute.tasks.task import SPLITS, Task
from reasonscope.study import Study


def preview(study: Study, console: Console) -> None:
    study = resolve(study)
    stages = [stage for stage in STAGES if stage.wanted(study)]
    for stage in stages:
        stage.check(study)
    if study.tasks:
        _tasks(study, card_of(study), console)
    if study.bias:
        console.print("\n".join(behaviour.preview(study)))
    console.print(f"Stages: {', '.join(stage.name for stage in stages)}")
    console.print("The study is valid. The model's weights were not loaded.")


def count_replies(study: Study, task: Task) -> tuple[int, int, int]:
    """The replies of extraction and the sweep, of the swap, and the fewest that confirm a claim."""
    train, dev, test = (task.split(split) for split in SPLITS)
    imported = imports.imported_trials(study, [imports.load(study, name) for name in study.vectors])
    given = [c.strengths for c in study.contrasts.values() if task.name in c.tasks]
    given += [tuple(trial.strengths or ()) for trial in imported if trial.task == task.name]
    grids = [len(strengths or study.strengths) for strengths in given]
    strong = sum(item.strong is not None for item in test)
    replies, settings = len(dev) + len(test) * (1 + study.samples) + strong, study.verdict
    claim = 2 * settings.directions * min(FIRST_HEAT, len(test))
    claim += 2 * sum(item.crossed is not None for item in test)
    if task.extracts:
        grids.append(len(study.strengths))
        replies += 2 * len(train) * (1 + study.extraction.samples)
        if len(study.layers) > 1:
            replies += len(study.layers) * len(dev) * len(study.strengths)
        baseline = settings.mean_difference and study.extraction.method == "probe"
        claim += (settings.shuffled_probes + baseline) * (len(dev) * grids[-1] + len(test))
    for grid in grids:
        curve = (grid - 1) * min(len(test), CURVE_ITEMS)
        replies += len(dev) * grid + curve + len(test) * (1 + study.samples)
    swaps = 0
    if grids and settings.swap:
        swaps = (1 + len(grids)) * sum(item.swapped is not None for item in test)
        for items, arms in ((dev, 1 + sum(grids)), (test[:CURVE_ITEMS], sum(grids) - len(grids))):
            if describe([item.model_dump() for item in items]).lopsided:
                swaps += arms * sum(item.swapped is not None for item in items)
    return replies, swaps, claim


def _tasks(study: Study, card: ModelCard, console: Console) -> None:
    headings = "Train", "Dev", "Test", "Prompt", "Replies", "Swapped", "Tokens", "Claim"
    table = Table("Task", *headings, box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    longest = 0
    for name, task in load_tasks(study).items():
        lengths, reply = prompt_lengths(card, task, study.chat_template), reply_room(study, name)
        check_context(card, name, lengths, reply)
        longest = max(longest, max(lengths.values()) + reply)
        item = task.items[0]
        for variant in ("weak", "strong"):
            if messages := conversation(item, variant):
                console.print(f"--- {name}, item {item.id}, {variant} prompt (gold: {item.gold})")
                console.print(card.render(messages, **study.chat_template))
        replies, swaps, claim = count_replies(study, task)
        figures = [len(task.split(split)) for split in SPLITS]
        figures += [round(fmean(lengths.values())), replies, swaps]
        figures += [(replies + swaps) * reply, claim]
        table.add_row(name, *(f"{figure:,}" for figure in figures))
    console.print(table)
    console.print(
        "Prompt: its mean tokens. Replies: those of extraction and the sweep. Swapped: those with "
        "the options moved. Tokens: the most that both write. Claim: the fewest replies that a "
        "claim's controls add; a small gain takes several times as many. Refinement, transfer and "
        "extra puzzles come on top."
    )
    for dtype, size in {"float32": 4, "bfloat16": 2, "float16": 2}.items():
        if dtype == study.dtype or (study.dtype == "auto" and dtype != "float16"):
            console.print(
                f"Memory in {dtype}: {card.parameters * size / 1e9:.3g} GB of weights, and up to "
                f"{longest * card.cache_width * size / 1e6:,.1f} MB for each row in the batch."
            )
