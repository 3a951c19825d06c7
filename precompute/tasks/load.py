"""From a study's `[tasks.NAME]` section to a task."""

import hashlib
from pathlib import Path

from reasonscope.errors import UserError, located
from reasonscope.precompute.scorers import SCORERS
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.tasks import puzzles
from reasonscope.precompute.tasks.benchmarks import PRESETS, read_benchmark
from reasonscope.precompute.tasks.crossing import cross
from reasonscope.precompute.tasks.records import Record, check_columns, read_records, read_text
from reasonscope.precompute.tasks.splits import assign_splits
from reasonscope.precompute.tasks.table import Layout, Question
from reasonscope.precompute.tasks.task import SPLITS, Split, Task
from reasonscope.study.tasks import TaskSpec


def load_task(name: str, spec: TaskSpec, seed: int = 0, limit: int | None = None) -> Task:
    """Read and check the task that `spec` describes. `seed` draws its splits; `limit` caps each."""
    with located(f"Task {name}"):
        return _load(name, spec, seed, limit)


def _load(name: str, spec: TaskSpec, seed: int, limit: int | None) -> Task:
    spec, files = _complete(spec)
    grader = _grader(spec)
    scorer = grader.scorer
    layout = Layout(spec, scorer)
    extracts = spec.extract and spec.strong_prompt is not None
    caps = {
        split: min((n for n in (getattr(spec, split), limit) if n is not None), default=None)
        for split in SPLITS
    }
    if not extracts:
        caps["train"] = 0
    chosen: dict[Split, list[Question]]
    if spec.puzzles:
        source, note = f"generated {spec.puzzles} puzzles", "Each split has its own puzzles."
        made = {
            split: puzzles.generate(spec.puzzles, split, caps[split] or 0, seed) for split in SPLITS
        }
        check_columns(source, layout.columns, made["test"][0].cells)
        chosen = {split: layout.questions(records) for split, records in made.items()}
    else:
        source, records, paths = _read(spec, layout.columns)
        files += paths
        # A benchmark's faulty training rows are skipped: the user cannot mend its pinned files, and
        # no result is reported on those rows.
        questions = layout.questions(
            records, skippable=lambda row: bool(spec.benchmark) and row.text("split") == "train"
        )
        if spec.file and spec.group:
            _check_groups(questions)
        order, note = assign_splits([q.unit for q in questions], seed, extracts, source)
        if skipped := len(records) - len(questions):
            note = f"{note.removesuffix('.')}; faulty training rows left out: {skipped:,}."
        chosen = {split: [questions[n] for n in order[split][: caps[split]]] for split in SPLITS}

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
    )


def _grader(spec: TaskSpec) -> Grader:
    """The task's scorer, once the other settings are known to be those that it needs."""
    assert spec.scoring
    name, scorer = spec.scoring, SCORERS[spec.scoring]
    for key, given, needed in (
        ("options or choices", spec.options or spec.choices, scorer.has_options),
        ("pattern", spec.pattern, scorer.has_pattern),
        ("gold or target", spec.gold or spec.target, scorer.has_options or not scorer.behaviour),
    ):
        if bool(given) != needed:
            raise UserError(f'the scorer "{name}" {"needs" if needed else "takes no"} {key}')
    if spec.direction != "either" and not (spec.target or scorer.behaviour):
        raise UserError("direction is for a behaviour, such as one with a target or a pattern")
    success, failure = scorer.thresholds or ((0.5, 0.5) if scorer.continuous else (1.0, 1.0))
    return Grader(name, spec.pattern, spec.cue, spec.success or success, spec.failure or failure)


def _hashes(files: list[Path]) -> dict[str, str]:
    """The SHA-256 of each file, by its name, or by its path if two files share a name."""
    apart = len({path.name for path in files}) == len(files)
    return {
        path.name if apart else str(path): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }


def _read(spec: TaskSpec, columns: set[str]) -> tuple[str, list[Record], list[Path]]:
    if spec.file:
        return spec.file.name, read_records(spec.file, columns, spec.sheet), [spec.file]
    if spec.benchmark:
        preset = PRESETS[spec.benchmark]
        source, (records, paths) = preset.title, read_benchmark(preset, spec.folder)
    else:
        source, paths = "the study's list of prompts", []
        prompts = enumerate(spec.prompts or (), 1)
        records = [Record(f"prompt {n}", {"prompt": prompt}) for n, prompt in prompts]
    check_columns(source, columns, records[0].cells)
    return source, records, paths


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
