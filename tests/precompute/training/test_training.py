"""Training on a model whose directions are known: only ATTEND makes it heed a question's clue."""

import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
import torch
from planted import ATTEND, LEAN

import reasonscope as rs
from reasonscope.backend.training.blocks import Example, Reply
from reasonscope.backend.training.trainer import Trainer
from reasonscope.precompute.stages import items
from reasonscope.precompute.training import rounds
from reasonscope.precompute.training.examples import Ranked
from reasonscope.precompute.training.job import Job
from reasonscope.precompute.training.ranking import Ranking
from reasonscope.study.trained import Trained
from reasonscope.views import findings, training
from reasonscope.views.live import offers

# The planted direction is a single axis, along which a step of the usual size is short.
FIT = {"epochs": 4, "batch": 16, "learning_rate": 0.15}
SHORT = FIT | {"max_new_tokens": 2}
FEW = {"random_directions": 2, "confirm_directions": 2}


def questions(count=160, share=0.5, clued=True):
    """The clue tells the right answer, which is B on a `share` of the items."""
    rng = np.random.default_rng(0)
    right = (rng.random(count) < share).astype(int)
    clues = right if clued else rng.integers(2, size=count)
    digits = rng.choice(10_000, count, replace=False)
    asked = [f"q{number:04}{'+-'[clue]}" for number, clue in zip(digits, clues, strict=True)]
    sides = {"label": ["AB"[n] for n in right], "wrong": ["BA"[n] for n in right]}
    return pd.DataFrame({"question": asked, "number": [str(4 + n) for n in right], **sides})


def task(table=None, **keys):
    keys = {"weak_prompt": "{question}", "gold": "label", "options": ["A", "B"]} | keys
    return rs.Task(questions() if table is None else table, "clue", **keys)


def load(folder, **options):
    planted.save(folder, **options)
    return rs.load(folder, device="cpu", memory_gb=0.25, progress=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="module")
def trained(model):
    return model.train(task(), layer=[1, 2], **SHORT)


def test_a_run_reads_its_table_once_and_the_next_run_reads_it_again(model, monkeypatch):
    monkeypatch.setattr(items, "load_task", load := Mock(wraps=items.load_task))
    for runs in (1, 2):
        model.train(task(questions(40)), layer=1, **SHORT)
        assert load.call_count == runs


def accuracy(model, vector, column="label"):
    """On questions that no training saw, as they have five digits."""
    table = questions(60)
    asked = [text.replace("q", "q5") for text in table["question"]]
    replies = model.generate(asked, vector, max_new_tokens=1)
    return np.mean(table[column] == replies)


def assert_recovers(model, vector, column="label"):
    """The vector solves the task, and does so through the planted direction."""
    [(layer, weights)] = vector.weights.items()
    along = planted.direction(ATTEND, weights[ATTEND])
    scores = [
        accuracy(model, rs.Vector({layer: each}, steer_from=vector.steer_from), column)
        for each in (weights, along, weights - along)
    ]
    assert min(scores[:2]) > 0.95 and scores[2] < 0.75, scores
    assert weights[ATTEND] > 3 * abs(weights[LEAN])


def test_the_answer_objective_recovers_the_planted_direction_at_the_layer_where_it_acts(
    model, trained
):
    assert list(trained.weights) == [1] and (trained.kind, trained.method) == ("trained", "answer")
    assert_recovers(model, trained)
    curve = pd.DataFrame(trained.checks["training"]).set_index(["layer", "step"])
    assert curve.loc[1, trained.checks["step"]]["dev_loss"] == curve["dev_loss"].min()
    assert curve.loc[1]["dev_score"].iloc[-1] == 1 > 0.75 > curve.loc[2]["dev_score"].max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"objective": "preference", "temperature": 2.0, "beta": 1},
        {"objective": "reward", "samples": 4},
        {"objective": "answer", "steer_from": "prompt"},
    ],
    ids=lambda keys: keys["objective"],
)
def test_so_does_each_objective(model, keys):
    assert_recovers(model, model.train(task(), 1, **SHORT | keys))


def test_so_does_a_table_of_pairs(model):
    columns = {"prompt": "{question}", "positive": "{label}", "negative": "{wrong}"}
    vector = model.train(questions(), 1, beta=1, **columns, **SHORT)
    assert vector.method == "preference" and vector.checks["dev_items"] == 32
    assert_recovers(model, vector)
    with pytest.raises(rs.UserError, match="was made from every dev item"):
        model.judge(vector, task(weak_prompt="Say {options}: {question}"))


