"""The layout of a results file: the .sql files here, in name order.

A table whose name starts with "_" passes between stages and is not published. A format only adds
tables and columns, whose comments end with "Added in format N.", and older files lack just those.
"""

import re
from functools import cache
from importlib.resources import files

import duckdb
import pyarrow as pa

FORMAT = 2

_ADDED = r"(?m)^COMMENT ON (?:TABLE|COLUMN) ([\w.]+) IS .* Added in format (\d+)\.';$"
# What an older file's own columns tell about those that it lacks. The rest read as NULL.
_DERIVED = {
    "vectors.role": """CASE WHEN kind = 'layer_candidate' THEN 'candidate'
        WHEN control_of IS NOT NULL THEN 'control' WHEN kind = 'variant' THEN 'variant'
        WHEN kind = 'generalisation' THEN 'exploratory' ELSE 'judged' END""",
    "vectors.method": """CASE
        WHEN kind IN ('naive', 'layer_candidate')
            THEN (SELECT study ->> '$.extraction.method' FROM run)
        WHEN kind IN ('complementary', 'variant', 'random_subspace') THEN 'refinement'
        WHEN kind = 'shuffled' THEN 'probe' WHEN kind = 'random' THEN 'random'
        WHEN kind <> 'imported' THEN 'mean_difference' END""",
    "vectors.parent": """CASE kind WHEN 'complementary' THEN task
        WHEN 'variant' THEN task || '/complementary' ELSE control_of END""",
    "tasks.readout": "'generation'",
    "vectors.site": "'resid'",
}
# Format 1 also stored notes of cut-off replies, which are now told from `effects`.
_KEPT = {(1, "notes"): " WHERE kind <> 'cut_off'"}


@cache
def _script(comments: bool) -> str:
    scripts = sorted(files(__name__).iterdir(), key=lambda script: script.name)
    text = "\n".join(s.read_text("utf-8") for s in scripts if s.name.endswith(".sql"))
    return text if comments else re.sub(r"(?m)^COMMENT ON .*';$", "", text)


def create(con: duckdb.DuckDBPyConnection, comments: bool = True) -> None:
    """Comments take most of the time."""
    con.execute(f"BEGIN; {_script(comments)}; COMMIT")


@cache
def views() -> str:
    """The statements that make them."""
    return "\n".join(re.findall(r"(?ms)^CREATE VIEW .*?;$", _script(comments=False)))


@cache
def tables() -> dict[str, pa.Schema]:
    with duckdb.connect() as con:
        create(con, comments=False)
        names = con.execute("SELECT table_name FROM duckdb_tables() ORDER BY table_oid").fetchall()
        return {name: con.table(name).to_arrow_table().schema for (name,) in names}


@cache
def columns(format: int) -> dict[str, list[str]]:
    """By table, the columns that a file of this format holds."""
    later = {name for name, since in re.findall(_ADDED, _script(True)) if int(since) > format}
    return {
        table: [column for column in layout.names if f"{table}.{column}" not in later]
        for table, layout in tables().items()
        if table not in later
    }


@cache
def migration(format: int, database: str) -> str:
    """Statements that show an older file in today's layout."""
    held, statements = columns(format), []
    with duckdb.connect() as con:
        create(con, comments=False)
        for table, layout in tables().items():
            if held.get(table) != layout.names or (format, table) in _KEPT:
                selected = ", ".join(
                    f'"{name}"'
                    if name in held.get(table, ())
                    else f'({_DERIVED.get(f"{table}.{name}", "NULL")})::{kind} AS "{name}"'
                    for name, kind in zip(layout.names, con.table(table).types, strict=True)
                )
                source = f'FROM {database}."{table}"' if table in held else "WHERE false"
                source += _KEPT.get((format, table), "")
                statements.append(f'CREATE VIEW "{table}" AS SELECT {selected} {source};')
    return "\n".join(statements)
