"""Read the table that a section names: one file, a file for each split, or a hub data set."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from reasonscope.precompute.tasks.hub import fetch
from reasonscope.precompute.tasks.records import Record, check_size, read_records
from reasonscope.study.tasks import SPLIT_NAMES, TableKeys


@dataclass(frozen=True)
class Source:
    """A table's rows, and where they came from."""

    title: str
    records: list[Record]
    paths: list[Path]


def locate(table: TableKeys) -> tuple[str, dict[str, list[Path]]]:
    """Return the table's title, and its files by split. A lone file's split is ""."""
    if isinstance(table.file, Path):
        return table.file.name, {"": [table.file]}
    if table.file:
        title = " and ".join(path.name for path in table.file.values())
        return title, {SPLIT_NAMES[split]: [path] for split, path in table.file.items()}
    return fetch(table)


def read_table(table: TableKeys, columns: Collection[str], also: Collection[str] = ()) -> Source:
    """Return the rows of all the table's files, each with its split if there are several.

    `columns` are names or dotted paths that the table must have. Those in `also` may be missing.
    """
    title, files = locate(table)
    records: list[Record] = []
    for split, paths in files.items():
        for path in paths:
            rows = read_records(path, columns, table.sheet, table.separator, also)
            records += [replace(row, split=split) for row in rows] if len(files) > 1 else rows
            check_size(title, rows=len(records))
    return Source(title, records, [path for paths in files.values() for path in paths])
