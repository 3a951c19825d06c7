"""A run's folder: finished parts, and the results file that is published from them.

Everything is written under parts/tmp and renamed into place, so a kill leaves nothing half made.
"""

import glob
import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from reasonscope import schema, store
from reasonscope.disk import writing
from reasonscope.disk.weights import file_hash
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.ownership import (
    LOCK,
    RECORD,
    SCRATCH,
    MadeWith,
    Owner,
    Record,
)
from reasonscope.precompute.runtime.stage import Output, Unfinished, digest
from reasonscope.store import activity

_WRITE_ERRORS = (OSError, duckdb.IOException, duckdb.TransactionException, duckdb.FatalException)
# A later stage may give an arm more items, and then measures its effect again.
_DROP_SUPERSEDED = """
DELETE FROM effects WHERE rowid NOT IN (
    SELECT arg_max(rowid, items) FROM effects
    GROUP BY task, split, variant, arm, strength, decoding);
DELETE FROM other_effects WHERE rowid NOT IN (
    SELECT arg_max(rowid, items) FROM other_effects
    GROUP BY task, split, variant, arm, strength, name)
"""


class CannotWrite(UserError):
    """Unlike a mistake in one stage's input, this ends the whole run."""


@dataclass(frozen=True)
class Saved:
    """A part on disk."""

    path: Path
    tables: dict[str, str]  # name -> hash of its columns when the part was written
    files: list[str]
    unfinished: bool
    seconds: float
    tokens: int
    hardware: str | None
    hashes: dict[str, str] = field(default_factory=dict)  # of each table and file, by name


