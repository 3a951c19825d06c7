"""Dev's choice of the refinement's weights, on a model whose one useful direction is known."""

import numpy as np
import planted
import pytest
import torch
from planted import direction

from reasonscope.evidence.refinement import Lead, winner
from reasonscope.evidence.stats import Estimate
from reasonscope.precompute.methods import refinement
from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study.files import load_study
from reasonscope.study.sae import RefineSettings
from reasonscope.views import refinement as views

TASKS = ("first", "second")
STUDY = """
model = "./model"
layer = 1
strengths = [-0.1, 0.1]
max_new_tokens = 4
samples = 0
steer_from = "last_prompt_token"
device = "cpu"
memory_gb = 0.25
extraction = { steps = 5 }
features = { enabled = false }
sae = { expansion = 1, active = 8, epochs = 1, min_explained_variance = -1e9 }
"""
TASK = """
file = "questions.csv"
split = "split"
weak_prompt = "{question}"
strong_prompt = "{question}!"
gold = "label"
options = ["A", "B"]
"""
USELESS = np.stack([direction(axis, 1) for axis in (20, 21)])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("weights")
    planted.save(home / "model")
    planted.save_questions(home / "questions.csv", train=60, dev=40, test=8)
    return home


def run(home, monkeypatch, name, shared, settings=""):
    """A study in which weights from 0.1 up merge the vectors into the axis `shared`."""

    def refine(xs, ys, start, bases, settings, steps, lr):
        merged = np.stack([direction(shared, 1)] * 2)
        fits = [merged if each.complementary >= 0.1 else USELESS for each in settings]
        return torch.tensor(np.stack(fits))

    monkeypatch.setattr(refinement, "refine", refine)
    text = STUDY + "".join(f"[tasks.{task}]{TASK}" for task in TASKS)
    text += f"[refine]\ncomplementary_grid = [0.01]\nsubspace_grid = [0.01]\n{settings}"
    (home / f"{name}.toml").write_text(text)
    run_study(load_study(home / f"{name}.toml"), home / name, only="ablations")
    return Results(home / name)


def chosen(results):
    sql = "SELECT complementary_weight, subspace_weight FROM weight_choice WHERE chosen"
    [row] = results.rows(sql)
    return tuple(row.values())


def ablated(results):
    return set(views.ablations(results).table["Variant"])


@pytest.mark.slow
@pytest.mark.parametrize("own_strength", ["true", "false"])
def test_dev_gets_the_merged_vectors_if_they_clearly_steer_better(home, monkeypatch, own_strength):
    settings = f"own_strength = {own_strength}"
    with run(home, monkeypatch, f"helps-{own_strength}", planted.ATTEND, settings) as results:
        assert chosen(results) == refinement.PAPER
        for vector in results.vectors(kind="complementary").values():
            assert np.array_equal(vector.weights[1], direction(planted.ATTEND, 1))
        assert views.weights(results).title.startswith("Dev chose the paper's weights 0.1")
        assert "become one vector" in views.geometry(results).title
        assert views.VARIANTS["apart"] in ablated(results)
        sql = "SELECT DISTINCT split FROM replies WHERE arm = 'first/grid-0.1-0.01'"
        assert results.column(sql) == ["dev"]
        assert results.value("SELECT count(*) - count(DISTINCT reply_id) FROM replies") == 0


@pytest.mark.slow
def test_a_mere_preference_does_not_win_and_the_papers_setting_stays_in_view(home, monkeypatch):
    with run(home, monkeypatch, "leans", planted.LEAN, "items = 20") as results:
        assert chosen(results) == (0.03, 0.01)
        assert results.column("SELECT items FROM weight_choice ORDER BY position") == [None, 40, 40]
        assert "they keep the vectors apart" in views.weights(results).title
        assert views.VARIANTS["paper"] in ablated(results)


@pytest.mark.slow
def test_given_weights_are_used_without_asking_dev(home, monkeypatch):
    settings = "complementary_weight = 0.01\nown_strength = false"
    with run(home, monkeypatch, "given", planted.ATTEND, settings) as results:
        assert not results.rows("FROM weight_choice")
        assert "fixed the weights 0.01 (complementary) and 0.01" in views.weights(results).title
        asked = results.column("SELECT DISTINCT arm FROM replies WHERE split = 'dev'")
        assert {arm.partition("/")[2] for arm in asked} == {"", "complementary"}


def test_one_given_weight_leaves_the_other_at_the_papers():
    assert RefineSettings().given_weights is None
    assert RefineSettings(complementary_weight=0).given_weights == (0, 0.01)
    assert RefineSettings(subspace_weight=0).given_weights == (0.1, 0)


def test_noise_seldom_wins_however_many_rivals_there_are():
    gains = np.random.default_rng(0).normal(0, 0.1, (400, 9))
    wins = [winner([Lead(Estimate(g, 0.1, 48), 48, True) for g in each]) for each in gains]
    assert np.mean([won is not None for won in wins]) < 0.04


def test_the_best_sound_rival_wins():
    leads = [(0.3, True), (0.9, False), (0.4, True), (-0.5, True)]
    assert winner([Lead(Estimate(gain, 0.05, 48), 48, sound) for gain, sound in leads]) == 2
    assert winner([]) is None
