"""From a study's `[tasks.NAME]` section to a task."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from reasonscope.errors import UserError, located
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.tasks import puzzles
from reasonscope.precompute.tasks.benchmarks import PRESETS, read_benchmark
from reasonscope.precompute.tasks.crossing import cross
from reasonscope.precompute.tasks.records import Record, check_columns, read_text
from reasonscope.precompute.tasks.shuffling import shuffle_options
from reasonscope.precompute.tasks.sources import Source, read_table
from reasonscope.precompute.tasks.splits import assign_splits, leave_out_seen
from reasonscope.precompute.tasks.table import Layout, Question
from reasonscope.precompute.tasks.task import SPLITS, Item, Seen, Split, Task
from reasonscope.study.scorers import Judge
from reasonscope.study.tasks import TaskSpec


def load_task(
    name: str,
    spec: TaskSpec,
    seed: int = 0,
    limit: int | None = None,
    lends_train: bool = False,
    judge: Judge | None = None,
    trains: bool = False,
    seen: Seen | None = None,
) -> Task:
    """Read and check the task that `spec` describes. `seed` draws its splits; `limit` caps each.

    With `lends_train`, training rows are set aside for a contrast even if nothing is extracted.
    `judge` is the study's judge that `spec` names as its scorer, if it names one. `trains` says
    that a vector is trained on it. What other vectors have `seen` is kept out of its later splits.
    """
    with located(f"Task {name}"):
        return _load(name, spec, seed, limit, lends_train, judge, trains, seen or {})


def held_out(
    spec: TaskSpec, seed: int, lends_train: bool, judge: Judge | None
) -> tuple[Collection[str], set[tuple[str, ...]]]:
    """Return the columns that ask a table's questions, and their cells in every row outside train.

    The arguments are those of `load_task`. No cap counts, so a longer run holds out the same rows.
    """
    spec, _ = _complete(spec)
    layout = Layout(spec, _grader(spec, judge).scorer)
    questions = _questions(layout, source := _read(spec, layout.columns))
    needs_train = _extracts(spec) or lends_train
    units = [question.unit for question in questions]
    order, _ = assign_splits(units, seed, needs_train, source.title, spec.dev != 0)
    train = set(order["train"])
    rows = (question.record for n, question in enumerate(questions) if n not in train)
    return layout.asking, {tuple(map(row.text, layout.asking)) for row in rows}


def harder_items(spec: TaskSpec, seed: int, count: int) -> list[Item]:
    """Return `count` puzzles one step deeper than a task's deepest, or none if it has no puzzles.

    They are test puzzles of that depth, so no task can have trained on them.
    """
    if not spec.puzzles:
        return []
    deeper, _ = _complete(spec.model_copy(update={"depth": max(spec.depths) + 1}))
    layout = Layout(deeper, _grader(deeper, None).scorer)
    questions = layout.questions(_puzzles(deeper, "test", count, seed))
    return [_apart(layout, question, "harder") for question in questions]


def reworded_items(
    spec: TaskSpec, seed: int, judge: Judge | None, ids: Sequence[str]
) -> list[Item]:
    """Return a task's first test items, whose `ids` are given, in other words if it has any."""
    if not (spec.puzzles or spec.reworded_prompt):
        return []
    spec, _ = _complete(spec)
    layout = Layout(spec, _grader(spec, judge).scorer)
    other = _reworded(layout)
    if spec.puzzles:
        questions = other.questions(_puzzles(other.spec, "test", len(ids), seed))
    else:
        questions = _questions(layout, _read(spec, layout.columns | other.columns))
        questions, _ = shuffle_options(questions, other, seed)
    by_id = {question.id: question for question in questions}
    return [_apart(other, by_id[id], "reworded") for id in ids]


def _apart(layout: Layout, question: Question, split: Split) -> Item:
    """A question as an item of this split, with an id that no test item has."""
    return layout.item(replace(question, id=f"{question.id}/{split}"), split)


