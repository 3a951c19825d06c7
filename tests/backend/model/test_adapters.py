"""LoRA adapters against peft's own unmerged forward pass, and quantised weights."""

import json
import shutil

import families
import peft
import pytest
import tiny
import torch
import transformers
from batches import assert_equal_to_single_rows, mixed_rows

from reasonscope.backend.engine import Engine, load_engine
from reasonscope.backend.model import card_from, load_network, read_card
from reasonscope.errors import UserError

load = transformers.AutoModelForCausalLM.from_pretrained


def adapted(base, **settings):
    """A peft model whose adapter is far from zero."""
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()


def assert_runs_as(engine, model, share=1e-3):
    assert_equal_to_single_rows(engine, mixed_rows(engine.card), model, share=share)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def adapter(tmp_path):
    adapted(load(families.folder("llama"))).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),  # its unembedding is its embedding
    ],
)
def test_an_adapter_is_merged_and_runs_on_the_fast_engine(tmp_path, family, settings):
    unmerged = adapted(load(families.folder(family)), **settings)
    unmerged.save_pretrained(tmp_path)
    card = read_card(tmp_path)
    assert [each.name for each in card.checkpoints] == [str(tmp_path), str(families.folder(family))]
    engine = load_engine(card, "cpu")
    assert engine.plain_reason is None
    assert_runs_as(engine, unmerged)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_brings_its_own_tokenizer_and_new_tokens(tmp_path):
    base, tokenizer = load(families.folder("llama")), tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "<new>{{ messages[0].content }}"
    base.resize_token_embeddings(264, mean_resizing=False)
    unmerged = adapted(base)
    unmerged.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    card = read_card(tmp_path)
    assert card.prompt([{"role": "user", "content": ""}]) == [259]
    assert_runs_as(load_engine(card, "cpu"), unmerged)


def test_a_loaded_peft_model_runs_unmerged_and_is_left_as_it_was():
    model = adapted(families.network("llama"), lora_dropout=0.5).train()
    before = {name: (w.clone(), w.requires_grad) for name, w in model.named_parameters()}
    engine = Engine(card_from(model, tiny.tokenizer()), model)
    assert "not merged" in engine.plain_reason
    rows = mixed_rows(engine.card)
    in_training = [end.tokens for end in engine.run(rows)]
    assert all(module.training for module in model.modules())
    for name, weight in model.named_parameters():
        assert torch.equal(weight, before[name][0]) and weight.requires_grad == before[name][1]
    assert_runs_as(engine, model.eval())
    assert in_training == [end.tokens for end in engine.run(rows)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"base_model_name_or_path": None}, "names no model"),
        ({"base_model_name_or_path": "/no/such/base"}, "base of .*/no/such/base"),
        ({"r": 5}, "cannot be merged"),
        ({"target_modules": ["q_proj"]}, "only one of them has"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "cannot be merged"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_with_the_cause(adapter, changes, message):
    change_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        load_network(read_card(adapter), "cpu")


def test_pickled_weights_are_never_read(adapter, tmp_path):
    model = shutil.copytree(families.folder("llama"), tmp_path / "model")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    for folder in (model, adapter):
        with pytest.raises(UserError, match=r"safetensors.*\.bin file are not read"):
            load_network(read_card(folder), "cpu")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_run_through_hooks_with_or_without_an_adapter(tmp_path, bits):
    families.network("llama", intermediate_size=128).save_pretrained(tmp_path / "whole")
    # With a threshold, 8-bit layers round by the batch, so that no two batches agree exactly.
    settings = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, llm_int8_threshold=0.0
    )
    quantised = load(tmp_path / "whole", quantization_config=settings, device_map="cpu")
    quantised.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    engine = load_engine(read_card(tmp_path / "model"), "cpu")
    assert "quantised" in engine.plain_reason
    assert_runs_as(engine, quantised, 0.03)
    unmerged = adapted(load(tmp_path / "model", device_map="cpu"))
    unmerged.save_pretrained(tmp_path / "adapter")
    assert_runs_as(load_engine(read_card(tmp_path / "adapter"), "cpu"), unmerged, 0.03)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_8_bit_layers_that_round_by_the_batch_still_decode_in_batches():
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    network = load(tiny.SMALL, quantization_config=settings, device_map="cpu", dtype="float32")
    abilities = Engine(read_card(tiny.SMALL), network)._hooks.abilities
    assert abilities.caches and abilities.pads


@pytest.mark.parametrize("method", ["gptq", "awq", "not-yet-invented"])
def test_a_quantiser_that_is_not_installed_is_named(tmp_path, method):
    model = shutil.copytree(families.folder("llama"), tmp_path / "model")
    change_json(model / "config.json", quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(UserError, match=f"quantised with {method}"):
        load_network(read_card(model), "cpu")
