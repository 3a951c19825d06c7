import csv
import io
import json
from collections import Counter
from datetime import datetime, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from reasonscope.errors import UserError
from reasonscope.precompute.tasks import records
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.task import SPLITS
from reasonscope.study.tasks import TaskSpec

HEADER = ["question", "label"]
QUESTIONS = ["NA", "Is {label} {0}?", 'Say "é"; or, not', "Two\nlines", "007", "=1+1?", "None"]
ROWS = [[question, "AB"[n % 2]] for n, question in enumerate(QUESTIONS)]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
TRIAGE = {
    "options": ["A", "B"],
    "gold": "label",
    "strong_prompt": "Think it through. {question}",
    "weak_prompt": "{question}",
}


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(data)
    return data.getvalue()


def parquet(objects):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(objects), data)
    return data.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, name="cases.csv", seed=0, limit=None, **settings):
        if isinstance(content, list):
            name, content = "cases.json", json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        spec = TaskSpec(file=tmp_path / name, **{**TRIAGE, **settings})
        return load_task("triage", spec, seed, limit)

    return load


def by_id(task):
    return sorted(task.items, key=lambda item: int(item.id))


def said(conversation):
    return [(turn["role"], turn["content"]) for turn in conversation]


def test_a_clean_table_gives_each_cell_as_written(load):
    task = load(delimited([HEADER, *ROWS]))
    assert [[item.weak[0]["content"], item.gold] for item in by_id(task)] == ROWS
    assert said(by_id(task)[1].strong) == [("user", "Think it through. Is {label} {0}?")]
    assert task.extracts and list(task.hashes) == ["cases.csv"]
    assert all(item.swapped is None for item in task.items)  # nothing says what A and B are


