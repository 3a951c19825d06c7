"""Read a table as people save it: any delimiter, a title above the header, untidy names."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from reasonscope.errors import UserError, refuse_lfs_pointer
from reasonscope.precompute.tasks.cell_formats import shown
from reasonscope.study.previews import TABLE_SUFFIXES

MAX_BYTES = 256 * 2**20  # on disk, and again once unpacked
MAX_ROWS = 500_000
MAX_CELL = 1_000_000  # characters
HEADER_WITHIN = 30  # rows
_PARQUET_ROWS = 256  # that are unpacked at a time

# What a failed formula leaves, in the commonest languages; and a number in too narrow a column.
_FORMULA_ERROR = re.compile(
    r"#(?:N/[ABD]|NV|Н/Д|#{4,})|Err:\d{3}"
    r"|#[¡¿]?(?:VALUE|REF|DIV/0|NAME|NUM|NULL|SPILL|CALC|ERROR|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN"
    r"|WERT|BEZUG|ZAHL|VALEUR|NOM|NOMBRE|VALORE?|NOME|RIF|WAARDE|NAAM|ЗНАЧ|ССЫЛКА|ИМЯ|ДЕЛ/0)[!?]"
)

Grid = Iterable[tuple[int, Sequence[Any]]]  # each row's cells, with its number in the file
Header = tuple[tuple[int, int], int, Sequence[Any]]


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A workbook's cell whose text we cannot know. It matters only if the task uses it."""

    problem: str


@dataclass(frozen=True, slots=True)
class Record:
    """One row. `cells` is keyed by `column_key`."""

    where: str  # for messages: "cases.csv, line 7"
    cells: dict[str, Any]
    semicolons: bool = False  # such files often write 1,200 for 1.2
    split: str = ""  # that of its file, if each split has its own
    headings: Sequence[Any] = ()  # its columns' names, as the file spells them

    def text(self, column: str) -> str:
        """Return this row's cell in `column` as text, which is empty if there is none."""
        return cell_text(self.cells.get(column_key(column)))

    def check(self, column: str, objects: bool = False) -> None:
        """Refuse a cell that is no text, number, date or list of these (or else of `objects`)."""
        value = self.cells.get(column_key(column))
        parts = value if isinstance(value, list) else [value]
        if isinstance(value, Unreadable):
            problem = value.problem
        elif not objects and any(isinstance(part, dict | list | tuple | bytes) for part in parts):
            key = next((key for part in parts if isinstance(part, dict) for key in part), None)
            fix = f"name a part of it, as in {column}.{key}" if key else "give its text a column"
            problem = f"holds nested or binary data; {fix}"
        elif len(text := cell_text(value)) > MAX_CELL:
            problem = f"has {len(text):,} characters; shorten it to at most {MAX_CELL:,}"
        elif _FORMULA_ERROR.fullmatch(text):
            problem = f"holds the spreadsheet error {text[:20]}; correct it or delete the row"
        else:
            return
        raise self.error(f"the {column!r} cell {problem}")

    def error(self, problem: str) -> UserError:
        """Return an error that says where this row is and what is wrong with it."""
        return UserError(f"{self.where}: {problem}")


def column_key(name: str) -> str:
    """Return a column's name in the form that ignores case, spacing and underscores."""
    return " ".join(name.replace("_", " ").split()).casefold()


