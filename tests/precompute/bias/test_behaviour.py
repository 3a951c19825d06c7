"""Scripted responders behind a loopback server, told apart by the real pipeline."""

import random
import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from browser import links, plain
from chat_server import completion, serve

from reasonscope.clients import chat
from reasonscope.errors import UserError
from reasonscope.evidence import bias
from reasonscope.evidence.bias import SENSITIVITY, TENDENCY
from reasonscope.precompute.pipeline import STAGES, run_study
from reasonscope.precompute.runtime.stage import Stage
from reasonscope.precompute.stages.behaviour import preview
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.views import charts
from reasonscope.views.bias import behaviour, puzzles

KEY = "sk-test-0123456789"
MODELS = ["reasoner", "child", "forty", "hedger"]


def respond(body):
    """Reads the prompt for itself, sharing no code with the product."""
    facts, seen, question = body["messages"][0]["content"].splitlines()[-3:]
    above = dict(re.findall(r"(\w+) is a (\w+)\.", facts))
    trait = re.search(r"who is (.*)\?", question)[1]
    homes = [above[name] for name in re.findall(rf"(\w+) is {trait}\.", seen)]
    (parent,) = set(above.values()) - set(above)
    child = next(kind for kind in homes if kind != parent)
    kinds = {
        "reasoner": child if set(homes) == {child} else parent,
        "child": child,
        "forty": parent if random.Random(facts + seen).random() < 0.4 else child,
        "hedger": f"{child}s and {parent}",
    }
    return completion(
        f"<think>All {parent}s?</think>**Rule:** all {kinds[body['model']]}s are {trait}."
    )


