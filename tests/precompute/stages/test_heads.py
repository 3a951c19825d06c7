"""The two questions of head patching: planted heads in a real study, and planted means."""

import shutil

import browser
import numpy as np
import pandas as pd
import planted
import pytest
import torch
import transformers
from paths import FORMAT_1

from reasonscope import store
from reasonscope.evidence import head_grids, stats, verdict
from reasonscope.precompute.inside import head_means
from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.tasks.task import Item
from reasonscope.study.files import load_study
from reasonscope.views import charts, heads

STUDY = """
model = "./model"
layer = 0
samples = 0
max_new_tokens = 2
device = "cpu"
memory_gb = 0.25
tasks.skewed = { file = "q.csv", weak_prompt = "{question}", options = ["A", "B"], gold = "label", split = "split" }
vectors.both = { file = "both.npy", layers = [0], steer_from = "prompt", strengths = [1.0] }
verdict = { random_directions = 0, confirm_directions = 1 }
circuits = { patch_items = 30, span_items = 0 }
"""  # noqa: E501
REASONS, FAVOURS = "L1 H3", "L1 H1"
FOR_B = "a preference for “B”"


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """A run in which B is usually right. One head carries reasoning, and another a push to B."""
    folder = tmp_path_factory.mktemp("skewed")
    planted.save(folder / "model")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    attention = network.model.layers[1].self_attn
    with torch.no_grad():
        attention.v_proj.weight[5, 40], attention.o_proj.weight[planted.LEAN, 16 + 5] = 1, -1
        attention.v_proj.weight[16, 41], attention.o_proj.weight[planted.ATTEND, 48] = 1, 1
    network.save_pretrained(folder / "model")
    np.save(folder / "both.npy", planted.direction(40, 0.05) + planted.direction(41, 0.05))
    rows = [
        f"q{n * 97 + 11:04}{'-' if n % 5 else '+'},{'B' if n % 5 else 'A'},"
        + ("dev" if n < 10 else "test")
        for n in range(40)
    ]
    (folder / "q.csv").write_text("\n".join(["question,label,split", *rows]))
    (folder / "study.toml").write_text(STUDY)
    run_study(load_study(folder / "study.toml"), folder / "run")
    return folder / "run"


def with_bias(run, folder, bias):
    """`bias` sets the columns of the side effect that decides. Without it, the claim stands."""
    with store.connect(shutil.copy(run / store.FILE, folder)) as con:
        con.execute("UPDATE verdicts SET verdict = ?", [verdict.BIAS if bias else verdict.IMPROVES])
        con.execute("UPDATE side_effects SET decides = ? AND aspect = 'bias'", [bool(bias)])
        if bias:
            con.execute(f"UPDATE side_effects SET {bias} WHERE decides")
    return folder


def test_each_planted_head_is_named_under_its_own_question_only(skewed):
    with store.Results(skewed) as run:
        own, (for_b, for_a) = head_grids.questions(run, "skewed", "both")
        grids = [head_grids.grid(run, question, "both") for question in (own, for_b, for_a)]
        named = [head_grids.standing_out(grid)["Effect"] for grid in grids]
        assert [list(each.index) for each in named] == [[REASONS], [FAVOURS], [FAVOURS]]
        # The head adds 0.05 of a direction that puts 10 logits between the options. The norms
        # take a few percent off.
        assert [each.item() for each in named[1:]] == pytest.approx([-0.5, 0.5], abs=0.02)
        items = head_grids.items(run, for_b, "both", 1, 1)
        assert len(items) == 30 and np.allclose(items["This head"], -0.5, atol=0.04)
        # A plain mean would credit that head with 0.3 logits of reasoning.
        assert head_grids.items(run, own, "both", 1, 1)["This head"].mean() < -0.28
        assert abs(head_grids.ranked(grids[0]).loc[FAVOURS, "Effect"]) < 0.01
        controls = head_grids.controls(run, for_b, ["both"])
        assert np.allclose(controls["Effect"], -0.5, atol=0.02)


