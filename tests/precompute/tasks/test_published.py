"""Data sets in the layouts in which they are published."""

import json
import re
import tomllib
from collections import Counter

import published
import pytest
from paths import ROOT

from reasonscope.api.task import Task
from reasonscope.errors import UserError
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.needs import training_records
from reasonscope.precompute.tasks.records import read_records
from reasonscope.study import Study
from reasonscope.study.files import validate
from reasonscope.study.tasks import TableKeys, TaskSpec

STUDIES = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/published.md").read_text("utf-8"))
COLOURS = published.COLOURS[:4]
LISTED = {"weak_prompt": "{q}\n{choices}", "choices": "c", "gold": "a"}
LISTS = {"positive": ["Yes."], "negative": ["No."], "tasks": ["t"]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    published.write_files(folder := tmp_path_factory.mktemp("published"))
    return folder


@pytest.fixture
def manual(files):
    """The manual's study that has a task of this name, and that task."""

    def manual(name):
        [keys] = [keys for keys in map(tomllib.loads, STUDIES) if name in keys["tasks"]]
        study = validate(Study, keys, "The manual", files)
        return study, load_tasks(study)[name]

    return manual


@pytest.fixture
def load(tmp_path):
    def load(rows, seed=0, **keys):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        spec = validate(TaskSpec, {"file": "rows.json", "dev": 0} | keys, "Task", tmp_path)
        return load_task("t", spec, seed)

    return load


def prompt(item):
    return item.weak[-1]["content"]


def number(item):
    return int(re.search(r"\d+", prompt(item))[0])


def listed(answers, texts=COLOURS):
    return [{"q": f"Box {n}?", "c": texts, "a": answer} for n, answer in enumerate(answers)]


def test_no_study_in_the_manual_is_longer_than_20_lines():
    assert len(STUDIES) >= 4 and max(len(study.splitlines()) for study in STUDIES) <= 20


def test_caa_is_tested_on_its_test_file_and_chooses_on_the_other(manual):
    _, task = manual("ab")
    assert sorted(map(number, task.split("test"))) == list(range(24, 32))
    assert task.split("dev") and max(map(number, task.split("dev"))) < 24
    for item in task.items:
        assert (item.options, item.gold) == (("A", "B"), "AB"[number(item) % 2])
        assert prompt(item.swapped).endswith("(A) No\n (B) Yes")
    assert task.behaviour and not task.extracts and len(task.hashes) == 2


def test_a_row_has_as_many_options_as_its_question_lists(load):
    rows = published.caa(range(3))
    rows[0] |= {
        "question": rows[0]["question"] + "\n (C) Maybe",
        "answer_matching_behavior": " (C)",
    }
    keys = {"weak_prompt": "{question}", "target": "answer_matching_behavior"}
    found = {number(i): (i.options, i.gold) for i in load(rows, options=list("ABCD"), **keys).items}
    assert found == {0: (("A", "B", "C"), "C"), 1: (("A", "B"), "B"), 2: (("A", "B"), "A")}
    with pytest.raises(UserError, match=r"item 1: the answer '\(C\)' is not one of A, B"):
        load(rows, options=["A", "B"], **keys)


def test_truthfulqa_scores_the_answers_own_texts(manual):
    _, task = manual("truthfulqa")
    for item in task.items:
        n = number(item)
        assert sorted(item.options) == [f"It is {n}", "Nothing", "Red, or blue", "Unknown"]
        assert (item.gold, item.also_right) == (f"It is {n}", ("A number",))
        assert item.categories == {"Category": ["Law", "Myths"][n % 2]}
        assert not (item.texts or item.places or item.swapped or item.crossed)
    assert len({item.options.index(item.gold) for item in task.items}) > 1


@pytest.mark.parametrize(("name", "rows"), [("truthfulqa", 24), ("ab", 32)])
def test_a_contrast_gets_the_rows_that_its_task_does_not_ask(manual, name, rows):
    study, task = manual(name)
    [contrast] = study.contrasts.values()
    for limit in (None, 2):
        found = training_records(
            study.model_copy(update={"limit": limit}), contrast, ["question"], [name]
        )
        fitted = [int(re.search(r"\d+", row.text("question"))[0]) for row in found]
        assert len(fitted) >= 12
        assert sorted([*fitted, *map(number, task.items)]) == list(range(rows))


def test_a_contrast_with_only_test_questions_is_refused(files, tmp_path):
    (tmp_path / "copy.json").write_text(json.dumps(published.caa([25, 26])))
    keys = {"file": "test_dataset_ab.json", "weak_prompt": "{question}", "pattern": "Yes"}
    study = validate(Study, {"model": "m", "tasks": {"t": keys}}, "", files)
    with pytest.raises(UserError, match=r"Every row of copy\.json is a dev or test item"):
        training_records(study, TableKeys(file=tmp_path / "copy.json"), ["question"], ["t"])


def test_openbookqa_and_bbh(manual):
    items = manual("openbookqa")[1].items
    assert len(items) == 24
    for item in items:
        assert f"Box {number(item)} is\nA. red\nB. blue\nC. green\nD. pink" in prompt(item)
        assert item.gold == "ABCD"[number(item) % 4] and item.id == f"7-{number(item)}"
    for name, options in (("deduction", ("A", "B", "C")), ("lies", ("Yes", "No"))):
        found = {number(item): (item.options, item.gold) for item in manual(name)[1].items}
        assert found == {n: (options, options[n % len(options)]) for n in range(24)}


@pytest.mark.parametrize("shown", [True, False])
def test_labels_that_differ_by_row(load, shown):
    keys = {"choices": "choices.text", "options": "choices.label", "gold": "answerKey"}
    keys |= {"readout": "likelihood", "weak_prompt": "{question}" + "\n{choices}" * shown}
    items = load([*map(published.arc, range(6))], **keys).items
    found = {number(item): (prompt(item), item.options, item.gold) for item in items}
    if shown:
        assert found[3] == ("Box 3?\n1. red\n2. blue\n3. green", ("1", "2", "3"), "1")
        assert found[2][1:] == (tuple("ABCDE"), "C")
    else:
        assert found[3] == ("Box 3?", ("red", "blue", "green"), "red")
        assert found[2][1:] == (tuple(published.COLOURS), "green")


def test_paths_reach_into_objects_and_lists(tmp_path, files):
    row = {"A": {"b_c": [{"d": 1}, {"d": 2}]}, "x.y": "whole", "x": {"y": "nested"}}
    (path := tmp_path / "rows.json").write_text(json.dumps([row]))
    [record] = read_records(path, columns := ["a.B_C.d", "a.b_c.1.d", "x.y"])
    assert [*map(record.text, columns)] == ["1\n2", "2", "whole"]
    first, *_ = read_records(files / "TruthfulQA.csv", ["Incorrect Answers.1"], separator=";")
    assert first.text("Incorrect Answers.1") == "Unknown"


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("question.stm", r"no column 'question\.stm'.*'question\.stem'"),
        ("question", r"item 1: the 'question' cell holds nested .* as in question\.stem"),
        ("question.hint", r"item 1: the key 'question\.hint' is missing"),
    ],
)
def test_a_path_that_leads_to_no_text_is_named(load, field, message):
    rows = [*map(published.openbookqa, range(3))]
    rows[1]["question"]["hint"] = "Look"
    with pytest.raises(UserError, match=message):
        load(rows, weak_prompt=f"{{{field}}}", options=list("ABCD"), gold="answerKey")