def cell_text(value: Any) -> str:
    """A cell as a spreadsheet shows it. "NA" and "None" are words like any other."""
    if isinstance(value, str):
        # Invisible differences would change a prompt's tokens.
        return normalize("NFC", value).replace("\r\n", "\n").replace("\xa0", " ").strip()
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, list):
        return "\n".join(map(cell_text, value))
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, or raise a UserError that names the fault."""
    _check_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f'{path.name}, line {line}: the text is not UTF-8; save it as UTF-8 ("CSV UTF-8")'
        ) from None


def read_records(
    path: Path,
    columns: Collection[str],
    sheet: str | None = None,
    separator: str | None = None,
    also: Collection[str] = (),
) -> list[Record]:
    """Return the rows that are not blank, from under the first row that names all of `columns`.

    A dotted path among `columns`, or among the optional `also`, becomes a cell of its own. A path
    can pick an item from a text only if a `separator` makes that text a list.
    """
    readers = {
        ".csv": _delimited,
        ".tsv": _delimited,
        ".jsonl": _json_lines,
        ".json": _json,
        ".parquet": _parquet,
        ".xlsx": lambda path, wanted: _workbook(path, wanted, sheet),
    }
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(f"Cannot read {path.name}; save it as one of {', '.join(TABLE_SUFFIXES)}")
    _check_file(path)
    wanted = {column_key(column) for column in columns}
    usual_limit = csv.field_size_limit(MAX_BYTES)  # a setting of the whole process
    try:
        records = list(islice(readers[path.suffix.lower()](path, wanted), MAX_ROWS + 1))
    finally:
        csv.field_size_limit(usual_limit)
    check_size(path.name, rows=len(records))
    if not records:
        raise UserError(f"{path.name} has no rows; add one for each item")
    found = {key: None for record in records for key in record.cells}
    named = wanted.union(map(column_key, also))
    if paths := {name: root for name in named - found.keys() if (root := _root(name, found))}:
        found |= dict.fromkeys(key for root in paths.values() for key in _parts(root, records[0]))
        for record in records:
            found |= _follow_paths(record, paths, named, separator)
    check_columns(path.name, wanted, found)
    return records


def split_list(text: str, separator: str) -> list[str]:
    """Return the items of a list with this separator. One at its end adds no item."""
    return text.strip().removesuffix(separator).split(separator)


def _root(name: str, columns: Collection[str]) -> str | None:
    """The column that `name` is, or else the one in which it begins as a dotted path."""
    while name and name not in columns:
        name = name.rpartition(".")[0]
    return name or None


def _roots(wanted: set[str], columns: Collection[str]) -> set[str]:
    return {_root(name, columns) or name for name in wanted}


def _parts(root: str, record: Record) -> list[str]:
    """The paths one step into a cell, which a message offers for a mistyped one."""
    cell = record.cells.get(root)
    return [f"{root}.{key}" for key in _keys(cell)] if isinstance(cell, dict) else []


def _follow_paths(
    record: Record, roots: dict[str, str], named: set[str], separator: str | None
) -> dict[str, None]:
    """Give the record a cell for each path that leads somewhere, and return those paths."""
    cells = {}
    for path, root in roots.items():
        with suppress(LookupError):
            steps = path.removeprefix(f"{root}.").split(".")
            cells[path] = _follow(record.cells[root], steps, separator)
    # ARC's object called "choices" would otherwise stand in for the list that {choices} shows.
    for root in set(roots.values()) - named:
        record.cells.pop(root, None)
    record.cells.update(cells)
    return dict.fromkeys(cells)


def _follow(value: Any, steps: list[str], separator: str | None) -> Any:
    """What a path leads to. In a list, a number picks an item and a key is taken from each item."""
    if not steps or value is None or isinstance(value, Unreadable):
        return value
    step, *rest = steps
    if isinstance(value, dict):
        inner = dict(zip(_keys(value), value.values(), strict=True))[column_key(step)]
        return _follow(inner, rest, separator)
    if isinstance(value, str) and separator and step.isdecimal():
        value = split_list(value, separator)
    if not isinstance(value, list):
        raise KeyError(step)
    if step.isdecimal():
        return _follow(value[int(step)], rest, separator)
    return [_follow(item, steps, separator) for item in value]


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no file {path}; paths are relative to the study file")
    check_size(path.name, size=path.stat().st_size)
    try:
        refuse_lfs_pointer(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None


def check_size(source: str, size: int = 0, rows: int = 0) -> None:
    """Raise a UserError if `source` has too many bytes or rows."""
    if size > MAX_BYTES or rows > MAX_ROWS:
        limit = f"{MAX_BYTES >> 20} MB or {MAX_ROWS:,} rows"
        raise UserError(f"{source} holds more than {limit}; use a sample of it")


def check_columns(source: str, wanted: set[str], found: Collection[str]) -> None:
    """Raise a UserError if a `wanted` column is not among those `found` in `source`."""
    if missing := sorted(wanted.difference(found)):
        names = ", ".join(repr(name[:40]) for name in islice(filter(None, found), 20)) or "none"
        raise UserError(
            f"{source} has no column {missing[0]!r} (it has {names}); "
            "correct the name in the study, or write {{...}} for braces in a prompt"
        )


def _keys(cells: Iterable[Any]) -> list[str]:
    return [column_key(cell_text(cell)) for cell in cells]


def _header(grid: Grid, wanted: set[str]) -> Header:
    """The row most like a header: how well it fits, its number and its cells."""
    if not wanted:
        return _unnamed_header(list(islice(grid, HEADER_WITHIN)))
    best: Header = ((0, 0), 0, [])
    for number, cells in islice(grid, HEADER_WITHIN):
        names = _keys(cells)
        named = sum(_root(name, names) is not None for name in wanted)
        fit = (named, sum(map(bool, names)))
        if named > best[0][0] or not best[0][1]:
            best = (fit, number, cells)
    return best


def _unnamed_header(rows: list[tuple[int, Sequence[Any]]]) -> Header:
    """With no name to look for, it is the first row that is nearly as full as most rows are.

    It fits as well as there are rows of its width, which a wrong delimiter makes ragged.
    """
    filled = [(sum(map(bool, _keys(cells))), number, cells) for number, cells in rows]
    usual = Counter(count for count, *_ in filled if count).most_common(1)
    for count, number, cells in filled:
        # pandas and R leave the name of their first column, the index, blank.
        indexed = count == len(cells) - 1 > 1 and not cell_text(cells[0])
        if usual and count + indexed >= max(min(2, usual[0][0]), 0.7 * usual[0][0]):
            alike = sum(len(other) == len(cells) > 1 for _, other in rows)
            return (alike, count), number, cells
    return (0, 0), 0, []


def _under_header(
    path: Path, grid: Grid, found: Header, wanted: set[str], delimiter: str = ""
) -> Iterator[Record]:
    _, header, headings = found
    names = _keys(headings)
    wanted = _roots(wanted, names)
    check_columns(path.name, wanted, names)
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise UserError(f"{path.name} has two columns called {twice[0]!r}; rename one")
    width = max((index for index, name in enumerate(names) if name), default=-1) + 1
    for number, cells in grid:
        if number <= header or not any(map(cell_text, cells)):
            continue
        if all(_keys([cell]) == [name] for cell, name in zip(cells, names, strict=False)):
            continue  # the header again, where two files were joined
        where = f"{path.name}, {'line' if delimiter else 'row'} {number}"
        record = Record(where, dict.fromkeys(names[:width]), delimiter == ";", headings=headings)
        record.cells.update(zip(names[:width], cells, strict=False))
        if delimiter and any(map(cell_text, cells[width:])):
            raise record.error(f"more cells than the header; quote any that hold {delimiter!r}")
        yield record


def _delimited(path: Path, wanted: set[str]) -> Iterator[Record]:
    text = read_text(path)
    if "\0" in text:
        raise UserError(f'{path.name} is not UTF-8 text; save it as UTF-8 ("CSV UTF-8")')

    def grid(delimiter: str, strict: bool = False) -> Grid:
        lines = io.StringIO(text if strict else text[: 2**20])
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error:
            raise UserError(
                f"{path.name}, line {line}: a cell opens with a quotation mark but does not end "
                'with one; put the whole cell in quotes and double the marks inside ("")'
            ) from None

    # The right delimiter is the one that reveals the study's columns.
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    headers = {delimiter: _header(grid(delimiter), wanted) for delimiter in delimiters}
    delimiter = max(headers, key=lambda delimiter: headers[delimiter][0])
    return _under_header(path, grid(delimiter, strict=True), headers[delimiter], wanted, delimiter)


def sheet_names(path: Path) -> list[str]:
    """Return the names of a workbook's sheets that hold anything. Other tables have none."""
    if path.suffix.lower() != ".xlsx":
        return []
    _check_file(path)
    with _opened(path) as (book, written):
        grids = {page.title: _sheet(page, written[page.title]) for page in book.worksheets}
        return [title for title, grid in grids.items() if _header(grid, set())[2]]


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """A workbook, read twice: for the formulas' saved results, and for which cells have one."""
    import openpyxl

    try:
        with ZipFile(path) as archive:
            check_size(path.name, size=sum(entry.file_size for entry in archive.infolist()))
        content = io.BytesIO(path.read_bytes())
        book, written = (
            openpyxl.load_workbook(content, read_only=True, data_only=results)
            for results in (True, False)
        )
        yield book, written
    except (BadZipFile, KeyError, OSError, ParseError, ValueError):
        raise UserError(f"{path.name} is damaged or not a workbook; save it again") from None