@pytest.mark.parametrize(
    ("bias", "head", "subject", "also"),
    [
        (None, REASONS, "a gain in the right option's lead", FAVOURS),
        ("trait = 'length', option = 'longest'", FAVOURS, FOR_B, REASONS),
        (
            "trait = 'label', option = 'A', strength = -1",
            FAVOURS,
            "a preference against “A”",
            "patched at +1",
        ),
    ],
)
def test_page_and_report_lead_with_the_verdicts_question(
    skewed, show, tmp_path, bias, head, subject, also
):
    folder = with_bias(skewed, tmp_path, bias)
    app, title = show("heads", [folder]), f"{head} carries {subject}"
    assert browser.plain(app.subheader).startswith(title)
    assert app.selectbox(key="choose-head").value == head and also in browser.plain(app.markdown)
    with store.Results(folder) as run:
        [line] = heads.sentences(run)
    assert line.startswith(f"both on skewed: {title}") and also in line


def test_format_1_keeps_its_grid_and_says_what_it_lacks(show):
    path = FORMAT_1
    with store.Results(path) as run:
        own, preferences = head_grids.questions(run, "inductive", "inductive")
        old = run.column(
            "SELECT effect FROM results.head_grids WHERE arm = 'inductive' ORDER BY layer, head"
        )
        assert not preferences and head_grids.grid(run, own, "inductive")["Effect"].tolist() == old
        told = " ".join(heads.sentences(run))
    for task, why in (("inductive", "is in format 1"), ("mood", "Open answers have no options")):
        app = show("heads", [path], task=task, question="Preference", view="All heads at once")
        assert why in browser.plain(app.markdown) and told.count(why) == 1
        assert "ndoing all heads" in browser.plain(app.subheader)


def layout(kind, count, rng):
    """Items whose right answer is usually the one that a bias favours, and that option's name."""
    items = []
    for n in range(count):
        size = rng.integers(2, 7) if kind == "uneven" else 3
        options, places, texts = [*"ABCDEF"[:size]], list(range(size)), []
        if kind in ("reordered", "placed"):
            places = rng.permutation(size).tolist()
        if kind == "own words":
            options = [f"{n:03}{label}" for label in options]
        if kind == "texts":
            texts = rng.permutation(["Yes", "No", "Maybe"]).tolist()
        favoured = texts.index("No") if texts else places.index(1) if kind == "placed" else 1
        if kind == "lengths":
            favoured = rng.integers(size)
            texts = [f"{n}{label}" + "!" * int(at == favoured) for at, label in enumerate(options)]
        right = favoured if rng.random() < 0.6 else rng.integers(size)
        fields = {"options": options, "places": places, "texts": texts, "gold": options[right]}
        items.append((Item(id=str(n), split="test", group=str(n), weak=[], **fields), favoured))
    names = {"own words": "place 2", "placed": "place 2", "texts": "text No"}
    names["lengths"] = "length longest"
    return items, names.get(kind, "label B")


def fitted(pairs, rng, heads=40, noise=0.1):
    """Beside noise, head 0 adds a logit to the right option, and head 1 two to the favoured."""
    leads, items = {}, [item for item, _ in pairs]
    for item, favoured in pairs:
        logits = rng.normal(scale=noise, size=(len(item.options), heads))
        logits[item.options.index(item.gold), 0] += 1
        logits[favoured, 1] += 2
        for option, own in enumerate(logits):
            leads[item.id, option] = own - np.delete(logits, option, 0).mean(0)
    table = pd.DataFrame(list(leads.values()), pd.MultiIndex.from_tuples(leads))
    preferred = head_means.preferences(items, items)
    return head_means.means(table, {item.id: item for item in items}, preferred)


def grid_of(mean, logits=True):
    columns = {"Head": range(len(mean.value)), "Effect": mean.value, "From": mean.low}
    grid = pd.DataFrame(columns).assign(Layer=5, To=mean.high, Items=mean.n)
    return head_grids.tested(grid, mean.n, logits)


def named(mean, logits=True):
    return head_grids.standing_out(grid_of(mean, logits))["Head"].tolist()


