"""The check on loading accepts what only rounds, and catches a wrong loop in any precision."""

import runpy

import pytest
import tiny
import torch
import transformers
from paths import ROOT
from tiny import SMALL

from reasonscope.backend.engine import Engine, self_check
from reasonscope.backend.engine.self_check import check_against_transformers
from reasonscope.backend.engine.stack import Unsupported
from reasonscope.backend.kernels import attention
from reasonscope.backend.model import DTYPES, load_network, read_card
from reasonscope.errors import UserError

SHAPES = runpy.run_path(ROOT / "benchmarks/shapes.py")["SHAPES"]


def loaded(name, dtype, random_weights=False):
    card = read_card(name)
    network = load_network(card, dtype=dtype, random_weights=random_weights)
    return Engine(card, network, memory_gb=DTYPES[dtype].itemsize * card.parameters / 1e9 + 1)


def wrong_block(stack, fault):
    """In place of the stack's own, with one fault in the last block but one."""
    block, layers = stack._block, stack._blocks

    def run(layer, x, args, kwargs):
        if layer is not layers[-2]:
            return block(layer, x, args, kwargs)
        if fault == "skipped":
            return x
        if fault == "repeated":
            return block(layers[-3], x, args, kwargs)
        if fault == "unrotated":
            cos, sin = kwargs["position_embeddings"]
            unrotated = {"position_embeddings": (torch.ones_like(cos), torch.zeros_like(sin))}
            return block(layer, x, args, kwargs | unrotated)
        attend = attention.current.attend
        attention.current.attend = lambda q, k, v, how: attend(q, k, v, how._replace(window=2))
        if fault == "decoding" and len(x) > 4:
            attention.current.attend = attend
        return block(layer, x, args, kwargs)

    return run


def assert_catches_faults(engine):
    stack, n_cells = engine._executor.stack, engine._executor.cache.n_cells
    for fault in ("skipped", "repeated", "unrotated", "window", "decoding"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stack, "_block", wrong_block(stack, fault))
            engine._scheduler.resize(n_cells)  # a GPU's graphs would replay the earlier loop
            with pytest.raises(Unsupported, match=f"block {engine.card.n_layers - 2} differ"):
                check_against_transformers(engine)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_is_accepted_and_a_wrong_loop_is_not(family, dtype):
    assert_catches_faults(loaded(tiny.folder(family), dtype))


@pytest.mark.slow
def test_real_weights_in_half_precision_are_accepted_and_a_wrong_loop_is_not():
    assert_catches_faults(loaded(SMALL, "bfloat16"))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("shape", SHAPES)
def test_true_widths_are_accepted_and_a_wrong_loop_is_not(tmp_path, shape):
    config = SHAPES[shape] | {"num_hidden_layers": 4}
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_catches_faults(loaded(tmp_path, "bfloat16", random_weights=True))


def test_a_block_that_rounds_badly_in_transformers_too_is_accepted(monkeypatch):
    """Some real models have huge key biases, which leave attention scores few exact bits."""
    card = read_card(tiny.folder("qwen2"))
    network = load_network(card, dtype="bfloat16")
    network.set_attn_implementation("eager")
    network.model.layers[0].self_attn.k_proj.bias[[7, 15, 23, 31]] = 300
    widened, widen = [], self_check._in_float32
    monkeypatch.setattr(
        self_check, "_in_float32", lambda block, x: widened.append(block) or widen(block, x)
    )
    Engine(card, network, memory_gb=0.5)
    assert 0 in [block.self_attn.layer_idx for block in widened]


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_that_are_a_little_off_are_noticed(dtype):
    engine = loaded(tiny.folder(), dtype)
    engine.network.lm_head.register_forward_hook(lambda module, args, logits: logits * 0.95)
    with pytest.raises(Unsupported, match="logits differ from transformers"):
        check_against_transformers(engine)


def test_a_model_that_overflows_float16_is_told_to_use_another_precision():
    card = read_card(tiny.folder())
    network = load_network(card, "cpu", "float16")
    network.model.layers[1].mlp.down_proj.weight *= 3e4
    with pytest.raises(UserError, match=r'overflows in float16.*"bfloat16"'):
        Engine(card, network, memory_gb=0.5)