@pytest.mark.slow
def test_so_do_likelihoods_open_answers_and_thoughts(model, tmp_path):
    assert_recovers(model, model.train(task(readout="likelihood"), 1, **SHORT))
    counting = load(tmp_path / "numbers", answers="45")
    numbers = task(gold="number", options=None, scorer="number")
    assert_recovers(counting, counting.train(numbers, 1, **SHORT), "number")
    thinker = load(tmp_path / "thinker", thinks=True)
    settings = SHORT | {"max_new_tokens": 4, "thinking": {"steer": "answer"}, "samples": 4}
    vector = thinker.train(task(), 1, objective="reward", **settings)
    assert vector.checks["training"][0]["dev_score"] < 0.75
    assert max(row["dev_score"] for row in vector.checks["training"]) > 0.95


@pytest.mark.slow
def test_any_scorer_gives_the_reward_and_a_behaviour_can_be_made_rarer(model):
    @rs.scorer("says-b", behaviour=True)
    def says_b(batch):
        return [float(response.text.startswith("B")) for response in batch]

    asked = questions(40)["question"]
    settings = SHORT | {"objective": "reward", "samples": 4, "epochs": 2}
    more = model.train(task(), 2, scorer="says-b", **settings)
    rarer = rs.Task(questions(), weak_prompt="{question}", pattern="B", direction="down")
    fewer = model.train(rarer, 2, **settings)
    assert set(model.generate(asked, more, max_new_tokens=1)) == {"B"}
    assert "B" not in model.generate(asked, fewer, max_new_tokens=1)


def test_making_the_model_less_sure_is_no_gain_on_dev():
    rng = np.random.default_rng(0)
    scores = torch.tensor(rng.normal(size=200) * 20 + [10, 0] * 100, dtype=torch.float32)
    trainer = Mock(scores=lambda batch, weights: torch.stack([scores, scores / 4, scores * 0]))
    pair = Ranked(Example([1], [Reply([2]), Reply([3])]), (True, False), np.zeros((2, 0)))
    job = Job("v", Trained(task="t", batch=100), [[0]], [], [pair] * 100, None, {}, 0, 2)
    sure, damped, blind = Ranking(job, trainer, []).check(torch.zeros(3, 1, 1))[0].tolist()
    assert sure == pytest.approx(damped, abs=1e-4) and sure < blind - 0.02


def test_a_common_answer_teaches_no_preference(model):
    """At the last layer a vector can only lean, and leaning to B would score 85% here."""
    vector = model.train(task(questions(share=0.85, clued=False)), 2, **SHORT)
    replies = model.generate(questions(100)["question"], vector, max_new_tokens=1)
    assert replies.count("B") < 70


@pytest.mark.slow
def test_dev_stops_a_training_that_gains_nothing_and_a_vector_can_act_at_every_layer(model):
    stopped = model.train(task(questions(clued=False)), 1, **SHORT | {"epochs": 200, "patience": 2})
    assert stopped.checks["steps"] == stopped.checks["step"] + 2 * 5 < 200
    everywhere = model.train(task(), layers="all", **SHORT)
    assert list(everywhere.weights) == [0, 1, 2] and accuracy(model, everywhere) > 0.95


@pytest.mark.slow
def test_the_kl_term_limits_what_a_vector_does_to_other_text():
    model = rs.load(tiny.folder(), device="cpu", memory_gb=0.25, progress=False)
    asked, found = task(readout="likelihood", test=4), []
    for weight in (0, 20):
        keys = {"kl_weight": weight, "batch": 2, "epochs": 1}
        with model.judge([], asked, trained={"v": {"task": "clue", "layer": 1} | keys}) as run:
            found.append(run.value("SELECT avg(kl) FROM divergences WHERE strength = 1"))
    assert found[1] < found[0] / 3


def test_an_interrupted_training_resumes_and_ends_with_the_same_vector(
    model, trained, tmp_path, monkeypatch
):
    steps, gradient, cells = [], Trainer.gradient, model.engine._executor.cache.n_cells

    def counted(*args):
        steps.append(1)
        if len(steps) == 13:
            raise KeyboardInterrupt
        return gradient(*args)

    monkeypatch.setattr(Trainer, "gradient", counted)
    with pytest.raises(KeyboardInterrupt):
        model.train(task(), [1, 2], out=tmp_path, **SHORT)
    assert model.engine._executor.cache.n_cells == cells
    resumed = model.train(task(), [1, 2], out=tmp_path, **SHORT)
    assert len(steps) == 13 + 10  # two rounds of five steps were kept
    assert np.array_equal(resumed.weights[1], trained.weights[1])
    monkeypatch.setattr(rounds, "Session", None)
    model.train(task(), [1, 2], out=tmp_path, **SHORT)


