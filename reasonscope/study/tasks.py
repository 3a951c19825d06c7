"""The `[tasks.NAME]` sections of a study file."""

import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from reasonscope.study.base import Name, Section, StudyPath

Puzzles = Literal["deductive", "inductive", "abductive", "arithmetic"]
Benchmark = Literal["justlogic", "deer", "art", "gsm8k"]

# Puzzles and benchmarks bring their own columns and answers.
_TABLE_ONLY = (
    *("sheet", "scorer", "gold", "options", "choices", "target", "pattern"),
    *("id", "split", "group", "messages"),
)


class TaskSpec(Section):
    """Where a task's items come from, how they are asked, and how a reply is scored."""

    file: StudyPath | None = Field(
        None, description="Your own table: .csv, .tsv, .jsonl, .json, .xlsx or .parquet."
    )
    prompts: tuple[str, ...] | None = Field(
        None, min_length=2, description="For a behaviour: user messages, in place of a table."
    )
    puzzles: Puzzles | None = Field(None, description="Generated puzzles, which need no download.")
    benchmark: Benchmark | None = Field(None, description="A public benchmark.")
    folder: StudyPath | None = Field(
        None, description="A folder with the benchmark's files. Without it they are downloaded."
    )
    sheet: str | None = Field(None, description="The sheet to read, if a workbook has several.")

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
    by: tuple[str, ...] = Field((), description="Columns for whose values results are also given.")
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
    dev: int | None = Field(None, ge=1, description="At most this many to choose a strength on.")
    test: int | None = Field(None, ge=1, description="At most this many to report on.")
    test_budget: int | None = Field(
        None,
        ge=1,
        description="For puzzles: the most test items that an unsettled verdict may draw. By "
        "default 2,000, or no more than test if that is set.",
    )

    @property
    def scoring(self) -> str | None:
        """A table's scorer, stated or implied."""
        implied = "choice" if self.options or self.choices else None
        return self.scorer or ("pattern" if self.pattern else implied)

    @model_validator(mode="before")
    @classmethod
    def _extracts(cls, given: Any) -> Any:
        """Turn extraction off for a table with no strong prompt, so that it fetches no SAE."""
        own = isinstance(given, dict) and (given.get("file") or given.get("prompts"))
        helped = own and (given.get("strong_prompt") or given.get("strong_prompt_file"))
        return given | {"extract": False} if own and not helped else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self._given("file", "prompts", "puzzles", "benchmark")) != 1:
            raise ValueError("give exactly one of file, prompts, puzzles and benchmark")
        if self.folder and not self.benchmark:
            raise ValueError("folder holds a benchmark's files; for your own table, use file")
        if self.test_budget and not self.puzzles:
            raise ValueError("test_budget draws more generated puzzles; for other tasks, set test")
        if self.test_budget and self.test_budget < (self.test or 0):
            raise ValueError("test_budget is less than test; raise it, or lower test")
        for prompt in ("weak_prompt", "strong_prompt"):
            if len(self._given(prompt, f"{prompt}_file")) > 1:
                raise ValueError(f"give {prompt} or {prompt}_file, not both")
        if self.file or self.prompts:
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
        if self.target and not (self.options or self.choices):
            raise ValueError("target names one of the options, so list them")
        if isinstance(self.options, tuple):
            distinct = {option.strip().casefold() for option in self.options} - {""}
            if len(distinct) < max(2, len(self.options)):
                raise ValueError("options needs two or more different answers")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from None

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]