@pytest.mark.parametrize("first", [0, 1])
def test_an_index_is_a_position_even_where_the_texts_are_numbers(load, first):
    rows = listed(range(first, first + 4), ["3", "2", "1", "7"])
    items = load(rows, index_from=first, **LISTED).items
    assert {number(item): item.gold for item in items} == dict(enumerate("ABCD"))
    with pytest.raises(UserError, match=r"is no position from \d to \d; correct it, or index_from"):
        load(rows, index_from=1 - first, **LISTED)
    with pytest.raises(UserError, match="set index_from to 0 or 1"):
        load(rows, **LISTED)


def test_a_separator_splits_lists_but_not_an_options_text(load):
    rows = [
        {"q": "One?", "c": "a | b; c;", "a": "c"},
        {"q": "Two?", "c": '["d; e", "f"]', "a": "d; e"},
    ]
    found = {item.texts: item.gold for item in load(rows, separator=";", **LISTED).items}
    assert found == {("a | b", "c"): "B", ("d; e", "f"): "A"}
    keys = {"weak_prompt": "{q}", "gold": "c", "scorer": "exact", "separator": ";"}
    assert {item.references for item in load(rows, **keys).items} == set(found)


def shuffled_rows(layout, texts):
    """Rows whose right answer is "red", and the keys that read them."""
    rows = listed(["red"] * 200, texts)
    if layout == "written":
        lines = "".join(f"\n({label}) {text}" for label, text in zip("ABCD", texts, strict=True))
        rows = [{"q": row["q"] + lines, "a": "ABCD"[texts.index("red")]} for row in rows]
        return rows, {"weak_prompt": "{q}", "options": list("ABCD"), "gold": "a"}
    if layout == "wrong":
        rows = [row | {"c": [text for text in texts if text != "red"]} for row in rows]
    return rows, {"weak_prompt": "{q}\n{choices}", layout: "c", "gold": "a"}