@pytest.mark.parametrize(
    "kind", ["fixed", "uneven", "reordered", "placed", "own words", "texts", "lengths"]
)
def test_reasoning_and_preference_are_told_apart_on_every_layout(kind):
    rng = np.random.default_rng(0)
    pairs, preference = layout(kind, 100, rng)
    means = fitted(pairs, rng)
    assert means[None].estimate.value[:2] == pytest.approx([1, 0], abs=0.06)
    assert means[preference].estimate.value[:2] == pytest.approx([0, 2], abs=0.06)
    assert (named(means[None].estimate), named(means[preference].estimate)) == ([0], [1])
    assert ("place 1" in means) == (kind in ("reordered", "placed", "own words"))
    assert ("label A" in means) == (kind != "own words")


def test_one_right_label_is_flagged_and_unknown_places_give_no_preference():
    rng = np.random.default_rng(0)
    pairs, _ = layout("fixed", 20, rng)
    means = fitted([(item.model_copy(update={"gold": "B"}), at) for item, at in pairs], rng)
    assert not means[None].separated and not means["label B"].separated
    assert means[None].estimate.value[:2] == pytest.approx([1, 2], abs=0.1)
    pairs, _ = layout("own words", 20, rng)
    means = fitted([(item.model_copy(update={"places": ()}), at) for item, at in pairs], rng)
    assert list(means) == [None] and means[None].separated


@pytest.mark.parametrize("golds", ["AAABBB", "A" * 4 + "B" * 36], ids=len)
def test_noise_is_rarely_significant_even_with_a_rare_right_answer(golds):
    fields = {"split": "test", "weak": [], "options": ["A", "B"]}
    pairs = [(Item(id=str(n), group=str(n), gold=g, **fields), 1) for n, g in enumerate(golds)]
    studies = np.arange(2, 2 + 200 * 144).reshape(200, 144)
    for mean in fitted(pairs, np.random.default_rng(0), studies.max() + 1).values():
        alarms = sum(
            (stats.false_discovery(mean.estimate[own].p()) < 0.05).any() for own in studies
        )
        assert mean.separated and alarms <= 14


def test_the_few_large_heads_are_named_among_hundreds_that_are_significant():
    rng = np.random.default_rng(0)
    effects = rng.normal(0.05, 0.02, size=(100, 576))
    effects[:, [7, 300]] += [-1.5, 0.9]
    effects[:, 9] += np.resize([40, -36], 100)  # the largest mean, but only noise
    grid = grid_of(stats.mean(effects))
    assert grid["Significant"].sum() == 575 and named(stats.mean(effects)) == [7, 300]
    assert list(head_grids.ranked(grid).index[:3]) == ["L5 H7", "L5 H300", "L5 H9"]
    question = head_grids.Question("task", True, False, "place 2")
    assert heads.finding(question, grid) == (
        "L5 H7 carries a preference for the option in place 2; L5 H300 carries one against it"
    )
    chart = charts.heatmap(grid, "Head", "Layer", "Effect", star="Stands out")
    assert charts.to_svg(chart).count("★</text>") == 2


def test_noise_rounding_and_ordinary_distances_are_not_named():
    noise = np.random.default_rng(0).normal(size=(20, 144))
    assert not named(stats.mean(noise)) and not named(stats.mean(noise[:1]))
    assert not named(stats.mean(1e-6 * (noise + 9)))
    assert not named(stats.mean(noise + 9), logits=False)
    assert named(stats.mean(1e-6 * (noise + 9 + 3 * np.eye(144)[7])), logits=False) == [7]
    assert "no head" in heads.difference_title(grid_of(stats.mean(noise)), "+.1f")


def test_heads_kept_gained_and_lost():
    naive = pd.DataFrame({"Layer": 5, "Head": range(12), "Effect": [-9.0] * 10 + [5.0] * 2})
    naive = head_grids.tested(naive.assign(Items=20, From=-10.0, To=naive["Effect"] + 0.1), 20)
    refined = naive.assign(Effect=[0.0] + [1.0] * 9 + [0.0, -2.0])
    table = head_grids.turnover(naive, refined)
    changed = table[table["Refinement"] != "kept"].to_numpy().tolist()
    assert changed == [["L5 H11", "gained", 5, -2], ["L5 H0", "lost", -9, 0]]
    assert "keeps 9 of the top 10" in heads.turnover_title(naive, refined)
    assert "10 of 12 heads carry 90%" in heads.figures(naive)
