"""Items and tasks, as the loaders make them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict

from reasonscope.precompute.scorers.grader import Grader

# A verdict may draw extra test puzzles, and a claim is tried on harder and on reworded items.
Split = Literal["train", "dev", "test", "extra", "harder", "reworded"]
SPLITS: tuple[Split, ...] = ("train", "dev", "test")
Conversation = list[dict[str, str]]
Seen = Mapping[str, frozenset[str]]  # hashes of the questions in "train" and in "dev"


class Item(BaseModel):
    """One question, as plain data."""

    model_config = ConfigDict(frozen=True)

    id: str
    split: Split
    group: str  # items of a group share a split, and are resampled together
    gold: str  # one of `options` if there are any; for a behaviour, the answer that shows it
    aliases: tuple[str, ...] = ()  # of an open question: other right answers beside `gold`
    options: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()  # what each option stands for, where options are only labels
    also_right: tuple[str, ...] = ()  # true answers besides `gold` that are no options, for MC2
    categories: dict[str, str] = {}  # its cell in each of the task's `by` columns
    weak: Conversation
    strong: Conversation | None = None
    places: tuple[int, ...] = ()  # where the prompt shows each option, from 0; empty if unknown
    # The same question with its options moved, if the prompt lets us move them.
    # Its `options[i]` means what this item's `options[i]` means.
    swapped: "Item | None" = None
    crossed: Conversation | None = None  # its options under another item's question

    @property
    def references(self) -> tuple[str, ...]:
        """Every answer that is right."""
        return (self.gold, *self.aliases)


@dataclass(frozen=True)
class Task:
    """A task's items, in a seeded order in which the first n of a split are a fair sample."""

    name: str
    items: list[Item]
    scorer: Grader
    source: str  # for people: "JustLogic", "cases.csv", "generated deductive puzzles"
    hashes: dict[str, str]  # sha256 by file name
    split_note: str  # one sentence on where the splits came from
    extracts: bool  # whether a vector is extracted from it
    behaviour: bool = False  # the score measures a behaviour, not correctness
    floor: float | None = None  # of continuous scores: that of a reply with no content
    readout: str = "generation"  # or "likelihood", where the options are scored and nothing written
    seen: Seen = field(default_factory=dict)  # by a vector that is made from this task

    def split(self, name: Split) -> list[Item]:
        """Return the items of the split of this name, in order."""
        return [item for item in self.items if item.split == name]