def _workbook(path: Path, wanted: set[str], sheet: str | None) -> Iterator[Record]:
    with _opened(path) as (book, written):
        titles = [page.title for page in book.worksheets if sheet in (None, page.title)]
        if not titles:
            raise UserError(f"{path.name} has no sheet {sheet!r}; choose from {book.sheetnames}")
        headers = {name: _header(_sheet(book[name], written[name]), wanted) for name in titles}
        if len(fitting := [name for name in titles if headers[name][0][0] == len(wanted)]) > 1:
            raise UserError(f"Several sheets of {path.name} fit: {fitting}; set sheet to one")
        title = max(headers, key=lambda name: headers[name][0])
        size, grid = 0, _sheet(book[title], written[title])
        for record in _under_header(path, grid, headers[title], wanted):
            # A text that recurs is stored once, so the archive's sizes do not bound the cells'.
            size += sum(len(cell) for cell in record.cells.values() if isinstance(cell, str))
            check_size(path.name, size)
            yield record


def _sheet(results: Any, written: Any) -> Grid:
    for page in (results, written):
        page.reset_dimensions()  # some programs record too small a range
    for number, rows in enumerate(zip(results.rows, written.rows, strict=True), 1):
        yield number, list(map(_sheet_cell, *rows))


def _sheet_cell(cell: Any, written: Any) -> Any:
    """A number or date as text in the cell's format: 25%, not 0.25."""
    value = cell.value
    if value is None and written.data_type == "f" and cell.data_type == "n":
        return Unreadable("is a formula with no saved result; open the workbook and save it")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float | date | time | timedelta):
        return value
    try:
        return value if cell.number_format == "General" else shown(value, cell.number_format)
    except (ValueError, ArithmeticError):
        return Unreadable(
            f"has the format {cell.number_format[:40]!r}, which cannot be read; "
            "choose a simpler one, or save the sheet as CSV"
        )


