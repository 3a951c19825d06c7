"""No task tests a vector on rows that another task gave it to train or to stop on."""

import numpy as np
import pandas as pd
import pytest

from reasonscope.precompute.stages.items import load_tasks
from reasonscope.study import Study

LABELS, CHOICES = {"options": ["A", "B"]}, {"choices": ["a", "b"]}


@pytest.fixture
def keys(tmp_path):
    rng, rows = np.random.default_rng(0), range(200)
    table = {column: [f"{column}{n}" for n in rows] for column in ("question", "a", "b")}
    table |= {name: rng.choice(["train", "dev", "test"], len(rows)) for name in ("one", "two")}
    pd.DataFrame(table | {"label": ["A", "B"] * 100}).to_csv(tmp_path / "q.csv", index=False)
    return {"file": tmp_path / "q.csv", "gold": "label", "weak_prompt": "{question}"}


def assert_apart(one, two, trained):
    sections = {f"on-{name}": {"task": name, "tasks": ["one", "two"]} for name in trained}
    tasks = load_tasks(Study(model="a/b", tasks={"one": one, "two": two}, trained=sections))
    met = {item.id for item in tasks["one"].items if item.split != "test"}
    assert not met & {item.id for item in tasks["two"].split("test")}


@pytest.mark.parametrize(
    ("one", "two"),
    [
        (LABELS, LABELS | {"weak_prompt": "{question} Answer {options}."}),
        (CHOICES | {"readout": "likelihood"}, CHOICES | {"weak_prompt": "{question}\n{choices}"}),
        (LABELS, {"scorer": "exact"}),
    ],
)
def test_however_the_other_task_offers_the_options(keys, one, two):
    assert_apart(keys | one, keys | two, ["one"])


def test_nor_on_the_rows_that_fill_a_capped_dev_split(keys):
    one, two = (keys | LABELS | {"split": name, "dev": 20} for name in ("one", "two"))
    assert_apart(one, two, ["one", "two"])