def _reworded(layout: Layout) -> Layout:
    """The layout that asks the same questions in other words."""
    spec = layout.spec
    changes = {"weak_prompt": spec.reworded_prompt or spec.weak_prompt, "strong_prompt": None}
    wording = {"wording": 1 if spec.wording == 2 else 2}
    with located("reworded_prompt"):
        other = Layout(spec.model_copy(update=changes | wording), layout.scorer)
        if other.scores_texts != layout.scores_texts:
            raise UserError("Show the choices in both prompts or in neither")
        if spec.reworded_prompt == spec.weak_prompt and spec.reworded_prompt:
            raise UserError("It is the same as the weak prompt; put it in other words")
    return other


def _puzzles(spec: TaskSpec, split: Split, count: int, seed: int) -> list[Record]:
    assert spec.puzzles
    return puzzles.generate(spec.puzzles, split, count, seed, spec.depths, spec.wording or 1)


def _extracts(spec: TaskSpec) -> bool:
    return spec.extract and spec.strong_prompt is not None


def _questions(layout: Layout, source: Source) -> list[Question]:
    spec = layout.spec
    # A benchmark's faulty training rows are skipped: the user cannot mend its pinned files, and
    # no result is reported on those rows.
    questions = layout.questions(
        source.records, skippable=lambda row: bool(spec.benchmark) and row.text("split") == "train"
    )
    if spec.group and not spec.benchmark:
        _check_groups(questions)
    return questions


def _load(
    name: str,
    spec: TaskSpec,
    seed: int,
    limit: int | None,
    lends_train: bool,
    judge: Judge | None,
    trains: bool,
    seen: Seen,
) -> Task:
    spec, files = _complete(spec)
    grader = _grader(spec, judge)
    scorer = grader.scorer
    layout = Layout(spec, scorer)
    other = _reworded(layout)
    extracts, columns = _extracts(spec), layout.columns | other.columns
    caps = {
        split: min((n for n in (getattr(spec, split), limit) if n is not None), default=None)
        for split in SPLITS
    }
    if not (extracts or trains):
        caps["train"] = 0
    chosen: dict[Split, list[Question]]
    fitted_to: Seen = {}  # Puzzles need no record, as each belongs to one split in every task.
    if spec.puzzles:
        source, note = f"generated {spec.puzzles} puzzles", "Each split has its own puzzles."
        made = {split: _puzzles(spec, split, caps[split] or 0, seed) for split in SPLITS}
        if spec.depth and spec.test_budget:  # a depth that has too few is refused before any work
            _puzzles(spec, "test", min(spec.test_budget, limit or spec.test_budget), seed)
        check_columns(source, columns, made["test"][0].cells)
        chosen = {split: layout.questions(records) for split, records in made.items()}
    else:
        table = _read(spec, columns)
        source, questions = table.title, _questions(layout, table)
        files += table.paths
        units = [question.unit for question in questions]
        needs_train = extracts or lends_train or trains
        order, note = assign_splits(units, seed, needs_train, source, spec.dev != 0)
        if skipped := len(table.records) - len(questions):
            note = f"{note.removesuffix('.')}; faulty training rows left out: {skipped:,}."
        fitting = SPLITS[:2] if trains else SPLITS[:1] if extracts else ()  # dev stops a training
        if fitting or any(seen.values()):
            marks = [layout.marks(question) for question in questions]
            note += leave_out_seen(units, marks, order, seen, source)
            used = {split: order[split][: caps[split]] for split in fitting}
            fitted_to = {split: frozenset(marks[n][0] for n in own) for split, own in used.items()}
        questions, shuffled = shuffle_options(questions, layout, seed)
        note += shuffled
        chosen = {split: [questions[n] for n in order[split][: caps[split]]] for split in SPLITS}
        if spec.reworded_prompt:  # only test rows need the cells that it names
            other.questions([question.record for question in chosen["test"]])

    behaviour, items = bool(spec.target) or scorer.behaviour, []
    for split in SPLITS:
        own = [layout.item(question, split) for question in chosen[split]]
        items += cross(own) if split == "test" and not behaviour else own
    golds = [item.gold for item in items if item.split == "test"]
    return Task(
        name=name,
        items=items,
        scorer=grader,
        source=source,
        hashes=_hashes(files),
        split_note=note,
        extracts=extracts,
        behaviour=behaviour,
        readout=spec.readout,
        floor=scorer.floor(golds) if scorer.continuous else None,
        seen=fitted_to,
    )


