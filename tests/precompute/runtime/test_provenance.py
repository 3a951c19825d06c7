"""A resumed run equals a fresh one, though its precision, weights or code have changed."""

import os
import shutil
import time
from dataclasses import dataclass

import pytest
import safetensors.torch

from reasonscope.backend import model as models
from reasonscope.backend import server
from reasonscope.backend.server.library import Library
from reasonscope.disk import fingerprint, weights
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import STAGES, run_study
from reasonscope.precompute.runtime import provenance
from reasonscope.precompute.runtime.stage import Part, Stage, Worker
from reasonscope.precompute.sweep import replies
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.views import comparison

CORE = STAGES[: [stage.name for stage in STAGES].index("sweep") + 1]


@pytest.fixture
def model(talker, tmp_path):
    return shutil.copytree(talker, tmp_path / "model")


@pytest.fixture
def study(model):
    tone = {"positive": ["So gloomy."], "negative": ["So sunny!"], "tasks": ["talk"]}
    return Study(
        model=str(model),
        **{"layer": 1, "strengths": [0.5], "max_new_tokens": 4, "samples": 0, "memory_gb": 0.1},
        device="cpu",
        tasks={"talk": {"prompts": [f"Say {n}." for n in range(6)], "pattern": "rule"}},
        contrasts={"tone": tone},
    )


def run(study, out, stages=CORE):
    said = []
    run_study(study, out, stages=stages, say=said.append)
    return "\n".join(said)


def made(out):
    with Results(out) as results:
        return [results.rows(f"FROM {t} ORDER BY ALL") for t in ("vectors", "replies", "models")]


def count(out, table):
    return len(list(out.glob(f"parts/*/*/{table}.parquet")))


