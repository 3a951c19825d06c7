"""A study before it has results: its table, its prompts and cost, and how far it has got."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from reasonscope.store.activity import Progress
from reasonscope.study.previews import DryRun, Table
from reasonscope.views import markup
from reasonscope.views.exhibit import Exhibit

Stages = Sequence[Mapping[str, Any]]

_KEPT = "Its finished work is kept, and Resume goes on from there."
_STANDING = {
    "running": ("is running", "You can close this tab, or the dashboard, and it will go on."),
    "stopping": ("is stopping", "It is saving its work, which takes a few seconds."),
    "stopped": ("is stopped", _KEPT),
    "interrupted": (
        "was interrupted",
        f"Its process is gone, as after a restart of the machine or a lack of memory. {_KEPT}",
    ),
    "failed": ("has failed", "Resume it once the cause is mended, or change it and run it again."),
    "finished": (
        "has finished",
        "Its work took {minutes:.1f} minutes. It is among the runs on every page.",
    ),
}
_PROMPTS = {"weak": "The prompt", "strong": "The helpful prompt"}
_STEPS = {
    "Read the questions": ("items",),
    "Prepare the vector": ("contrasts", "imports", "generate", "layers", "vectors", "trained"),
    "Try each strength": ("sweep",),
    "Reach a verdict": ("controls", "verdicts", "unscored", "reach", "ranking", "categories"),
}
_FIRST_TOLD = ("failed", "running", "stopped", "waiting", "done")  # of a step's stages
_TO_FORECAST = 0.1  # of a stage's work; before that, loading the model swamps the rate
_MARKS = {"done": "✓ ", "failed": "✗ "}
_COLOURS = {"done": markup.BLUE, "running": markup.ORANGE}


def columns(table: Table) -> pd.DataFrame:
    """Returns a line for each column, with its name as the file spells it and its first cell."""
    rows = [(column.name, column.example) for column in table.columns]
    return pd.DataFrame(rows, columns=["Column", "For example"])


def prompts(found: DryRun) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each prompt of the first item, as the model reads it."""
    for task in found.tasks:
        for variant, prompt in task.prompts.items():
            yield f"{_PROMPTS[variant]} for item {task.item}, whose answer is {task.gold}", prompt
        if task.scored:
            yield "The replies that are scored. The likeliest is the answer", "\n".join(task.scored)


def cost(found: DryRun) -> Exhibit:
    """Returns what a study will compute."""
    replies = sum(task.figures["Replies"] + task.figures["Swapped"] for task in found.tasks)
    return Exhibit(
        "cost",
        f"The study is valid, and takes {replies:,} replies",
        "A vector that seems to work is then set against random directions, which takes more.",
        found.costs().sum(axis=1).rename_axis("What").reset_index(name="Count"),
        formats={"Count": ","},
    )


def standing(name: str, state: str, stages: Stages) -> tuple[str, str]:
    """Returns a title that says where a study stands, and a line on what follows from that."""
    title, how = _STANDING[state]
    minutes = sum(stage["seconds"] for stage in stages) / 60
    return f"{name} {title}", how.format(minutes=minutes)


def progress(stages: Stages, now: Progress | None) -> tuple[float, str]:
    """Returns the share of the steps that are done, and words on the one at work."""
    if now is None:
        return 0.0, "Starting"
    steps, step = list(_steps(stages, now)), _step(now.stage)
    share, words = min(1, now.done / max(1, now.planned)), step
    if now.planned > 1:
        words += f": {now.done:,} done of {now.planned:,} planned so far"
    if share >= _TO_FORECAST and (minutes := round(now.seconds * (1 / share - 1) / 60)):
        words += f", with about {minutes:,} min to go for those"
    return (steps.index(step) + share) / len(steps) if step in steps else 0.0, words


def step_tags(stages: Stages, now: Progress | None) -> str:
    """Returns HTML with each step's name and state."""
    steps = _steps(stages, now).items()
    return markup.tags({_MARKS.get(state, "") + step: _COLOURS.get(state) for step, state in steps})


def _step(stage: str) -> str:
    return next((step for step, stages in _STEPS.items() if stage in stages), stage)


def _steps(stages: Stages, now: Progress | None) -> dict[str, str]:
    """Each step's state. `now` is newer than the published rows, and stages run in their order."""
    names = [stage["stage"] for stage in stages]
    at = names.index(now.stage) if now and now.stage in names else -1
    states = defaultdict(set)
    for place, stage in enumerate(stages):
        passed = place < at and stage["state"] != "failed"
        state = "running" if place == at else "done" if passed else stage["state"]
        states[_step(stage["stage"])].add(state)
    return {step: min(own, key=_FIRST_TOLD.index) for step, own in states.items()}
