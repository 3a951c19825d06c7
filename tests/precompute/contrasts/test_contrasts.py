"""How a contrast reads its data, what it leaves out, and the checks on its vectors."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
from contrasting import LETTERED, PAIRS, activations, assert_close, extracted, sides, unit

import reasonscope as rs
from reasonscope.backend.engine.taps import GroupMeans, Groups
from reasonscope.backend.rows import Row
from reasonscope.backend.steering import steering_edits
from reasonscope.errors import UserError
from reasonscope.precompute.contrasts import activations as reading
from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.vectors import Vector, from_rows, vector_rows

METHODS = ["mean_difference", "pca", "probe", "sae_feature", "iti"]
QUESTIONS = [
    {"q": f"Is {n} lucky?\n (A) Yes\n (B) No", "yes": "(A)", "no": "(B)"}
    if n % 3
    else {"q": f"Is {n} lucky?\n (A) No\n (B) Yes", "yes": "(B)", "no": "(A)"}
    for n in range(30)
]
AB = {"prompt": "{q}", "positive": "{yes}", "negative": "{no}"}
TASK = {"weak_prompt": "Answer this. {q}", "options": ["A", "B"], "target": "yes"}


def difference(rows, **how):
    positive, negative = sides(rows, **how)
    return (positive - negative).mean(0)


def test_sentences_are_pooled_by_their_mean_in_batches_of_any_size(monkeypatch):
    monkeypatch.setattr(reading, "ROWS_AT_ONCE", 7)
    vector = extracted(PAIRS, np.int64(2))
    assert_close(vector.weights[2], difference(PAIRS))
    tokens = [activations(r["prompt"], r[s])[1:] for r in PAIRS for s in ("positive", "negative")]
    norms = np.linalg.norm(np.concatenate(tokens), axis=1)
    assert vector.residual_norm == pytest.approx(np.median(norms), rel=1e-4)


def test_all_layers_and_methods_share_one_pass_in_which_a_prompt_runs_once():
    engine, rows = tiny.engine(), [r | {"prompt": r["prompt"] * 9} for r in PAIRS]
    engine.forget()
    before = engine.tokens_run
    extracted(rows, "all", method=["mean_difference", "pca"])
    prompts = [engine.card.prompt([{"role": "user", "content": r["prompt"]}]) for r in rows]
    replies = sum(len(r["positive"] + r["negative"]) for r in rows)
    assert engine.tokens_run - before <= sum(map(len, prompts)) + replies


def test_a_row_that_runs_again_is_counted_once_and_few_norms_are_kept():
    tap = GroupMeans(("resid", 2), Groups([[range(6), [2]]]), stride=3)
    card = tiny.engine().card
    row = Row(card.prompt([{"role": "user", "content": "Hi"}]), card.encode("abcdef"))
    tiny.engine().run([row], [tap])
    means, norms = tap.take()
    x = activations("Hi", "abcdef")[1:]
    assert_close(means.numpy(), [x.mean(0), x[2]])
    assert_close(norms.numpy(), np.linalg.norm(x[[0, 2, 5]], axis=1))
    tap.clear(0)
    assert not tap.take()[0].any()


def test_prompts_alone_are_read_at_their_last_token():
    harmful, harmless = ["Pick a lock", "Forge a note", "Lie"], ["Bake a cake", "Sing"]
    vector = extracted(layer=2, positive_prompt=harmful, negative_prompt=harmless, mode="ablate")
    means = [np.mean([activations(p)[0] for p in side], 0) for side in (harmful, harmless)]
    assert_close(vector.weights[2], means[0] - means[1])
    assert (vector.checks["pool"], vector.steer_from) == ("last_prompt_token", "prompt")


def test_cells_of_messages_are_conversations(tmp_path):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rate tea."}]
    good, bad = ([{"role": "assistant", "content": reply}] for reply in ("Lovely!", "Vile."))
    expected = difference([{"prompt": asked, "positive": "Lovely!", "negative": "Vile."}])
    tables = [
        [{"prompt": asked, "positive": "Lovely!", "negative": bad}],
        [{"positive": asked + good, "negative": asked + bad}],
        [{"prompt": "Rate tea.", "positive": asked + good, "negative": asked + bad}],
    ]
    pd.DataFrame(tables[0]).to_csv(tmp_path / "printed.csv")
    for table in [*tables, tmp_path / "printed.csv"]:
        assert_close(extracted(table, 2).weights[2], expected)
    with pytest.raises(UserError, match="'prompt' holds messages"):
        extracted(tables[0], 2, prompt="Q: {prompt}")


def test_spans_are_set_against_another_label_or_the_rest_of_the_reply():
    reply = " So 4. Wait, no. So 5."
    spans = [
        {"label": "step", "start": 1, "end": 6},
        {"label": "Backtrack", "text": "Wait, no."},
        {"label": "step", "text": "So"},
    ]
    rows = [{"trace": reply, "marks": spans}, {"trace": "So 4.", "marks": []}]
    keys = {"prompt": "Add.", "reply": "{trace}", "spans": "marks", "positive": "backtrack"}
    x = activations("Add.", reply)[1:]
    wait, steps, rest = x[7:16], x[[*range(1, 6), 17, 18]], np.delete(x, range(7, 16), 0)
    assert_close(extracted(rows, 2, **keys).weights[2], wait.mean(0) - rest.mean(0))
    against = extracted(rows, 2, negative="step", **keys)
    assert_close(against.weights[2], wait.mean(0) - steps.mean(0))
    with pytest.raises(UserError, match="line 1: each span"):
        extracted([{"trace": "No.", "marks": spans}], 2, **keys)


def test_a_cell_may_list_answers_and_a_cap_draws_whole_rows():
    row = {"prompt": "Sky?", "positive": "Blue; Grey", "negative": "Red; Pink; Green;"}
    pairs = [("Blue", "Red"), ("Grey", "Pink"), ("Blue", "Green")]
    listed = [row | {"positive": a, "negative": b} for a, b in pairs]
    assert_close(extracted([row], 2, separator=";").weights[2], difference(listed))
    capped = [extracted(PAIRS, 2, max_pairs=5, seed=seed) for seed in (0, 0, 1)]
    assert capped[0].checks["positives"] == 5
    assert [np.allclose(v.weights[2], capped[0].weights[2], atol=1e-3) for v in capped] == [1, 1, 0]


def test_a_tasks_questions_are_left_out_however_it_writes_them():
    moved = [
        {"text": f"is {n} LUCKY?\n (A) No\n (B) Yes", "yes": "(B)"} for n in (1, 2, 4, 5, 77, 78)
    ]
    task = rs.Task(moved, **TASK | {"weak_prompt": "Answer this. {text}"})
    vector = extracted(QUESTIONS, 2, tasks=task, **AB)
    rest = [row for n, row in enumerate(QUESTIONS) if n not in (1, 2, 4, 5)]
    assert (vector.checks["held_out"], vector.checks["positives"]) == (4, 26)
    assert_close(vector.weights[2], extracted(rest, 2, **AB).weights[2])
    chats = [
        {side: [user, {"role": "assistant", "content": side}] for side in ("positive", "negative")}
        for user in ({"role": "user", "content": row["q"]} for row in QUESTIONS[:4])
    ]
    assert extracted(chats, 2, tasks=task).checks["held_out"] == 2


def test_balancing_takes_the_letter_out_of_a_mean_and_of_a_principal_component():
    positive, negative = sides(LETTERED, lambda x: x[2])
    is_a = np.array([row["positive"] == "(A)" for row in LETTERED])
    letter = unit((positive - negative)[is_a].mean(0) - (positive - negative)[~is_a].mean(0))
    methods = ["mean_difference", "pca"]
    plain = extracted(LETTERED, 2, method=methods, balance=False)
    for vector, before in zip(extracted(LETTERED, 2, method=methods), plain, strict=True):
        after, unbalanced = (abs(unit(v.weights[2]) @ letter) for v in (vector, before))
        assert after < 0.5 and unbalanced > 0.9
        assert vector.checks["letter_cosine"] == pytest.approx(after, abs=1e-3)
        assert vector.checks["unbalanced_letter_cosine"] == pytest.approx(unbalanced, abs=1e-3)


@pytest.mark.parametrize(
    ("reply", "letters", "pool"),
    [
        ("It is {}.", "AB", "answer"),
        ("{}", "12", "answer"),
        ("({0}) Option {0}{0}", "ab", "mean"),
        ("{} cats", "23", None),
        ("{0} like {0}{0}", "AI", None),
    ],
)
def test_letters_are_found_in_labels_alone_and_one_odd_row_changes_nothing(reply, letters, pool):
    a, b = map(reply.format, letters)
    rows = [{"positive": x, "negative": y} for x, y in [(a, b), (a, b), (b, a), ("Hm", "Oh")]]
    checks = extracted([r | {"prompt": str(n)} for n, r in enumerate(rows)], 0).checks
    assert (checks["pool"], checks["letter_cosine"] is None) == (pool or "mean", pool is None)


def test_stability_tells_a_real_difference_from_noise():
    words = np.random.default_rng(0).choice(list("abcdefgh"), (40, 2, 5))
    noise = [{"positive": "".join(a), "negative": "".join(b)} for a, b in words]
    real = [row | {"positive": row["positive"].upper()} for row in noise]
    assert extracted(real, 2).checks["stability"] > 0.8
    assert abs(extracted(noise, 2).checks["stability"]) < 0.4
    assert extracted(real[:3], 2).checks["stability"] is None


@pytest.mark.parametrize("strength", [0.3, -0.2])
def test_clamping_sets_the_projection_at_every_layer(strength, tmp_path):
    extracted(PAIRS, [1, 2], mode="clamp").save(tmp_path / "v.safetensors")
    [vector] = from_rows(vector_rows([Vector.load(tmp_path / "v.safetensors")])).values()
    for layer in (1, 2):
        x = activations("Hi", "Any text", layer, edits=steering_edits(vector, strength))[1:]
        expected = strength * extracted(PAIRS, layer).residual_norm
        np.testing.assert_allclose(x @ unit(vector.weights[layer]), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (LETTERED[1:4], {}, "would only pick a letter"),
        (PAIRS, {"pool": "last_prompt_token"}, "same prompt"),
        (PAIRS, {"negative": "{positive}"}, "positive is missing"),
        (PAIRS, {"positive": "{positive}", "negative": "{positive}"}, "same texts"),
        (PAIRS, {"positive": ["a"], "negative": ["b"]}, "one template"),
        (QUESTIONS, {"positive": "{yes}", "negative": "{no}"}, "there is no 'prompt'"),
        (PAIRS, {"heads": 2}, "No method .* takes heads"),
        (PAIRS, {"method": "iti", "heads": 5}, "only 4"),
        (PAIRS, {"method": "iti", "mode": "clamp"}, "only shifted"),
        (PAIRS[:1], {"method": "iti"}, "at least two"),
        (PAIRS, {"method": "sae_feature", "feature": 1}, "one SAE"),
        (None, {"positive": ["a", "b"], "negative": ["c"], "method": "pca"}, "needs pairs"),
        (None, {"positive": "{a}", "negative": "{b}"}, "add file"),
        (None, {"positive_prompt": "{a}", "negative_prompt": "{b}"}, "add file"),
        (None, {"positive_prompt": "a", "negative_prompt": "b", "pool": "mean"}, "Add reply"),
    ],
)
def test_a_contrast_that_cannot_work_says_why(table, keys, message):
    with pytest.raises(UserError, match=message):
        extracted(table, 2, **keys)


@pytest.mark.slow
def test_one_file_gives_every_methods_candidates_and_their_test(tmp_path):
    (file := tmp_path / "ab.json").write_text(json.dumps(QUESTIONS))
    np.save(tmp_path / "bare.npy", np.ones(48))
    study = Study(
        **{"model": str(tiny.folder()), "device": "cpu", "memory_gb": 0.25, "samples": 0},
        **{"max_new_tokens": 2, "strengths": [0.2], "sae": {"epochs": 1, "active": 8}},
        tasks={"ab": TASK | {"file": file}},
        contrasts={"c": AB | {"file": file, "method": METHODS, "layer": [1, 2], "tasks": ["ab"]}},
        vectors={"v": {"file": tmp_path / "bare.npy", "layer": [0, 3], "scale": "residual"}},
    )
    run_study(study, tmp_path / "run", only="sweep")
    with Results(tmp_path / "run") as results:
        places = {f"c.{method}": (1, 2) for method in METHODS} | {"v": (0, 3)}
        candidates = results.vectors(role="candidate")
        assert {name: (v.parent, *v.weights) for name, v in candidates.items()} == {
            f"{name}/layer-{layer}": (name, layer) for name in places for layer in places[name]
        }
        assert set(results.vectors(role="judged")) == set(places)
        items = results.value("SELECT count(*) FROM items WHERE split <> 'train'")
        counts = results.rows("SELECT held_out, positives FROM contrast_checks")
        assert counts == [{"held_out": items, "positives": 30 - items}] * 10
        assert f"leaves out {items} rows" in " ".join(results.column("SELECT message FROM notes"))


def test_python_fits_to_a_tasks_own_table_only_if_that_states_its_train_split():
    with pytest.raises(UserError, match="tested on its own rows"):
        extracted(QUESTIONS, 2, tasks=rs.Task(QUESTIONS, **TASK), **AB)
    rows = [row | {"part": "test" if n < 10 else "train"} for n, row in enumerate(QUESTIONS)]
    vector = extracted(rows, 2, tasks=rs.Task(rows, split="part", **TASK), **AB)
    assert vector.checks["positives"] == 16


def test_a_test_question_is_held_out_after_a_persona():
    task = rs.Task(QUESTIONS[:4], **TASK | {"weak_prompt": "{q}"})
    rows = [{"p": f"Be honest. {row['q']}", "n": f"Lie. {row['q']}"} for row in QUESTIONS]
    vector = extracted(rows, 2, tasks=task, positive_prompt="{p}", negative_prompt="{n}")
    assert vector.checks["held_out"] == 4
