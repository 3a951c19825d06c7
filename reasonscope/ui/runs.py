"""The runs that the dashboard offers. Each is opened once for all readers, until it republishes."""

import json
import threading
from collections import Counter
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
    """Returns the runs' folders by name, with the bundled example last."""
    example = store.locate(launch.EXAMPLE).resolve()
    folders = [f for f in launch.run_folders() if store.locate(f).resolve() != example]
    counts = Counter(folder.name for folder in folders)
    named = {f.name if counts[f.name] == 1 else str(f): f for f in folders}
    return named | ({EXAMPLE: launch.EXAMPLE} if store.stamp(launch.EXAMPLE) else {})


def open_run(folder: Path) -> Results | UserError | None:
    """Returns a run's newest results, or what is wrong with them, or None before it publishes."""
    return _open(folder).run


def has_rows(run: Results, table: str) -> bool:
    """Returns whether a table of the schema has any row in this run."""
    return bool(run.value("SELECT 1 FROM query_table(?) LIMIT 1", [table]))


def progress(run: Results) -> tuple[int, int]:
    """Returns the number of stages that are done, and the number of stages."""
    states = run.column("SELECT state FROM stages")
    return states.count("done"), len(states)


class _Shared(Results):
    """A run that all readers share: each query has limits, and its answer is remembered.

    A page asks most of its queries again on every click, and an open file never changes. Rows that
    repeat can make any join endless, and DuckDB's memory limit does not count the answer itself.
    """

    def __init__(self, folder: Path) -> None:
        self._answers: dict[str, pa.Table] = {}
        self._held = 0
        self._asking = threading.Lock()  # the memory limit has room for one query
        super().__init__(folder, _DUCKDB_MB)

    def _attach(self) -> None:
        # Attaching a file locks the configuration, so the limits are set, or left open, before.
        self._con.execute(f"SET GLOBAL max_execution_time = {1000 * _SECONDS}")
        self._con.execute("SET allowed_configs = ['memory_limit']")
        super()._attach()

    def arrow(self, sql: str, parameters: Parameters = ()) -> pa.Table:
        key = sql + json.dumps(parameters, default=lambda array: array.tolist())
        if (answer := self._answers.get(key)) is None:
            with self._asking:
                answer = self._ask(sql, parameters)
                size = answer.get_total_buffer_size() + len(key)
                if self._held + size > _ANSWERS_BYTES:
                    self._answers, self._held = {}, 0
                self._answers[key] = answer
                self._held += size
        return answer

    def _ask(self, sql: str, parameters: Parameters, roomy: bool = False) -> pa.Table:
        try:
            with self._cursor() as cursor:
                answer = cursor.sql(sql, params=parameters).limit(_ROWS + 1).to_arrow_table()
        except store.MISSHAPEN as error:
            raise self.damaged() from error
        except duckdb.InterruptException:
            raise self._stopped_at(f"{_SECONDS} seconds") from None
        except duckdb.OutOfMemoryException:
            if roomy:
                raise self._stopped_at(f"{_LARGE_MB:,} MB") from None
            # Very long replies need more memory. Lowering the limit again gives it back.
            self._con.execute(f"SET memory_limit = '{_LARGE_MB}MB'")
            try:
                return self._ask(sql, parameters, roomy=True)
            finally:
                self._con.execute(f"SET memory_limit = '{_DUCKDB_MB}MB'")
        if len(answer) > _ROWS:
            raise self._stopped_at(f"{_ROWS:,} rows")
        return answer

    def _stopped_at(self, limit: str) -> UserError:
        return UserError(
            f"A query of {self.path} was stopped at {limit}. The file is damaged, or too large for "
            "this page: copy it again, or rerun its study with --limit."
        )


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
        run = _Shared(folder) if stamp else None
        if run:
            progress(run)  # choosing among the runs reads this of each, and must not fail
        return _Opened(folder, stamp, run)
    except UserError as error:
        return _Opened(folder, stamp, error)
