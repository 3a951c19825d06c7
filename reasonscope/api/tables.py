"""The tables that the API takes: a DataFrame, a list of rows, or a dict of columns."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import pandas as pd

from reasonscope.errors import UserError

Table: TypeAlias = pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Any]]


def as_json_lines(table: Table) -> bytes:
    """The table as a JSONL file, so that it is read by the same rules as any other."""
    try:
        frame = (
            table if isinstance(table, pd.DataFrame) else pd.DataFrame(_sized(table), dtype=object)
        )
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Give a DataFrame, a list of rows or a dict of columns ({error})."
        ) from None
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f"The table has two columns called {twice!r}. Rename one.")
    rows = frame.astype(object).where(frame.notna(), None).rename(columns=str).to_dict("records")
    return "".join(json.dumps(row, default=_plain) + "\n" for row in rows).encode()


def _sized(table: Any) -> Any:
    return table if isinstance(table, Mapping) else list(table)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
