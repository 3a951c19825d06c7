"""Head patching and spans: planted answers, TransformerLens, and the stages on a whole study."""

import re
import shutil
from dataclasses import replace

import browser
import numpy as np
import plain
import pytest
import tiny
import torch

from reasonscope import store
from reasonscope.backend.analysis.likelihood import token_shifts
from reasonscope.backend.analysis.patching import Cell
from reasonscope.backend.analysis.reference import Reference
from reasonscope.backend.engine import Engine, edits
from reasonscope.backend.engine.executor import Executor
from reasonscope.backend.model import load_network, read_card
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.rows import STEER_FROM, Edit, Row
from reasonscope.errors import UserError
from reasonscope.evidence import phrases
from reasonscope.precompute import check
from reasonscope.precompute.inside import heads
from reasonscope.precompute.sweep.replay import stored_replies
from reasonscope.study import Study
from reasonscope.study.files import load_study
from reasonscope.views import heads as head_tables
from reasonscope.views import spans

PROMPT = [{"role": "user", "content": "A prompt longer than the sliding window."}]


@pytest.mark.parametrize(
    ("family", "steer_from"),
    [
        *((name, "generated") for name in tiny.FAMILIES),
        ("gemma2", "last_prompt_token"),
        ("llama", "prompt"),
    ],
)
def test_steering_and_whole_grids_equal_transformer_lens(family, steer_from):
    engine = tiny.engine(family)
    weights = [weight.clone() for weight in engine.network.parameters()]
    found = check.compare(engine, engine.card.prompt(PROMPT), 0, steer_from, n_heads=12)
    assert sum(each.name.startswith("Patched head") for each in found) == 12
    assert max(each.difference for each in found) < 1e-4
    assert min(each.effect for each in found[1:]) > 1e-2
    assert all(map(torch.equal, weights, engine.network.parameters()))


def checked(family="llama", **settings):
    contrasts = {"tone": {"positive": ["a"], "negative": ["b"]}}
    settings = {"device": "cpu", "memory_gb": 0.5, "contrasts": contrasts} | settings
    return check.check(Study(model=str(tiny.folder(family)), **settings))


def weaken_edits(monkeypatch, share, dtype):
    apply = edits.apply

    def weakened(x, op, table):
        return x.lerp(apply(x, op, table), share if x.dtype == dtype else 1)

    monkeypatch.setattr(edits, "apply", weakened)


@pytest.mark.parametrize(
    ("dtype", "share", "faulty"),
    [
        ("float32", 0.99, torch.float32),
        ("bfloat16", 0.99, torch.float32),  # far under what bfloat16 could show
        ("bfloat16", 0.5, torch.bfloat16),
    ],
)
def test_check_passes_and_catches_a_fault(monkeypatch, capsys, dtype, share, faulty):
    assert checked(dtype=dtype)
    assert "agrees with TransformerLens" in capsys.readouterr().out
    weaken_edits(monkeypatch, share, faulty)
    assert not checked(dtype=dtype)
    assert "DIFFERS" in capsys.readouterr().out


def test_check_catches_steering_that_is_lost_only_when_decoding_in_bfloat16(monkeypatch, capsys):
    assign = Executor.assign_edits
    monkeypatch.setattr(
        Executor,
        "assign_edits",
        lambda own, *of, **how: own.dtype == torch.float32 and assign(own, *of, **how),
    )
    assert not checked(dtype="bfloat16")
    assert re.search(r"bfloat16(.|\n)*Logits while decoding.*DIFFERS", capsys.readouterr().out)


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss"])
def test_check_takes_the_first_blocks_where_float32_does_not_fit(family, monkeypatch, capsys):
    leave_room = check._leave_room
    for spare, shown in ((1.5, "its first 3 blocks"), (0, None)):

        def short_of_room(card, network, _, spare=spare):
            return leave_room(card, network, spare * 2 * network.num_parameters())

        monkeypatch.setattr(check, "_leave_room", short_of_room)
        if shown:
            assert checked(family, dtype="bfloat16") and shown in capsys.readouterr().out
        else:
            with pytest.raises(UserError, match="Not even two blocks"):
                checked(family, dtype="bfloat16")


def with_planted_weights(plant):
    """A tiny model in which nothing but `plant` reads or writes dimensions 0 and 1."""
    card = read_card(tiny.folder())
    network = load_network(card, "cpu")
    network.model.embed_tokens.weight[:, :2] = network.lm_head.weight[:, :2] = 0
    network.model.norm.weight[:2] = 1
    for name, weight in network.model.layers.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[:2] = 0
        elif weight.ndim == 2:
            weight[:, :2] = 0
        else:
            weight[:2] = 1
    plant(network, card)
    return Engine(card, network, memory_gb=0.5)


