"""Where parts run: this machine's engine, shared by a few threads."""

import gc
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

from reasonscope.backend.engine import Engine, load_engine
from reasonscope.backend.model.devices import memory_cap
from reasonscope.backend.sae import needing_memory
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.loaded import lent
from reasonscope.precompute.runtime.provenance import precision_here
from reasonscope.precompute.runtime.stage import Output, Part, Worker, card_of
from reasonscope.study import Study

T = TypeVar("T")

JOB_ROWS = 512
# Jobs at once, in each of the queues.
PACKED = 16  # most replies end early, and the other jobs' rows then keep the batch full
WITH_MODEL = 2  # these hold activations on the device; one prepares while the other runs
PLAIN = 4
SWITCH_SECONDS = 1e-4
STOP_SECONDS = 2  # how long an interrupted run waits for its jobs; any others end by themselves

Job = Sequence[Part]


@dataclass(frozen=True)
class Done:
    """A job's outputs, part by part."""

    outputs: list[Output]
    tokens: int  # run since the last job ended, as jobs share batches
    hardware: str


class Queue(NamedTuple):
    name: str
    at_once: int


def queue(job: Job) -> Queue:
    """There are several, so that a lane's next step never waits for others' replies or grading."""
    first = job[0]
    if first.holds_gil:  # More threads would only keep the GIL from the engine for longer.
        return Queue("python", 1)
    if first.model and not first.packed:
        return Queue("model", WITH_MODEL)
    return Queue(first.work.__name__, PACKED if first.packed else PLAIN)


def pack(parts: Sequence[Part]) -> Sequence[Job]:
    jobs: list[list[Part]] = []
    for part in parts:
        if jobs and _joins(part, jobs[-1]):
            jobs[-1].append(part)
        else:
            jobs.append([part])
    return jobs


def _joins(part: Part, job: Job) -> bool:
    if not part.packed or part.work is not job[-1].work:
        return False
    bound = part.prompts is not None and part.prompts == job[-1].prompts
    return bound or sum(each.size for each in job) < JOB_ROWS


def release_memory() -> None:
    """Free what a dropped engine held. An engine has cycles, so that takes a collection."""
    gc.collect()
    torch.cuda.empty_cache()


class Machine:
    """Holds what outlives a part: the engine of the model in use, and whatever stages keep."""

    def __init__(self, study: Study, files: Path, say: Callable[[str], object] = print) -> None:
        self.study, self.files, self._say = study, files, say
        self._closed, self._on_closing = False, ExitStack()
        self._loading, self._counting = threading.RLock(), threading.Lock()
        # Two threads on an Apple GPU at once crash the process, so there jobs take turns.
        self._turn = threading.Lock() if study.device == "mps" else nullcontext()
        self._kept: dict[Hashable, tuple[str, Any]] = {}
        self._model: str | None = None
        self._engine: Engine | None = None
        self._refused: dict[str, str] = {}
        self._counted = 0
        self._pools: dict[Queue, ThreadPoolExecutor] = {}
        self._started: dict[Future[Done], Job] = {}
        self._ended: SimpleQueue[Future[Done]] = SimpleQueue()

    @property
    def device(self) -> torch.device:
        return self._engine.device if self._engine else torch.device("cpu")

    def rows_run(self) -> int:
        return self._engine.rows_run if self._engine else 0

    def engine(self, model: str) -> Engine:
        """One model is held at a time, as the next needs the memory."""
        with self._loading:
            if self._closed:
                raise CancelledError
            if self._engine and model != self._model:
                self._unload()
            if self._engine is None:
                engine = self._load(model)
                if engine.device.type == "cuda":
                    # torch loads its solvers at their first use, and fails if two threads ask.
                    torch.linalg.inv(torch.eye(2, device=engine.device))
                with self._counting:
                    if not self._closed:  # A run may be interrupted while its model loads.
                        self._tune_process(engine.device)
                    self._model, self._engine, self._counted = model, engine, engine.tokens_run
            return self._engine

    def _tune_process(self, device: torch.device) -> None:
        """These settings belong to the whole process, so `close` puts them back."""
        self._on_closing.enter_context(memory_cap(device, self.study.memory_gb))
        if device.type != "cpu":
            # A step gives up the GIL at each call into torch. By default, any thread that is
            # grading would then keep it for 5 ms.
            self._on_closing.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_SECONDS)

    def _unload(self) -> None:
        self._engine = None
        self._kept.clear()
        release_memory()

    def close(self) -> None:
        """Stop what is still running, and give back the memory and the process's settings."""
        with self._counting:
            self._closed = True
            self._on_closing.close()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        # A job may hand the engine its next rows at any moment, so they are cancelled repeatedly.
        deadline = time.monotonic() + STOP_SECONDS
        while (
            self._engine
            and not all(job.done() for job in self._started)
            and time.monotonic() < deadline
        ):
            self._engine.cancel_all()
            time.sleep(0.01)
        self._started.clear()
        self._unload()

    def _load(self, model: str) -> Engine:
        """A refusal is remembered, or each waiting job would load the model again."""
        if loaded := lent(self.study, model):
            return loaded.engine
        if model not in self._refused:
            study, card = self.study, card_of(self.study, model)
            weights = study.device, precision_here(study), study.random_weights
            try:
                return load_engine(card, *weights, study.memory_gb, study.max_rows, say=self._say)
            except UserError as error:
                self._refused[model] = str(error)
        raise UserError(self._refused[model])

    def keep(self, place: Hashable, make: Callable[[], T], name: str = "") -> T:
        with self._loading:
            if place not in self._kept or self._kept[place][0] != name:
                self._kept.pop(place, None)  # first, as the next needs the memory
                self._kept[place] = name, make()
            return self._kept[place][1]

    def do(self, job: Job) -> Done:
        first = job[0]
        worker = Worker(self, first.model)
        with self._turn, needing_memory("This stage", "raise memory_gb"):
            if first.packed:
                outputs = first.work([part.inputs for part in job], worker)
            else:
                outputs = [first.work(first.inputs, worker)]
        with self._counting:
            total = self._engine.tokens_run if self._engine else self._counted
            tokens, self._counted = total - self._counted, total
        return Done(outputs, tokens, self._describe())

    def start(self, job: Job) -> None:
        line = queue(job)
        future = self._pools.setdefault(line, ThreadPoolExecutor(line.at_once)).submit(self.do, job)
        self._started[future] = job
        future.add_done_callback(self._ended.put)

    def ended(self) -> Iterator[tuple[Job, Done | BaseException]]:
        while self._started:
            future = self._ended.get()
            if job := self._started.pop(future, None):
                yield job, future.exception() or future.result()

    def cancel(self) -> None:
        self._started = {f: job for f, job in self._started.items() if not f.cancel()}

    def _describe(self) -> str:
        device = self.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        name += ", through plain hooks" * bool(self._engine and self._engine.plain_reason)
        return f"{name} ({platform.system()} {platform.machine()}, {os.cpu_count()} cores)"
