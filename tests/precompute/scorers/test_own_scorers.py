"""A user's scorer is a few lines in one place, and a study really runs it."""

import subprocess
import sys

import numpy as np
import pytest

from reasonscope.errors import UserError
from reasonscope.precompute import scorers
from reasonscope.precompute.pipeline import STAGES, run_study
from reasonscope.precompute.runtime import machine
from reasonscope.precompute.runtime.stage import digest
from reasonscope.precompute.scorers import SCORERS, Grade, scorer
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.task import Item
from reasonscope.registry import load_plugin
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.study.tasks import TaskSpec

UP_TO_VERDICTS = STAGES[: [stage.name for stage in STAGES].index("verdicts") + 1]
ITEM = Item(id="7", split="test", group="7", gold="A", weak=[{"role": "user", "content": "Hi."}])
SOURCE = """
from reasonscope.precompute.scorers import scorer

WORD = "rule"

@scorer("own", behaviour=True)
def own(batch):
    return [WORD in response.text for response in batch]
"""


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    """What a test registers is forgotten, and its first look-up searches afresh."""
    SCORERS["choice"]
    monkeypatch.setattr(SCORERS, "_registered", dict(SCORERS._registered))
    monkeypatch.delitem(vars(SCORERS), "_found")
    yield
    for name in ("own_scorer", f"{scorers.__name__}.own_scorer"):
        sys.modules.pop(name, None)


def in_a_plugin(source, folder, monkeypatch):
    (folder / "own_scorer.py").write_text(source)
    load_plugin(folder / "own_scorer.py")


def in_a_notebook(source, folder, monkeypatch):
    exec(source, {"__name__": "__main__"})


def in_the_package(source, folder, monkeypatch):
    (folder / "own_scorer.py").write_text(source)
    monkeypatch.setattr(scorers, "__path__", [*scorers.__path__, str(folder)])


def behind_an_entry_point(source, folder, monkeypatch):
    (folder / "own_scorer.py").write_text(source)
    (about := folder / "own-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: own\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[reasonscope.plugins]\nown = own_scorer\n")
    monkeypatch.syspath_prepend(folder)


def study(model, **task):
    tone = {"positive": ["So gloomy."], "negative": ["So sunny!"], "tasks": ["talk"]}
    return Study(
        model=str(model),
        **{"layer": 1, "strengths": [0.8], "max_new_tokens": 6, "samples": 0, "memory_gb": 0.1},
        tasks={"talk": {"prompts": [f"Say {n}." for n in range(10)], "scorer": "own", **task}},
        contrasts={"tone": tone},
    )


def scored(out, word):
    """Whether the scores are those of looking for `word`, and are not all alike."""
    with Results(out) as results:
        rows = results.rows("SELECT text, score FROM generations")
    right = all(row["score"] == (word in row["text"]) for row in rows)
    return right and {row["score"] for row in rows} == {0, 1}


@pytest.mark.parametrize("put", [in_a_plugin, in_a_notebook, in_the_package, behind_an_entry_point])
def test_a_scorer_of_one_file_runs_in_a_study(put, talker, tmp_path, monkeypatch):
    put(SOURCE, tmp_path, monkeypatch)
    run_study(study(talker, direction="up"), out := tmp_path / "run", stages=UP_TO_VERDICTS)
    assert scored(out, "rule")
    with Results(out) as results:
        assert results.rows("SELECT scoring, behaviour, floor, arm FROM tasks, verdicts") == [
            {"scoring": "own", "behaviour": True, "floor": None, "arm": "tone"}
        ]


@pytest.mark.parametrize("put", [in_a_plugin, in_a_notebook])
def test_an_edit_regrades_and_generates_nothing(put, talker, tmp_path, monkeypatch):
    def run(source):
        put(source, tmp_path, monkeypatch)
        names = [stage.name for stage in STAGES]
        run_study(study(talker), tmp_path / "run", stages=STAGES[: names.index("sweep") + 1])
        return set(tmp_path.glob("run/parts/*/*"))

    first = run(SOURCE)
    monkeypatch.setattr(machine, "load_engine", lambda *_: pytest.fail("weights were loaded"))
    assert run(f'# A comment.\n{SOURCE}\nscorer("unrelated")(len)') == first
    assert scored(tmp_path / "run", "rule")
    run(SOURCE.replace("rule", "because"))
    assert scored(tmp_path / "run", "because")


