"""From a study's `[tasks.NAME]` section to a task."""

import hashlib
from pathlib import Path

from reasonscope.errors import located
from reasonscope.precompute.tasks import puzzles
from reasonscope.precompute.tasks.benchmarks import PRESETS, read_benchmark
from reasonscope.precompute.tasks.crossing import cross
from reasonscope.precompute.tasks.records import Record, check_columns, read_records, read_text
from reasonscope.precompute.tasks.splits import assign_splits
from reasonscope.precompute.tasks.table import Layout, Question
from reasonscope.precompute.tasks.task import SPLITS, Item, Scorer, Split, Task
from reasonscope.study.tasks import TaskSpec


def load_task(name: str, spec: TaskSpec, seed: int = 0, limit: int | None = None) -> Task:
    """Read and check a task. `limit` caps every split."""
    with located(f"Task {name}"):
        return _load(name, spec, seed, limit)


def _load(name: str, spec: TaskSpec, seed: int, limit: int | None) -> Task:
    spec, files = _complete(spec)
    layout = Layout(spec)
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
        # Nobody can mend a benchmark's pinned files, and a training row is never reported on.
        questions = layout.questions(
            records, spare=lambda row: bool(spec.benchmark) and row.text("split") == "train"
        )
        if spec.file and spec.group:
            _check_groups(questions)
        order, note = assign_splits([q.unit for q in questions], seed, extracts, source)
        if skipped := len(records) - len(questions):
            note = f"{note.removesuffix('.')}; faulty training rows left out: {skipped:,}."
        chosen = {split: [questions[n] for n in order[split][: caps[split]]] for split in SPLITS}

    behaviour, items = bool(spec.target or spec.pattern), []
    for split in SPLITS:
        own = [layout.item(question, split) for question in chosen[split]]
        items += cross(own) if split == "test" and not behaviour else own
    assert spec.scoring
    success, failure = (0.3, 0.1) if spec.scoring == "meteor" else (1.0, 1.0)
    return Task(
        name=name,
        items=items,
        scorer=Scorer(
            spec.scoring, spec.pattern, spec.cue, spec.success or success, spec.failure or failure
        ),
        source=source,
        hashes=_hashes(files),
        split_note=note,
        extracts=extracts,
        behaviour=behaviour,
        floor=_floor(items) if spec.scoring == "meteor" else None,
    )


def _hashes(files: list[Path]) -> dict[str, str]:
    """By name; or by path, to tell weak/art.txt from strong/art.txt."""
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
    firsts: dict[str, Question] = {}
    for question in questions:
        first = firsts.setdefault(question.unit.group, question)
        if first.unit.split != question.unit.split:
            raise question.record.error(
                f"its group is also in {first.unit.split} ({first.record.where}); "
                "keep a group in one split"
            )


def _floor(items: list[Item]) -> float:
    from reasonscope.precompute.scorers.meteor import no_content_floor

    return no_content_floor([item.gold for item in items if item.split == "test"])