UNTIDY = [["Triage cases"], [], [" Question", "LABEL ", ""]]
UNTIDY += [
    cells
    for q, label in ROWS
    for cells in ([f" {q} ".replace(" ", "\xa0"), f"{label.lower()} "], ["", ""])
]
SAVED = {
    "semicolons.csv": "\ufeffsep=;\r\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "untidy.CSV": delimited(UNTIDY, quoting=csv.QUOTE_ALL),
    "joined.csv": delimited([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "tabs.tsv": delimited([HEADER, *ROWS], delimiter="\t"),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "list.json": json.dumps({"version": 1, "data": OBJECTS}),
    "book.xlsx": workbook(notes=[["About"]], cases=UNTIDY),
    "arrow.parquet": parquet(OBJECTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_like_a_clean_one(load, name):
    assert load(SAVED[name], name).items == load(delimited([HEADER, *ROWS])).items


NUMBERS = {"options": None, "scorer": "number"}
BAD = [
    ("a.csv", 'question,label\n"Two\nlines",A\n\nWhy?,C\n', {}, "line 5: the answer 'C' is not"),
    ("a.csv", "question,label\nWell, why?,A\n", {}, "line 2: more cells than the header"),
    ("a.csv", 'question,label\n"Why?,A\nHow?,B\n', {}, "line 2: a cell opens with a quotation"),
    ("a.csv", "question,label\nWhy?,\n", {}, "line 2: the 'label' cell is empty"),
    ("a.csv", "question,label\n,A\n", {}, "line 2: the question is empty"),
    ("a.csv", "question,label\nCafé?,A\n".encode("cp1252"), {}, "line 2: the text is not UTF-8"),
    ("a.csv", "Title\nquestion;answer\nWhy?;A\n", {}, "no column 'label' .*'answer'"),
    ("a.csv", "question,label,Label\nWhy?,A,B\n", {}, "two columns called 'label'"),
    ("a.csv", "question,label\n", {}, "has no rows"),
    ("a.csv", "question,label\nWhy?,A\n", {}, "too few different items"),
    ("a.csv", "question,label,n\nWhy?,A,1\nHow?,B,1\n", {"id": "n"}, "line 3: the id '1' repeats"),
    ("a.csv", "question,label,s\nWhy?,A,later\n", {"split": "s"}, "line 2: the split is 'later'"),
    ("a.csv", "question,label\nWhy?,A\n", {"weak_prompt": "{label}"}, "shows the gold"),
    ("a.csv", "question,label\nWhy?,A\n", {"weak_prompt": "{{question}}"}, "names no column"),
    ("a.csv", "question,label\nWhy?,A\n", {"choices": ["x", "y"]}, "shows no choices"),
    ("a.csv", "question;label\nWhy?;1,5\n", NUMBERS, "line 2: '1,5' is not a number"),
    ("a.csv", "question;label\nWhy?;1.200\n", NUMBERS, "line 2: '1.200' may hold a decimal"),
    ("a.csv", "question,label\nWhy?,1\nTotal,1\n", NUMBERS, "line 3: this is a row of totals"),
    ("a.jsonl", '{"question": "Why?", "label": "A"}\n{oops}', {}, "line 2: not valid JSON"),
    ("a.json", "{}\n{}", {}, r"\.jsonl"),
    ("a.json", '[{"question": "Cut \\ud83d"}]', {}, "half a character"),
    ("a.json", "[1]", {}, "item 1: expected an object"),
    ("a.xlsx", "question,label", {}, "not a workbook"),
    ("a.xlsx", workbook(old=[HEADER], new=[HEADER]), {}, "set sheet"),
    ("a.xlsx", workbook(s=[[], HEADER, ["Why?", 1]]), {}, "row 3: the answer '1'"),
    ("a.parquet", "question,label", {}, "not a Parquet file"),
    ("a.xls", "", {}, "save it as one of"),
]


@pytest.mark.parametrize(("name", "content", "settings", "message"), BAD, ids=[b[3] for b in BAD])
def test_a_bad_table_gets_one_line_with_the_row_and_cause(load, name, content, settings, message):
    with pytest.raises(UserError, match=f"^Task triage: .*{message}") as error:
        load(content, name, **settings)
    assert "\n" not in str(error.value)


def test_a_missing_or_oversized_table_is_refused(load, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="There is no file"):
        load_task("t", TaskSpec(file=tmp_path / "absent.csv", **TRIAGE))
    monkeypatch.setattr(records, "MAX_ROWS", 3)
    for name in ("joined.csv", "arrow.parquet"):
        with pytest.raises(UserError, match="3 rows; use a sample"):
            load(SAVED[name], name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"puzzles": "deductive"}, "exactly one of"),
        ({"gold": None}, "give gold"),
        ({"options": None}, "list the options"),
        ({"options": ["a", "A"]}, "two or more different"),
        ({"weak_prompt": None}, "add a weak_prompt"),
        ({"options": None, "gold": None, "pattern": "("}, "not a regular expression"),
    ],
)
def test_contradictory_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        TaskSpec(file="cases.csv", **{**TRIAGE, **settings})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scorer": "number"}, '"number" takes no options'),
        ({"scorer": "choice", "options": None}, "needs options"),
        ({"scorer": "exact", "options": None, "gold": None}, "needs gold"),
        ({"scorer": "pattern", "options": None}, "needs pattern"),
        ({"scorer": "exact", "options": None, "gold": None, "pattern": "a"}, "takes no pattern"),
        ({"direction": "up"}, "direction is for a behaviour"),
        ({"scorer": "os.system"}, 'no scorer "os.system". Choose from: .*choice, exact'),
    ],
)
def test_settings_that_do_not_suit_the_scorer_are_refused_before_reading(settings, message):
    with pytest.raises(UserError, match=f"Task triage: .*{message}"):
        load_task("triage", TaskSpec(file="absent.csv", **{**TRIAGE, **settings}))


def test_a_long_cell_is_read_and_the_csv_limit_is_put_back(tmp_path):
    (path := tmp_path / "long.csv").write_text("question\n" + "a" * 200_000)
    before = csv.field_size_limit()
    assert len(records.read_records(path, ["question"])[0].text("question")) == 200_000 > before
    assert csv.field_size_limit() == before


def numbered(count, **columns):
    return [
        {"question": f"Q{n}", "label": "AAAB"[n % 4], **{k: f(n) for k, f in columns.items()}}
        for n in range(count)
    ]


def prompts(task, split):
    return [item.weak[0]["content"] for item in task.split(split)]


def test_random_splits_keep_label_shares_and_ignore_row_order_and_limits(load):
    rows = sorted(numbered(200), key=lambda row: row["label"])
    task, backwards, few = load(rows), load(rows[::-1]), load(rows, limit=8)
    for split, size in zip(SPLITS, (100, 40, 60), strict=True):
        assert Counter(item.gold for item in task.split(split)) == {"A": size * 0.75, "B": size / 4}
        assert prompts(backwards, split) == prompts(task, split)
        assert few.split(split) == task.split(split)[:8]
    assert prompts(load(rows, seed=1), "test") != prompts(task, "test")
    assert not load(rows, strong_prompt=None).split("train")


