"""Presets, on small made-up files with the real ones' layout and traps."""

import hashlib
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import nltk
import openpyxl
import pytest
from nltk.translate.meteor_score import single_meteor_score

from reasonscope.errors import UserError
from reasonscope.precompute.scorers.parsing import word_matching as meteor
from reasonscope.precompute.tasks.benchmarks import PRESETS
from reasonscope.precompute.tasks.load import load_task
from reasonscope.study.tasks import TaskSpec

RULES = [
    "If an animal eats meat, then it probably has a big size.",
    "If a plant lives in the desert, then it stores water.",
    "There exists a bird, which cannot fly.",
    "If a star is large and hot, then it's short-lived.",
]


def load(benchmark, folder=None, **settings):
    return load_task(benchmark, TaskSpec(benchmark=benchmark, folder=folder, **settings))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_justlogic_asks_the_question_column_and_mixes_depths(tmp_path):
    labels = ["TRUE", "FALSE", "Uncertain"]
    rows = [f"P{n},Proved{n},Asked{n},{labels[n % 3]},{n // 30}\n" for n in range(90)]
    header = "paragraph,conclusion,question,label,depth\n"
    (tmp_path / "validate_dataset.csv").write_text(header + "".join(rows))
    (tmp_path / "theirs.txt").write_text("{PARAGRAPH} / {STATEMENT}")
    task = load("justlogic", tmp_path, strong_prompt_file=tmp_path / "theirs.txt")
    for item in task.items:
        n = int(item.id) - 1
        assert item.weak[0]["content"].endswith(f"Premises: P{n}\n\nStatement: Asked{n}")
        assert (item.strong[0]["content"], item.gold) == (f"P{n} / Asked{n}", labels[n % 3].upper())
    assert {(int(item.id) - 1) // 30 for item in task.split("test")[:12]} == {0, 1, 2}
    assert len(task.items) == 90 and "only one split" in task.split_note


def test_art_counts_labels_from_one_and_splits_by_story(tmp_path):
    for name, stories in (("train", [*range(10)] * 3), ("dev", range(9, 13))):
        rows = [
            {"obs1": f"Start {story}.", "obs2": "End.", "hyp1": f"One {n}", "hyp2": "Two"}
            for n, story in enumerate(stories)
        ]
        write_lines(tmp_path / f"{name}.jsonl", rows)
        (tmp_path / f"{name}-labels.lst").write_text("2\n" + "1\n" * (len(rows) - 1))
    task = load("art", tmp_path)
    assert {i.id: i.gold for i in task.split("test")} == {"1": "B", "2": "A", "3": "A", "4": "A"}
    assert len({(item.group, item.split) for item in task.items}) == 13
    (tmp_path / "dev-labels.lst").write_text("0\n1\n0\n1\n")
    with pytest.raises(UserError, match="a 1 or a 2 for each of the 4 rows"):
        load("art", tmp_path)


@pytest.fixture(scope="module")
def deer(tmp_path_factory):
    folder, book = tmp_path_factory.mktemp("deer"), openpyxl.Workbook()
    cells = [f"{form}fact {n}.{half}" for form in ("", "short ") for n in "123" for half in "12"]
    book.active.append(["rule template", "rule", *cells])
    for n, rule in enumerate(RULES * 2):
        facts = [None if "3.2" in cell else f"<{n} {cell}>" for cell in cells]
        book.active.append(["if __, then __.", rule, *facts])
    book.save(folder / "Hypothetical_Induction_test.xlsx")
    return load("deer", folder)


def test_deer_gives_six_items_a_row_and_keeps_a_rule_in_one_split(deer):
    assert len(deer.items) == 48
    assert len({(item.gold, item.split) for item in deer.items}) == len(RULES)
    facts = {item.weak[0]["content"].split("\n")[2] for item in deer.items}
    assert {"Fact: <0 fact 1.1> <0 fact 1.2>", "Fact: <0 short fact 3.1>"} <= facts
    assert (deer.scorer.success, deer.scorer.failure) == (0.3, 0.1)


def test_meteor_takes_the_best_of_the_last_three_sentences(deer):
    item = deer.items[0]
    best = deer.scorer.grade(f"Hmm.\nA rule:\n{item.gold} Done. Bye.", item)
    assert best.score > 0.99 and best.answer == item.gold and best.span[0] == 13
    assert deer.scorer.grade(f"{item.gold} One. Two. Three.", item).score < 0.2
    assert deer.scorer.grade(" \n", item).answer is None


def test_meteor_equals_nltks_with_stems_and_synonyms():
    vocabulary = " ".join(RULES).split()
    vocabulary += ["animals", "eating", "flesh", "vast", "can't", '"Big"', "(U.S.)", "3,000", "__,"]
    rng = random.Random(0)
    for _ in range(500):
        texts = [" ".join(rng.choices(vocabulary, k=rng.randint(1, 25))) for _ in range(2)]
        words = [nltk.word_tokenize(text, preserve_line=True) for text in texts]
        expected = single_meteor_score(*words, wordnet=meteor.wordnet())
        assert meteor.meteor(*texts) == pytest.approx(expected, abs=1e-12)
    assert meteor.meteor("a big car", "a big auto") == pytest.approx(1 - 0.5 / 27)


def test_threads_get_the_scores_that_one_thread_gets():
    words = sorted(meteor.wordnet().all_lemma_names("v"))[::8]
    score, interval = partial(meteor.meteor, "go run make take get"), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(score, words))
    finally:
        sys.setswitchinterval(interval)
    stock = partial(
        single_meteor_score, ["go", "run", "make", "take", "get"], wordnet=meteor.wordnet()
    )
    assert together == pytest.approx([stock(nltk.word_tokenize(w, "english", True)) for w in words])


