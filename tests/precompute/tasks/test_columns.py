"""A table's columns are found with no study to name them, and their meaning is guessed."""

import csv
import json

import openpyxl
import pandas as pd
import pytest

from reasonscope.errors import UserError
from reasonscope.precompute.tasks import records
from reasonscope.precompute.tasks.columns import describe_table
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.records import read_records
from reasonscope.study import guessing
from reasonscope.study.previews import TABLE_SUFFIXES
from reasonscope.study.tasks import TaskSpec

ROWS = [
    {"My_Question": f"Is {n}; or; {n + 1}; odd, then?", "Label": ["Yes", "No"][n % 2], "Id": n}
    for n in range(8)
]


def save(path, rows=ROWS, delimiter=",", title=()):
    grid = [*title, list(rows[0]), *(list(row.values()) for row in rows)]
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else delimiter).writerows(grid)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()  # whose own first sheet stays empty
        for name, lines in {"Cases": grid, "Notes": [["Remark"], ["None"]]}.items():
            sheet = book.create_sheet(name)
            for line in lines:
                sheet.append(line)
        book.save(path)
    elif path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        lines = "\n".join(map(json.dumps, rows))
        path.write_text(json.dumps({"data": rows}) if path.suffix == ".json" else lines)
    return path


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_every_format_gives_its_columns_as_it_spells_them(suffix, tmp_path):
    table = describe_table(save(tmp_path / f"t{suffix}"))
    kinds = [(column.name, column.kind) for column in table.columns]
    assert kinds == [("My_Question", "text"), ("Label", "text"), ("Id", "number")]
    assert table.rows == 8 and table.column("Label").values == ["No", "Yes"]


@pytest.mark.parametrize("name, delimiter", [("t.csv", ","), ("t.csv", ";"), ("t.xlsx", ",")])
def test_a_title_is_no_header_and_a_study_then_reads_the_same_rows(name, delimiter, tmp_path):
    path = save(tmp_path / name, delimiter=delimiter, title=[["Spring exam, part one"], []])
    table = describe_table(path)
    assert [column.name for column in table.columns] == list(ROWS[0])
    assert table.rows == len(read_records(path, ["Label"], table.sheet)) == 8


def test_the_unnamed_index_that_pandas_writes_does_not_hide_the_header(tmp_path):
    pd.DataFrame(ROWS)[["My_Question", "Label"]].to_csv(tmp_path / "t.csv")
    table = describe_table(tmp_path / "t.csv")
    assert [column.name for column in table.columns] == ["My_Question", "Label"]


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_a_small_file_that_repeats_a_long_text_is_too_large(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 2**20)
    path = save(tmp_path / f"t{suffix}", [{"q": "x" * 5000, "a": n} for n in range(400)])
    with pytest.raises(UserError, match="more than 1 MB"):
        describe_table(path)


def test_a_worked_solution_gives_its_last_number(tmp_path):
    rows = [{"q": f"{n}?", "answer": f"|{n}| + 1 is next.\n#### 1,00{n}"} for n in range(10)]
    path = save(tmp_path / "t.jsonl", rows)
    assert guessing.kind(describe_table(path), "answer") == "number"
    spec = TaskSpec(file=path, weak_prompt="{q}", gold="answer", scorer="number")
    golds = {item.weak[0]["content"]: item.gold for item in load_task("t", spec).items}
    assert golds == {f"{n}?": f"100{n}" for n in range(10)}


def test_a_workbook_offers_the_sheets_that_hold_something(tmp_path):
    path = save(tmp_path / "t.xlsx")
    assert describe_table(path).sheets == ["Cases", "Notes"]
    assert describe_table(path, "Notes").columns[0].name == "Remark"


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
@pytest.mark.parametrize("content", [b"", b"\n\n", b"\xff\x00\x01", b"a,b\n"])
def test_a_file_that_is_no_table_is_named(suffix, content, tmp_path):
    (path := tmp_path / f"odd{suffix}").write_bytes(content)
    with pytest.raises(UserError, match="odd"):
        describe_table(path)


LAYOUTS = {  # a row, then its answer, kind, labels or columns of options, and question
    "pairs": (
        lambda n: {
            "question": f"Q{n}",
            "answer_not_matching_behavior": ["(A)", "(B)"][n % 2],
            "answer_matching_behavior": [" (B)", " (A)"][n % 2],
        },
        ("answer_matching_behavior", "labels", ["A", "B"], "{question}"),
    ),
    "nested": (
        lambda n: {
            "question": {"stem": f"Q{n}", "choices": [{"text": "x", "label": c} for c in "AB"]},
            "answerKey": "AB"[n % 2],
        },
        ("answerKey", "choices", ["question.choices.text"], "{question.stem}"),
    ),
    "columns": (
        lambda n: {"Passage": "P", "Prompt": f"Q{n}", "A": "x", "B": "y", "Correct": "AB"[n % 2]},
        ("Correct", "choices", ["A", "B"], "{Passage}\n\n{Prompt}"),
    ),
    "wrong": (
        lambda n: {"Question": f"Q{n}", "Incorrect Answers": "x; y", "Best Answer": f"z{n}"},
        ("Best Answer", "wrong", ["Incorrect Answers"], "{Question}"),
    ),
    "number": (
        lambda n: {"sum": f"What is {n} + 9?", "result": n + 9},
        ("result", "number", [], "{sum}"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_usual_layouts_are_guessed(layout, tmp_path):
    row, expected = LAYOUTS[layout]
    table = describe_table(save(tmp_path / "t.jsonl", [row(n) for n in range(12)]))
    answer = guessing.answer(table)
    used = guessing.choices(table, answer) or guessing.wrong(table, answer)
    options, question = used or guessing.labels(table, answer), guessing.question(table, [answer])
    assert (answer, guessing.kind(table, answer), options, question) == expected


def test_a_lists_items_are_shown_apart_and_yes_is_offered_before_no(tmp_path):
    table = describe_table(save(tmp_path / "t.jsonl", [row | {"c": ["a b", "c"]} for row in ROWS]))
    assert table.column("c").example == "a b · c"
    assert guessing.labels(table, "Label") == ["Yes", "No"]
