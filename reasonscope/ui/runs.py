"""The runs that the dashboard offers. Each is opened once for all readers, until it republishes."""

import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa
import streamlit as st

from reasonscope import store
from reasonscope.errors import UserError
from reasonscope.processes import launch
from reasonscope.store import Parameters, Results, UnavailableError

EXAMPLE = "example (bundled)"
_DUCKDB_MB = 48  # for each open run
_ANSWERS_BYTES = 16_000_000
_SECONDS, _ROWS, _LARGE_MB = 30, 2_000_000, 2_000  # the most that one query may take


def offered_runs() -> dict[str, Path]:
    """By name, with the bundled example last."""
    example = store.locate(launch.EXAMPLE).resolve()
    folders = [f for f in launch.run_folders() if store.locate(f).resolve() != example]
    counts = Counter(folder.name for folder in folders)
    named = {f.name if counts[f.name] == 1 else str(f): f for f in folders}
    return named | ({EXAMPLE: launch.EXAMPLE} if store.stamp(launch.EXAMPLE) else {})


def open_run(folder: Path) -> Results | UserError | None:
    """The newest published results, or what is wrong with them. None before the first publish."""
    return _open(folder).run


def has_rows(run: Results, table: str) -> bool:
    exists = run.value("SELECT 1 FROM information_schema.tables WHERE table_name = ?", [table])
    return bool(exists and run.value("SELECT 1 FROM query_table(?) LIMIT 1", [table]))


def progress(run: Results) -> tuple[int, int]:
    """Stages done, and stages in all."""
    states = run.column("SELECT state FROM stages")
    return states.count("done"), len(states)


class _Limited(Results):
    """Rows that repeat can make any join endless, and DuckDB's memory limit leaves answers out."""

    def arrow(self, sql: str, parameters: Parameters = ()) -> pa.Table:
        with self._cursor() as cursor:
            alarm = threading.Timer(_SECONDS, cursor.interrupt)
            alarm.start()
            try:
                answer = cursor.sql(sql, params=parameters).limit(_ROWS + 1).to_arrow_table()
            except store.MISSHAPEN as error:
                raise self.damaged() from error
            except duckdb.InterruptException as error:
                raise self.too_much(f"{_SECONDS} seconds") from error
            finally:
                alarm.cancel()
                alarm.join()
        if len(answer) > _ROWS:
            raise self.too_much(f"{_ROWS:,} rows")
        return answer

    def too_much(self, limit: str) -> UserError:
        return UserError(
            f"A query of {self.path} was stopped at {limit}. The file is damaged, or too large for "
            "this page: copy it again, or rerun its study with --limit."
        )


class _Remembering(_Limited):
    """A page asks most of its queries again on every click, and an open file never changes."""

    def __init__(self, folder: Path) -> None:
        self._answers: dict[str, pa.Table] = {}
        self._held = 0
        self._asking = threading.Lock()  # the memory limit has room for one query
        super().__init__(folder, _DUCKDB_MB)

    def arrow(self, sql: str, parameters: Parameters = ()) -> pa.Table:
        key = sql + json.dumps(parameters, default=lambda array: array.tolist())
        answer = self._answers.get(key)
        if answer is None:
            with self._asking:
                answer = self._ask(sql, parameters)
                size = answer.get_total_buffer_size() + len(key)
                if self._held + size > _ANSWERS_BYTES:
                    self._answers, self._held = {}, 0
                self._answers[key] = answer
                self._held += size
        return answer

    def _ask(self, sql: str, parameters: Parameters) -> pa.Table:
        try:
            return super().arrow(sql, parameters)
        except duckdb.OutOfMemoryException:  # very long replies; the memory is given back after
            with _Limited(self.path, _LARGE_MB) as roomy, suppress(duckdb.OutOfMemoryException):
                return roomy.arrow(sql, parameters)
            raise self.too_much(f"{_LARGE_MB:,} MB") from None


@dataclass(frozen=True)
class _Opened:
    folder: Path
    stamp: tuple[int, int] | None
    run: Results | UserError | None

    def is_current(self) -> bool:
        return self.stamp == store.stamp(self.folder) and not isinstance(self.run, UnavailableError)


@st.cache_resource(max_entries=16, show_spinner=False, validate=_Opened.is_current)
def _open(folder: Path) -> _Opened:
    stamp = store.stamp(folder)
    try:
        run = _Remembering(folder) if stamp else None
        if run:
            progress(run)  # choosing among the runs reads this of each, and must not fail
        return _Opened(folder, stamp, run)
    except UserError as error:
        return _Opened(folder, stamp, error)
