"""A study before it has results: its table, its prompts and cost, and how far it has got."""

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
    """Returns the share of the stages that are done, and words on the one at work."""
    names = [stage["stage"] for stage in stages]
    if now is None:
        return 0.0, "Starting"
    rows = f": {now.done:,} of the {now.planned:,} steps planned so far" if now.planned > 1 else ""
    if now.stage not in names:
        return 0.0, f"The {now.stage} stage{rows}"
    place = names.index(now.stage)
    share = (place + min(1, now.done / max(1, now.planned))) / len(names)
    return share, f"Stage {place + 1} of {len(names)}, {now.stage}{rows}"


def stage_tags(stages: Stages, now: Progress | None) -> str:
    """Returns HTML with each stage's name and state. `now` is newer than the published rows."""
    tags = {}
    for stage in stages:
        state = "running" if now and now.stage == stage["stage"] else stage["state"]
        words = {"done": "✓ {}", "failed": "✗ {}"}.get(state, "{}").format(stage["stage"])
        tags[words] = _COLOURS.get(state)
    return markup.tags(tags)
