"""The layout of a results file: the .sql files here, in name order.

A table whose name starts with "_" passes between stages and is not published.
"""

import re
from functools import cache
from importlib.resources import files

import duckdb
import pyarrow as pa

FORMAT = 1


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