def test_groups_and_repeated_questions_stay_in_one_split(load):
    grouped = load(numbered(60, story=lambda n: n // 5), group="story")
    assert len({(item.group, item.split) for item in grouped.items}) == 12
    assert len({item.group for item in grouped.split("train")[:6]}) == 6
    repeated = load(numbered(20) * 3)
    assert len({(item.weak[0]["content"], item.split) for item in repeated.items}) == 20


def test_stated_splits_are_kept_and_cannot_leak(load):
    rows = numbered(30, part=lambda n: "Test" if n < 10 else "train", story=lambda n: n % 10)
    task = load([*rows, {**rows[0], "part": "train"}], split="part")
    assert sorted(prompts(task, "test")) == [f"Q{n}" for n in range(10)]
    assert "Q0" not in prompts(task, "train") + prompts(task, "dev")
    assert "dev is held out of train" in task.split_note and task.split_note.endswith(": 1.")
    with pytest.raises(UserError, match="item 11: its group is also in test"):
        load(rows, split="part", group="story")


LISTED = {"weak_prompt": "{question}\n{choices}", "strong_prompt": None, "options": None}


@pytest.mark.parametrize(
    ("cells", "choices"),
    [
        ({"x": "red", "y": "green", "z": "blue", "w": ""}, ["x", "y", "z", "w"]),
        ({"x": ["red", "green", "blue"]}, "x"),
        ({"x": "['red', 'green', 'blue']"}, "x"),
        ({"x": "red | green | blue"}, "x"),
    ],
)
def test_choices_differ_by_row_and_move_when_swapped(load, cells, choices):
    rows = [{"question": q, "label": gold, **cells} for q, gold in [("Sky?", "Blue"), ("Q", "(a)")]]
    sky, other = by_id(load(rows, choices=choices, **LISTED))
    assert said(sky.weak) == [("user", "Sky?\nA. red\nB. green\nC. blue")]
    assert (sky.gold, other.gold) == ("C", "A")
    assert f"{sky.swapped.gold}. blue" in sky.swapped.weak[0]["content"] and sky.swapped.gold != "C"
    assert (
        dict(zip(sky.swapped.options, sky.swapped.texts, strict=True))[sky.swapped.gold] == "blue"
    )


@pytest.mark.parametrize(("second", "golds"), [("O", ["B", "A"]), ("B", ["A", "B"])])
def test_an_answer_that_is_a_label_and_a_text_is_read_as_its_column_is(load, second, golds):
    rows = [
        {"question": q, "label": g, "x": "O | A"} for q, g in [("Hers?", "A"), ("His?", second)]
    ]
    assert [item.gold for item in by_id(load(rows, choices="x", **LISTED))] == golds


def test_word_options_from_a_column_and_literal_braces(load):
    rows = [{"pets": pets, "label": "cat"} for pets in (["cat", "dog"], ["eel", "cat", "hen"])]
    prompt = 'Pick {pets}, as {"pet": 1} or \\boxed{{pet}}'
    _, item = by_id(load(rows, options="pets", weak_prompt=prompt, strong_prompt=None))
    assert item.weak[0]["content"] == 'Pick eel, cat or hen, as {"pet": 1} or \\boxed{pet}'
    listed = {(2, 0, 1): "cat, hen or eel", (1, 2, 0): "hen, eel or cat"}[item.swapped.places]
    assert listed in item.swapped.weak[0]["content"] and item.swapped.gold == "cat"


def test_numbers_are_read_however_they_are_written(load):
    golds = {"1,200": "1200", "$18.00": "18", "-3": "-3", 0.1 + 0.2: "0.3", 1e-7: "0.0000001"}
    task = load([{"question": str(gold), "label": gold} for gold in golds], **NUMBERS)
    assert [item.gold for item in by_id(task)] == list(golds.values())


def test_conversations_system_prompts_and_prompt_files(load, tmp_path):
    turns = [("user", "2+2?"), ("assistant", "4"), ("user", "Sure?")]
    chat = [{"role": role, "content": content} for role, content in turns]
    (tmp_path / "strong.txt").write_text("\ufeffStand firm.\r\n")
    task = load(
        numbered(4, chat=lambda n: json.dumps(chat)),
        messages="chat",
        system="Case {QUESTION}",
        weak_prompt=None,
        strong_prompt=None,
        strong_prompt_file=tmp_path / "strong.txt",
    )
    assert said(by_id(task)[0].weak) == [("system", "Case Q0"), *turns]
    assert said(by_id(task)[0].strong)[-1] == ("user", "Sure?\n\nStand firm.")
    assert set(task.hashes) == {"cases.json", "strong.txt"}


def test_prompt_files_of_one_name_are_both_hashed(load, tmp_path):
    settings = {}
    for prompt in ("weak_prompt", "strong_prompt"):
        (tmp_path / prompt).mkdir()
        (path := tmp_path / prompt / "triage.txt").write_text(prompt + " {question}")
        settings |= {prompt: None, f"{prompt}_file": path}
    assert len(set(load(numbered(4), **settings).hashes.values())) == 3


def test_behaviour_tasks_score_a_target_or_a_pattern(load):
    fixed, by_row = (load(numbered(4), gold=None, target=target) for target in ("b", "label"))
    assert fixed.behaviour and {item.gold for item in fixed.items} == {"B"}
    assert [item.gold for item in by_id(by_row)] == list("AAAB")
    listed = load_task("mood", TaskSpec(prompts=["Hi", "How are you?"], pattern="sad"))
    assert listed.behaviour and not listed.extracts
    assert [listed.scorer.grade(text, listed.items[0]).score for text in ("Sad.", "Glad.")] == [
        1,
        0,
    ]


EXACT = {"options": None, "scorer": "exact"}
ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
AFTERNOON = datetime(2024, 3, 5, 14, 30)
# The texts are those of LibreOffice's CSV, without its padding.
FORMATTED = [
    (0.25, "0%", "25%"),
    (0.125, "0%", "13%"),
    (2.675, "0.00", "2.68"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, ACCOUNTING, "$(1,234.50)"),
    (1234.5, r"#,##0.00\ [$€-1]", "1,234.50 €"),
    (42, "00000", "00042"),
    (2.5, '0.0 "kg"', "2.5 kg"),
    (2.5, "# ?/?", "2 1/2"),
    (1234.5, "0.00E+00", "1.23E+03"),
    (AFTERNOON, "d mmmm yyyy", "5 March 2024"),
    (AFTERNOON, "dd/mm/yy h:mm AM/PM", "05/03/24 2:30 PM"),
    (timedelta(hours=36), "[h]:mm", "36:00"),
    (True, "General", "TRUE"),
]


def formatted(cells):
    """A workbook whose questions and labels are each of `cells`, as a value and its format."""
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.active.append([*HEADER, "unused"])
    for value, number_format, *_ in cells:
        book.active.append([value, value, "=1+1"])
        for cell in book.active[book.active.max_row][:2]:
            cell.number_format = number_format
    book.save(data)
    return data.getvalue()


def test_a_workbook_reads_as_the_same_sheets_csv(load):
    saved = delimited([HEADER, *([text, text] for *_, text in FORMATTED)])
    assert load(formatted(FORMATTED), "a.xlsx", **EXACT).items == load(saved, **EXACT).items


def test_a_formatted_number_is_the_answer_that_the_sheet_shows(load):
    cells = [(0.25, "0%"), (1 / 3, "0.00"), (-5, ACCOUNTING), (0, ACCOUNTING), (-0.05, "0%;(0%)")]
    task = load(formatted(cells), "a.xlsx", **NUMBERS)
    assert [item.gold for item in by_id(task)] == ["25", "0.33", "-5", "0", "-5"]


def test_single_precision_numbers_keep_their_few_digits(load):
    numbers, data = pa.array([0.1, 0.2, 2.7], pa.float32()), io.BytesIO()
    pq.write_table(pa.table({"question": numbers, "label": numbers}), data)
    task = load(data.getvalue(), "a.parquet", **NUMBERS)
    assert [item.gold for item in by_id(task)] == ["0.1", "0.2", "2.7"]


@pytest.mark.parametrize(
    ("gold", "settings", "answers"),
    [
        (["NYC", "New York", "NYC"], EXACT, ("NYC", "New York")),
        ('["NYC", "New York"]', EXACT, ("NYC", "New York")),
        ("['NYC', 'New York']", EXACT, ("NYC", "New York")),
        ("[1, 2, 3]", EXACT, ("[1, 2, 3]",)),
        ("P(A | B)", EXACT, ("P(A | B)",)),
        ('["ls | wc"]', EXACT, ("ls | wc",)),
        ([2, "-2.0"], NUMBERS, ("2", "-2")),
        ("2 | -2", NUMBERS, ("2", "-2")),
    ],
)
def test_any_of_the_listed_answers_is_right(load, gold, settings, answers):
    task = load([{"question": f"Q{n}", "label": gold} for n in range(3)], **settings)
    item = task.items[0]
    assert (item.gold, *item.aliases) == answers
    replies = [f"Answer: {answer}" for answer in (*answers, "7")]
    assert [task.scorer.grade(reply, item).score for reply in replies] == [1] * len(answers) + [0]


PASSAGE = {"weak_prompt": "{passage} {question}"}


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        ({"question": ...}, PASSAGE, "the key 'question' is missing"),
        ({"passage": ...}, {"strong_prompt": "{passage}"}, "the key 'passage' is missing"),
        ({"question": None}, PASSAGE, "the 'question' cell is empty"),
        ({"label": "#N/A"}, EXACT, "the 'label' cell holds the spreadsheet error #N/A"),
        ({"passage": "#WERT!"}, PASSAGE, "the 'passage' cell holds the spreadsheet error"),
        ({"question": {"stem": "Why?"}}, {}, "the 'question' cell holds nested"),
        ({"question": [[1, 2], [3, 4]]}, {}, "the 'question' cell holds nested"),
        ({"label": {"text": "x"}}, EXACT, "the 'label' cell holds nested"),
        ({"x": '[{"text": "a"}, {"text": "b"}]'}, {**LISTED, "choices": "x"}, "the 'x' cell holds"),
        ({"question": "word " * 2**20}, {}, "the 'question' cell has 5,242,879 characters"),
        ({"label": "[]"}, EXACT, "the 'label' cell lists no answer"),
        ({"label": "NYC | New York"}, EXACT, ".* may be one answer or several"),
        ({"label": ["A", "B"]}, {}, "several options are given as right"),
        ({"chat": [{"role": "user", "content": " "}]}, {"messages": "chat"}, "a user message"),
    ],
)
def test_a_cell_that_cannot_be_asked_or_scored_is_refused_by_row(load, cells, settings, message):
    good = {"question": "Why?", "label": "A", "passage": "So.", "x": "a | b", "unused": {"a": 1}}
    good["chat"] = [{"role": "user", "content": "Hello"}]
    bad = {key: value for key, value in (good | cells).items() if value is not ...}
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {message}"):
        load(f"{json.dumps(good)}\n{json.dumps(bad)}", "a.jsonl", **settings)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (("=A1", "General"), "is a formula with no saved result"),
        (("#DIV/0!", "General"), "holds the spreadsheet error"),
        ((5, "[>100]0;0.0"), "has the format"),
        ((AFTERNOON, "[$-407]mmmm yyyy"), "has the format"),
    ],
)
def test_a_workbook_cell_whose_text_is_unknown_is_refused_by_row(load, cell, message):
    with pytest.raises(UserError, match=f"row 2: the 'label' cell {message}"):
        load(formatted([cell]), "a.xlsx", **EXACT)


