"""Describe a table's columns, so that someone can choose among them before there is a study."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from reasonscope.errors import UserError
from reasonscope.precompute.scorers.parsing.numbers import plain_number
from reasonscope.precompute.tasks.cells import listed_cell, without_working
from reasonscope.precompute.tasks.records import (
    Record,
    Unreadable,
    cell_text,
    column_key,
    read_records,
    sheet_names,
)
from reasonscope.precompute.tasks.templates import fields
from reasonscope.study.previews import Column, Table

MAX_COLUMNS = 200
_LOOKED_AT = 20_000  # rows, spread over the table
_FEW, _SHORT = 26, 40  # different texts, and characters in each
_SHOWN = 160  # characters of a cell
_DEEPEST = 4  # steps of a dotted path


def describe_table(path: Path, sheet: str | None = None) -> Table:
    """Return the columns of a table, or of a workbook's sheet: by default, its first."""
    sheets = sheet_names(path)
    sheet = sheet or next(iter(sheets), None)
    records = read_records(path, (), sheet)
    names: dict[str, str] = {}
    cells = defaultdict(list)
    for record in records[:: -(-len(records) // _LOOKED_AT)]:
        for heading in filter(None, map(cell_text, record.headings)):
            for name, value in _leaves(heading, record.cells.get(column_key(heading))):
                cells[names.setdefault(column_key(name), name)].append(value)
        if len(cells) > MAX_COLUMNS:
            raise UserError(f"{path.name} has over {MAX_COLUMNS} columns; keep those that you need")
    columns = [_column(name, own) for name, own in cells.items() if any(map(cell_text, own))]
    if not columns:
        raise UserError(f"{path.name} has no column with any text; add a header and rows")
    return Table(rows=len(records), columns=columns, sheets=sheets, sheet=sheet)


def _leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The dotted paths into a cell, each with what it leads to."""
    objects = isinstance(value, list) and value and all(isinstance(x, dict) for x in value)
    if objects and not _is_conversation(value):
        value = {key: [each.get(key) for each in value] for key in value[0]}
    if not isinstance(value, dict):
        yield name, None if isinstance(value, Unreadable | bytes) else value
    elif depth < _DEEPEST:
        for key, inner in value.items():
            yield from _leaves(f"{name}.{key}", inner, depth + 1)


def _is_conversation(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(x, dict) and {"role", "content"} <= set(x) for x in items)


def _column(name: str, cells: list[Any]) -> Column:
    texts = list(map(cell_text, cells))
    filled = [text for text in texts if text]
    distinct = set(filled)
    few = len(distinct) <= _FEW and max(map(len, distinct)) <= _SHORT
    marks = (mark for mark in ";|" if 2 * sum(mark in text for text in filled) > len(filled))
    first = next(cell for cell, text in zip(cells, texts, strict=True) if text)
    example = " · ".join(map(cell_text, first)) if isinstance(first, list) else filled[0]
    return Column(
        name=name,
        kind=_kind([cell for cell, text in zip(cells, texts, strict=True) if text][:100]),
        length=fmean(map(len, texts)),
        values=sorted(distinct) if few else [],
        separator=next(marks, None),
        in_prompts=fields(f"{{{name}}}") == {column_key(name)},
        example=example[:_SHOWN] + "…" * (len(example) > _SHOWN),
    )


def _kind(cells: list[Any]) -> Literal["text", "number", "list", "messages"]:
    if all(isinstance(cell, list) or cell_text(cell).startswith("[") for cell in cells):
        try:
            lists = [listed_cell(Record("", {"cell": cell}), "cell") for cell in cells]
        except UserError:
            return "text"
        return "messages" if all(map(_is_conversation, lists)) else "list"
    numbers = (plain_number(without_working(cell_text(cell))) for cell in cells)
    return "number" if all(numbers) else "text"