def _grader(spec: TaskSpec, judge: Judge | None) -> Grader:
    """The task's scorer, once the other settings are known to be those that it needs."""
    assert spec.scoring
    name, scorer = spec.scoring, Grader(spec.scoring, judge=judge).code
    for key, given, needed in (
        ("options or choices", spec.has_options, scorer.has_options),
        ("pattern", spec.pattern, scorer.has_pattern),
        ("gold or target", spec.gold or spec.target, scorer.has_options or not scorer.behaviour),
    ):
        if bool(given) != needed:
            raise UserError(f'the scorer "{name}" {"needs" if needed else "takes no"} {key}')
    if spec.readout == "likelihood" and not scorer.has_options:
        raise UserError('readout = "likelihood" scores options, and this task has none')
    if spec.direction != "either" and not (spec.target or scorer.behaviour):
        raise UserError("direction is for a behaviour, such as one with a target or a pattern")
    success, failure = scorer.thresholds or ((0.5, 0.5) if scorer.continuous else (1.0, 1.0))
    success, failure = spec.success or success, spec.failure or failure
    return Grader(name, spec.pattern, spec.cue, success, failure, judge)


def _hashes(files: list[Path]) -> dict[str, str]:
    """The SHA-256 of each file, by its name, or by its path if two files share a name."""
    apart = len({path.name for path in files}) == len(files)
    return {
        path.name if apart else str(path): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }


def _read(spec: TaskSpec, columns: set[str]) -> Source:
    if spec.has_table:
        return read_table(spec, columns)
    if spec.benchmark:
        preset = PRESETS[spec.benchmark]
        source, (records, paths) = preset.title, read_benchmark(preset, spec.folder)
    else:
        source, paths = "the study's list of prompts", []
        prompts = enumerate(spec.prompts or (), 1)
        records = [Record(f"prompt {n}", {"prompt": prompt}) for n, prompt in prompts]
    check_columns(source, columns, records[0].cells)
    return Source(source, records, paths)


def _complete(spec: TaskSpec) -> tuple[TaskSpec, list[Path]]:
    """Lay the user's settings over a preset's, and read prompts from their files."""
    settings: dict[str, object] = {}
    if spec.prompts:
        settings = {"weak_prompt": "{prompt}"}
    elif spec.puzzles:
        settings = {"id": "id", "gold": "gold", **puzzles.SETTINGS[spec.puzzles]}
        settings.update(puzzles.SIZES.items())
    elif spec.benchmark:
        settings = {column: column for column in ("id", "gold", "split", "group")}
        settings |= PRESETS[spec.benchmark].settings
    settings |= spec.model_dump(exclude_none=True)
    files = []
    for prompt in ("weak_prompt", "strong_prompt"):
        if file := getattr(spec, f"{prompt}_file"):
            files.append(file)
            settings[prompt] = read_text(file)
    return spec.model_copy(update=settings), files


def _check_groups(questions: list[Question]) -> None:
    """Refuse a table that puts one group in two splits, which would leak test items."""
    firsts: dict[str, Question] = {}
    for question in questions:
        first = firsts.setdefault(question.unit.group, question)
        if first.unit.split != question.unit.split:
            raise question.record.error(
                f"its group is also in {first.unit.split} ({first.record.where}); "
                "keep a group in one split"
            )
