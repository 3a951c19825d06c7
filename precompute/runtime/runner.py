"""Runs a study's stages: skips the parts that are on disk, saves the rest, and publishes."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from rich.filesize import decimal

from reasonscope.backend.model.loading import Say, silent
from reasonscope.errors import UserError
from reasonscope.garbage import short_collections
from reasonscope.precompute.runtime import ownership
from reasonscope.precompute.runtime.cluster import cluster
from reasonscope.precompute.runtime.folder import CannotWrite, Folder, Saved
from reasonscope.precompute.runtime.lanes import Lanes
from reasonscope.precompute.runtime.machine import Done, Job, Machine, pack
from reasonscope.precompute.runtime.progress import Bar
from reasonscope.precompute.runtime.provenance import Provenance, ask_precision, local_models
from reasonscope.precompute.runtime.stage import Output, Part, Stage
from reasonscope.study import Study

PUBLISH_SECONDS = 10  # the shortest wait between publishes inside a stage
PUBLISH_SHARE = 0.03  # and the most of the run's time that they take


class Workers(Protocol):
    def start(self, job: Job) -> None: ...

    def ended(self) -> Iterator[tuple[Job, Done | BaseException]]:
        """Jobs as they end, until none is left. More may be started meanwhile."""

    def cancel(self) -> None:
        """Drop the jobs that have not begun."""

    def rows_run(self) -> int: ...


@dataclass(eq=False)
class StageRun:
    """How far a stage has got."""

    stage: Stage
    position: int
    needs: set["StageRun"]  # direct or not
    uses: set["StageRun"]  # likewise: the others that it waits for, and sees if they finish
    state: str = "waiting"
    error: str | None = None
    lanes: Lanes | None = None

    @property
    def saved(self) -> list[Saved]:
        return self.lanes.saved if self.lanes else []

    @property
    def ready(self) -> bool:
        waits = any(use.state != "done" and not use.stuck for use in self.uses)
        return not waits and all(need.state == "done" for need in self.needs)

    @property
    def stuck(self) -> bool:
        return any(each.state == "failed" for each in (*self.needs, self))

    def row(self, ended: bool = False) -> dict[str, Any]:
        """Of the `stages` table."""
        saved = self.saved
        return {
            "position": self.position,
            "stage": self.stage.name,
            "state": "stopped" if ended and self.state in ("waiting", "running") else self.state,
            "parts": len(saved),
            "seconds": sum(part.seconds for part in saved),
            "tokens": sum(part.tokens for part in saved),
            "error": self.error,
        }


@contextmanager
def _as_interrupt() -> Iterator[None]:
    """DuckDB turns a Ctrl-C during a query into an error of its own."""
    try:
        yield
    except RuntimeError as error:
        if str(error) != "Query interrupted":
            raise
        raise KeyboardInterrupt from None


@_as_interrupt()
def run_stages(
    study: Study,
    out: Path,
    stages: Sequence[Stage],
    only: str | None = None,
    source: str | None = None,
    ray: str | None = None,
    say: Say | None = None,
    prune: bool = False,
    force: bool = False,
) -> None:
    """Compute or resume these stages into `out`. `only` names one; what it needs is run too.

    Parts made under other settings stay, so that going back costs nothing, unless told to `prune`.
    `source` is the study's file or preset. A folder of another source is refused, unless `force`.
    Progress is shown only if there is a `say` to print its lines.
    """
    ownership.claim(out, source, force)  # This refuses at once. The claim is made under the lock.
    folder = Folder(out)
    run = Run(study, folder, stages, source or "study.toml", say)
    chosen = run.choose(only)
    for each in chosen:
        each.stage.check(study)
    for each in chosen:
        each.stage.fetch(study)
    with folder.locked(), short_collections(), ExitStack() as stack:
        workers: Workers
        if ray:
            workers = stack.enter_context(cluster(ray, study, folder.files))
        else:
            workers = stack.enter_context(closing(Machine(study, folder.files, run.say)))
        provenance = Provenance(study, _precision(study, workers), run.say)
        _take(folder, ownership.claim(out, source, force), provenance, run.say)
        ownership.take_from_page(out, source)
        run.complete(chosen, workers, provenance)
        run.tidy(prune)


def _precision(study: Study, workers: Workers) -> str:
    if study.dtype != "auto" or not local_models(study):
        return study.dtype
    workers.start([Part(ask_precision, None)])
    [(_, done)] = workers.ended()
    if isinstance(done, BaseException):
        raise done
    return str(done.outputs[0])


def _take(folder: Folder, claim: ownership.Claim, provenance: Provenance, say: Say) -> None:
    """Results that this run could not make again are kept, and the user is told why."""
    record, reasons = claim.record, [claim.irreplaceable] if claim.irreplaceable else []
    if record.made_with and not reasons:
        reasons = provenance.changes(record.made_with)
    if reasons and record.results:
        say(
            f"{'. '.join(reasons)}. Work that this affects is computed again; the earlier results "
            f"are kept as {folder.copy_results()}."
        )
        record = record.model_copy(update={"made_with": None})
    folder.take(record)


class Run:
    _provenance: Provenance  # from the start of `complete`

    def __init__(
        self, study: Study, folder: Folder, stages: Sequence[Stage], source: str, say: Say | None
    ) -> None:
        self.study, self.folder, self.source = study, folder, source
        self.say, self._shows_bars = say or silent, bool(say)
        self.stages: dict[str, StageRun] = {}
        for stage in stages:
            if stage.wanted(study):
                needs = self._with_needs(stage.needs)
                earlier = needs | self._with_needs(stage.uses)
                uses = earlier.union(*(each.uses for each in earlier)) - needs
                self.stages[stage.name] = StageRun(stage, len(self.stages), needs, uses)
        self._tables = folder.working()
        self._started: dict[Part, Job] = {}  # by the checked part that stands for a job's first
        self._publisher = ThreadPoolExecutor(1)
        self._publishing: Future[None] | None = None
        self._last_saved = time.monotonic()  # so planning and publishing count in a stage's time
        self._publish_at = 0.0

    def _with_needs(self, names: Sequence[str]) -> set[StageRun]:
        direct = {self.stages[name] for name in names if name in self.stages}
        return direct.union(*(run.needs for run in direct))

    def choose(self, only: str | None) -> list[StageRun]:
        if only is None:
            return list(self.stages.values())
        if only not in self.stages:
            names = ", ".join(self.stages)
            raise UserError(f"This study has no stage {only}. Choose from: {names}.")
        last = self.stages[only]
        return [run for run in self.stages.values() if run in {*last.needs, *last.uses, last}]

    def complete(
        self, chosen: Sequence[StageRun], workers: Workers, provenance: Provenance
    ) -> None:
        """A mistake up to the first stage's end stops the run and leaves the old results. After
        that, a stage that fails on its input holds up only the stages that need it."""
        self._provenance, under_way = provenance, False
        # On a resume, the first stage with work may be one that others can do without.
        vital = [run for run in chosen if not any(run in each.uses for each in chosen)]
        try:
            self._survey()
            _raise_failure(vital)
            self._publish_at = time.monotonic() + PUBLISH_SECONDS
            for run in chosen:
                self._begin(run)
                if run.lanes and run.state == "waiting":
                    self._finish(run, run.lanes, workers, publish=under_way)
                    if not under_way:
                        self._survey()
                        _raise_failure(vital)
                    under_way = True
            self._survey()
        except BaseException:
            if self._publishing:
                with suppress(CannotWrite):  # a full disk must not hide the first error
                    self._publish(ended=True).result()
            raise
        else:
            self._publish(ended=True).result()
        finally:
            workers.cancel()
            self._tables.close()
            self._publisher.shutdown()
        _raise_failure(chosen)

    def tidy(self, prune: bool) -> None:
        """Only a finished study knows all the parts that it uses."""
        if any(run.state != "done" for run in self.stages.values()):
            if prune:
                self.say("Nothing was pruned, as some stages have not finished.")
            return
        unused = self.folder.unused([part for run in self.stages.values() for part in run.saved])
        files = (file for path in unused for file in (path, *path.glob("*")) if file.is_file())
        work = f"{decimal(sum(file.stat().st_size for file in files))} of work on other settings"
        if unused and prune:
            self.folder.delete(unused)
            self.say(f"Deleted {work}.")
        elif unused:
            self.say(f"Kept {work}, in case you go back. Add --prune to delete it.")

    def _survey(self) -> None:
        """Take each stage as far as its parts on disk go, so that none drops out of the file."""
        for run in self.stages.values():
            self._begin(run)

    def _begin(self, run: StageRun) -> None:
        if run.lanes or not run.ready:
            return
        done = [each.lanes for each in run.needs | run.uses if each.state == "done"]
        view = (owner for lanes in done if lanes for owner in lanes.view)
        plan = run.stage.plan(self.study, self._tables)
        run.lanes = Lanes(plan, self._tables, view, partial(self._find, run.stage))
        try:
            run.lanes.begin()
        except UserError as error:
            run.state, run.error = "failed", str(error)
        else:
            run.state = "done" if run.lanes.done else "waiting"

    def _find(self, stage: Stage, part: Part) -> tuple[str, Saved | None]:
        key = self._provenance.key(part)
        return key, self.folder.find(stage.name, key)

    def _finish(self, run: StageRun, lanes: Lanes, workers: Workers, publish: bool) -> None:
        name, run.state = run.stage.name, "running"
        failure: BaseException | None = None
        with Bar(name, workers.rows_run, self._shows_bars, tell=self.folder.tell) as bar:
            self._start(lanes, workers, bar)
            if publish:  # only now, so that the GPU does not stand idle
                self._survey()
                self._publish()
            # After a failure, the jobs that are running still end and count.
            for checked, done in workers.ended():
                job = self._started.pop(checked[0])
                try:
                    if isinstance(done, BaseException):
                        raise done
                    with _as_interrupt():
                        self._save(run.stage, lanes, job, done)
                        bar.saved += _rows(job)
                        if not failure:
                            self._start(lanes, workers, bar)
                except Exception as error:
                    failure = failure or error
                    run.state, run.error = "failed", str(failure)
                    workers.cancel()
                    if isinstance(error, CannotWrite):
                        raise
                if time.monotonic() > self._publish_at:
                    self._publish()
        if failure is None:
            run.state = "done"
            if any(part.tables or part.files or part.tokens for part in run.saved):
                row = run.row()
                line = "{stage:<14}{seconds:8.1f} s" + "{tokens:14,} tokens" * bool(row["tokens"])
                self.say(line.format(**row))
        elif isinstance(failure, UserError):
            self.say(f"{name:<14}failed")
        else:
            raise failure

    def _start(self, lanes: Lanes, workers: Workers, bar: Bar) -> None:
        for job in chain(*map(pack, lanes.take())):  # a job of two lanes would hold up the faster
            first = self._provenance.checked(job[0])  # its work does the whole job
            self._started[first] = job
            workers.start([first, *job[1:]])
            bar.planned += _rows(job)

    def _save(self, stage: Stage, lanes: Lanes, job: Job, done: Done) -> None:
        now = time.monotonic()
        seconds, tokens, self._last_saved = now - self._last_saved, done.tokens, now
        for part, output in zip(job, done.outputs, strict=True):
            hardware = done.hardware if tokens else None
            cost = {"seconds": seconds, "tokens": tokens, "hardware": hardware}
            lanes.finish(part, self.folder.save(stage.name, lanes.key(part), output, **cost))
            seconds, tokens = 0.0, 0  # a job's cost is booked to its first part

    def _publish(self, ended: bool = False) -> Future[None]:
        """Without waiting. It takes the place of an earlier one that has not begun."""
        if self._publishing and not self._publishing.cancel() and self._publishing.done():
            self._publishing.result()
        parts = [part for run in self.stages.values() for part in run.saved]
        hardware = (part.hardware for part in parts if part.hardware)
        about = self._provenance.describe(self.source, self.folder.given, hardware)
        stages = [run.row(ended) for run in self.stages.values()]
        self._publish_at = math.inf
        tables, made_with = {**about, "stages": stages}, self._provenance.made_with()
        self._publishing = self._publisher.submit(self._write, parts, tables, made_with)
        return self._publishing

    def _write(self, parts: list[Saved], about: Output, made_with: ownership.MadeWith) -> None:
        start = time.monotonic()
        self.folder.publish(parts, about, made_with)
        end = time.monotonic()
        self._publish_at = end + max(PUBLISH_SECONDS, (end - start) / PUBLISH_SHARE)


def _rows(job: Job) -> int:
    return sum(part.size for part in job)


def _raise_failure(runs: Sequence[StageRun]) -> None:
    for run in runs:
        if run.error:
            raise UserError(run.error)