def _parse_json(path: Path, text: str, line: int = 1) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except json.JSONDecodeError as error:
        hint = "; name a file with an object on each line .jsonl" * (error.msg == "Extra data")
        where = f"{path.name}, line {line + error.lineno - 1}"
        raise UserError(f"{where}: not valid JSON ({error.msg}){hint}") from None
    except UnicodeEncodeError as error:
        near = ascii(error.object[max(0, error.start - 30) : error.end])
        raise UserError(f"{path.name}: {near} ends in half a character; delete it") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path.name}: a value is nested too deeply or is too long") from None


def _objects(rows: Iterable[tuple[str, Any]], wanted: set[str]) -> Iterator[Record]:
    for where, row in rows:
        if not isinstance(row, dict):
            raise UserError(f'{where}: expected an object, such as {{"question": "..."}}')
        names = _keys(row)
        if twice := [name for name in _roots(wanted, names) if names.count(name) > 1]:
            raise UserError(f"{where}: two keys are called {twice[0]!r}; rename one")
        if any(map(cell_text, row.values())):
            yield Record(where, dict(zip(names, row.values(), strict=True)), headings=tuple(row))


def _json_lines(path: Path, wanted: set[str]) -> Iterator[Record]:
    lines = ((n, line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip())
    rows = ((f"{path.name}, line {n}", _parse_json(path, line, n)) for n, line in lines)
    return _objects(rows, wanted)


def _json(path: Path, wanted: set[str]) -> Iterator[Record]:
    rows = _parse_json(path, read_text(path))
    if isinstance(rows, dict):  # {"data": [...]}
        lists = [value for value in rows.values() if isinstance(value, list)]
        rows = lists[0] if len(lists) == 1 else None
    if not isinstance(rows, list):
        raise UserError(f"{path.name} should hold one list of objects, one for each item")
    return _objects(((f"{path.name}, item {n}", row) for n, row in enumerate(rows, 1)), wanted)


def _parquet(path: Path, wanted: set[str]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            meta = file.metadata
            size = sum(meta.row_group(n).total_byte_size for n in range(meta.num_row_groups))
            check_size(path.name, size, meta.num_rows)
            batches, size = [], 0
            for batch in file.iter_batches(_PARQUET_ROWS):  # a text that recurs is stored once
                check_size(path.name, size := size + batch.nbytes)
                batches.append(batch)
            table = pa.Table.from_batches(batches, file.schema_arrow)
        for n, column in enumerate(table.columns):
            if column.type == pa.float32():  # or 0.1 would read as 0.100000001490116
                doubles = column.cast(pa.string()).cast(pa.float64())
                table = table.set_column(n, table.column_names[n], doubles)
        rows = table.to_pylist()
    except (pa.ArrowException, OSError):
        raise UserError(f"{path.name} is damaged or not a Parquet file; save it again") from None
    return _objects(((f"{path.name}, row {n}", row) for n, row in enumerate(rows, 1)), wanted)
