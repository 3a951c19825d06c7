"""Finding, refusing and loading models, and the default model with its real weights."""

import json
import runpy
import shutil
from dataclasses import replace

import httpx
import plain
import pytest
import tiny
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from paths import ROOT
from safetensors.torch import load_file, save_file
from tiny import SMALL

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.model import DTYPES, load_network, read_card
from reasonscope.backend.rows import EVERYWHERE, FINAL, GENERATED, STEER_FROM, Edit, Row, Sampling
from reasonscope.errors import UserError

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où est {la} gare? 🚉"},
    {"role": "assistant", "content": "Left."},
    {"role": "user", "content": "And then?"},
]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.folder(), tmp_path / "model")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize("name", [tiny.folder, lambda: SMALL])
def test_prompt_ids_equal_apply_chat_template(name):
    card = read_card(name())
    for messages in (CHAT, CHAT[1:2]):
        theirs = card.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert card.prompt(messages) == theirs["input_ids"]


def assert_generates_tokens(engine, two_prompts):
    card = engine.card
    value = 4 * torch.randn(card.d_model, generator=torch.Generator().manual_seed(0))
    arms = [
        (),
        *((Edit(("resid", card.n_layers * 2 // 5), value, at=at),) for at in STEER_FROM.values()),
    ]
    rows = [Row(p, (), Sampling(8), arm) for p, arm in zip(two_prompts * 2, arms, strict=True)]
    for row, result in zip(rows, engine.run(rows), strict=True):
        theirs = plain.generate(engine.network, row, card.stop_tokens)
        plain.assert_same_tokens(result.tokens, *theirs)


def test_real_weights_give_generates_tokens():
    card = read_card(SMALL)
    assert len(card.revision) == 40
    engine = Engine(card, load_network(card, "cpu", "float32"), memory_gb=1)
    assert_generates_tokens(engine, [card.prompt(CHAT[1:2]), card.prompt(CHAT)])


def bf16_errors(card, network, n_prompts, n_prompt, n_new, at=GENERATED, layers=(1,)):
    """Our decoded logits' and transformers' distance from float32. Leaves `network` in float32."""
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(3, 259, (n_prompts, n_prompt), generator=generator).tolist()
    values = [torch.randn(card.d_model, generator=generator) / 8 for _ in layers]
    arms = [(Edit(("resid", n), value, at=at),) for n, value in zip(layers, values, strict=True)]
    sampling = Sampling(n_new, 1.0, top_p=0.95, stop=frozenset(), top_logprobs=3)
    rows = [Row(p, (), sampling, edits) for p in prompts for edits in arms]
    engine = Engine(card, network, memory_gb=2 * card.parameters / 1e9 + 2)
    tap = Keep(FINAL, engine.logits)
    forced = [replace(rows[end.row], reply=end.tokens[:-1]) for end in engine.run(rows, [tap])]
    ours = torch.cat([tap.take(n) for n in range(len(rows))])
    del engine, tap

    def plain_logits():
        return torch.cat([plain.forward(network, row)[0][n_prompt:] for row in forced])

    theirs = plain_logits()
    network.float()
    exact = plain_logits()
    return [
        float((x - exact).norm(dim=-1).median() / exact.norm(dim=-1).median())
        for x in (ours, theirs)
    ]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_bf16_error_is_no_worse_than_transformers_own(family):
    card = read_card(tiny.folder(family))
    ours, theirs = bf16_errors(card, load_network(card, dtype="bfloat16"), 4, 40, 24)
    assert 0 < ours <= 1.5 * theirs


def test_bf16_error_is_no_worse_when_arms_share_the_layers_under_their_edits():
    """A GPU compiles only in half precision, and shares layers only among this many tokens."""
    card = read_card(tiny.folder())
    network = load_network(card, dtype="bfloat16")
    ours, theirs = bf16_errors(card, network, 2, 150, 8, EVERYWHERE, layers=(1, 2, 2, 2, 1, 2))
    assert 0 < ours <= 1.5 * theirs


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_properties().total_memory < 60e9,
    reason="needs a GPU that holds 8 billion weights in float32",
)
@pytest.mark.parametrize(
    ("shape", "n_layers"), [("llama-3.1-8b", 32), ("gemma-2-9b", 6), ("gpt-oss-20b", 6)]
)
def test_bf16_error_and_float32_tokens_at_true_width(folder, shape, n_layers):
    shapes = runpy.run_path(ROOT / "benchmarks/shapes.py")["SHAPES"]
    config = shapes[shape] | {"num_hidden_layers": n_layers}
    transformers.AutoConfig.for_model(**config).save_pretrained(folder)
    card = read_card(folder)
    network = load_network(card, random_weights=True)
    ours, theirs = bf16_errors(card, network, 8, 200, 48)
    print(f"{shape}: bf16 error ours {ours:.4f}, transformers' {theirs:.4f}")
    assert 0 < ours <= 1.5 * theirs
    engine = Engine(card, network, memory_gb=4 * card.parameters / 1e9 + 4)
    assert_generates_tokens(engine, [[*range(3, 90)], [*range(9, 250)]])


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(folder):
    (folder / "chat_template.jinja").write_text('{{ strftime_now("%Y-%m-%d") }}' + tiny.TEMPLATE)
    assert read_card(folder).render(CHAT).startswith("2025-08-05<s>system")


@pytest.mark.parametrize(("kind", "text"), [("gemma3", "gemma3"), ("llava", "llama")])
def test_the_text_model_of_a_multimodal_checkpoint_runs_alone(tmp_path, kind, text):
    vision = {
        "model_type": "siglip_vision_model",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny.config(text).to_dict(), vision_config=vision
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    card = read_card(tmp_path)
    engine = Engine(card, load_network(card, "cpu"), memory_gb=0.1)
    assert engine.network.num_parameters() < whole.num_parameters()
    row = Row(list(range(3, 50)), (), Sampling(6))
    plain.assert_same_tokens(
        engine.run([row])[0].tokens, *plain.generate(whole, row, card.stop_tokens)
    )


@pytest.mark.parametrize(("family", "message"), [("t5", "its encoder"), ("vit", "not generate")])
def test_a_model_that_is_no_decoder_is_refused_by_name(folder, family, message):
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    with pytest.raises(UserError, match=message):
        read_card(folder)


def test_an_unknown_or_gated_model_gets_one_line(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="Hugging Face id") as caught:
        read_card(tmp_path / "no" / "such")
    assert "\n" not in str(caught.value)

    def gated(*args, **kwargs):
        response = httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1"))
        raise GatedRepoError("gated", response=response)

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", gated)
    with pytest.raises(UserError, match=r"is gated.*hf auth login"):
        read_card("some/model")


def test_missing_weights_are_not_filled_at_random(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks weights such as model\.norm\.weight"):
        load_network(read_card(folder))


@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_experts_are_expanded_to_the_precision_asked_for(tmp_path, dtype):
    config = tiny.config("gpt_oss", hidden_size=64)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        n_experts, n_in, n_out = weights.pop(name).shape
        groups = n_experts, n_out, n_in // 32
        # A byte holds two values, here 1 and -1.5, and a scale is a power of two, here 1/8.
        weights[f"{name}_blocks"] = torch.full((*groups, 16), 0xB2, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(groups, 127 - 3, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    configure(tmp_path, quantization_config={"quant_method": "mxfp4"})
    card = read_card(tmp_path)
    network = load_network(card, dtype=dtype)
    experts = network.model.layers[0].mlp.experts
    assert experts.gate_up_proj.dtype == experts.down_proj.dtype == DTYPES[dtype]
    assert experts.down_proj.unique().tolist() == [-1.5 / 8, 1 / 8]
    engine = Engine(card, network, memory_gb=0.5)
    if dtype == "float32":
        assert_generates_tokens(engine, [[*range(3, 40)], [*range(9, 60)]])
