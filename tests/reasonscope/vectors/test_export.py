"""Exported files, in the docs' own transformers snippet and imported again."""

import re

import numpy as np
import planted
import pytest
import tiny
from paths import ROOT

import reasonscope as rs
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study.files import load_study
from reasonscope.vectors.files import write_vectors

COMMON = """
max_new_tokens = 8
samples = 0
device = "cpu"
memory_gb = 0.25

[tasks.t]
file = "questions.csv"
split = "split"
weak_prompt = "{question}"
gold = "label"
options = ["A", "B"]
"""
VECTORS = """
[contrasts.tone]
positive = ["It is gloomy."]
negative = ["So sunny!"]
layer = 1
tasks = ["t"]
strengths = [-0.6]

[contrasts.held]
positive = ["It is gloomy."]
negative = ["So sunny!"]
layers = [1, 2]
mode = "clamp"
tasks = ["t"]
strengths = [0.7]

[contrasts.heads]
positive = ["It is gloomy.", "Rain again."]
negative = ["So sunny!", "Blue skies!"]
layers = [1, 2]
method = "iti"
tasks = ["t"]
strengths = [0.7]

[vectors.repeng]
file = "repeng.gguf"
layers = [1, 2]
strengths = [1.5]

[vectors.late]
file = "bare.npy"
layers = [2]
scale = "residual"
steer_from = "last_prompt_token"
strengths = [0.5]

[vectors.removed]
file = "bare.npy"
layers = "all"
mode = "ablate"
"""


def sweep(home, name, vectors):
    (home / f"{name}.toml").write_text(f'model = "{tiny.folder()}"{COMMON}{vectors}')
    run_study(load_study(home / f"{name}.toml"), home / name, only="sweep")
    return home / name


def replies(run, arm):
    with Results(run) as results:
        return results.rows(
            """SELECT prompt, tokens FROM replies r JOIN items USING (task, item_id)
            WHERE arm = ? AND r.split = 'test' ORDER BY position""",
            [arm],
        )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("export")
    planted.save_questions(home / "questions.csv", dev=2, test=3)
    values = np.random.default_rng(0).normal(size=(4, 48)).astype(np.float32)
    np.save(home / "bare.npy", values[0])
    write_vectors(home / "repeng.gguf", {n: values[n] for n in (1, 2, 3)}, "llama")
    return sweep(home, "first", VECTORS)


@pytest.mark.parametrize("name", ["tone", "repeng", "late", "removed", "held", "heads"])
def test_the_documented_snippet_reproduces_our_text(run, name, tmp_path):
    docs = (ROOT / "docs" / "vectors.md").read_text("utf-8")
    snippet = {}
    exec(re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1], snippet)
    rs.open(run).export(name, path := tmp_path / "vector.safetensors")
    assert replies(run, name) != replies(run, "unsteered")
    for reply in replies(run, name):
        theirs = snippet["steered_reply"](path, [{"role": "user", "content": reply["prompt"]}], 8)
        assert theirs == tiny.tokenizer().decode(reply["tokens"], skip_special_tokens=True)


def test_a_control_vector_keeps_its_scale_and_steers_the_prompt(run):
    with Results(run) as results:
        vector = results.vectors()["repeng"]
    expected = np.random.default_rng(0).normal(size=(4, 48))[1:3]
    assert (list(vector.weights), vector.steer_from) == ([1, 2], "prompt")
    np.testing.assert_allclose(list(vector.at(1.5).values()), 1.5 * expected, rtol=1e-6)


def test_exports_import_as_they_were(run):
    files = {"tone": "tone.gguf"}
    files |= {name: f"{name}.safetensors" for name in ("late", "held", "heads", "removed")}
    said = {name: rs.open(run).export(name, run.parent / file) for name, file in files.items()}
    assert "llama.cpp also steers the prompt" in said["tone"]
    sections = [f'[vectors.{name}]\nfile = "{file}"\n' for name, file in files.items()]
    again = sweep(run.parent, "again", "strengths = [1]\n".join(sections))
    for name in files:
        assert replies(again, name) == replies(run, name)


def test_the_notes_name_an_imported_vectors_own_layer_among_those_listed(run):
    vector = '[vectors.mine]\nfile = "bare.npy"\nlayers = [2]\nstrengths = [1]'
    study = run.parent / "listed.toml"
    study.write_text(f'model = "{tiny.folder()}"\nlayer = [1, 2]{COMMON}{vector}')
    run_study(load_study(study), run.parent / "listed", only="sweep")
    with Results(run.parent / "listed") as results:
        notes = " ".join(results.column("SELECT message FROM notes WHERE kind LIKE '%layer%'"))
    assert "mine is imported, so it acts at layer 2 " in notes and "1" not in notes


@pytest.mark.parametrize(
    ("name", "file", "strength", "message"),
    [
        ("tones", "v.gguf", None, "It has: heads, held, late, removed, repeng, tone"),
        ("removed", "v.gguf", None, "only adds"),
        ("held", "v.gguf", None, "only adds"),
        ("heads", "v.gguf", None, "cannot steer the heads"),
        ("tone", "v.gguf", 0.0, "other than 0"),
        ("tone", "v.pt", None, "safetensors"),
    ],
)
def test_an_export_that_cannot_work_says_why(run, tmp_path, name, file, strength, message):
    with pytest.raises(UserError, match=message):
        rs.open(run).export(name, tmp_path / file, strength)
    assert not list(tmp_path.iterdir())
