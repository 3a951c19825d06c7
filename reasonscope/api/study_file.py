"""Vectors and tasks from Python, written out as a study that the command line can also run."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from reasonscope.api.task import Task
from reasonscope.disk import writing
from reasonscope.disk.cache import cache_folder
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.ownership import claim
from reasonscope.study import Study
from reasonscope.study.files import LEAN, validate
from reasonscope.vectors import UNSTEERED, Vector

_HEADING = "# Reasonscope's Python API wrote this study. To change it, edit a copy.\n"


class StudyFile:
    """The study that judges some vectors on some tasks, with the files that it names.

    `settings` are a study's other keys. `strengths` and `steer_from` among them apply to every
    vector. A contrast's `file` may be the table's own bytes.
    """

    def __init__(
        self, vectors: Sequence[Vector], tasks: Sequence[Task], settings: Mapping[str, Any]
    ) -> None:
        self._inputs: dict[str, bytes] = {}
        names = iter(distinct([task.name for task in tasks] + [each.name for each in vectors]))
        keys: dict[str, Any] = LEAN | dict(settings)
        keys["tasks"] = {next(names): self._task(task) for task in tasks}
        keys["contrasts"] = {
            name: own | self._keep("pairs.jsonl", rows)
            if isinstance(rows := own.get("file"), bytes)
            else own
            for name, own in keys.get("contrasts", {}).items()
        }
        for_all = {key: settings[key] for key in ("strengths", "steer_from") if key in settings}
        keys["vectors"] = {next(names): self._vector(vector, for_all) for vector in vectors}
        written = validate(Study, keys, "The settings").model_dump(
            mode="json", exclude_unset=True, exclude_none=True
        )
        # Checking made these paths absolute, but the folder must work wherever it is moved.
        for section in ("tasks", "contrasts", "vectors"):
            for name, own in keys[section].items():
                if str(own.get("file")) in self._inputs:
                    written[section][name]["file"] = own["file"]
        self._text = (_HEADING + tomli_w.dumps(written, multiline_strings=False)).encode()
        # Other scorers lead to the same folder, so that its replies are scored and not rewritten.
        written.pop("scorers", None)
        for task in written["tasks"].values():
            task |= {"scorer": "", "scores": []}
        self._name = _short_hash(json.dumps(written, sort_keys=True).encode())

    def _task(self, task: Task) -> dict[str, Any]:
        keys = task.spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return keys if task.rows is None else keys | self._keep("task.jsonl", task.rows)

    def _vector(self, vector: Vector, for_all: dict[str, Any]) -> dict[str, Any]:
        with TemporaryDirectory() as folder:
            vector.save(path := Path(folder, "vector.safetensors"))
            # safetensors orders its metadata at random, so the file's own hash would vary.
            content = repr(
                vars(vector) | {"weights": [(n, w.tobytes()) for n, w in vector.weights.items()]}
            )
            file = self._keep(path.name, path.read_bytes(), content.encode())
        if vector.mode == "ablate":
            return file | {key: for_all[key] for key in for_all.keys() - {"strengths"}}
        return file | for_all

    def _keep(self, name: str, content: bytes, identity: bytes | None = None) -> dict[str, str]:
        """Each input lies in a folder named for its content, so none ever replaces another."""
        path = f"inputs/{_short_hash(identity or content)}/{name}"
        self._inputs[path] = content
        return {"file": path}

    def write(self, out: str | Path | None) -> Path:
        """Write it into `out`, or else into the cache, where the same call will find it again."""
        folder = Path(out).expanduser() if out else cache_folder("runs") / self._name
        study = folder / "study.toml"
        claim(folder, str(study))
        if study.exists() and not _is_ours(study):
            raise UserError(f"{study} is a study of your own. Give another folder as `out`.")
        for path, content in [*self._inputs.items(), (study.name, self._text)]:
            try:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
            with writing.output(folder / path, lambda _: True) as draft:
                draft.write_bytes(content)
        return study


def _is_ours(path: Path) -> bool:
    return path.read_bytes().startswith(_HEADING.encode())


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def distinct(names: Iterable[str]) -> list[str]:
    """Names that a study accepts. One that is taken gets a number."""
    taken = [UNSTEERED]
    for name in names:
        stem = re.sub(r"[^\w.-]+", "-", name).lstrip(".-") or "unnamed"
        numbered = (stem, *(f"{stem}-{n}" for n in range(2, len(taken) + 2)))
        taken.append(next(each for each in numbered if each not in taken))
    return taken[1:]