def along_dimension_0(size):
    return (Edit(("resid", 0), size * torch.eye(48)[0]),)


@pytest.mark.parametrize("head", [1, 2])
def test_a_planted_head_is_recovered(head):
    def plant(network, card):
        """One head copies dimension 0 into dimension 1, which votes for "B"."""
        attention, channel = network.model.layers[2].self_attn, head // 2 * 16
        attention.q_proj.weight[head * 16 : head * 16 + 16] = attention.v_proj.weight[channel] = 0
        attention.o_proj.weight[:, ::16] = 0
        attention.v_proj.weight[channel, 0], attention.o_proj.weight[1, head * 16] = 1, 40
        network.lm_head.weight[card.encode("B")[0], 1] = 5

    engine = with_planted_weights(plant)
    card, reply = engine.card, "So the answer is B"
    tokens, options = heads.options_at(card, card.encode(reply), (17, 18), ["A", "B"])
    row = Row(card.prompt(PROMPT), tokens, edits=along_dimension_0(2))
    found = heads.patch_heads(engine, row, heads.option_leads(engine, options))
    of_b = {at: leads[1] for at, leads in found.heads.items()}
    first, second = sorted(of_b, key=lambda at: -abs(of_b[at]))[:2]
    assert first == (2, head) and len(found.heads) == 12
    assert of_b[first] < -10 * abs(of_b[second])
    assert found.all_heads == pytest.approx(found.no_steering, rel=0.1)

    moved = heads.patch_heads(engine, row, heads.cosine_distance).heads
    assert max(moved, key=moved.get) == (2, head)


def test_every_options_lead_equals_plain_hooks():
    engine = tiny.engine()
    card, network, options = engine.card, engine.network, engine.card.encode("ABCA")
    row = Row(card.prompt(PROMPT), card.encode("So "), edits=along_dimension_0(2))
    found = heads.patch_heads(engine, row, heads.option_leads(engine, options)).heads[2, 1]

    def logits(row, hook=lambda module, args: None):
        with network.model.layers[2].self_attn.o_proj.register_forward_pre_hook(hook):
            return plain.forward(network, row)[0][-1, options[:3]]

    def undo(module, args):
        args[0][..., 16:32] = unsteered[0][..., 16:32]

    unsteered = []
    logits(replace(row, edits=()), lambda module, args: unsteered.extend(args))
    a, b, c = (logits(row, undo) - logits(row)).tolist()
    leads = [a - (b + c) / 2, b - (a + c) / 2, c - (a + b) / 2]
    assert found == pytest.approx([*leads, leads[0]], abs=1e-4) and max(leads) > 1e-2


def test_a_planted_phrase_is_recovered():
    def plant(network, card):
        network.lm_head.weight[card.encode("HENCE"), 0] = 3

    engine = with_planted_weights(plant)
    card = engine.card
    for text in ("it rained, HENCE the mud", "so HENCE", "an H or an E, HENCE and then an N"):
        row = Row(card.prompt(PROMPT), card.encode(text), edits=along_dimension_0(4))
        [shifts] = token_shifts(engine, [row])
        assert phrases.describe(Pieces(card).split(row.reply), shifts)["phrase"] == "HENCE"
        assert abs(shifts[0]) < 1e-4  # the first token is written before any steering


@pytest.mark.parametrize(
    ("shifts", "window", "phrase"),
    [
        ([0, 1, -0.5, 2, -3, 2], (1, 4), "bcd"),
        ([1, 1, 1, 1, 1, 2], (1, 6), "bcdef"),
        ([1e-6, 1, 0, 0, 0, 0], (1, 2), "b"),
        ([-2, -1, -3, -3, -3, -3], (1, 2), None),
    ],
)
def test_the_span_is_the_best_short_window(shifts, window, phrase):
    found = phrases.describe("abcdef", shifts)
    assert ((found["start"], found["stop"]), found["phrase"]) == (window, phrase)


@pytest.mark.parametrize(
    ("reply", "stated", "options", "kept", "firsts"),
    [
        ("Is it é? **B** it is", "B", ["A", "B"], "Is it é? **", ["A", "B"]),
        ("I say yes.", "yes", ["Yes", "No"], "I say ", ["y", "n"]),
        ("So Plan 2", "Plan 2", ["Plan 1", "Plan 2"], "So Plan ", ["1", "2"]),
        ("It is 10", "10", ["1", "10"], "It is 1", ["</s>", "0"]),
        ("No", "No", ["Yes", "No"], "", ["Y", "N"]),
    ],
)
def test_options_are_told_apart_by_their_first_differing_token(
    reply, stated, options, kept, firsts
):
    card, start = tiny.engine().card, reply.index(stated)
    tokens, found = heads.options_at(
        card, card.encode(reply), (start, start + len(stated)), options
    )
    assert (card.decode(tokens), [card.decode([token]) for token in found]) == (kept, firsts)


