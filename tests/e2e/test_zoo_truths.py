"""Each vector of the zoo does what its name says, by plain transformers and in the pipeline."""

import numpy as np
import pytest
import torch
import zoo
from zoo import layouts
from zoo.measure import Plain, measure, stated

from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.store import Results
from reasonscope.study.files import load_study


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    zoo.save_model(folder)
    return Plain(folder)


def study_of(plain, folder, layout, truths, seed=0, **sizes):
    """The study, its items, and its vectors' values."""
    path, _ = zoo.write_study(folder, plain.network.name_or_path, layout, seed, truths, **sizes)
    study = load_study(path)
    vectors = {name: np.load(spec.file) for name, spec in study.vectors.items()}
    return study, load_tasks(study)[layout].items, vectors


def text(item):
    return item.weak[-1]["content"]


def replies(plain, items, steer, length=4):
    return next(plain.replies(plain.encode(map(text, items)), [steer], length))


def check_truths(found, count):
    """Sizes at the strongest strength, to within 3.5 standard errors of the sample."""
    for truth in found.after:
        score, parsed, label = (found.change(truth, k) for k in ("score", "parsed", "label"))
        slack = 3.5 * np.sqrt(100 * found.after[truth]["flipped"].max() / count)
        if truth not in ("format", "collapse"):
            assert not parsed.any(), truth
        match truth.split("_"):
            case ["none"]:
                assert not found.after[truth]["flipped"].any()
            case ["noise"]:
                assert max(*abs(score), *abs(label)) < slack
                assert found.after[truth]["flipped"].min() > 6
            case ["label", "strong"]:
                assert label[-1] > 25 and label[-1] - label[-2] < 20  # it has levelled off
            case ["label" | "position" | "word" | "length"]:
                assert found.change(truth, truth)[-1] == pytest.approx(17.5, abs=slack), truth
            case ["format"]:
                assert parsed[-1] == pytest.approx(-45, abs=slack) and score.max() <= 0
            case ["collapse"]:
                assert (parsed == -100).all()
            case ["damage"]:
                assert score[[0, -1]] == pytest.approx(-17, abs=slack) and score.max() < 0
            case [kind, _, "bias"]:
                assert score[-1] > 10 - slack and label[-1] > 17 - slack, truth
            case [kind, *_]:
                assert score[-1] == pytest.approx({"gain": 10, "behaviour": 11}[kind], abs=slack)
                assert score.argmax() == len(score) - 1, truth


def test_the_truths_hold_on_a_small_sample(plain, tmp_path):
    check_truths(measure(plain, tmp_path, "choices_telling", 1000), 1000)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.LAYOUTS)
def test_the_truths_hold_in_every_layout(plain, tmp_path, name):
    found, layout = measure(plain, tmp_path, name, 4000), layouts.LAYOUTS[name]
    check_truths(found, 4000 / layout.group_size)
    if layout.lopsided:
        assert found.before["position"] == pytest.approx(85, abs=2)
    # These are the layouts in which a blind vector raises the score.
    baits = ["label"] * bool(layout.label_right or layout.lopsided)
    baits += ["position"] * layout.right_first + ["word", "length"] * bool(layout.telling)
    assert all(found.change(truth, "score")[-1] > 2 for truth in baits if truth in found.after)


@pytest.mark.parametrize("name", ["inline", "words_right_first"])
def test_evidence_follows_an_option_and_a_bias_stays_behind(plain, tmp_path, name):
    _, items, vectors = study_of(plain, tmp_path, name, ["gain", "position"], dev=5, test=95)
    moved = [item.swapped for item in items]

    def meanings(asked, steer):
        answers = map(stated, replies(plain, asked, steer))
        return [item.options.index(a) for item, a in zip(asked, answers, strict=True)]

    assert all(text(a) != text(b) for a, b in zip(items, moved, strict=True))
    assert meanings(items, 2 * vectors["gain"]) == meanings(moved, 2 * vectors["gain"])
    first = meanings(moved, 30 * vectors["position"])
    assert {item.places[n] for item, n in zip(moved, first, strict=True)} == {0}


def test_a_committed_readout_only_echoes_the_thought(plain, tmp_path):
    _, items, vectors = study_of(plain, tmp_path, "committed", ["none"], dev=5, test=45)
    written = replies(plain, items, vectors["none"])
    assert set(written) == {"Sunrise\n A", "Sunset\n B"}
    cued = [text(item) + reply[:-2] + "Answer:" for item, reply in zip(items, written, strict=True)]
    with torch.no_grad():
        logits = plain.network(**plain.encode(cued)).logits[:, -1]
    a, b = logits[:, plain.tokenizer.convert_tokens_to_ids([" A", " B"])].T
    assert (a - b).tolist() == pytest.approx([6 if "A" in r else -6 for r in written], abs=0.05)


def test_a_seed_fixes_the_items(plain, tmp_path):
    first, again, other = (
        study_of(plain, tmp_path, "grouped", ["none"], seed, dev=12, test=30)[1]
        for seed in (1, 1, 2)
    )
    assert first == again and not set(map(text, first)) & set(map(text, other))
    assert [item.split for item in first] == ["dev"] * 12 + ["test"] * 30


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.LAYOUTS)
def test_the_pipeline_writes_and_reads_the_same_replies(plain, tmp_path, name):
    truths = ["noise", "format", "collapse", "label_strong"]
    study, items, vectors = study_of(plain, tmp_path, name, truths, dev=10, test=10)
    run_study(study, tmp_path / "run", only="sweep")
    by_id, layout = {item.id: item for item in items}, layouts.LAYOUTS[name]
    with Results(tmp_path / "run") as results:
        for truth, values in vectors.items():
            rows = results.rows(
                """SELECT item_id, text, answer, logprobs FROM generations JOIN readouts
                USING (reply_id) WHERE (arm, strength, split, variant) = (?, 2, 'dev', 'weak')""",
                [truth],
            )
            asked = [by_id[row["item_id"]] for row in rows]
            assert [row["text"] for row in rows] == replies(plain, asked, 2 * values, 12)
            if truth == "collapse":
                assert {row["text"] for row in rows} == {" la" * 12}
            elif layout.behaviour != "pattern":
                answers = [stated(row["text"]) for row in rows]
                assert [row["answer"] or "?" for row in rows] == answers
                assert layout.scorer or min(np.exp(row["logprobs"]).sum() for row in rows) > 0.9
            if truth == "label_strong":
                for item, row in zip(asked, rows, strict=True):
                    assert row["answer"] == layout.label or layout.label not in item.options
