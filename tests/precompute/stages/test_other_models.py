"""Patching and spans on hybrid, recurrent and base models, and under vectors on attention heads."""

import shutil
from dataclasses import replace

import families
import pytest
import tiny
import torch

from reasonscope.backend.analysis.likelihood import token_shifts
from reasonscope.backend.engine import Engine
from reasonscope.backend.model import read_card
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.rows import Row
from reasonscope.backend.steering import steering_edits
from reasonscope.precompute.bias.mechanism import patch_layers
from reasonscope.precompute.bias.ontology import generate
from reasonscope.precompute.bias.prompts import as_choice
from reasonscope.precompute.inside import heads
from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study.files import load_study
from reasonscope.vectors import Vector

PROMPT, REPLY, OPTIONS = [1, 9, 30, 41, 17], [22, 50, 61], [70, 80]


def engine_of(family):
    return Engine(read_card(families.folder(family)), families.network(family), memory_gb=0.2)


def hooked_logits(network, vector=None, change=None):
    """The logits under plain hooks. `change(layer, z)` may alter the heads' outputs in place."""
    parts, handles = anatomy_of(network), []
    added = {n: torch.from_numpy(x) for n, x in vector.at(1).items()} if vector else {}

    def on_heads(layer, z):
        if layer in added and vector.site == "z":
            start = (vector.head or 0) * len(added[layer])
            z[:, len(PROMPT) :, start : start + len(added[layer])] += added[layer]
        if change:
            change(layer, z)

    def on_block(layer, output):
        if layer in added and vector.site == "resid":
            (output[0] if isinstance(output, tuple) else output)[:, len(PROMPT) :] += added[layer]

    for n, (block, out) in enumerate(zip(parts.blocks, parts.attention_outputs, strict=True)):
        handles.append(block.register_forward_hook(lambda _, x, y, n=n: on_block(n, y)))
        if out is not None:
            handles.append(out.register_forward_pre_hook(lambda _, x, n=n: on_heads(n, x[0])))
    with torch.no_grad():
        logits = network(torch.tensor([PROMPT + REPLY])).logits[0]
    for handle in handles:
        handle.remove()
    return logits


@pytest.mark.parametrize(
    ("family", "site", "head"),
    [
        ("llama", "z", None),
        ("llama", "z", 2),
        ("gpt_neox", "resid", None),  # Its unembedding has another name.
        ("granite", "resid", None),  # It scales its logits.
        ("lfm2", "resid", None),  # Only some of its blocks have heads.
    ],
)
def test_every_heads_effect_and_every_shift_equals_plain_hooks(family, site, head):
    engine, network, unsteered = engine_of(family), families.network(family), {}
    shapes = engine.card.heads
    width = engine.card.d_model
    if site == "z":
        width = shapes[0].width * (shapes[0].number if head is None else 1)
    weights = 2 * torch.randn(width, generator=torch.Generator().manual_seed(0))
    vector = Vector({0: weights}, site=site, head=head)
    row = Row(PROMPT, REPLY, edits=steering_edits(vector, 1))
    found = heads.patch_heads(engine, row, heads.option_leads(engine, OPTIONS)).heads

    bare = hooked_logits(network, change=lambda layer, z: unsteered.update({layer: z.clone()}))
    steered, expected = hooked_logits(network, vector), {}
    for layer in sorted(unsteered.keys() - {0}):
        for n, columns in enumerate(torch.arange(unsteered[layer].shape[-1]).view(shapes[layer])):

            def undo(at, z, layer=layer, columns=columns):
                if at == layer:
                    z[..., columns] = unsteered[layer][..., columns]

            first, second = (hooked_logits(network, vector, undo) - steered)[-1, OPTIONS].tolist()
            expected[layer, n] = first - second
    assert {at: leads[0] for at, leads in found.items()} == pytest.approx(expected, abs=1e-4)
    assert max(map(abs, expected.values())) > 1e-2
    assert (None in shapes) == (family == "lfm2")

    shifts = (steered.log_softmax(-1) - bare.log_softmax(-1))[len(PROMPT) - 1 : -1]
    assert token_shifts(engine, [row])[0] == pytest.approx(shifts[range(3), REPLY], abs=1e-4)


def test_options_that_share_their_only_token_have_no_lead():
    final = torch.linspace(-1, 1, 96).view(2, 48)
    assert heads.option_leads(tiny.engine(), [5, 5])(final).tolist() == [[0, 0], [0, 0]]


def test_the_mechanism_patches_attention_only_where_a_block_has_it():
    engine = engine_of("lfm2")
    recipient, donor = (as_choice(engine.card, generate("set5", 0, variant=v), {}) for v in (0, 1))
    margins = patch_layers(engine, recipient, donor)[1]
    kinds = engine.card.config.layer_types
    assert [n for site, n in margins if site == "z"] == [
        n for n, kind in enumerate(kinds) if kind == "full_attention"
    ]
    last = margins["resid", len(kinds) - 1]
    assert last == pytest.approx(patch_layers(engine, donor, recipient)[0], abs=1e-4)


def test_a_base_model_continues_the_puzzle_after_a_space():
    card, puzzle = replace(read_card(tiny.folder()), tokenizer=tiny.tokenizer()), generate("h1", 0)
    card.tokenizer.chat_template = None
    row = as_choice(card, puzzle, {}).row
    assert card.decode([*row.prompt, *row.reply]) == f"{puzzle.prompt} Every "


@pytest.mark.slow
def test_a_recurrent_base_model_gets_a_note_in_place_of_head_patching(tmp_path):
    model = shutil.copytree(families.folder("mamba"), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    (tmp_path / "study.toml").write_text(
        """model = "./model"
        layer = 0
        strengths = [0.5]
        max_new_tokens = 4
        device = "cpu"
        tasks.calm = { pattern = "a", prompts = ["a", "b", "c", "d", "e", "f", "g", "h"] }
        contrasts.tone = { positive = ["up", "yes"], negative = ["down", "no"], tasks = ["calm"] }
        verdict = { random_directions = 1, confirm_directions = 1 }
        """
    )
    run_study(load_study(tmp_path / "study.toml"), tmp_path / "run")
    with Results(tmp_path / "run") as results:
        assert results.column("SELECT DISTINCT state FROM stages") == ["done"]
        [note] = results.column("SELECT message FROM notes WHERE kind = 'no_heads'")
        assert "no attention heads" in note and not results.rows("FROM patched_replies")
        assert results.column("SELECT DISTINCT arm FROM spans") == ["tone"]
