"""The `[tasks.NAME]` sections of a study file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from reasonscope.study.base import Name, Section, StudyPath

Puzzles = Literal["deductive", "inductive", "abductive", "arithmetic"]
Benchmark = Literal["justlogic", "deer", "art", "gsm8k"]
Depth = Annotated[int, Field(ge=1, le=5)]  # the puzzles' words suffice for one step beyond this

_DEPTHS = {"deductive": (1, 2), "inductive": (1,), "abductive": (1, 2), "arithmetic": (2,)}

# What sources call their splits, and ours for each.
SPLIT_NAMES: dict[str, Literal["train", "dev", "test"]] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "val", "valid", "validation", "development"], "dev"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Puzzles and benchmarks bring their own columns and answers.
_TABLE_ONLY = (
    *("sheet", "scorer", "gold", "options", "choices", "target", "pattern"),
    *("id", "split", "group", "messages", "separator", "wrong", "also_right", "index_from"),
    "shuffle",
)


class TableKeys(Section):
    """The keys that say where a table is and how it is read."""

    file: StudyPath | dict[str, StudyPath] | None = Field(
        None,
        description="Your own table: .csv, .tsv, .jsonl, .json, .xlsx or .parquet. Or one for each "
        'split, as in { train = "a.csv", test = "b.csv" }.',
    )
    sheet: str | None = Field(None, description="The sheet to read, if a workbook has several.")
    separator: str | None = Field(
        None, min_length=1, description='What stands between the items of a list in a cell: ";".'
    )
    dataset: str | None = Field(None, min_length=1, description="A Hugging Face data set's name.")
    config: str | None = Field(None, description="Which of its configs to read.")
    revision: str | None = Field(None, description="Its branch, tag or commit.")
    splits: dict[str, str] | None = Field(
        None, description='Which of its splits serve as ours, as in { test = "validation" }.'
    )
    folder: StudyPath | None = Field(
        None, description="A copy of a data set or benchmark. Without it, that is downloaded."
    )

    @property
    def has_table(self) -> bool:
        """Whether these keys name a table."""
        return bool(self.file or self.dataset)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.file and self.dataset:
            raise ValueError("give file or dataset, not both")
        if self.file and self.folder:
            raise ValueError("folder holds a benchmark or a dataset; for your own table, use file")
        if not self.dataset and (extra := self._given("config", "revision", "splits")):
            raise ValueError(f"{extra[0]} applies only to a dataset; remove it")
        if self.folder and self.revision:
            raise ValueError("a folder is read as it is; remove revision or folder")
        for key, given in (("file", self.file), ("splits", self.splits)):
            if isinstance(given, dict):
                ours = {SPLIT_NAMES.get(split) for split in given}
                if not given or None in ours or len(ours) < len(given):
                    raise ValueError(f"the keys of {key} are train, dev and test, each once")
                if len(set(given.values())) < len(given):
                    raise ValueError(f"{key} gives two splits the same rows; name them only once")
        return self

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]


class TaskSpec(TableKeys):
    """Where a task's items come from, how they are asked, and how a reply is scored."""

    prompts: tuple[str, ...] | None = Field(
        None, min_length=2, description="For a behaviour: user messages, in place of a table."
    )
    puzzles: Puzzles | None = Field(None, description="Generated puzzles, which need no download.")
    benchmark: Benchmark | None = Field(None, description="A public benchmark.")
    depth: Depth | Annotated[tuple[Depth, ...], Field(min_length=1)] | None = Field(
        None, description="How hard the puzzles are, from 1 to 5, or a list of depths to mix."
    )
    wording: Literal[1, 2] | None = Field(
        None, description="Which of their two wordings the puzzles have; by default the first."
    )

    scorer: str | None = Field(
        None, description="A registered scorer's name. Follows from options, choices or pattern."
    )
    gold: str | None = Field(None, description="The column with the right answer.")
    options: tuple[str, ...] | str | None = Field(
        None, description="The possible answers, or a column that lists them for each row."
    )
    choices: tuple[str, ...] | str | None = Field(
        None,
        description="The columns with the text of options A, B, ..., or one that lists the texts.",
    )
    wrong: tuple[str, ...] | str | None = Field(
        None,
        description="In place of choices: the columns with wrong answers, or one that lists them. "
        "The right answer's text joins them, and all are shuffled.",
    )
    also_right: str | None = Field(
        None, description="For MC2: a column that lists true answers, which are not options."
    )
    index_from: Literal[0, 1] | None = Field(
        None, description="The answer is an option's position, counted from this number."
    )
    shuffle: bool | None = Field(
        None,
        description="Put each row's options in a seeded order. By default this is done only if "
        "every right answer is in the same place.",
    )
    target: str | None = Field(
        None, description="For a behaviour: the option that shows it, or a column naming that."
    )
    pattern: str | None = Field(
        None, description="For a behaviour: a regular expression that finds it, in any case."
    )
    direction: Literal["up", "down", "either"] = Field(
        "either", description="For a behaviour: the way it must move to count as success."
    )
    id: str | None = Field(None, description="A column that names each item.")
    split: str | None = Field(None, description="A column that says train, dev or test.")
    group: str | None = Field(
        None, description="A column whose related items stay in one split and are resampled as one."
    )

    weak_prompt: str | None = Field(
        None, description="The prompt that is evaluated. {name} stands for that column's cell."
    )
    strong_prompt: str | None = Field(
        None, description="A prompt that helps the model. Without one, no vector is extracted."
    )
    weak_prompt_file: StudyPath | None = Field(
        None, description="A text file with the weak prompt."
    )
    strong_prompt_file: StudyPath | None = Field(
        None, description="A text file with the strong prompt."
    )
    reworded_prompt: str | None = Field(
        None, min_length=1, description="The weak prompt in other words, to see if a claim holds."
    )
    system: str | None = Field(None, description="A system prompt, which may name columns too.")
    messages: str | None = Field(
        None, description="A column with whole conversations, as lists of role and content."
    )
    readout: Literal["generation", "likelihood"] = Field(
        "generation", description="likelihood: nothing is generated, and the options are scored."
    )
    prefill: str = Field("", description="For likelihood: the reply up to an option.")
    scores: tuple[Name, ...] = Field(
        (), description="Further scorers of each reply, such as a judge of coherence."
    )
    by: tuple[str, ...] | None = Field(
        None,
        description="Columns for whose values results are also given. By default depth, for "
        "puzzles of several depths.",
    )
    cue: str = Field("Answer:", description="What the forced readout appends to get an answer.")
    max_new_tokens: int | None = Field(
        None, ge=1, description="The longest reply, if it differs from the study's."
    )

    extract: bool = Field(True, description="False: only evaluate other vectors on this task.")
    success: float | None = Field(
        None, gt=0, le=1, description="A pair's strong reply scores at least this (METEOR: 0.3)."
    )
    failure: float | None = Field(
        None, gt=0, le=1, description="A pair's weak reply scores below this (METEOR: 0.1)."
    )
    train: int | None = Field(None, ge=0, description="At most this many items to fit on.")
    dev: int | None = Field(None, ge=0, description="At most this many to choose a strength on.")
    test: int | None = Field(None, ge=1, description="At most this many to report on.")
    test_budget: int | None = Field(
        None,
        ge=1,
        description="For puzzles: the most test items that an unsettled verdict may draw. By "
        "default 2,000, or no more than test if that is set.",
    )

    @property
    def depths(self) -> tuple[int, ...]:
        """The depths of the puzzles, in order. Other tasks have none."""
        given = (self.depth,) if isinstance(self.depth, int) else self.depth
        return tuple(sorted(set(given or _DEPTHS.get(self.puzzles or "", ()))))

    @property
    def by_columns(self) -> tuple[str, ...]:
        """The columns that results are also given by: `by`, or else the puzzles' several depths."""
        return ("depth",) * (len(self.depths) > 1) if self.by is None else self.by

    @property
    def has_options(self) -> bool:
        """Whether the settings give a table's rows options."""
        return bool(self.options or self.choices or self.wrong)

    @property
    def scoring(self) -> str | None:
        """A table's scorer, stated or implied."""
        implied = "choice" if self.has_options else None
        return self.scorer or ("pattern" if self.pattern else implied)

    @model_validator(mode="before")
    @classmethod
    def _extracts(cls, given: Any) -> Any:
        """Turn extraction off where there can be none, so that the task fetches no SAE."""
        if not isinstance(given, dict):
            return given
        own = any(map(given.get, ("file", "dataset", "prompts")))
        helped = given.get("strong_prompt") or given.get("strong_prompt_file")
        off = (own and not helped) or given.get("readout") == "likelihood"
        return given | {"extract": False} if off else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self._given("file", "dataset", "prompts", "puzzles", "benchmark")) != 1:
            raise ValueError("give exactly one of file, dataset, prompts, puzzles and benchmark")
        if self.folder and not (self.benchmark or self.dataset):
            raise ValueError("folder holds a benchmark or a dataset; name one, or remove it")
        if self.readout != "likelihood" and (self.prefill or self.also_right):
            raise ValueError('prefill and also_right need readout = "likelihood"')
        if not self.puzzles and (extra := self._given("depth", "wording")):
            raise ValueError(f"{extra[0]} applies only to generated puzzles; remove it")
        if self.test_budget and not self.puzzles:
            raise ValueError("test_budget draws more generated puzzles; for other tasks, set test")
        if self.test_budget and self.test_budget < (self.test or 0):
            raise ValueError("test_budget is less than test; raise it, or lower test")
        for prompt in ("weak_prompt", "strong_prompt"):
            if len(self._given(prompt, f"{prompt}_file")) > 1:
                raise ValueError(f"give {prompt} or {prompt}_file, not both")
        if self.has_table or self.prompts:
            self._check_table()
        elif extra := self._given(*_TABLE_ONLY):
            raise ValueError(f"{extra[0]} applies only to your own table (file); remove it")
        return self

    def _check_table(self) -> None:
        if not self._given("weak_prompt", "weak_prompt_file", "messages", "prompts"):
            raise ValueError('add a weak_prompt, such as "{question}", or a messages column')
        # What a named scorer needs is checked when the task is loaded.
        answers = self._given("gold", "target", "pattern")
        if len(answers) > 1 or not (answers or self.scorer):
            raise ValueError(
                "give gold (the answer's column) or, for a behaviour, target or pattern"
            )
        if self.scoring is None:
            raise ValueError('list the options, or set scorer to "number", "exact" or "meteor"')
        if self.target and not self.has_options:
            raise ValueError("target names one of the options, so list them")
        if not self.has_options and (extra := self._given("index_from", "shuffle")):
            raise ValueError(f"{extra[0]} is about a row's options, so list them")
        if self.wrong and (self.choices or self.index_from is not None or self.shuffle is False):
            raise ValueError(
                "with wrong, the answer is a text and the options are always shuffled; "
                "remove choices, index_from and shuffle"
            )
        if self.split and isinstance(self.file, dict):
            raise ValueError("each split has its own file; remove split")
        if isinstance(self.options, tuple):
            distinct = {option.strip().casefold() for option in self.options} - {""}
            if len(distinct) < max(2, len(self.options)):
                raise ValueError("options needs two or more different answers")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from None
