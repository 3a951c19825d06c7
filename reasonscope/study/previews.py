"""What is known before a study runs. The command line prints it as JSON for the dashboard."""

from collections.abc import Iterator
from typing import Literal

import pandas as pd
from pydantic import BaseModel

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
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
_ON_TOP = (
    "A small gain takes several times as many further replies. Refinement, transfer, extra "
    "puzzles and each claim's reach come on top."
)


class Column(BaseModel):
    """A table's column, or a dotted path into one."""

    name: str
    kind: Literal["text", "number", "list", "messages"]
    length: float  # the mean number of characters in a cell
    values: list[str]  # all its different texts, if they are few and short
    separator: str | None  # what seems to stand between the items of a list in its texts
    in_prompts: bool  # whether a prompt can name it in braces
    example: str  # its first cell with any text, shortened


class Table(BaseModel):
    """A table's columns, as the task loader reads them."""

    rows: int
    columns: list[Column]
    sheets: list[str]  # of a workbook
    sheet: str | None  # the one that was read

    def column(self, name: str) -> Column:
        """Returns the column of this name."""
        return next(column for column in self.columns if column.name == name)


class TaskPreview(BaseModel):
    """A task's first item as the model reads it, and what the task costs."""

    name: str
    split_note: str
    item: str
    gold: str
    prompts: dict[str, str]  # by variant, after the chat template
    scored: list[str]  # in a likelihood task, the replies whose probabilities are compared
    figures: dict[str, int]  # by the keys of _COSTS


class DryRun(BaseModel):
    """What `run --dry-run` finds."""

    tasks: list[TaskPreview]
    notes: list[str]  # on further costs: options, judges, memory, training and SAEs
    stages: list[str]

    def costs(self) -> pd.DataFrame:
        """Returns a column for each task, and a row for each figure that is not 0 in all."""
        table = pd.DataFrame({task.name: task.figures for task in self.tasks})
        return table[table.any(axis=1)].rename(index=_COSTS)

    def lines(self) -> Iterator[str]:
        """Yields it as a terminal shows it."""
        for task in self.tasks:
            yield f"--- {task.name}: {task.split_note}"
            for variant, prompt in task.prompts.items():
                yield f"--- {task.name}, item {task.item}, {variant} prompt (gold: {task.gold})"
                yield prompt
            if task.scored:
                yield f"--- {task.name}, item {task.item}, the replies that are scored"
                yield from task.scored
        if self.tasks:
            yield self.costs().map("{:,}".format).to_string()
            yield _ON_TOP
        yield from self.notes
        yield f"Stages: {', '.join(self.stages)}"
        yield "The study is valid. The model's weights were not loaded."