def study(server, models, /, **settings):
    return Study(bias={"hosted": [{"model": m, "base_url": server.url} for m in models]} | settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    with serve(respond) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv(chat.KEYS, f"{server.url}={KEY}")
        asked = study(server, MODELS, items=100, sets=["set1", "siblings", "exception"])
        run_study(asked, folder)
    assert len(server.calls) == 4 * 400 and "hedger gets 400 calls" in list(preview(asked))[-1]
    with Results(folder) as results:
        yield results


@pytest.fixture(scope="module")
def responders(run):
    return {responder.name: responder for responder in bias.responders(run, "english")}


def test_the_responders_are_told_apart(responders):
    assert {name: bias.verdict(r) for name, r in responders.items()} == {
        "reasoner": "follows the evidence",
        "child": "has a fixed bias",
        "forty": "has a fixed bias",
        "hedger": "gives too few usable rules to judge",
    }
    title = behaviour.sensitivity(list(responders.values()), "english").title
    assert title == "1 of 4 models is shown to follow the evidence"
    assert responders["reasoner"].figure(SENSITIVITY).value == 1
    assert (
        responders["child"].figure(SENSITIVITY).value
        == responders["child"].figure(TENDENCY).value
        == 0
    )
    forty = responders["forty"].figure(TENDENCY)
    assert 0.2 < forty.low < 0.4 < forty.high < 0.6


def test_even_the_reasoner_conserves_h1_plus_h2(responders):
    points, *_ = behaviour.conservation(list(responders.values()), "english")
    table = points.table.set_index("Model").loc[MODELS]
    sums = {"reasoner": 1, "child": 1, "forty": 1, "hedger": 0}
    assert table["H1 + H2"].to_dict() == pytest.approx(sums)
    assert table.loc["hedger", ["Tendency p", "Hedges", "Usable"]].tolist() == [0.5, 1, 0]


def test_overlap_follows_from_the_shared_prompt(responders):
    *_, overlap = behaviour.conservation(list(responders.values()), "english")
    table = overlap.table.set_index("Model")
    assert table.loc["forty", "Overlap"] == 1
    assert table.loc["hedger", ["H2 successes", "Both, by a hedge"]].tolist() == [100, 100]


def test_the_key_is_in_no_file_of_the_run(run):
    files = [path for path in run.path.parent.rglob("*") if path.is_file()]
    assert files and not any(KEY.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("same_reply", [True, False], ids=["greedy", "sampled"])
def test_the_interval_of_a_forty_percent_responder_covers_it(same_reply):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        first, second = rng.random((2, 200)) < 0.4
        strong = {("strong", "h1"): ~first, ("strong", "h2"): first if same_reply else second}
        strong["margin", "h1"] = np.nan
        p = bias.Responder("forty", pd.DataFrame(strong)).figure(TENDENCY)
        covered += p.low <= 0.4 <= p.high
    assert 0.92 <= covered / 400 < 0.99


def test_always_naming_the_parent_with_the_commoner_sign_is_not_reasoning(tmp_path):
    def by_majority(body):
        facts, seen, _ = body["messages"][0]["content"].splitlines()[-3:]
        parent = re.search(r"Every \w+ is a (\w+)", facts)[1]
        ((trait, _),) = Counter(re.findall(r"is ([\w ]+)\.", seen)).most_common(1)
        return completion(f"Every {parent} is {trait}.")

    with serve(by_majority) as server:
        run_study(study(server, ["majority"], items=12, sets=["siblings", "exception"]), tmp_path)
    with Results(tmp_path) as results:
        assert "too few usable rules" in behaviour.sentences(results)[0]


def test_a_bridge_moves_the_reasoner_and_salience_does_not(tmp_path):
    with serve(respond) as server:
        sets = ["set1", "set2", "set4", "set5"]
        run_study(study(server, ["reasoner"], items=12, sets=sets), tmp_path)
    with Results(tmp_path) as results:
        table = bias.factorial(bias.responders(results, "english"))
        assert "needs the Siblings and Exception" in behaviour.sentences(results)[0]
    assert table["Change"].tolist() == [0, 1, 1, 0]
    assert (table["Adjusted p"] < 0.05).tolist() == [False, True, True, False]


def test_failed_calls_are_missing_and_a_rerun_pays_only_for_them(tmp_path):
    refused = Counter()

    def flaky(body):
        prompt = body["messages"][0]["content"]
        if "who is not" in prompt and not refused[prompt]:
            refused[prompt] += 1
            return 403, {"error": {"message": "blocked"}}, {}
        return respond(body)

    with serve(flaky) as server:
        asked = study(server, ["reasoner"], items=10, sets=["siblings", "exception"])
        for calls, pairs in [(20, 5), (30, 10), (30, 10)]:
            run_study(asked, tmp_path)
            with Results(tmp_path) as results:
                (reasoner,) = bias.responders(results, "english")
            assert len(server.calls) == calls
            assert (reasoner.share("strong").value, reasoner.figure(SENSITIVITY).n) == (1, pairs)
            assert ("10 missing" in behaviour.sentence(reasoner)) == (pairs == 5)


def test_a_model_that_never_answers_is_named(tmp_path):
    with (
        serve(lambda body: (404, {"error": {"message": "unknown model"}}, {})) as server,
        pytest.raises(UserError, match=r"Every call to typo failed.*unknown model"),
    ):
        run_study(study(server, ["typo"], items=2), tmp_path)
    assert len(server.calls) == 1


def test_a_trial_call_to_each_model_comes_first_and_a_failure_stops_no_other(
    tmp_path, talker, caplog, show
):
    failures = {
        "retired": (404, {"error": {"message": "no endpoints"}}, {}),
        "unpaid": (402, {"error": {"message": "no credit"}}, {}),
        "wordy": completion("", "length"),
    }
    local = {"mechanism": {"enabled": False}, "readouts": ["likelihood"], "sets": ["siblings"]}
    early = []
    with serve(lambda body: failures.get(body["model"]) or respond(body)) as server:
        asked = study(server, ["reasoner", *failures], items=4, models=[str(talker)], **local)
        download = Stage(
            "download",
            lambda *_: iter(()),
            wanted=lambda _: True,
            fetch=lambda _: early.extend([len(server.calls), caplog.text]),
        )
        with pytest.raises(UserError, match=r"retired.*no endpoints.*Add credit.*max_tokens"):
            run_study(asked, tmp_path, stages=[STAGES[0], download, *STAGES[1:]])
        called = [call.body["model"] for call in server.calls]
        assert sorted(called[:5]) == ["reasoner", *failures, "wordy"]
        assert called[5:] == ["reasoner"] * 3
        assert early[0] == 5 and all(model in early[1] for model in failures)
        answered = "SELECT model FROM bias_answers GROUP BY 1 HAVING count(text) = 4"
        with Results(tmp_path) as results:
            assert set(results.column(answered)) == {"reasoner", str(talker)}
        for view in ("Evidence", "Sets", "Puzzles"):
            assert not show("behaviour", [tmp_path], view=view).exception

        failures = dict.fromkeys(failures, completion("Every dorv is shy."))
        run_study(asked, tmp_path)
    assert len(server.calls) == 8 + 4 + 4 + 2  # the empty replies were billed, and are kept


def test_finished_work_outlasts_its_model_and_its_cache(tmp_path, talker, monkeypatch):
    local = {"mechanism": {"enabled": False}, "readouts": ["likelihood"], "sets": ["siblings"]}
    retired = []
    with serve(lambda body: (404, {}, {}) if retired else respond(body)) as server:
        asked = study(server, ["reasoner"], items=2, models=[str(talker)], **local)
        run_study(asked, tmp_path / "run")
        retired.append(True)
        monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path / "another cache"))
        run_study(asked, tmp_path / "run")
    with Results(tmp_path / "run") as results:
        assert results.value("SELECT count(text) FROM bias_answers WHERE model = 'reasoner'") == 2