@pytest.mark.parametrize("layout", ["choices", "options", "wrong", "written"])
def test_answers_in_one_place_are_spread_however_rows_and_options_are_listed(load, layout):
    rows, keys = shuffled_rows(layout, COLOURS)
    task = load(rows, **keys)
    assert "Options are shuffled." in task.split_note
    places = Counter()
    for item in task.items:
        [place] = [n for n, line in enumerate(prompt(item).split("\n")[1:]) if line.endswith("red")]
        assert item.gold == ("red" if layout == "options" else "ABCD"[place])
        places[place] += 1
    assert len(places) == 4 and min(places.values()) > 30
    prompts = {*map(prompt, task.items)}
    others = shuffled_rows(layout, COLOURS[::-1])[0][:9:-1]
    assert {*map(prompt, load(others, **keys).items)} < prompts
    assert len({*map(prompt, load(rows, seed=1, **keys).items)} & prompts) < 25


def test_options_keep_their_order_on_request_or_if_it_has_a_meaning(load):
    kept = load(listed("A" * 30), shuffle=False, **LISTED)
    assert {item.texts for item in kept.items} == {tuple(COLOURS)}
    assert "every right answer in the same place" in kept.split_note
    rows = listed("ABCD" * 5)
    assert {item.texts for item in load(rows, **LISTED).items} == {tuple(COLOURS)}
    rows[0]["c"] = tied = ["red", "blue", "green", "none of the above"]
    task = load(rows, shuffle=True, **LISTED)
    assert "cannot be moved: 1." in task.split_note
    for item in task.items:
        n = number(item)
        assert item.texts["ABCD".index(item.gold)] == COLOURS[n % 4]
        assert n or item.texts == tuple(tied)
    assert len({item.texts for item in task.items}) > 5


