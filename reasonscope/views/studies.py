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
    "finished": ("has finished", "It is among the runs on every page."),
}
_PROMPTS = {"weak": "The prompt", "strong": "The helpful prompt"}
_COSTS = {
    "Train": "Items to make the vector from",
    "Dev": "Items to choose its strength on",
    "Test": "Items to test it on",
    "Prompt": "Tokens in a prompt, on average",
    "Replies": "Replies, with and without the vector",
    "Swapped": "Further replies, with the options moved",
    "Tokens": "Tokens written, at most",
    "Claim": "Further replies if the vector seems to work, at least",
}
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


def cost(found: DryRun) -> Exhibit:
    """Returns what a study will compute."""
    figures = found.costs().sum()
    table = pd.DataFrame({"What": figures.index.map(_COSTS), "Count": figures.to_numpy()})
    return Exhibit(
        "cost",
        f"The study is valid, and takes {figures['Replies'] + figures['Swapped']:,} replies",
        "A vector that seems to work is then set against random directions, which takes more.",
        table[table["Count"] > 0],
        note=" ".join([*(task.split_note for task in found.tasks), *found.notes]),
        formats={"Count": ","},
    )


def standing(name: str, state: str) -> tuple[str, str]:
    """Returns a title that says where a study stands, and a line on what follows from that."""
    title, how = _STANDING[state]
    return f"{name} {title}", how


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
