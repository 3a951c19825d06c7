"""Whole studies that are scored by judges on a loopback server, and then scored again."""

import html
import re
import shutil
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
import tomli_w
from chat_server import completion, serve

import reasonscope as rs
from reasonscope.clients import chat
from reasonscope.precompute.pipeline import STAGES, resolve, run_study
from reasonscope.precompute.preview import count_calls, count_replies
from reasonscope.precompute.runtime import machine
from reasonscope.precompute.scorers import SCORERS, scorer
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.study import Study

pytestmark = pytest.mark.slow

JUDGED = STAGES[: [stage.name for stage in STAGES].index("unscored") + 1]
PROMPTS = [f"Say {n}." for n in range(12)]


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A judge that counts the rubric's first letter in the reply, unless `odd` answers first."""
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(chat, "BACKOFF", 0)

    def respond(body):
        asked = body["messages"][0]["content"]
        reply = html.unescape(re.search(r"(?s)<reply>\n(.*)\n</reply>", asked)[1])
        return served.odd(reply) or completion(str(min(9, reply.count(asked[0]))))

    with serve(respond) as served:
        served.odd = lambda reply: None
        yield served


def keys(talker, server, main="e", further="a", **task):
    judges = {"main": main, "further": further}
    return {
        **{"model": str(talker), "layer": 1, "strengths": [0.8], "max_new_tokens": 6},
        **{"samples": 1, "memory_gb": 0.1},
        "scorers": {
            name: {"rubric": rubric, "model": "m", "base_url": server.url}
            for name, rubric in judges.items()
        },
        "tasks": {"talk": {"prompts": PROMPTS, "scorer": "main", "scores": ["further"]} | task},
        "contrasts": {"tone": {"positive": ["Gloomy."], "negative": ["Sunny!"], "tasks": ["talk"]}},
    }


def run(settings, out):
    run_study(Study(**settings), out, stages=JUDGED)
    return rs.open(out)


def counts(results, letter, name=None):
    """Whether the main scores, or the further ones of this name, count the letter."""
    table = f"(FROM other_scores WHERE name = '{name}')" if name else "scores"
    rows = results.rows(f"SELECT text, score FROM replies JOIN {table} USING (reply_id)")
    right = all(row["score"] == min(9, row["text"].count(letter)) / 9 for row in rows)
    return right and len({row["score"] for row in rows}) > 1


