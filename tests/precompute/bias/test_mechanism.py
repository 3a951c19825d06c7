"""The readout, probes, lens, patching and features of the fixed-bias study."""

import numpy as np
import plain
import pytest
import talker
import tiny
import torch
from browser import plain as read
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler

from reasonscope.backend.analysis.patching import Cell
from reasonscope.backend.analysis.reference import Reference
from reasonscope.backend.engine import load_engine
from reasonscope.backend.model import read_card
from reasonscope.backend.rows import Row, Sampling, Span
from reasonscope.backend.steering import steering_edits
from reasonscope.evidence import bias
from reasonscope.precompute.bias import decoding
from reasonscope.precompute.bias.entailment import entails
from reasonscope.precompute.bias.mechanism import DIRECTION, contrasted, patch_layers
from reasonscope.precompute.bias.ontology import generate
from reasonscope.precompute.bias.prompts import as_choice
from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.vectors import Vector
from reasonscope.views.bias import mechanism

SAE = {"expansion": 2, "active": 8, "tokens": 1500, "epochs": 4, "min_explained_variance": -10}
BIAS = {
    "items": 3,
    "sets": ["set1", "siblings", "exception"],
    "readouts": ["likelihood", "written"],
    "max_new_tokens": 2,
    "strengths": [2.0],
    "steered_items": 2,
    "mechanism": {"items": 8, "min_class": 6, "max_items": 64, "pairs": 2, "sae": SAE},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mechanism")
    bias = BIAS | {"models": [str(tiny.folder("qwen3"))]}
    run_study(
        Study(model=str(tiny.folder("llama")), layer=1, device="cpu", memory_gb=0.25, bias=bias),
        folder,
    )
    with Results(folder) as results:
        yield results


def whole_rule_scores(engine, puzzle, vector=None, strength=0.0):
    prompt = engine.card.prompt([{"role": "user", "content": puzzle.prompt}])
    scores = []
    for rule in puzzle.candidates:
        reply = engine.card.encode(puzzle.say(rule)[:-1])
        logits, _ = plain.forward(
            engine.network, Row(prompt, reply, edits=steering_edits(vector, strength))
        )
        scores.append(logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(reply)), reply].sum())
    return torch.stack(scores)


@pytest.mark.parametrize(
    ("family", "arm"), [("llama", "unsteered"), ("qwen3", "unsteered"), ("llama", DIRECTION)]
)
def test_the_likelihood_readout_equals_plain_transformers(run, family, arm):
    rows = run.rows(
        """FROM bias_answers
        WHERE (model, arm, readout, split, item) = (?, ?, 'likelihood', 'test', 1)""",
        [str(tiny.folder(family)), arm],
    )
    assert len(rows) == 4
    for row in rows:
        puzzle = generate(row["condition"], 1)
        scores = whole_rule_scores(
            tiny.engine(family), puzzle, run.vectors().get(arm), row["strength"]
        )
        assert row["margin"] == pytest.approx(float(scores[0] - scores[1:].max()), abs=2e-3)
        assert row["text"] == puzzle.say(puzzle.candidates[scores.argmax()])
        assert row["level"] == ("parent" if row["margin"] > 0 else "child")


@pytest.mark.parametrize(
    ("token", "opening", "ending"),
    [
        ("</think>", "<think>", "</think>\n\n"),
        ("</think>", "{% if enable_thinking is false %}<think></think>{% endif %}", "</think>"),
        ("<|channel|>", "", ":<|channel|>final<|message|>"),
    ],
)
def test_a_thinking_model_is_taken_to_its_answer(token, opening, ending):
    card = read_card(tiny.folder("llama"))
    card.tokenizer.add_tokens([token])
    card.tokenizer.chat_template = tiny.TEMPLATE.replace("assistant:", f"assistant:{opening}")
    choice = as_choice(card, generate("set5", 0), {})
    assert card.decode(choice.row.prompt + choice.row.reply).endswith(f"{ending}Every ")


def test_a_written_reply_gets_the_thinking_budget_if_its_model_thinks(tmp_path):
    talker.save(tmp_path / "model", thinks=True)
    engine, other = load_engine(read_card(tmp_path / "model"), "cpu", memory_gb=0.1), tiny.engine()
    bias = {"items": 3, "sets": ["set2"], "readouts": ["written"], "max_new_tokens": 2}
    bias |= {"models": [other.card.name], "mechanism": {"enabled": False}}
    study = Study(model=engine.card.name, memory_gb=0.1, bias=bias, thinking={"budget": 30})
    run_study(study, tmp_path / "run")
    with Results(tmp_path / "run") as results:
        rows = results.rows("FROM bias_answers JOIN bias_puzzles USING (condition, item)")
    [end], lengths = engine.card.encode(talker.THOUGHT_END), []
    for row in rows:
        own = engine if row["model"] == engine.card.name else other
        prompt = own.card.prompt([{"role": "user", "content": row["prompt"]}])
        asked = Row(prompt, (), Sampling(32 if own is engine else 2))
        tokens, _ = plain.generate(own.network, asked, own.card.stop_tokens)
        if own is engine:
            tokens = tokens[: tokens.index(end) + 2 if end in tokens[:30] else 30]
        lengths.append(len(tokens))
        assert row["text"] == own.card.decode(tokens)
    assert len(rows) == 6 and max(lengths) > 2