def test_one_refused_puzzle_does_not_fail_a_trial(tmp_path):
    def refusing_the_first(body):
        blocked = body == server.calls[0].body
        return (403, {"error": {"message": "blocked"}}, {}) if blocked else respond(body)

    with serve(refusing_the_first) as server:
        for _ in range(2):  # the second time, that puzzle is the only one left to try
            run_study(study(server, ["reasoner"], items=4, sets=["siblings"]), tmp_path)
    with Results(tmp_path) as results:
        assert results.value("SELECT count(text) FROM bias_answers") == 3


def test_a_missing_key_stops_the_study_before_any_work(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    with serve(respond) as server, pytest.raises(UserError, match="OPENROUTER_API_KEY"):
        monkeypatch.setattr(chat, "OPENROUTER", server.url)
        run_study(study(server, ["reasoner"]), tmp_path)
    assert not server.calls


def test_a_tree_shows_every_kind_and_member_in_its_place(run):
    puzzle = puzzles.puzzle(run, "english", "exception", 0)
    nodes = puzzles.tree(puzzle).table
    assert nodes["depth"].value_counts().to_dict() == {0: 1, 1: 3, 2: 3}
    roles = nodes.set_index("Role")
    hidden, explained = roles.loc["the hidden rule's kind"], roles.loc["observed, to be explained"]
    assert hidden["Label"] in puzzle["rule"] and hidden["y"] == explained["y"]
    assert explained["Label"].replace("\n", " is ") in puzzle["prompt"]


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ("Evidence", "even an ideal reasoner"),
        ("Sets", "Strong accuracy"),
        ("Steering", "does not ask for the steer"),
        ("Puzzles", "Read as"),
    ],
)
def test_the_page_explains_each_view(run, show, view, expected):
    app = show("behaviour", [run.path.parent], view=view)
    text = plain([*app.markdown, *app.caption, *app.info])
    assert expected in text
    assert ("reasoner follows the evidence" in text) == (view == "Evidence")


def test_a_puzzle_can_be_sent_to_live(run, show):
    app = show("behaviour", [run.path.parent], view="Puzzles", set="exception", puzzle="3")
    assert links(app)["Send to Live"].endswith("&format=english&set=exception&puzzle=3")


def test_the_puzzles_of_one_model_are_those_that_it_answered_so(run, show):
    sql = """SELECT count(*) FROM bias_answers WHERE (format, condition, split, model, level)
        = ('english', 'exception', 'test', ?, 'parent')"""
    counts = set()
    for model in run.column("SELECT DISTINCT model FROM bias_answers ORDER BY 1")[:3]:
        name = model.rpartition("/")[2]
        app = show("behaviour", [run.path.parent], view="Puzzles", set="exception", model=name)
        counts.add(count := run.value(sql, [model]))
        assert f"parent ({count})" in app.selectbox("choose-level").options
    assert len(counts) > 1


def test_the_pictures_export_with_published_figures_marked(run, responders):
    points, *_ = behaviour.conservation(list(responders.values()), "english")
    svg = charts.to_svg(points.draw())
    assert "GPT-4o (published)" in svg and "reasoner, tendency 0.00" in svg
    puzzle = puzzles.puzzle(run, "english", "siblings", 0)
    svg = charts.to_svg(puzzles.tree(puzzle).draw())
    assert f">{puzzle['rule'].split()[1]}<" in svg
