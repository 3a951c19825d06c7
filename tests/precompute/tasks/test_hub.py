"""Hub data sets, from a local server that speaks the hub's protocol, and from a folder."""

import hashlib
import json
from collections import Counter

import published
import pytest
from hub_server import COMMIT, serve

from reasonscope.errors import UserError
from reasonscope.precompute.tasks import records
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.sources import read_table
from reasonscope.study.tasks import TableKeys, TaskSpec

ARC = {
    **{"dataset": "lab/arc", "config": "ARC-Challenge", "gold": "answerKey"},
    **{"choices": "choices.text", "options": "choices.label"},
    **{"weak_prompt": "{question}\n{choices}", "strong_prompt": "Think. {question}\n{choices}"},
}


def load(**keys):
    return load_task("arc", TaskSpec(**ARC | keys))


def sizes(task):
    return Counter(item.split for item in task.items)


@pytest.fixture
def repo(tmp_path):
    published.write_arc(tmp_path / "repo")
    return tmp_path / "repo"


@pytest.fixture
def downloads(repo, tmp_path, monkeypatch):
    """Serves `repo` as lab/arc, whose tag is v1, and gives a function that lists the downloads."""
    files = {p.relative_to(repo).as_posix(): p.read_bytes() for p in repo.rglob("*.*")}
    siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
    info = json.dumps({"id": "lab/arc", "sha": COMMIT, "siblings": siblings}).encode()
    pages = {f"/api/datasets/lab/arc{tail}": info for tail in ("", "/revision/v1")}
    with serve(repo, tmp_path / "cache", monkeypatch, pages) as asked:
        yield lambda: [name for method, _, name in asked if method == "GET"]


def test_only_the_configs_tables_are_downloaded_once_and_recorded(downloads, repo, capsys):
    task = load(revision="v1")
    tables = sorted(repo.glob("ARC-Challenge/*"))
    assert task.source == f"lab/arc (ARC-Challenge) at {COMMIT}"
    assert task.hashes == {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in tables}
    assert sizes(task) == {"train": 12, "dev": 6, "test": 8}
    assert load().items == load(folder=repo).items == task.items
    assert sorted(downloads()) == [*(f"ARC-Challenge/{p.name}" for p in tables), "README.md"]
    assert capsys.readouterr().out == ""


def test_splits_are_mapped(downloads):
    task = load(splits={"train": "train", "test": "validation"})
    assert sizes(task) == {"train": 10, "dev": 2, "test": 6}
    assert not any("/test-" in name for name in downloads())


def test_too_large_a_data_set_is_refused_before_its_download(downloads, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 3000)
    with pytest.raises(UserError, match=r"lab/arc \(ARC-Challenge\) holds more than"):
        load()
    assert downloads() == ["README.md"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"config": None}, "Set config to one of .*: ARC-Challenge, ARC-Easy"),
        ({"splits": {"test": "exam"}}, r"it has train, test, validation"),
        ({"revision": "v2"}, "Could not download the data set lab/arc"),
        ({"dataset": "lab/none"}, "Could not download the data set lab/none"),
    ],
)
def test_what_the_hub_lacks_is_named(downloads, keys, message):
    with pytest.raises(UserError, match=message):
        load(**keys)


@pytest.mark.parametrize(
    ("names", "config", "splits"),
    [
        (["rows.csv", "rows.tsv"], None, {"rows.csv": ""}),
        (
            ["data/train-0.csv", "data/val_0.csv"],
            None,
            {"train-0.csv": "train", "val_0.csv": "dev"},
        ),
        (
            ["train/a.csv", "test/b.csv", ".cache/test.csv"],
            None,
            {"a.csv": "train", "b.csv": "test"},
        ),
        (["main/test/0.csv", "other/train/1.csv"], "main", {"0.csv": ""}),
    ],
)
def test_without_a_card_the_files_names_say_their_splits(tmp_path, names, config, splits):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"name\n{name.rpartition('/')[2]}\n")
    table = TableKeys(dataset="lab/rows", folder=tmp_path, config=config)
    assert {row.text("name"): row.split for row in read_table(table, ["name"]).records} == splits


@pytest.mark.parametrize(
    ("card", "message"), [("configs: [", "not valid YAML"), ("configs: [3]", "are malformed")]
)
def test_a_broken_card_is_named(repo, card, message):
    (repo / "README.md").write_text(f"---\n{card}\n---\n")
    with pytest.raises(UserError, match=message):
        load(folder=repo)


def test_a_data_set_with_only_a_script_is_refused(repo):
    for path in repo.rglob("*.parquet"):
        path.unlink()
    with pytest.raises(UserError, match="loading scripts are never run"):
        load(folder=repo)
