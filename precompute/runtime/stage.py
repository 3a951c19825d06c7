"""The three things that a study is made of: stages, their parts, and the worker that runs one.

A stage's `plan` runs on the driver and yields rounds of parts. When a `yield` returns, that round
is finished and `results` shows its tables, so a later round can build on an earlier one:

    def plan(study: Study, results: Tables) -> Plan:
        yield [Part(count, (task, texts), model=study.model) for task, texts in ...]
        yield [ready({"summary": results.arrow("SELECT ... FROM counts")})]

A part is keyed by its inputs, its model and the code that it can reach, and is skipped when that
key is on disk. So the inputs must be all else that it depends on, in a fixed order (ORDER BY), cut
at bounds that ignore memory and worker count. A function among the inputs, such as a registered
method, is keyed by its code.
Plans run again on every resume: keep them cheap, and put computation in parts.

A round may also hold plans. These are lanes: each goes through its own rounds at its own pace, so
one keeps the GPU busy while another is graded. A lane sees what its parent saw and its own tables,
never a neighbour's, so lanes must share no part. Parts that may run at once name one model at most.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from reasonscope.disk.live_fingerprint import live_fingerprint
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.loaded import lent
from reasonscope.store import Tables
from reasonscope.study import Settings, Study

if TYPE_CHECKING:
    import torch

    from reasonscope.backend.engine import Engine
    from reasonscope.backend.model import ModelCard
    from reasonscope.precompute.runtime.machine import Machine

T = TypeVar("T")

# By table name: an Arrow table, a dict of columns or a list of rows. Columns left out are NULL.
# A `bytes` value is instead kept under that name in the run's files folder: name it by its hash.
Output = Mapping[str, pa.Table | Mapping[str, Any] | Sequence[Mapping[str, Any]] | bytes]


class Unfinished(dict[str, Any]):
    """An output that is published, but whose part the next run does again."""


@dataclass(frozen=True, eq=False)
class Part:
    """`work(inputs, worker)` is a module-level function. It may run on another machine.

    With `packed`, it takes a list of neighbouring parts' inputs and returns a list of outputs, so
    that parts which are stored apart can still share their prompts on the GPU.
    """

    work: Callable[[Any, "Worker"], Any]
    inputs: Any  # plain data, dataclasses, pydantic models, arrays, Arrow tables and functions
    model: str | None = None  # the model that `worker.engine` is to give; it joins the key
    size: int = 1  # engine rows, roughly: for progress and packing
    packed: bool = False
    prompts: str | None = None  # packed neighbours with this same label share a call, or an engine
    files: tuple[str, ...] = ()  # earlier parts' files, which `worker.file` is to give
    holds_gil: bool = False  # it is all plain Python, so several at once only slow the engine


Plan = Iterator[Sequence["Part | Plan"]]


@dataclass(frozen=True)
class Stage:
    """One step of the pipeline: its plan, the stages before it, and when a study wants it."""

    name: str
    plan: Callable[[Study, Tables], Plan]  # sees its own tables and those of its needs, and theirs
    needs: tuple[str, ...] = ()  # earlier stages; those that the study does not want are skipped
    wanted: Callable[[Study], object] = lambda study: study.tasks
    check: Callable[[Study], object] = lambda study: None  # raises UserError before any work
    fetch: Callable[[Study], object] = lambda study: None  # then downloads, unless in a dry run
    uses: tuple[str, ...] = ()  # like needs, but it goes on without those that cannot finish


def _given(output: Output, worker: "Worker") -> Output:
    return output


def ready(output: Output) -> Part:
    """Return a part that only stores `output`, for tables that the plan already has."""
    return Part(_given, output)


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Return `items` in slices of `size`, of which the last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def digest(*values: Any, hash_code: Callable[[Any], str] | None = None) -> str:
    """Return a hash of `values` that is the same in every process.

    They are plain data, in which a function or any other callable stands for its code. If
    `hash_code` is given, it hashes those, and the classes of dataclasses and pydantic models too.
    """

    def plain(value: Any) -> Any:
        if callable(value):
            return hash_code(value) if hash_code else live_fingerprint(value)[0]
        if hash_code and (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)):
            return hash_code(type(value)), _plain(value)
        return _plain(value)

    return hashlib.sha256(json.dumps(values, default=plain).encode()).hexdigest()[:32]


def number(*values: Any) -> int:
    """Return the digest of `values` as a 60-bit integer, for ids and seeds."""
    return int(digest(*values)[:15], 16)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, pa.Table):
        return dict(zip(value.column_names, value.columns, strict=True))
    if isinstance(value, pa.ChunkedArray):
        if pa.types.is_list(value.type):  # tokens and weights are too many to spell out
            return pc.list_value_length(value), pc.list_flatten(value).to_numpy()
        return value.to_pylist()
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"A part's inputs must be plain data, not {type(value).__name__}")


@cache
def _read_card(name: str, revision: str | None, changed: int) -> "ModelCard":
    from reasonscope.backend.model import read_card

    if Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"There is no model folder {name}; paths are relative to the study file.")
    return read_card(name, revision)


def card_of(study: Settings, model: str | None = None) -> "ModelCard":
    """Config and tokenizer of the study's model, or of another that it names. Loads no weights."""
    name = model or study.model
    assert name is not None
    if loaded := lent(study, name):
        return loaded.engine.card
    # A notebook outlives a folder's files, so a card is read again once they change.
    changed = max((file.stat().st_ctime_ns for file in Path(name).glob("*.j*")), default=0)
    return _read_card(name, study.revision if name == study.model else None, changed)


@dataclass(frozen=True)
class Worker:
    """What a part may use. Several parts run at once, on threads, and share the engine."""

    _machine: "Machine"
    _model: str | None

    @property
    def study(self) -> Study:
        """The study, for the runner's checks. No key holds it, so no output may depend on it."""
        return self._machine.study

    @property
    def card(self) -> "ModelCard":
        """The config and tokenizer of the part's model."""
        assert self._model, "give the Part a model"
        return card_of(self._machine.study, self._model)

    @property
    def engine(self) -> "Engine":
        """The engine of the part's model, whose weights load on first use."""
        assert self._model, "give the Part a model"
        return self._machine.engine(self._model)

    @property
    def device(self) -> "torch.device":
        """For tensor work without a model: the engine's device if one is loaded, else the CPU."""
        return self._machine.device

    def file(self, name: str) -> Path:
        """Return the path of a file that an earlier part made and that `Part.files` names."""
        return self._machine.files / name

    def keep(self, place: Hashable, make: Callable[[], T], name: str = "") -> T:
        """Return what `make` gives, made only once for all the parts on this machine.

        It is held under `place` until a call gives that place another `name`.
        """
        return self._machine.keep(place, make, name)