def fine_tune(model):
    """In place, keeping the file's size, inode and time of modification."""
    path = model / "model.safetensors"
    before, tensors = path.stat(), safetensors.torch.load(whole := path.read_bytes())
    values = tensors["model.layers.0.mlp.down_proj.weight"].numpy()
    with path.open("rb+") as file:
        file.seek(whole.index(values.tobytes()))
        file.write((-values).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def on_a_gpu(patch):
    for module in (models.loading, provenance):
        patch.setattr(module, "resolve_precision", lambda *_: "bfloat16")


@pytest.mark.slow
def test_auto_precision_is_never_mixed_and_is_recorded(study, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        on_a_gpu(patch)
        run(study, out := tmp_path / "resumed")
    half, written = made(out), count(out, "replies")
    assert 'are in bfloat16, but dtype = "auto" means float32' in run(study, out)
    run(study, tmp_path / "fresh")
    assert made(out) == made(tmp_path / "fresh") and made(out)[0] != half[0]
    assert [tables[2][0]["dtype"] for tables in (half, made(out))] == ["bfloat16", "float32"]

    [kept] = out.glob("results-*.duckdb")
    with Results(kept) as old, Results(out) as new:
        assert comparison.settings_title({"old": old, "new": new}).endswith("for precision")
    run(study.model_copy(update={"dtype": "bfloat16"}), out)
    assert made(out) == half and count(out, "replies") == 2 * written


def test_changed_weights_are_noticed_and_touched_ones_are_not(
    study,
    model,
    tmp_path,
    command,
    monkeypatch,
):
    monkeypatch.setattr(server, "serve", lambda *_, **__: None)
    run(study, out := tmp_path / "resumed")
    before = made(out)
    (model / "model.safetensors").touch()
    (model / "trainer_state.json").write_text("{}")
    command("export", out, "tone", "--out", model / "tone.safetensors")
    assert run(study, out) == "" and command("serve", "--run", out)[0] == 0

    fine_tune(model)
    assert "have changed since this run" in command("serve", "--run", out)[0]
    assert f"tokenizer of {model} have changed" in run(study, out)
    run(study, tmp_path / "fresh")
    assert made(out) == made(tmp_path / "fresh") and made(out)[0] != before[0]
    assert command("serve", "--run", out)[0] == 0


def test_a_running_backend_drops_the_vectors_of_other_weights(study, model, tmp_path):
    run(study, tmp_path / "run")
    library = Library(type("Engine", (), {"card": models.read_card(model)}), tmp_path / "run")
    assert "tone" in library.published().vectors
    fine_tune(model)
    run(study, tmp_path / "run")
    assert "other weights" in library.published().problem


def test_settled_weights_are_read_once_and_still_watched(model, monkeypatch):
    read, file_hash = [], weights.file_hash
    monkeypatch.setattr(weights, "file_hash", lambda path: read.append(path) or file_hash(path))
    first = weights.identify(model)
    assert weights.identify(model) == first and len(read) == 2 * len(set(read)), "they are young"
    monkeypatch.setattr(weights, "SETTLED_SECONDS", 0)
    time.sleep(0.02)  # a tick of the file system's clock
    weights.identify(model)
    read.clear()
    weights._known.clear()  # as in a new process
    assert weights.identify(model) == first and read == []
    fine_tune(model)
    assert weights.identify(model) != first and read == [model / "model.safetensors"]


@pytest.mark.parametrize("fault", ["weights", "weights/cache.db"])
def test_weights_are_identified_without_a_cache(model, tmp_path, monkeypatch, fault):
    """As on a read-only home, neither the folder nor the database can be made."""
    expected, read, file_hash = weights.identify(model), [], weights.file_hash
    (blocker := tmp_path / "cache" / fault).parent.mkdir(parents=True, exist_ok=True)
    blocker.write_text("No folder, and no database.")
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "SETTLED_SECONDS", 0)
    monkeypatch.setattr(weights, "_known", {})
    monkeypatch.setattr(weights, "file_hash", lambda path: read.append(path) or file_hash(path))
    assert weights.identify(model) == weights.identify(model) == expected
    assert len(read) == len(set(read)) > 0


def test_every_shard_and_the_template_count(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map":{"w":"b.safetensors"}}')
    seen = {weights.identify(tmp_path)}
    for name in ("b.safetensors", "chat_template.jinja", "merges.txt", "config.json") * 2:
        (tmp_path / name).write_text(str(len(seen)))
        seen.add(weights.identify(tmp_path))
    assert len(seen) == 9


def tune_meanwhile(model, worker):
    fine_tune(model)
    return {}


def test_weights_that_change_during_a_run_stop_it(study, model, tmp_path):
    stage = Stage("tune", lambda *_: iter([[Part(tune_meanwhile, model, study.model)]]))
    with pytest.raises(UserError, match="changed during the run"):
        run(study, tmp_path / "run", [stage])
    assert not list(tmp_path.glob("run/parts/tune/*"))


@pytest.fixture
def upgrade(monkeypatch):
    """Edits a module's source as the next process would find it."""

    def forget():
        for each in ("fingerprint", "_module", "_definition", "_versions"):
            getattr(fingerprint, each).cache_clear()

    def edit(module=None, old="", new=""):
        if module:
            source = fingerprint._SOURCES[f"reasonscope.{module}"].decode()
            assert old in source
            edited = source.replace(old, new, 1).encode()
            monkeypatch.setitem(fingerprint._SOURCES, f"reasonscope.{module}", edited)
        forget()

    yield edit
    forget()


@pytest.mark.slow
def test_an_upgrade_recomputes_only_the_parts_that_its_changes_reach(study, tmp_path, upgrade):
    def counts():
        return count(out, "replies"), count(out, "scores")

    run(study, out := tmp_path / "run")
    written, graded = counts()
    upgrade("views.charts", "\ndef ", "\nprint()\ndef ")
    upgrade("backend.engine.edits", "\nclass ", "\n# A comment.\n\nclass ")
    assert run(study, out) == "" and counts() == (written, graded)

    upgrade("precompute.scorers.choice", "    def grade(", "    strict = True\n\n    def grade(")
    assert run(study, out) == "" and counts() == (written, graded)

    upgrade("precompute.scorers.pattern", "    def grade(", "    strict = True\n\n    def grade(")
    assert "a library has changed" in run(study, out) and counts() == (written, 2 * graded)

    upgrade("backend.engine.edits", "\nclass ", "\ntorch.set_num_threads(1)\nclass ")
    assert "a library has changed" in run(study, out) and counts() == (2 * written, 2 * graded)
    assert "changed" not in run(study, out) and len(list(out.glob("results-*.duckdb"))) == 2


def test_a_worker_that_differs_from_the_driver_is_refused(study, upgrade, monkeypatch):
    worker = Worker(type("Machine", (), {"study": study}), study.model)
    part = Part(replies.write, [], study.model)
    with pytest.raises(UserError, match="bfloat16 on one worker and float32 on another"):
        provenance.Provenance(study, "bfloat16", print).checked(part).work([], worker)
    checked = provenance.Provenance(study, "float32", print).checked(part)
    monkeypatch.setattr(fingerprint, "version", lambda name: "99")
    upgrade()
    with pytest.raises(UserError, match="same versions on every node"):
        checked.work([], worker)


def test_a_key_follows_the_functions_and_methods_among_the_inputs(study):
    def key(method_gives, function_gives):
        @dataclass
        class Input:
            def value(self):
                return method_gives

        part = Part(tune_meanwhile, {"nested": [Input(), lambda: function_gives]})
        return provenance.Provenance(study, "float32", print).key(part)

    assert key(1, 1) == key(1, 1) and len({key(1, 1), key(2, 1), key(1, 2)}) == 3


PROGRAM = '''
import numpy as np
import rich
from reasonscope import helpers
from .helpers import renamed as twice

SCALE, OFFSET = 2, 0
STEPS = {}

def register(step):
    STEPS[step.__name__] = step

@register
def step(x):
    return x + 10

def work(x):
    """Says what it does."""
    from reasonscope.helpers import late
    for _ in STEPS:
        x = helpers.Shift().apply(x) * SCALE
        x = rich.print(np.abs(x))
    return late(twice(x))

def unused():
    return 11
'''
HELPERS = """
class Shift:
    def apply(self, x):
        return x + 12

def renamed(x):
    return x + 13

def late(x):
    return x + 14

def other(x):
    return x + 15
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        *[(f" {n}", " 0", n not in (11, 15)) for n in range(10, 16)],
        ("2, 0", "2, False", True),
        ("        x = rich", "    x = rich", True),
        ("renamed as", "other as", True),
        ("Says what", "Tells what", False),
        ("numpy 2", "numpy 3", True),
        ("+cpu", "+cu128", False),
        ("rich 4", "rich 5", False),
    ],
)
def test_a_fingerprint_follows_all_that_can_change_a_result(old, new, counts, upgrade, monkeypatch):
    def of(program, helpers, versions):
        monkeypatch.setitem(fingerprint._SOURCES, "reasonscope.program", program.encode())
        monkeypatch.setitem(fingerprint._SOURCES, "reasonscope.helpers", helpers.encode())
        monkeypatch.setattr(fingerprint, "version", dict(map(str.split, versions.split(","))).get)
        upgrade()
        return fingerprint.fingerprint(frozenset({("reasonscope.program", "work")}))

    texts = PROGRAM, HELPERS, "numpy 2+cpu,rich 4"
    assert any(old in text for text in texts)
    assert (of(*texts) != of(*(text.replace(old, new) for text in texts))) == counts