def test_the_floor_is_what_the_shared_wording_alone_earns():
    rules = ["If cats purr, then dogs bark.", "If rain falls, then grass grows."]
    # "if , then ." matches 4 of 8 words, in 3 chunks.
    expected = 0.5 / (0.9 + 0.1 * 0.5) * (1 - 0.5 * (3 / 4) ** 3)
    assert meteor.no_content_floor(rules) == pytest.approx(expected)


def test_missing_wordnet_is_named_when_the_task_loads(tmp_path, monkeypatch):
    write_lines(tmp_path / "rules.jsonl", [{"q": n, "rule": rule} for n, rule in enumerate(RULES)])
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(meteor, "SYSTEM_WORDNET", tmp_path)
    monkeypatch.setattr(meteor, "wordnet", meteor.wordnet.__wrapped__)
    spec = TaskSpec(file=tmp_path / "rules.jsonl", scorer="meteor", gold="rule", weak_prompt="{q}")
    with pytest.raises(UserError, match=r"nltk\.downloader wordnet"):
        load_task("rules", spec)


@pytest.fixture
def gsm8k_site(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    for name in ("train", "test"):
        golds = ["1,200", "18", "-3"]
        rows = [{"question": f"{name} {g}?", "answer": f"2+2=<<2+2=4>>4\n#### {g}"} for g in golds]
        write_lines(site / f"{name}.jsonl", rows)
    blob = subprocess.check_output(["git", "hash-object", site / "train.jsonl"], text=True)
    files = {
        "train": {"train.jsonl": f"git:{blob.strip()}"},
        "test": {"test.jsonl": hashlib.sha256((site / "test.jsonl").read_bytes()).hexdigest()},
    }
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(PRESETS, "gsm8k", replace(PRESETS["gsm8k"], url=url, files=files))
        monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield site
        server.shutdown()


def test_a_benchmark_is_downloaded_once(gsm8k_site):
    task = load("gsm8k")
    assert {item.gold for item in task.split("test")} == {"1200", "18", "-3"}
    assert task == load("gsm8k", gsm8k_site)
    assert task.hashes["test.jsonl"] == PRESETS["gsm8k"].files["test"]["test.jsonl"]
    for path in gsm8k_site.iterdir():
        path.unlink()
    assert load("gsm8k") == task


@pytest.mark.parametrize("name", ["train.jsonl", "test.jsonl"])
def test_a_changed_or_missing_download_is_refused_and_not_kept(gsm8k_site, name):
    path = gsm8k_site / name
    original = path.read_bytes()
    path.write_bytes(original + b"\n")
    with pytest.raises(UserError, match=r"hash is wrong.*set the task's folder"):
        load("gsm8k")
    path.unlink()
    with pytest.raises(UserError, match="HTTPError"):
        load("gsm8k")
    path.write_bytes(original)
    assert len(load("gsm8k").items) == 6


def test_a_faulty_training_row_is_skipped_and_counted_but_a_test_row_is_not(tmp_path):
    def write(name, changes):
        rows = [
            {"obs1": f"{name} {n}.", "obs2": "End.", "hyp1": "B", "hyp2": "A", **changes.get(n, {})}
            for n in range(1, 11)
        ]
        write_lines(tmp_path / f"{name}.jsonl", rows)
        (tmp_path / f"{name}-labels.lst").write_text("1\n2\n" * 5)

    write("train", {3: {"hyp1": ""}, 4: {"hyp2": ""}, 7: {"obs2": "#NAME?"}})
    write("dev", {})
    task = load("art", tmp_path)
    golds = {item.id: item.gold for item in task.items if item.split != "test"}
    assert golds == {f"t{n}": "BA"[n % 2] for n in (1, 2, 5, 6, 8, 9, 10)}
    assert task.split_note.endswith("faulty training rows left out: 3.")
    write("dev", {2: {"hyp1": ""}})
    with pytest.raises(UserError, match=r"dev\.jsonl, line 2: an option is empty"):
        load("art", tmp_path)