def _read_part(path: Path) -> Saved | None:
    try:
        return Saved(path, **json.loads((path / "part.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def to_arrow(name: str, data: Any) -> pa.Table:
    """A stage's table in the schema's types, with NULL for the columns that it leaves out."""
    layout = schema.tables()[name]
    if isinstance(data, pa.Table):
        columns = dict(zip(data.column_names, data.columns, strict=True))
    elif isinstance(data, Mapping):
        columns = dict(data)
    else:
        keys = {key for row in data for key in row}
        columns = {key: [row.get(key) for row in data] for key in keys}
    if unknown := set(columns) - set(layout.names):
        raise KeyError(f"The table {name} has no column {sorted(unknown)}")
    length = max(map(len, columns.values()), default=0)
    return pa.table(
        [_typed(columns.get(field.name, pa.nulls(length)), field.type) for field in layout], layout
    )


def _typed(values: Any, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.cast(kind)
    return pa.array(list(values) if pa.types.is_list(kind) else values, kind, from_pandas=True)


@cache
def _columns(table: str) -> str:
    return digest([(field.name, str(field.type)) for field in schema.tables().get(table, ())])


def _by_table(parts: Iterable[Saved]) -> dict[str, list[str]]:
    files = defaultdict(list)
    for part in parts:
        folder = glob.escape(str(part.path))
        for table in part.tables:
            files[table].append(f"{folder}/{table}.parquet")
    return files


def _read(con: duckdb.DuckDBPyConnection, files: list[str]) -> duckdb.DuckDBPyRelation:
    # Hive partitioning would make a column of any "a=b" in the folder's path.
    return con.read_parquet(files, hive_partitioning=False)


@cache
def _blank_file() -> bytes:
    with tempfile.TemporaryDirectory() as folder, store.connect() as con:
        path = Path(folder, store.FILE)
        # Small blocks: each table takes at least one, and most tables are small.
        con.execute(f"ATTACH {store.quote(path)} AS blank (BLOCK_SIZE 16384); USE blank")
        schema.create(con)
        for table in schema.tables():
            if table.startswith("_"):
                con.execute(f'DROP TABLE "{table}"')
        con.execute("CHECKPOINT; USE memory; DETACH blank")
        return path.read_bytes()


class Working(store.Tables):
    """What plans see: the schema's tables, holding only the rows of the owners now in view."""

    def __init__(self, spill: Path) -> None:
        super().__init__(store.connect())
        schema.create(self._con, comments=False)
        self._con.execute(f"SET temp_directory = {store.quote(spill)}; CREATE SCHEMA whole")
        self._filled: set[str] = set()
        self.new_owner = count().__next__
        self._shown: set[int] = set()
        self.show({-1})

    def show(self, owners: set[int]) -> None:
        if owners != self._shown:
            listed = ", ".join(map(str, owners))
            self._con.execute(f"CREATE OR REPLACE MACRO in_view(owner) AS owner IN ({listed})")
            self._shown = set(owners)

    def add(self, owner: int, parts: Iterable[Saved]) -> None:
        for table, files in _by_table(parts).items():
            if table not in self._filled:
                self._filled.add(table)
                self._con.execute(
                    f"""CREATE TABLE whole."{table}" AS SELECT *, 0 AS _owner FROM "{table}";
                    DROP TABLE "{table}";
                    CREATE VIEW "{table}" AS
                    SELECT * EXCLUDE (_owner) FROM whole."{table}" WHERE in_view(_owner)"""
                )
            _read(self._con, files).project(f"*, {owner}").insert_into(f'whole."{table}"')


class Folder:
    def __init__(self, path: Path) -> None:
        self.given, self.path = path, path.absolute()
        self.files = self.path / store.FILES
        self._parts = self.path / activity.PARTS
        self._scratch = self._parts / SCRATCH
        self._results = self.path / store.FILE
        self._owner: Owner | None = None
        self._published: list[str] = []  # the hash of the file that is in place, if one is
        self.tell: Callable[[activity.Progress], None] = lambda _: None  # readers, once locked

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except _WRITE_ERRORS as error:
            shutil.rmtree(self._scratch, ignore_errors=True)
            cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
            raise CannotWrite(
                f"Cannot write to {self.path}: {cause.rstrip('.')}. Free some space or fix the "
                "folder, then run the same command: finished work is kept."
            ) from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its holder dies, so there are no stale ones."""
        lock = FileLock(self._parts / LOCK, blocking=False)
        with self._writing():
            self._parts.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise UserError(
                    f"Another run is writing to {self.path}. Wait for it, or give another --out."
                ) from None
        with ExitStack() as held:
            held.callback(lock.release)
            shutil.rmtree(self._scratch, ignore_errors=True)
            with self._writing():
                self.tell = held.enter_context(activity.working(self.path))
                self._scratch.mkdir(exist_ok=True)  # NFS keeps a file that is still open
            yield

    def take(self, record: Record) -> None:
        """Under the lock, with the record that `ownership.claim` gave."""
        self._owner, self._published = record.owner, record.results
        self._write_record(record)

    def _write_record(self, record: Record) -> None:
        with self._writing(), writing.replacing(self._parts / RECORD, self._scratch) as draft:
            draft.write_text(record.model_dump_json(), "utf-8")

    def copy_results(self) -> Path:
        """Keeps the published file under a name that tells when it was written, and gives that."""
        with self._writing():
            written = datetime.fromtimestamp(self._results.stat().st_mtime, UTC)
            name = f"results-{written:%Y-%m-%d}-{file_hash(self._results)[:8]}.duckdb"
            with writing.replacing(self.path / name, self._scratch) as draft:
                shutil.copy2(self._results, draft)
        return self.given / name

    def working(self) -> Working:
        return Working(self._scratch / "spill")

    def find(self, stage: str, key: str) -> Saved | None:
        """None also for a part that is damaged or incomplete, which is then computed again."""
        saved = _read_part(self._parts / stage / key)
        if not saved or any(_columns(table) != columns for table, columns in saved.tables.items()):
            return None
        wanted = [saved.path / f"{table}.parquet" for table in saved.tables]
        wanted += [self.files / name for name in saved.files]
        try:
            return (
                saved if {file.name: file_hash(file) for file in wanted} == saved.hashes else None
            )
        except OSError:
            return None

    def save(self, stage: str, key: str, output: Output, **cost: Any) -> Saved:
        files = {name: data for name, data in output.items() if isinstance(data, bytes)}
        tables = {name: to_arrow(name, data) for name, data in output.items() if name not in files}
        tables = {name: table for name, table in tables.items() if len(table)}
        facts: dict[str, Any] = cost | {
            "tables": {name: _columns(name) for name in tables},
            "files": list(files),
            "unfinished": isinstance(output, Unfinished),
            "hashes": {},
        }
        draft, path = self._scratch / key, self._parts / stage / key
        with self._writing():
            draft.mkdir(parents=True, exist_ok=True)
            for name, data in files.items():
                (draft / name).write_bytes(data)
            for name, table in tables.items():
                pq.write_table(table, draft / f"{name}.parquet", compression="zstd")
            for file in draft.iterdir():
                writing.sync(file)
                facts["hashes"][file.name] = file_hash(file)
            # Syncing is slow, and a power cut that garbles this file only has the part redone.
            (draft / "part.json").write_text(json.dumps(facts))
            for name in files:
                self.files.mkdir(exist_ok=True)
                (draft / name).replace(self.files / name)
            path.parent.mkdir(exist_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            draft.rename(path)
        return Saved(path, **facts)

    def unused(self, used: Collection[Saved]) -> list[Path]:
        """The files that only other parts keep, and then those parts."""
        paths, needed = {part.path for part in used}, {n for part in used for n in part.files}
        others = sorted({file.parent for file in self._parts.glob("*/*/part.json")} - paths)
        found = map(_read_part, others)
        names = {name for part in found if part for name in part.files} - needed
        return [*(file for file in self.files.glob("*") if file.name in names), *others]

    def delete(self, paths: Iterable[Path]) -> None:
        """At once as far as a run can tell, since the next one empties the scratch folder."""
        with self._writing():
            for index, path in enumerate(paths):
                path.rename(self._scratch / str(index))
            shutil.rmtree(self._scratch)

    def publish(self, parts: Iterable[Saved], about: Output, made_with: MadeWith) -> None:
        """Build the whole file from these parts, then put it in the old one's place."""
        with self._writing():
            self._scratch.mkdir(exist_ok=True)
            with writing.replacing(self._results, self._scratch) as draft:
                _build(draft, parts, about)
                if self._results.exists() and file_hash(self._results) not in self._published:
                    self.copy_results()  # someone has put it there since the run began
                published = file_hash(draft)
                results = [published, *self._published]
                self._write_record(Record(owner=self._owner, results=results, made_with=made_with))
            self._published = [published]


def _build(path: Path, parts: Iterable[Saved], about: Output) -> None:
    path.write_bytes(_blank_file())
    with store.connect() as con:
        con.execute(f"ATTACH {store.quote(path)} AS draft; USE draft; BEGIN")
        for table, rows in about.items():
            con.from_arrow(to_arrow(table, rows)).insert_into(table)
        for table, files in _by_table(parts).items():
            if not table.startswith("_"):
                _read(con, files).insert_into(table)
        con.execute(f"{_DROP_SUPERSEDED}; COMMIT; CHECKPOINT; USE memory; DETACH draft")