@pytest.mark.parametrize(
    ("stated", "kept", "firsts"),
    [("B", "So ", "AB"), ("The rain", "So The ", "wr"), ("the rain", "So the ", "wr")],
)
def test_a_reply_that_gives_an_options_text_is_measured_between_the_texts(stated, kept, firsts):
    card, options = tiny.engine().card, (["A", "B"], ["The wind.", "The rain."])
    tokens, found = heads.options_at(
        card, card.encode(f"So {stated}!"), (3, 3 + len(stated)), *options
    )
    assert (card.decode(tokens), card.decode(found)) == (kept, firsts)


def test_an_answer_in_the_first_token_has_no_steered_position_unless_the_prompt_has():
    def count(steer_from, reply):
        edit = Edit(("resid", 0), torch.ones(48), at=STEER_FROM[steer_from])
        return len(heads.steered_positions(Row([1, 2, 3], reply, edits=(edit,))))

    assert [count(start, []) for start in STEER_FROM] == [0, 1, 3]
    assert count("generated", [4, 5]) == 2


def test_stored_effects_equal_transformer_lens(results, study_file, talker):
    card = read_card(talker)
    network = load_network(card, "cpu")
    where = "reply_id = (SELECT min(reply_id) FROM head_effects)"
    [reply] = stored_replies(load_study(study_file), results, where)
    stored = results.rows(f"FROM head_effects WHERE {where} ORDER BY layer, head")
    answer, options = reply.answer_span, reply.item.options
    tokens, firsts = heads.options_at(card, reply.tokens, answer, options, reply.item.texts)
    row, right = replace(reply.row(card), reply=tokens), options.index(reply.item.gold)

    def lead(final):
        logits = network.lm_head(final)[:, firsts]
        return logits[:, right] - logits[:, 1 - right]

    cells = [[], *([Cell(("z", each["layer"]), each["head"])] for each in stored)]
    theirs = Reference(network).patch(row, replace(row, edits=()), cells, lead, batch=4)
    assert len(stored) == 8 and theirs.std() > 1e-2
    assert np.allclose([each["effect"] for each in stored], theirs[1:] - theirs[0], atol=1e-4)

    [span] = results.rows(f"FROM spans WHERE {where}")
    steered, bare = (
        plain.forward(network, replace(reply.row(card), edits=edits))[0].log_softmax(-1)
        for edits in (row.edits, ())
    )
    shifts = (steered - bare)[len(row.prompt) - 1 :][range(len(reply.tokens)), reply.tokens]
    assert np.allclose(span["shifts"], shifts, atol=1e-3)
    assert "".join(span["pieces"]) == results.value(f"SELECT text FROM replies WHERE {where}")


def test_grids_average_the_items_and_differences_are_paired(results):
    each = "(FROM head_effects JOIN patched_replies USING (reply_id))"
    expected = results.frame(
        f"""SELECT a.task, a.arm, NULL AS minus, layer, head, avg(effect) AS mean
        FROM {each} a GROUP BY ALL
        UNION ALL SELECT task, a.arm, b.arm, layer, head, avg(a.effect - b.effect)
        FROM {each} a JOIN {each} b USING (task, item_id, layer, head)
        WHERE a.arm = task || '/complementary' AND b.arm = task GROUP BY ALL ORDER BY ALL"""
    )
    grids = results.frame("FROM head_grids ORDER BY task, arm, minus, layer, head")
    assert grids["minus"].notna().any() and {"tone", "deductive"} <= set(grids["arm"])
    assert np.allclose(grids["effect"], expected["mean"], atol=1e-6)
    several = grids[grids["items"] > 1]
    assert len(several) and several["effect"].between(several["low"], several["high"]).all()
    assert any("Refinement keeps" in line for line in head_tables.sentences(results))
    assert len(spans.sentences(results)) == results.value(
        "SELECT count(DISTINCT (task, arm)) FROM spans"
    )


def test_rounding_and_distances_are_not_taken_for_findings(study_run, show, tmp_path):
    def said(folder):
        with store.Results(folder) as run:
            return browser.plain(show("heads", [folder]).caption), str(head_tables.sentences(run))

    for text in said(study_run):
        assert "half precision" not in text and "never negative" not in text
    with store.connect(shutil.copy(study_run / store.FILE, tmp_path)) as con:
        con.execute("UPDATE run SET hardware = 'NVIDIA H100 (Linux x86_64, 16 cores)'")
        con.execute("UPDATE patched_replies SET measure = 'cosine distance'")
    for text in said(tmp_path):
        assert "floor under every distance" in text and "never negative" in text
