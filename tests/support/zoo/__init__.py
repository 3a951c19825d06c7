"""Studies whose right verdicts are known: one hand-built model, many layouts, planted vectors."""

import json
from pathlib import Path

import numpy as np

from zoo import layouts, model, vectors
from zoo.model import save_model

__all__ = ["LAYOUTS", "TRUTHS", "save_model", "truths_of", "write_study"]

LAYOUTS, TRUTHS = tuple(layouts.LAYOUTS), tuple(vectors.TRUTHS)
SETTINGS = {
    "max_new_tokens": 12,  # only a loop takes more than three
    "samples": 0,
    "steer_from": "last_prompt_token",
    "device": "cpu",
    "memory_gb": 0.25,
}


def truths_of(layout):
    """The names of the truths that apply to the layout of this name."""
    return vectors.truths_of(layouts.LAYOUTS[layout])


def write_study(folder, model_folder, layout, seed, truths=None, dev=200, test=500):
    """Write a study of one task, named after the layout, with a vector for each truth.

    Of `truths` (by default all), those that do not apply to the layout are left out. Returns the
    study file's path, and the verdict labels that are right for each vector.
    """
    if unknown := set(truths or ()) - set(TRUTHS):
        raise ValueError(f"No such truth: {', '.join(sorted(unknown))}")
    folder, spec = Path(folder), layouts.LAYOUTS[layout]
    folder.mkdir(parents=True, exist_ok=True)
    start = -(-dev // spec.group_size) * spec.group_size  # no group is in both splits
    rows = layouts.draw_rows(spec, start + test, f"{layout}/{seed}")
    with open(folder / "items.jsonl", "w") as file:
        for split, part in (("dev", rows[:dev]), ("test", rows[start:])):
            for row in part:
                print(json.dumps(layouts.cells(spec, row) | {"split": split}), file=file)

    text = _keys({"model": str(Path(model_folder).resolve()), "seed": seed, **SETTINGS})
    text += f"\n[tasks.{layout}]\n"
    text += _keys({"file": "items.jsonl", "split": "split", **layouts.task_keys(spec)})
    names = [truth for truth in truths_of(layout) if truths is None or truth in truths]
    for name in names:
        np.save(folder / f"{name}.npy", vectors.vector(spec, name))
        text += f"\n[vectors.{name}]\n"
        text += _keys({"file": f"{name}.npy", "layers": [model.STEERED_LAYER]})
    path = folder / "study.toml"
    path.write_text(text)
    return path, {name: set(vectors.TRUTHS[name]) for name in names}


def _keys(values):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