@pytest.mark.parametrize("name", SAVED)
def test_a_git_lfs_pointer_is_named(load, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    with pytest.raises(UserError, match="is a Git LFS pointer"):
        load(pointer, name)


@pytest.mark.parametrize(
    ("again", "repeats"),
    [
        ("ISN'T 2 + 3 ODD?\n(A) YES\n(B) NO", True),
        ("Isn\u2019t  2+3\u200b odd ?\n (A) Yes\n (B) No", True),
        ("Isn't 2 + 3 odd?\n(A) No\n(B) Yes", True),
        ("Isn't 2 - 3 odd?\n(A) Yes\n(B) No", False),
    ],
)
def test_a_test_question_in_another_spelling_is_left_out_of_train(load, again, repeats):
    asked = {"question": "Isn't 2 + 3 odd?\n(A) Yes\n(B) No", "label": "A", "part": "test"}
    rows = [asked, {**asked, "question": again, "part": "train"}]
    rows += numbered(9, part=lambda n: "train")
    ids = {item.id for item in load(rows, split="part").items}
    assert "1" in ids and ("2" not in ids) == repeats
    first, second, *_ = by_id(load(rows))
    assert (first.group == second.group) == repeats


@pytest.mark.parametrize("pair", [("Is 2³ odd?", "Is 23 odd?"), ("Sort 1 23.", "Sort 12 3.")])
def test_questions_about_other_numbers_are_no_repeats(load, pair):
    rows = [{"question": question, "label": "A"} for question in pair]
    first, second, *_ = by_id(load(rows + numbered(9)))
    assert first.group != second.group
