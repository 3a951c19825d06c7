"""Extraction and the sweep, against plain transformers and plain arithmetic."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import talker as talking
import torch

from reasonscope.backend.model import load_network, read_card
from reasonscope.backend.rows import Edit, Row, Sampling, Span
from reasonscope.errors import UserError
from reasonscope.precompute.methods import Extractor, Pairs
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.precompute.pipeline import STAGES, run_study
from reasonscope.precompute.runtime import machine
from reasonscope.precompute.stages.vectors import Pooled, fit
from reasonscope.precompute.sweep import trials as sweep
from reasonscope.precompute.sweep.replay import stored_replies
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.study.files import load_study

CORE = STAGES[: [stage.name for stage in STAGES].index("sweep") + 1]
TONE = {"positive": ["So gloomy."], "negative": ["So sunny!"]}


@pytest.fixture(scope="module")
def study(study_file):
    return load_study(study_file)


@pytest.fixture(scope="module")
def model(talker):
    card = read_card(talker)
    return card, load_network(card, "cpu")


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(machine, "load_engine", lambda *_: pytest.fail("weights were loaded"))


def small(model, /, **changes):
    settings = {
        "model": str(model),
        "layer": 1,
        "strengths": [0.8],
        "max_new_tokens": 6,
        "samples": 0,
        "memory_gb": 0.1,
        "tasks": {"talk": {"prompts": [f"Say {n}." for n in range(10)], "pattern": "rule"}},
        "contrasts": {"tone": TONE | {"tasks": ["talk"]}},
    }
    return Study.model_validate(settings | changes)


def run(study, out):
    run_study(study, out, stages=CORE)
    return Results(out)


def parts(out):
    """Of those that hold replies."""
    return {path: path.stat().st_mtime_ns for path in out.glob("parts/*/*/replies.parquet")}


def test_no_reply_is_lost_or_doubled(results, study):
    assert results.value("SELECT count(*) - count(DISTINCT reply_id) FROM replies") == 0
    assert results.value("SELECT count(*) FROM replies") == results.value(
        "SELECT count(*) FROM generations"
    )
    spec, strengths = study.tasks["inductive"], len(study.strengths)
    counts = results.rows(
        """SELECT split, decoding, count(*) AS n FROM generations
        WHERE arm = 'inductive' AND task = arm AND variant = 'weak' GROUP BY ALL ORDER BY ALL"""
    )
    assert [tuple(row.values()) for row in counts] == [
        ("dev", "greedy", spec.dev * strengths),
        ("test", "greedy", spec.test * strengths),
        ("test", "sampled", spec.test * study.samples),
    ]


def test_stored_replies_are_what_a_plain_hook_generates(results, study, model):
    card, network = model
    vector = results.rows("FROM vectors WHERE name = 'abductive'")[0]
    unit = torch.nn.functional.normalize(torch.tensor(vector["weights"]), dim=0)
    where = "task = 'abductive' AND arm IN (task, 'unsteered') AND split = 'dev' AND sample = 0"
    replies = stored_replies(study, results, where)[:9]
    for reply in replies:
        edit = Edit(("resid", 1), reply.strength * vector["residual_norm"] * unit)
        row = Row(card.prompt(reply.item.weak), (), Sampling(study.max_new_tokens), (edit,))
        plain.assert_same_tokens(reply.tokens, *plain.generate(network, row, card.stop_tokens))
        replayed = plain.forward(network, reply.row(card))[0][len(row.prompt) - 1 : -1]
        assert replayed.argmax(-1).tolist() == reply.tokens
    assert len({reply.text for reply in replies if reply.item_id == replies[0].item_id}) > 1


def test_a_vector_is_the_probe_of_its_pairs_plainly_pooled(results, study, model):
    card, network = model
    train = {r.reply_id: r for r in stored_replies(study, results, "split = 'train'")}
    states = {}
    for key, reply in train.items():
        if reply.task == "deductive":
            row = reply.row(card)
            stop = -1 if reply.finish == "length" else None  # the last token was never an input
            states[key] = plain.forward(network, row, layer=1)[1][len(row.prompt) : stop]
    pairs = results.rows("FROM pairs WHERE task = 'deductive'")
    for pair in pairs:
        strong, weak = train[pair["strong_reply"]], train[pair["weak_reply"]]
        assert (strong.variant, strong.score, weak.variant, weak.score) == ("strong", 1, "weak", 0)
    x = torch.stack([states[p[k]].mean(0) for k in ("strong_reply", "weak_reply") for p in pairs])
    probe = torch.nn.Linear(card.d_model, 1)
    for parameter in probe.parameters():
        torch.nn.init.zeros_(parameter)
    adam = torch.optim.Adam(probe.parameters(), 1e-3)
    for _ in range(study.extraction.steps):
        adam.zero_grad()
        torch.nn.BCEWithLogitsLoss()(
            probe(x)[:, 0], 1.0 * (torch.arange(len(x)) < len(pairs))
        ).backward()
        adam.step()
    vector = results.vectors()["deductive"]
    np.testing.assert_allclose(vector.weights[1], probe.weight.detach()[0], atol=1e-4)
    norms = torch.cat(list(states.values())).norm(dim=-1)
    assert vector.residual_norm == pytest.approx(np.median(norms), rel=1e-4)


def test_the_probe_recovers_a_planted_direction():
    rng = torch.Generator().manual_seed(0)
    planted = torch.nn.functional.normalize(torch.randn(2, 64, generator=rng), dim=1)
    y = torch.arange(600.0) % 2
    xs = [torch.randn(600, 64, generator=rng) + (4 * y[:, None] - 2) * each for each in planted]
    weights, _ = fit_probes(xs, [y, y], steps=600, lr=1e-2)
    assert (torch.cosine_similarity(weights, planted) > 0.8).all()
    torch.testing.assert_close(fit_probes(xs[:1], [y], 600, 1e-2)[0][0], weights[0])


def test_fits_on_many_threads_equal_plain_adam():
    """On a GPU each is a CUDA graph, and those share memory unless they take turns."""
    x, y = torch.randn(60, 512, generator=torch.Generator().manual_seed(0)), torch.arange(60.0) % 2
    probe = torch.nn.Linear(512, 1)
    adam = torch.optim.Adam([torch.nn.init.zeros_(p) for p in probe.parameters()], lr=1e-3)
    for _ in range(100):
        adam.zero_grad()
        torch.nn.BCEWithLogitsLoss()(probe(x)[:, 0], y).backward()
        adam.step()
    xs = [x.cuda() if torch.cuda.is_available() else x]
    with ThreadPoolExecutor(4) as pool:
        for weights, _ in pool.map(lambda _: fit_probes(xs, [y], 100, 1e-3), range(16)):
            torch.testing.assert_close(weights.cpu(), probe.weight.data, atol=1e-5, rtol=1e-3)


def test_a_probes_checks_are_on_folds_that_it_did_not_see():
    x = np.random.default_rng(0).normal(size=(200, 2000)).astype(np.float32)  # only to be memorised
    groups, strong = [str(n) for n in range(100)], np.arange(200) < 100
    data = Pairs(x[:100], x[100:], 0, 1.0), Pooled(x, groups * 2, groups, strong, strong, ~strong)
    inputs = "noise", "generated", None, 100, Extractor.named("probe"), *data
    [probe] = fit(inputs, SimpleNamespace(device="cpu"))["probes"]
    assert probe["train_accuracy"] == 1 and 0.35 < probe["held_out_accuracy"] < 0.65


def test_how_items_and_vectors_are_shared_among_lanes_changes_no_result(
    talker, tmp_path, monkeypatch
):
    task = {"puzzles": "abductive", "train": 11, "dev": 5, "test": 9}
    study = small(talker, tasks={"talk": task}, extraction={"samples": 3, "min_pairs": 2})
    whole = run(study, tmp_path / "whole")
    monkeypatch.setattr(sweep, "ITEMS_A_PART", {"train": 2, "dev": 2, "test": 2})
    shared = run(study, tmp_path / "shared")
    assert len(parts(tmp_path / "shared")) > 3 * len(parts(tmp_path / "whole"))
    monkeypatch.undo()
    monkeypatch.setattr(sweep, "LANE_ROWS", 1)
    by_vector = run(study, tmp_path / "by_vector")
    scored = [
        len([*(tmp_path / n).glob("parts/*/*/scores.parquet")]) for n in ("whole", "by_vector")
    ]
    assert scored[1] == scored[0] + 2, "the second vector has its own lane, on dev and on test"
    readouts = "SELECT reply_id, gold_option, stated_option FROM readouts"
    for sql in ("FROM generations", "FROM pairs", "FROM effects", "FROM choices", readouts):
        expected, *others = (
            each.rows(f"{sql} ORDER BY ALL") for each in (whole, shared, by_vector)
        )
        assert expected and others == [expected] * 2


def test_effects_are_paired_means_of_the_generations(results):
    frame = results.frame("FROM generations WHERE split = 'test' AND variant = 'weak'")
    keys = ["task", "arm", "strength", "decoding"]
    means = frame.groupby([*keys, "item_id"]).score.mean()
    effects = results.rows("FROM effects WHERE split = 'test' AND variant = 'weak'")
    assert len(effects) == len(frame.groupby(keys))
    for effect in effects:
        own = means[tuple(effect[key] for key in keys)]
        assert effect["score"] == pytest.approx(own.mean())
        if effect["arm"] != "unsteered":
            change = (own - means[effect["task"], "unsteered", 0, effect["decoding"]]).dropna()
            assert effect["delta"] == pytest.approx(change.mean())
            assert effect["delta_low"] <= effect["delta"] <= effect["delta_high"]
            assert (effect["fixed"], effect["broken"]) == ((change > 0).sum(), (change < 0).sum())
            assert effect["chosen"] or effect["decoding"] == "greedy"


def test_the_chance_band_holds_95_percent_of_random_cosines(results):
    x = np.random.default_rng(0).normal(size=(20_000, results.run["d_model"]))
    inside = np.abs(x[:, 0]) / np.linalg.norm(x, axis=1) < results.value(
        "SELECT chance FROM cosines"
    )
    assert inside.mean() == pytest.approx(0.95, abs=0.005)


def test_a_finished_study_reruns_without_weights_or_new_parts(
    study_run, study, tmp_path, no_weights
):
    out = shutil.copytree(study_run, tmp_path / "run")
    before = set(out.glob("parts/*/*"))
    run_study(study, out)
    assert set(out.glob("parts/*/*")) == before


def test_rescoring_and_new_vectors_leave_replies_alone(talker, tmp_path, monkeypatch):
    study = small(talker)
    count = "SELECT sum(score) FROM generations"
    matches, before = run(study, tmp_path).value(count), parts(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(machine, "load_engine", None)
        task = {"prompts": study.tasks["talk"].prompts, "pattern": "."}
        assert run(small(talker, tasks={"talk": task}), tmp_path).value(count) > matches
    other = TONE | {"negative": ["Bright."], "tasks": ["talk"]}
    results = run(small(talker, contrasts={**study.contrasts, "other": other}), tmp_path)
    added = parts(tmp_path).items() - before.items()
    assert len(added) == len(parts(tmp_path)) - len(before) == 1  # One strength needs no dev.
    assert results.value("SELECT count(*) FROM replies WHERE arm = 'other'") == 10


def test_a_task_with_too_few_pairs_says_so_and_the_others_go_on(talker, tmp_path):
    puzzles = {"puzzles": "abductive", "train": 3, "dev": 2, "test": 2}
    results = run(small(talker, tasks={**small(talker).tasks, "hard": puzzles}), tmp_path)
    note = results.value("SELECT message FROM notes WHERE kind = 'too_few_pairs'")
    assert note.startswith("hard has no vector: its 3 train items gave")
    assert "extraction.samples" in note
    assert set(results.column("SELECT task || arm FROM effects")) == {
        *("hardunsteered", "talkunsteered", "talktone")
    }


@pytest.mark.parametrize("steer_from", ["generated", "last_prompt_token"])
def test_answers_in_the_first_token_are_noted_unless_steering_reaches_it(
    talker, tmp_path, steer_from
):
    task = {"prompts": [f"Say {n}." for n in range(10)], "pattern": "(?s)."}
    results = run(small(talker, tasks={"talk": task}, steer_from=steer_from), tmp_path)
    kinds = results.column("SELECT kind FROM notes")
    assert ("first_token" in kinds) == (steer_from == "generated")


@pytest.mark.parametrize("part", ["thought", "answer"])
def test_a_thought_has_its_own_budget_and_steering(tmp_path, part):
    talking.save(tmp_path / "model", thinks=True)
    card = read_card(tmp_path / "model")
    network, [end] = load_network(card, "cpu"), card.encode(talking.THOUGHT_END)
    task = {"prompts": [f"Say {n} {'z' * n}" for n in range(10)], "pattern": "(?s)."}
    thinking = {"budget": 9, "steer": part}
    study = small(card.name, tasks={"talk": task}, thinking=thinking, samples=3, temperature=2)
    results = run(study, tmp_path / "run")
    replies = stored_replies(study, results, "arm = 'tone'")
    unfinished = [r for r in replies if end not in r.tokens and r.finish == "length"]
    assert unfinished and all(len(r.tokens) == 9 and r.answer is None for r in unfinished)
    finished = [r for r in replies if end in r.tokens]
    assert all(r.tokens.index(end) == r.thought_tokens for r in finished)
    assert max(len(r.tokens) - r.thought_tokens for r in finished) == 6
    added = torch.from_numpy(results.vectors()["tone"].at(0.8)[1])
    greedy = [r for r in finished if r.sample == 0]
    assert greedy
    for reply in greedy:
        at = Span(0, reply.thought_tokens) if part == "thought" else Span(reply.thought_tokens)
        edits = (Edit(("resid", 1), added, at=at),)
        row = Row(card.prompt(reply.messages), (), Sampling(len(reply.tokens)), edits)
        plain.assert_same_tokens(reply.tokens, *plain.generate(network, row, card.stop_tokens))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer": 4}, "layer = 4 is out of range.*from 0 to 3"),
        ({"contrasts": {"tone": TONE | {"layer": 9}}}, "contrasts.tone.layer = 9"),
        (
            {"contrasts": {"tone": TONE | {"negative": [""]}}},
            "text 1 in contrasts.tone: It is empty",
        ),
        ({"max_new_tokens": 4090}, "context of 4,096. Shorten the prompt or lower max_new_tokens"),
        ({"thinking": {"budget": 5}}, "no token that ends a thought"),
        ({"chat_template": {"enable_thinkng": False}}, "no argument enable_thinkng"),
        ({"model": "./nowhere"}, "no model folder .*nowhere"),
        (
            {"tasks": {"talk": {"file": "absent.csv", "pattern": "a", "weak_prompt": "{q}"}}},
            "absent.csv",
        ),
    ],
)
def test_mistakes_surface_before_weights_load(talker, tmp_path, no_weights, changes, message):
    with pytest.raises(UserError, match=message) as error:
        run_study(small(talker, **changes), tmp_path)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "results.duckdb").exists()