def test_new_scorers_and_rubrics_generate_nothing_and_pay_once(
    talker, server, tmp_path, monkeypatch
):
    with run(first := keys(talker, server), tmp_path / "run") as results:
        assert counts(results, "e") and counts(results, "a", "further")
        assert results.column("SELECT arm FROM verdicts") == ["tone"]
        means = results.column(
            """SELECT avg(score) FROM replies JOIN other_scores USING (reply_id)
            WHERE split = 'test' AND arm IN ('unsteered', 'tone') GROUP BY arm ORDER BY arm"""
        )
        delta = "SELECT delta FROM other_effects WHERE split = 'test' AND arm = 'tone'"
        assert results.value(delta) == pytest.approx(means[0] - means[1])
        study = resolve(Study(**first))
        assert count_calls(study, load_tasks(study)["talk"]) == {
            "main": results.value("SELECT count(*) FROM scores"),
            "further": results.value("SELECT count(*) FROM other_scores"),
        }
    bodies = [str(call.body) for call in server.calls]
    assert len(set(bodies)) == len(bodies)

    monkeypatch.setattr(machine, "load_engine", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.setitem(vars(SCORERS), "_found", SCORERS._found.copy())
    monkeypatch.setattr(SCORERS, "_registered", SCORERS._found)
    scorer("own", behaviour=True, continuous=True)(lambda b: [r.text.count("s") / 9 for r in b])
    with run(keys(talker, server, "l", "o", scores=["further", "own"]), tmp_path / "run") as new:
        assert counts(new, "l") and counts(new, "o", "further") and counts(new, "s", "own")


def test_a_rubric_that_changes_the_choice_writes_no_reply_twice(talker, server, tmp_path):
    chosen = set()
    for rubric in ("e, and more is better", "e, and less is better"):
        prompts = [f"Say {n}." for n in range(40)]
        settings = keys(talker, server, rubric, scores=[], direction="up", prompts=prompts)
        with run(settings | {"strengths": [-0.3, 0.3]}, tmp_path / "run") as results:
            chosen.add(results.value("SELECT strength FROM choices"))
        server.odd = lambda reply: completion(str(max(0, 9 - reply.count("e"))))
    files = tmp_path.glob("run/parts/*/*/replies.parquet")
    written = [each for file in files for each in pq.read_table(file)["reply_id"].to_pylist()]
    assert len(chosen) > 1 and len(set(written)) == len(written)


def test_a_failure_publishes_no_verdict_and_an_unscored_reply_is_told(talker, server, tmp_path):
    settings, out, seen, lock = keys(talker, server), tmp_path / "run", [], threading.Lock()
    server.odd = lambda reply: (404, {}, {})
    with pytest.raises(rs.UserError, match=r"trial call of scorers\.main.*404"):
        run(settings, out)
    assert len(server.calls) == 1 and not out.exists()

    def fails_on_one(reply):
        with lock:
            seen.extend([reply] * ("Paris" not in reply))
        return (503, {}, {}) if seen[:1] == [reply] else None

    server.odd = fails_on_one
    with pytest.raises(rs.UserError, match="answered 503"):
        run(settings, out)
    with rs.open(out) as results:
        assert not results.rows("FROM verdicts") and not results.rows("FROM effects")

    server.odd = lambda reply: completion("I cannot say.") if reply == seen[0] else None
    with run(settings, out) as results:
        unscored = results.column("SELECT text FROM generations WHERE score IS NULL")
        assert {text.strip() for text in unscored} == {seen[0]}
        assert f"main gave no score to {len(unscored)} of" in " ".join(results.notes())
        assert results.rows("FROM verdicts")


def test_a_further_score_that_falls_counts_unless_it_is_only_reported(talker, server, tmp_path):
    settings = keys(talker, server, scorer="pattern", pattern="never written")
    settings |= {"strengths": [3], "verdict": {"max_kl": 1e6}}
    with run(settings, tmp_path / "run") as results:
        plain = results.column("SELECT text FROM replies WHERE arm = 'unsteered'")
    server.odd = lambda reply: completion("9" if reply in map(str.strip, plain) else "0")
    for guard in (True, False):
        settings["scorers"]["further"] |= {"rubric": "Is it as before?", "guard": guard}
        with run(settings, tmp_path / "run") as results:
            assert results.value("SELECT max(delta) FROM other_effects") < -0.5
            found = results.rows("FROM side_effects WHERE found AND measure = 'other_score'")
            assert bool(found) == guard


def test_a_copied_file_is_rescored_into_another(talker, server, tmp_path, command):
    run(keys(talker, server), tmp_path / "run").close()
    before = shutil.copy(tmp_path / "run/results.duckdb", tmp_path / "gpu.duckdb").read_bytes()
    edited = keys(tmp_path / "no model", server, "l", "o")
    (tmp_path / "new.toml").write_text(tomli_w.dumps(edited))
    assert "exists" in command("rescore", "gpu.duckdb", "new.toml", "--out", "gpu.duckdb")[0]
    code, said = command("rescore", "gpu.duckdb", "new.toml", "--out", "new.duckdb")
    assert code == 0 and "no strength or verdict rests on it" in said
    assert "rest on its earlier scores" in " ".join(said.split())
    assert (tmp_path / "gpu.duckdb").read_bytes() == before
    with rs.open("new.duckdb") as new, rs.open("gpu.duckdb") as old:
        assert counts(new, "e") and counts(new, "l", "main") and counts(new, "o", "further")
        assert len(new.rows("FROM other_effects")) == 2 * len(old.rows("FROM other_effects"))
        assert new.verdicts().equals(old.verdicts()) and new.report()


def test_python_scores_a_cached_run_again_against_references(talker, server):
    model = rs.load(talker, memory_gb=0.1)
    vector = rs.Vector({1: np.ones(model.card.d_model, np.float32)})
    rows = [{"q": prompt, "a": f"Gold {prompt}"} for prompt in PROMPTS]
    task = rs.Task(rows, weak_prompt="{q}", gold="a", scorer="main")
    used, lean = [], {"max_new_tokens": 6, "features": {"enabled": False}}
    for letter in "el":
        judges = keys(talker, server, letter + " {reference}")["scorers"]
        with model.judge(vector, task, [0.5], scorers=judges, **lean) as results:
            assert counts(results, letter) and not results.value("SELECT behaviour FROM tasks")
            assert results.value("SELECT count(unrelated_score) FROM readouts")
        used.append(model.engine.tokens_run)
    assert used[0] == used[1]


@pytest.mark.parametrize(
    "task",
    [
        {"pattern": "rule"},
        {"options": ["A", "B"], "target": "A", "readout": "likelihood"},
    ],
)
def test_a_dry_run_counts_layer_candidates(talker, server, tmp_path, task):
    settings = keys(talker, server) | {"tasks": {"talk": {"prompts": PROMPTS} | task}}
    settings["contrasts"]["tone"] |= {"layer": [0, 1], "strengths": [-0.5, 0.5]}
    with run(settings, tmp_path / "run") as results:
        # The chosen candidate's rows are copied to the vector, and not written twice.
        written = results.value(
            "SELECT count(*) FROM replies WHERE arm IN ('unsteered', 'tone', 'tone/layer-0')"
        )
    study = Study(**settings)
    assert sum(count_replies(study, load_tasks(study)["talk"])[:2]) == written


def test_a_further_scorer_that_does_not_fit_is_refused_early(talker, server, tmp_path):
    for scores, message in (("nice", 'no scorer "nice"'), ("exact", "no right answers")):
        with pytest.raises(rs.UserError, match=f"Task talk.*{message}"):
            run(keys(talker, server, scores=[scores]), tmp_path / "run")
    assert not server.calls