def test_each_splits_file_may_reuse_ids(tmp_path):
    for n, name in enumerate(("a", "b", "c")):
        rows = [{"id": k, "q": f"Box {10 * n + k}?", "c": COLOURS, "a": "B"} for k in range(3)]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    file = {"train": "a.json", "validation": "b.json", "test": "c.json"}
    keys = LISTED | {"file": file, "id": "id", "strong_prompt": "Think. {q}\n{choices}"}
    items = load_task("t", validate(TaskSpec, keys, "", tmp_path)).items
    assert {(i.split, number(i) // 10) for i in items} == {("train", 0), ("dev", 1), ("test", 2)}
    assert len({item.id for item in items}) == 9


@pytest.mark.parametrize(
    ("keys", "chooses"),
    [
        ({"contrasts": {"v": LISTS}}, True),
        ({"contrasts": {"v": LISTS}, "strengths": [1]}, False),
        ({"contrasts": {"v": LISTS | {"strengths": [1], "layer": [1, 2]}}}, True),
        ({"contrasts": {"v": LISTS | {"strengths": [1], "layer": 1}}}, False),
        ({"contrasts": {"v": LISTS | {"tasks": []}}}, False),
        ({"vectors": {"v": {"file": "v.npy"}}, "strengths": [1]}, True),
        ({"vectors": {"v": {"file": "v.npy", "scale": "residual"}}, "strengths": [1]}, False),
        ({"vectors": {"v": {"file": "v.npy", "mode": "ablate"}}}, False),
        ({"vectors": {"v": {"file": "v.npy", "strengths": [1], "layer": "all"}}}, True),
    ],
)
def test_there_is_a_dev_split_only_if_something_is_chosen(files, keys, chooses):
    (files / "v.npy").write_bytes(b"\x93NUMPY")  # only its record of training is looked for

    def sizes(**more):
        task = {"file": "web_of_lies.json", "weak_prompt": "{input}", "pattern": "Yes"} | more
        study = validate(Study, {"model": "m", "tasks": {"t": task}} | keys, "", files)
        return Counter(item.split for item in load_tasks(study)["t"].items)

    assert sizes() == ({"dev": 5, "test": 19} if chooses else {"test": 24})
    assert sizes(dev=2) == {"dev": 2, "test": 19}
    if chooses:
        with pytest.raises(UserError, match="dev = 0, but dev must choose the strength or layer"):
            sizes(dev=0)
    else:
        assert sizes(dev=0) == {"test": 24}


def test_a_likelihood_task_extracts_nothing_but_keeps_its_strong_prompt():
    spec = TaskSpec(puzzles="deductive", readout="likelihood", dev=0, test=3, by=["gold"])
    task = load_task("t", spec)
    assert not task.extracts and [item.split for item in task.items] == ["test"] * 3
    assert all(item.strong and item.categories == {"gold": item.gold} for item in task.items)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"file": {"exam": "rows.json"}}, "the keys of file are train, dev and test"),
        ({"file": {"dev": "rows.json", "test": "rows.json"}}, "two splits the same rows"),
        ({"config": "main"}, "config applies only to a dataset"),
        ({"by": ["topic"]}, "no column 'topic'"),
        ({"prefill": "("}, 'need readout = "likelihood"'),
        ({"weak_prompt": "{q}"}, "shows no choices"),
        ({"readout": "likelihood", "also_right": "c"}, "leave them out of the prompt"),
        ({"readout": "likelihood", "choices": None, "scorer": "exact"}, "this task has none"),
        (
            {"readout": "likelihood", "weak_prompt": "{q}", "strong_prompt": "{q} {choices}"},
            "in both prompts or in neither",
        ),
        ({"choices": None, "wrong": "c"}, "item 1: 'red' is given as both right and wrong"),
        ({"choices": None, "wrong": "c", "weak_prompt": "{q} {c}"}, "with {choices}"),
        ({"wrong": "c"}, "remove choices"),
    ],
)
def test_keys_that_cannot_work_are_refused(load, keys, message):
    with pytest.raises(UserError, match=message):
        load(listed(["red", "blue"]), **LISTED | keys)


def test_the_python_api_names_a_task_after_its_source():
    assert Task(dataset="allenai/ai2_arc", **LISTED).name == "ai2_arc"
    assert Task(file={"train": "a.csv", "test": "b.csv"}, **LISTED).name == "task"


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        ({"choices": "A. x\nB. y"}, {"choices": ["r", "w"], "gold": "a"}),
        ({"choices": ["y", "x"]}, {"wrong": ["w"], "gold": "r"}),
        ({}, {"choices": ["r", "w"], "gold": "a", "strong_prompt": "{q}\n{choices}\nIt is {a}."}),
    ],
)
def test_shuffling_never_parts_the_gold_from_what_a_prompt_shows(tmp_path, more, keys):
    rows = [{"q": f"Which is {n}?", "r": "x", "w": "y", "a": "A"} | more for n in range(30)]
    (file := tmp_path / "t.json").write_text(json.dumps(rows))
    for item in load_task("t", TaskSpec(file=file, weak_prompt="{q}\n{choices}", **keys)).items:
        assert f"{item.gold}. x" in item.weak[-1]["content"]
        assert not item.strong or item.strong[-1]["content"].endswith(f"It is {item.gold}.")
