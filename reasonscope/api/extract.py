"""A contrast's vectors from Python, through the same code as a study's."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reasonscope.api.tables import Table, as_json_lines
from reasonscope.api.task import Task
from reasonscope.errors import UserError
from reasonscope.precompute.contrasts import fitting
from reasonscope.precompute.methods import Model
from reasonscope.precompute.runtime.progress import say
from reasonscope.precompute.stages.contrasts import recipes
from reasonscope.precompute.sweep.checks import check_layer, default_layer
from reasonscope.precompute.tasks.load import held_out
from reasonscope.precompute.tasks.needs import lends_train
from reasonscope.study import Study
from reasonscope.study.files import validate
from reasonscope.vectors import Vector, layer_numbers

_STUDY_KEYS = ("seed", "sae", "extraction", "chat_template", "random_weights")


def extract(
    model: Model,
    pairs: Table | str | Path | None = None,
    layer: int | Iterable[int] | str | None = None,
    *,
    name: str | None = None,
    tasks: Task | Iterable[Task] = (),
    bar: Callable[[int], AbstractContextManager[Any]] | None = None,
    **keys: Any,
) -> Vector | list[Vector]:
    """The vector of a contrast; or if `method` is a list, a list with one vector for each.

    `pairs` is a table or a file's path, by default with the columns `prompt`, `positive` and
    `negative`. `keys` are those of `[contrasts.NAME]`, and a study's `seed`, `sae`, `extraction`
    and `chat_template`. Several layers, or "all", give one vector that acts at all of them. Rows
    that are dev or test questions of `tasks` are left out. `bar` takes the number of examples and
    shows the progress; without it, nothing is printed.
    """
    card = model.engine.card
    for key in keys.keys() & {"strengths", "examples"}:
        raise UserError(f"{key} plays no part in extracting a vector. Leave it out.")
    if layer is not None and "layers" in keys:
        raise UserError("Give layer or layers, not both.")
    layer = keys.pop("layers", layer)
    if isinstance(layer, int):
        check_layer(card, layer)
    if not isinstance(layer, str):
        layer = layer_numbers(default_layer(card) if layer is None else layer)
    settings = {key: keys.pop(key) for key in _STUDY_KEYS if key in keys}

    with TemporaryDirectory() as folder:

        def saved(file: str, rows: bytes | None) -> Mapping[str, Path]:
            if rows is None:
                return {}
            Path(folder, file).write_bytes(rows)
            return {"file": Path(folder, file)}

        if isinstance(pairs, str | os.PathLike):
            keys["file"] = pairs
        elif pairs is not None:
            keys |= saved("pairs.jsonl", as_json_lines(pairs))
        specs = {
            f"task-{n}": task.spec.model_copy(update=saved(f"task-{n}.jsonl", task.rows))
            for n, task in enumerate([tasks] if isinstance(tasks, Task) else tasks, 1)
        }
        contrast = keys | {"layers": layer, "tasks": list(specs)}
        settings |= {"model": "loaded", "tasks": specs, "contrasts": {"pairs": contrast}}
        study = validate(Study, settings, "extract")
        _check_splits(study)
        recipe = recipes(study, card)["pairs"]

    examples = recipe.examples
    for _, message in fitting.notes("The contrast", examples) if bar else ():
        say(f"Note: {message}")
    with bar(len(examples.positive) + len(examples.negative)) if bar else nullcontext():
        vectors = fitting.extract(recipe, model)
    place = "-".join(map(str, sorted({recipe.layers[0], recipe.layers[-1]})))
    named = [
        replace(v, name=v.name.replace("pairs", name, 1) if name else f"{v.method}-{place}")
        for v in vectors
    ]
    return named[0] if isinstance(keys.get("method", ""), str) else named


def _check_splits(study: Study) -> None:
    """Refuse rows that a task would set aside only here, and then test on in `judge` or `sweep`."""
    for name, spec in study.tasks.items():
        if lends_train(study, name):
            lent, usual = (held_out(spec, study.seed, lends, None) for lends in (True, False))
            if lent != usual:
                raise UserError(
                    "The pairs are the task's own table, which has no train split, so the vector "
                    "would be tested on its own rows. Give the task a split column or other rows."
                )