def test_steering_is_compared_on_the_same_puzzles(run):
    curves = bias.steering(run)
    assert list(curves) == [bias.TENDENCY, bias.SENSITIVITY, bias.LEAD]
    expected = run.column(
        """SELECT avg(margin) FROM bias_answers
        WHERE model = ? AND split = 'test' AND item < 2 AND condition != 'h2'
        GROUP BY strength ORDER BY strength""",
        [run.run["model"]],
    )
    assert curves[bias.LEAD][bias.LEAD].tolist() == pytest.approx(expected)
    assert len(bias.responders(run, "english")) == 4


def test_the_pages_show_every_analysis(run, show):
    titles = read(show("mechanism", [run.path.parent], **{"open-probes": "1"}).subheader)
    for words in ("patching flips", "3 probes", "attention outputs", "logit lens", "SAE features"):
        assert words in titles
    titles = read(show("behaviour", [run.path.parent], view="Steering").subheader)
    assert "parent-minus-child does not move the tendency p" in titles


def test_puzzles_are_drawn_until_the_rarer_answer_is_common_enough(run):
    parent = np.array(
        run.column("SELECT level = 'parent' FROM bias_answers WHERE split = 'train' ORDER BY item")
    )
    before = parent[:-8]
    assert min(parent.sum(), (~parent).sum()) >= 6 > min(before.sum(), (~before).sum())
    assert not run.column(
        "SELECT world FROM bias_puzzles GROUP BY 1 HAVING count(DISTINCT split) > 1"
    )


def test_drawing_stops_at_the_limit_and_says_so(tmp_path):
    bias = BIAS | {"readouts": ["written"], "mechanism": {"items": 8, "max_items": 12}}
    study = Study(model=str(tiny.folder("llama")), layer=1, device="cpu", memory_gb=0.25, bias=bias)
    run_study(study, tmp_path, only="bias-features")
    with Results(tmp_path) as results:
        assert "Of 12 puzzles drawn for the mechanism, 0 were" in mechanism.notes(results)[0]
        assert set(results.column("SELECT probe FROM bias_probes")) == {"concept", "subsumption"}
        assert mechanism.sentences(results) == []


def test_the_direction_and_the_lens_equal_plain_transformers(run):
    engine, states, margins = tiny.engine("llama"), {}, {}
    for level in ("child", "parent"):
        sql = "SELECT item FROM bias_answers WHERE split = 'train' AND level = ? ORDER BY 1 LIMIT 8"
        choice = [
            as_choice(engine.card, generate("set5", i, split="train"), {})
            for i in run.column(sql, [level])
        ]
        states[level] = torch.stack(
            [plain.forward(engine.network, p.row, 1)[1][-1] for p in choice]
        )
        logits = engine.network.lm_head(engine.network.model.norm(states[level])).detach()
        margins[level] = np.mean(
            [x[p.options[0][0]] - x[p.options[1][0]] for x, p in zip(logits, choice, strict=True)]
        )
    direction: Vector = run.vectors()[DIRECTION]
    expected = states["parent"].mean(0) - states["child"].mean(0)
    np.testing.assert_allclose(direction.weights[1], expected, atol=1e-3)
    stored = {row["answer"]: row["margin"] for row in run.rows("FROM bias_lens WHERE layer = 1")}
    assert stored == pytest.approx(margins, abs=1e-3)
    child, parent = run.column("SELECT margin FROM bias_lens WHERE layer = 3 ORDER BY answer")
    assert child < 0 < parent


def test_the_positive_control_transfers_the_answer(run):
    rows = run.rows("FROM bias_patches WHERE site = 'residual' AND layer = 3")
    assert len(rows) >= 2
    for row in rows:
        assert row["patched"] == pytest.approx(row["donor"], abs=1e-4)
        assert (row["donor"] > 0) == (row["donor_answer"] == "parent") == (row["recipient"] < 0)
    assert "flips 100% of answers and recovers 100%" in mechanism.control(mechanism.patching(run))


def test_features_are_listed_with_their_sae(run):
    [table] = [exhibit.table for _, exhibit in mechanism.features(run)]
    assert len(table) == 20 and table["Fires most on"].str.endswith("]").all()
    assert ((table["Mean if parent"] > table["Mean if child"]) == (table["Cohen's d"] > 0)).all()


