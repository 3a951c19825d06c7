"""`python -m reasonscope.schema docs/results.md` rewrites that page's tables from the comments."""

import sys
from pathlib import Path

import duckdb

from reasonscope import schema
from reasonscope.disk import writing
from reasonscope.errors import UserError

HEADING = "## Tables\n"


def document(page: str) -> str:
    lines = [page.partition(HEADING)[0] + HEADING]
    with duckdb.connect() as con:
        schema.create(con)
        relations = con.execute(
            """SELECT table_oid, table_name, comment FROM duckdb_tables()
            UNION ALL SELECT view_oid, view_name, comment FROM duckdb_views() WHERE NOT internal
            ORDER BY 1"""
        ).fetchall()
        for _, name, comment in relations:
            if name.startswith("_"):
                continue
            lines += [f"### `{name}`", "", comment, ""]
            columns = con.execute(
                """SELECT column_name, data_type, comment FROM duckdb_columns()
                WHERE table_name = ? AND NOT internal AND comment IS NOT NULL
                ORDER BY column_index""",
                [name],
            ).fetchall()
            if columns:
                lines += ["| Column | Type | Meaning |", "|---|---|---|"]
                lines += [f"| `{c}` | {t} | {m.replace('|', '&#124;')} |" for c, t, m in columns]
                lines.append("")
    return "\n".join(lines)


def rewrite(path: Path) -> None:
    """Replaces what follows the heading, and refuses any file that lacks it."""
    if not path.is_file() or HEADING.encode() not in path.read_bytes():
        raise UserError(f'{path} is not a page with the heading "{HEADING.strip()}".')
    with writing.output(path, lambda _: True) as draft:
        draft.write_text(document(path.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    try:
        rewrite(Path(sys.argv[1]))
    except UserError as error:
        sys.exit(f"Error: {error}")