@pytest.mark.slow
def test_so_does_one_whose_process_is_killed(model, tmp_path):
    long = SHORT | {"epochs": 60, "patience": 60, "objective": "reward", "samples": 2}
    whole = model.train(task(), 1, out=tmp_path / "whole", **long)
    argv = [sys.executable, "-m", "reasonscope", "run", tmp_path / "whole/study.toml"]
    argv += ["--only", "trained", "--out", out := tmp_path / "killed"]
    with subprocess.Popen(argv) as process:
        while process.poll() is None and len(list(out.glob("parts/trained/*"))) < 5:
            time.sleep(0.01)
        process.kill()
    assert 5 <= len(list(out.glob("parts/trained/*"))) < 60
    with rs.run(tmp_path / "whole/study.toml", out, only="trained", progress=False) as run:
        assert np.allclose(run.vectors()["trained"].weights[1], whole.weights[1], atol=1e-5)
        assert run.value("SELECT count(*) FROM training") == 61


@pytest.mark.parametrize("seed", [0, 1])
def test_no_verdict_tests_a_vector_on_its_own_training_items(model, trained, tmp_path, seed):
    trained.save(path := tmp_path / "vector.safetensors")
    with model._run(
        [], [task()], None, tmp_path / "a", {"trained": {"v": {"task": "clue"}}}, "items"
    ) as run:
        sql = "SELECT prompt FROM items WHERE split IN ?"
        met = set(run.column(sql, [["train", "dev"]]))
    reworded = task(weak_prompt="Say: {question}")
    with model._run(rs.Vector.load(path), reworded, None, None, {"seed": seed}, "items") as run:
        tested = {text.removeprefix("Say: ") for text in run.column(sql, [["test"]])}
        assert "a vector was made from them" in run.value("SELECT split_note FROM tasks")
    assert len(met) == 112 and len(tested) > 30 and not met & tested


def test_nor_on_the_rows_from_which_it_was_extracted(model):
    used = questions()[:80]
    vector = model.extract(used, 1, prompt="{question}", positive="{label}", negative="{wrong}")
    with model._run(vector, task(), None, None, {}, "items") as run:
        asked = set(run.column("SELECT prompt FROM items"))
    assert asked == set(questions()["question"]) - set(used["question"])


def test_a_tasks_own_vector_records_its_train_rows(model, tmp_path):
    helped = task(strong_prompt="!{question}", extract=True, train=40, max_new_tokens=2)
    keys = {"layer": 1, "steer_from": "last_prompt_token", "extraction": {"min_pairs": 4}}
    with model._run([], helped, None, tmp_path, keys, "vectors") as run:
        vector = run.vectors()["clue"]
        used = set(run.column("SELECT prompt FROM items WHERE split = 'train'"))
    with model._run(vector, task(), None, None, {}, "items") as run:
        asked = set(run.column("SELECT prompt FROM items"))
    assert len(used) == 40 and asked == set(questions()["question"]) - used


@pytest.mark.slow
def test_a_study_judges_it_beside_shuffled_labels_and_coin_flips_earn_no_claim(model):
    tasks = [task(), task(questions(clued=False).assign(question=lambda t: "x" + t["question"]))]
    sections = {
        name: {"task": own, "layer": 1} | FIT
        for name, own in (("taught", "clue"), ("coins", "clue-2"))
    }
    with model.judge([], tasks, trained=sections, max_new_tokens=2, verdict=FEW) as run:
        labels = run.verdicts().set_index("vector")["verdict"]
        controls = run.frame("FROM controls WHERE kind = 'shuffled'")
        shown = training.curves(run, "taught")
        [taught] = [each for each in findings.verdicts(run) if each.vector == "taught"]
        assert shown.draw() and set(shown.table["Layer"]) == {"1"}
        assert any(label.startswith("Item ") for label in offers.examples(run, "taught"))
    assert labels["taught"] == "improves reasoning" != labels["coins"]
    assert list(controls["arm"]) == ["taught"] * 3 and controls["change"].mean() < 0.25
    assert "trained on shuffled labels" in taught.sentence


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (task, {"layer": 9}, "has 3 layers"),
        (task, {"objective": "luck"}, "answer"),
        (task, {"scorer": "exact"}, 'set objective = "reward"'),
        (task, {"objective": "reward", "scorer": "nosuch"}, "nosuch"),
        (lambda: task(readout="likelihood"), {"objective": "reward"}, "writes no reply"),
        (lambda: task(train=3), {}, "3 examples for train"),
        (lambda: task(dev=0), {}, "when to stop training"),
        (lambda: task(gold=None, options=None, pattern="B"), {}, "no right answers"),
        (task, {"strengths": [1]}, "plays no part"),
        (task, {"epoch": 1}, "epoch"),
        (
            lambda: task(gold=None, options=None, pattern="zebra"),
            {"objective": "reward", **SHORT, "epochs": 1},
            "same score",
        ),
    ],
)
def test_a_training_that_cannot_work_is_refused_with_its_cause(model, source, keys, message):
    with pytest.raises(rs.UserError, match=message):
        model.train(source(), **keys)