@pytest.mark.parametrize("format", ["english", "logic", "symbols"])
def test_probe_examples_are_labelled_rightly(format):
    for index in range(10):
        puzzle = generate("set4", index, format=format)
        parent, child = contrasted("concept", puzzle)
        assert parent.endswith(puzzle.kinds[0]) and child.endswith(puzzle.kinds[1:])
        tree = generate("property3", index, format=format)
        link = next(fact for fact in tree.facts if fact.every)
        claims = [link._replace(subject=a, predicate=b) for a in tree.kinds for b in tree.kinds]
        true, false = (
            next(c for c in claims if tree.say(c).startswith(text))
            for text in contrasted("subsumption", tree)
        )
        assert entails(tree.facts, true) and not entails(tree.facts, false)
        assert true.predicate == false.predicate


def test_the_probe_is_scikit_learns_ridge_classifier():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(120, 1, 30)), rng.random(120) < 0.3
    x[labels, 0, :3] += 0.7
    train, test = np.arange(80), np.arange(80, 120)
    scaled = StandardScaler().fit(x[train, 0]).transform(x[:, 0]) / 30**0.5
    scaled = np.c_[scaled, np.ones(120)]
    ridge = RidgeClassifier(decoding.RIDGE, fit_intercept=False, class_weight="balanced")
    expected = ridge.fit(scaled[train], labels[train]).predict(scaled[test])
    assert (
        decoding.held_out(torch.tensor(x), labels[None], [(train, test)])[0, test, 0] == expected
    ).all()


def test_a_probe_finds_a_planted_layer_and_is_not_fooled_by_a_rare_class(monkeypatch):
    monkeypatch.setattr(decoding, "AT_ONCE", 1)  # a layer at a time
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(200, 2, 40)), np.arange(200) < 20
    x[labels, 1, :10] += 2
    noise, planted = decoding.probe_rows(
        "answer", torch.tensor(x), labels, [str(n) for n in range(200)]
    )
    assert noise["majority"] == 0.9 and noise["low"] < 0.5 < noise["high"]
    assert planted["low"] > 0.85 and abs(planted["shuffled"] - 0.5) < 0.07


def test_four_lucky_examples_do_not_beat_chance():
    x, labels = np.random.default_rng(0).normal(size=(30, 1, 10)), np.arange(30) < 4
    (row,) = decoding.probe_rows(
        "answer", torch.tensor(x + 9 * labels[:, None, None]), labels, np.arange(30)
    )
    assert row["balanced"] == 1 and row["low"] < 0.5


def test_a_probe_cannot_learn_a_world_by_heart():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(40, 1, 200)).repeat(4, 0), (np.arange(40) < 20).repeat(4)
    (by_world,) = decoding.probe_rows("answer", torch.tensor(x), labels, np.arange(40).repeat(4))
    (by_row,) = decoding.probe_rows("answer", torch.tensor(x), labels, rng.permutation(160))
    assert by_world["low"] < 0.5 and by_row["balanced"] > 0.9


def test_planted_features_are_found_and_noise_is_not():
    rng, parent, alarms = np.random.default_rng(0), np.arange(120) < 15, 0
    for _ in range(40):
        z = rng.exponential(size=(120, 300)) * (rng.random((120, 300)) < rng.random(300) ** 3)
        alarms += any(row["q"] < 0.05 for row in decoding.differing_features(z, parent))
    assert alarms <= 4
    z[:, 7], z[:, 9] = rng.normal(5 + 3 * parent), rng.normal(5 - 2.5 * parent)
    found = {
        row["feature"]: row["d"]
        for row in decoding.differing_features(z, parent)
        if row["q"] < 0.05
    }
    assert found == pytest.approx({7: 3, 9: -2.5}, abs=0.6)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_patching_equals_transformer_lens(family):
    engine = tiny.engine(family)
    recipient, donor = (as_choice(engine.card, generate("set5", 0, variant=v), {}) for v in (0, 1))
    assert len(recipient.row.prompt) != len(donor.row.prompt)
    before, ours = patch_layers(engine, recipient, donor)
    cells = [[Cell((site, layer))] for site in ("resid", "z") for layer in range(4)]
    logits = Reference(engine.network).patch(
        recipient.row, donor.row, [[], *cells], engine.logits, Span(len("Every ") - 1), 9
    )
    parent, child = (option[0] for option in recipient.options)
    theirs = logits[:, parent] - logits[:, child]
    assert (theirs[1:] - theirs[0]).abs().min() > 1e-3
    torch.testing.assert_close(torch.tensor([before, *ours.values()]), theirs, atol=1e-4, rtol=0)
