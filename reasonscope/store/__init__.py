"""Reading a results file. Safe on a stranger's file, from any thread, and during a publish."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import duckdb
import pyarrow as pa

from reasonscope import schema
from reasonscope.errors import UserError
from reasonscope.store import activity
from reasonscope.vectors import Vector, from_rows

if TYPE_CHECKING:
    import pandas as pd

FILE = "results.duckdb"
FILES = "files"  # the folder beside it, for what is too big to be a result

_ASKED_BY = {  # what a study needs for a stage that is not in every study with tasks
    "refine": "two tasks with strong prompts, and refine.enabled",
    "transfer": "two tasks, one with a strong prompt, and refine.transfer",
    "features": "a vector that is tried on a task, and features.enabled",
    "heads": "a task, and circuits.patch_items above 0",
    "spans": "a task, and circuits.span_items above 0",
    "behaviour": "a [bias] section",
    "mechanism": "a model, a [bias] section and bias.mechanism.enabled",
    "bias-features": "a layer in bias.mechanism.sae_layers",
    "steer-bias": "a model, a vector, bias.strengths and a steered set in bias.sets",
}
_SINCE = {"ranking": 2}  # the format that first held a stage's results
_THREADS = 2  # under a memory limit, as each thread holds blocks of its own
_ROWS_A_BYTE = 10  # a run has under one; a billion copies of a row pack into a few megabytes
# DuckDB's functions, then our views, then the file: so none of the file's macros or views is run.
_SEARCH = "SET search_path = 'system.main,memory.main,results.main'"

State = Literal["running", "finished", "stopped", "interrupted", "failed"]
Parameters = Sequence[Any] | Mapping[str, Any]
# What a correct query raises on a file that lacks a table or column, or has another type there.
MISSHAPEN = (duckdb.CatalogException, duckdb.BinderException, duckdb.ConversionException)
# What says nothing about the file. A bad block raises a plain duckdb.Error, or one of many kinds.
_OF_THE_QUERY = (
    *MISSHAPEN,
    duckdb.ParserException,
    duckdb.InvalidInputException,
    duckdb.ConnectionException,
    duckdb.InterruptException,
    duckdb.OutOfMemoryException,
)


class UnavailableError(UserError):
    """A file that may be whole, and may open on another try."""


def connect(path: Path | str = ":memory:") -> duckdb.DuckDBPyConnection:
    """A connection that fetches no extension and takes no Python variable for a table."""
    off = (
        "autoinstall_known_extensions",
        "autoload_known_extensions",
        "allow_community_extensions",
    )
    con = duckdb.connect(path, config=dict.fromkeys(off, False))
    con.execute("SET GLOBAL python_enable_replacements = false")
    # In a notebook without widgets the bar is off already, and DuckDB refuses to be told so.
    if con.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
        con.execute("SET enable_progress_bar = false")
    return con


def quote(path: Path) -> str:
    """For ATTACH, which takes no parameters."""
    return "'" + str(path.absolute()).replace("'", "''") + "'"


class Tables:
    """Queries over the schema's tables. Pass values as parameters, `?` or `$name`."""

    def __init__(self, con: duckdb.DuckDBPyConnection) -> None:
        self._con = con

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        # Threads that share a cursor get each other's results.
        with self._con.cursor() as cursor:
            yield cursor

    def arrow(self, sql: str, parameters: Parameters = ()) -> pa.Table:
        with self._cursor() as cursor:
            return cursor.sql(sql, params=parameters).to_arrow_table()

    def frame(self, sql: str, parameters: Parameters = ()) -> "pd.DataFrame":
        """Integer columns that hold a NULL become floats: select ids with `rows`."""
        return self.arrow(sql, parameters).to_pandas()

    def rows(self, sql: str, parameters: Parameters = ()) -> list[dict[str, Any]]:
        return self.arrow(sql, parameters).to_pylist()

    def column(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return self.arrow(sql, parameters).column(0).to_pylist()

    def value(self, sql: str, parameters: Parameters = ()) -> Any:
        """The first column of the first row, or None without rows."""
        return next(iter(self.column(sql, parameters)), None)

    def vectors(self, **where: str | Sequence[str]) -> dict[str, Vector]:
        """By name: all vectors, or those whose columns have these values, as in role="judged"."""
        tests = "".join(f' AND "{column}" IN ?' for column in where)
        values = [[each] if isinstance(each, str) else list(each) for each in where.values()]
        return from_rows(self.rows(f"FROM vectors WHERE true{tests} ORDER BY name, layer", values))

    def close(self) -> None:
        self._con.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def locate(run: Path | str) -> Path:
    """The results file of a run's folder; or that file, under any name."""
    path = Path(run)
    return path if path.is_file() or path.suffix == ".duckdb" else path / FILE


def stamp(run: Path | str) -> tuple[int, int] | None:
    """Changes with every publish, so it can key a cache. None before the first."""
    try:
        stat = locate(run).stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns


class Results(Tables):
    """A published file, as it was when opened. Open it again when `stamp` changes.

    Opening reads the whole file, and raises a UserError that names it if any of it is damaged.
    """

    def __init__(self, run: Path | str, memory_mb: int | None = None) -> None:
        self.path = locate(run)
        if not self.path.is_file():
            raise UserError(
                f"No results at {self.path}. Make them with: "
                f"reasonscope run STUDY --out {self.path.parent}"
            )
        if not os.access(self.path, os.R_OK):
            raise UnavailableError(f"You may not read {self.path}. Change its permissions.")
        # Connecting to the path itself could return the file that a publish has since replaced.
        super().__init__(connect())
        if memory_mb:
            self._con.execute(f"SET memory_limit = '{memory_mb}MB'; SET threads = {_THREADS}")
        try:
            self._attach()
        except UserError:
            self.close()
            raise

    def _attach(self) -> None:
        try:
            self._con.execute(
                f"""ATTACH {quote(self.path)} AS results (TYPE duckdb, READ_ONLY);
                SET temp_directory = '';
                SET enable_external_access = false; SET lock_configuration = true"""
            )
            if "run" in self._unfit_tables(1):
                raise self.damaged()
            self.run: dict[str, Any] = self.rows("FROM run")[0]
            if self.run["format"] > schema.FORMAT:
                raise UserError(
                    f"{self.path} is in format {self.run['format']}, newer than this version of "
                    f"Reasonscope reads ({schema.FORMAT}). Upgrade Reasonscope."
                )
            if self._unfit_tables(self.run["format"]):
                raise self.damaged()
            self._read_every_block()
            self.study: dict[str, Any] = json.loads(self.run["study"])  # as it was resolved
            views = schema.migration(self.run["format"], "results") + schema.views()
            self._con.execute(f"SET search_path = 'memory.main,results.main'; {views}")
        except (duckdb.Error, LookupError, TypeError, json.JSONDecodeError) as error:
            if "Conflicting lock" in str(error):
                raise UnavailableError(
                    f"Another program has {self.path} open for writing. Close it there, or open "
                    "it with read_only=True."
                ) from error
            raise self.damaged() from error

    def _read_every_block(self) -> None:
        """DuckDB checks a block when it first reads it, which could be halfway down any page."""
        held = self.column(
            "SELECT lower(table_name) FROM duckdb_tables() WHERE database_name = 'results'"
        )
        scans = [
            f'SELECT max(hash(*COLUMNS(*))) FROM results."{table}"'
            for table in schema.columns(self.run["format"])
            if table in held
        ]
        self.arrow(" UNION ALL ".join(scans))

    def _unfit_tables(self, format: int) -> set[str]:
        """Those of the schema that lack columns, are too long, or would run the file's own SQL."""
        found = self.rows(
            """SELECT lower(table_name) AS name, column_count,
                estimated_size > ? OR contains(sql, ' GENERATED ALWAYS AS') AS unsafe
            FROM duckdb_tables() WHERE database_name = 'results'
            UNION ALL SELECT lower(view_name), 0, true
            FROM duckdb_views() WHERE database_name = 'results'""",
            [_ROWS_A_BYTE * self.path.stat().st_size],
        )
        return {
            row["name"]
            for row in found
            if (columns := schema.columns(format).get(row["name"]))
            and (row["unsafe"] or row["column_count"] < len(columns))
        }

    def damaged(self) -> UserError:
        return UserError(
            f"{self.path} is damaged or is not a Reasonscope results file. "
            "Copy it again, or delete it and rerun its study."
        )

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        """For queries that are known to be correct, so that their failure is the file's fault."""
        try:
            yield
        except MISSHAPEN as error:
            raise self.damaged() from error

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with super()._cursor() as cursor:
                yield cursor.execute(_SEARCH)
        except _OF_THE_QUERY:
            raise
        except (duckdb.Error, OSError) as error:  # Arrow raises OSError for a stream that breaks
            raise self.damaged() from error

    def state(self) -> State:
        """The run's state at this moment.

        A run that ended early in good order is "stopped". One whose file says that it is at work,
        though no process is, was killed or copied part of the way, and is "interrupted".
        """
        if self.path.name == FILE and activity.is_running(self.path.parent):
            return "running"
        states = set(self.column("SELECT state FROM stages"))
        if states & {"running", "waiting"}:
            return "interrupted"
        return "failed" if "failed" in states else "stopped" if "stopped" in states else "finished"

    def stages(self) -> list[dict[str, Any]]:
        """The rows of `stages` in order. Those that a dead run left unfinished are "stopped"."""
        rows = self.rows("FROM stages ORDER BY position")
        left = ("running", "waiting") if self.state() == "interrupted" else ()
        return [row | {"state": "stopped"} if row["state"] in left else row for row in rows]

    def missing(self, stage: str) -> str | None:
        """Why a stage's results are absent or partial, and what makes them. None if it is done."""
        row = next((row for row in self.stages() if row["stage"] == stage), None)
        if self.run["format"] < _SINCE.get(stage, 0):
            return (
                f"This run was made by an earlier Reasonscope, which had no {stage} stage. "
                f"To add it, run the study again: {self.run['command']}"
            )
        if row is None:
            return (
                f"This run's study does not ask for the {stage} stage, which takes "
                f"{_ASKED_BY.get(stage, 'a [tasks.NAME] section')}. With that in the study, run: "
                f"{self.run['command']}"
            )
        command = f"{self.run['command']} --only {stage}"
        return {
            "running": f"The {stage} stage is running.",
            "waiting": f"The {stage} stage is waiting its turn.",
            "stopped": f"The {stage} stage has not finished. Run: {command}",
            "failed": f"The {stage} stage failed: {row['error']} Then run: {command}",
        }.get(row["state"])