def test_an_unknown_scorer_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match=r'Task talk: There is no scorer "own"\. .*--plugin'):
        run_study(study(tmp_path / "no model"), tmp_path / "run")
    assert not list(tmp_path.glob("run/parts/*"))


def test_a_class_declares_how_its_task_is_loaded(tmp_path):
    @scorer("own", floor=lambda golds: 1 / len(golds))
    class Letters:
        continuous = True

        def read_gold(self, answer):
            if not answer.isalpha():
                raise ValueError("use letters")
            return answer.lower()

        def grade(self, batch):
            return np.array([len(set(r.text) & set(r.item.gold)) / 4 for r in batch], np.float32)

    (table := tmp_path / "words.csv").write_text("q,a\n1,WORD\n2,WORD\n3,WORD\n")
    spec = TaskSpec(file=table, scorer="own", gold="a", weak_prompt="{q}")
    task = load_task("words", spec)
    assert (task.floor, task.scorer.success, task.scorer.failure) == (0.5, 0.5, 0.5)
    assert task.scorer.grade("<think>word</think> row", task.items[0]) == Grade("row", score=0.75)
    assert task.scorer.grade("<think>word", task.items[0]) == Grade()
    table.write_text("q,a\n1,WORD\n2,W0RD\n")
    with pytest.raises(UserError, match=r"words\.csv, line 3: use letters"):
        load_task("words", spec)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        *[(each, "a list of 1 scores") for each in (None, 1, [1, 1])],
        *[([each], "item 7 the score") for each in (2, float("nan"), None, "1")],
        ([0.5], "continuous=True"),
        ([Grade("C")], "an option of item 7"),
    ],
)
def test_a_result_that_is_no_score_is_refused(returned, message):
    scorer("own", has_options=True)(lambda batch: returned)
    with pytest.raises(UserError, match=f'The scorer "own": .*{message}'):
        Grader("own").grade("Hello.", ITEM.model_copy(update={"options": ("A", "B")}))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rule"', "rule", "line 4: NameError"),
        ("(batch):", "(batch)", "SyntaxError.*line 7"),
        ("behaviour", "behavior", "line 6.*no property behavior"),
        ('("own", behaviour=True)', "", "Give the scorer a name"),
    ],
)
def test_a_faulty_plugin_is_named_with_its_line(old, new, message, tmp_path):
    with pytest.raises(UserError, match=f"own_scorer.py.*{message}"):
        in_a_plugin(SOURCE.replace(old, new), tmp_path, None)


def test_a_key_follows_a_scorers_properties_and_its_class():
    def key(score=1, **properties):
        @scorer("own", **properties)
        class Own:
            def grade(self, batch):
                return [score] * len(batch)

        return digest(Grader("own"))

    assert key() == key() and len({key(), key(0), key(continuous=True)}) == 3


def test_a_plugin_reaches_a_process_that_lacks_its_file_and_torch(tmp_path):
    """It is pickled as Ray sends a job to a worker."""
    ray = pytest.importorskip("ray")
    in_a_plugin(SOURCE, tmp_path, None)
    (tmp_path / "own_scorer.py").unlink()
    program = """
import pickle, sys
graders, item = pickle.load(sys.stdin.buffer)
print([g.grade(text, item).score for g in graders for text in ("a rule", "A")])
print({"torch", "nltk"} & set(sys.modules))
"""
    job = ray.cloudpickle.dumps(([Grader("own"), Grader("exact")], ITEM))
    printed = subprocess.check_output([sys.executable, "-c", program], input=job)
    assert printed.decode().splitlines() == ["[1.0, 0.0, 0.0, 1.0]", "set()"]
