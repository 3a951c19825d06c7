"""What the fast engine refuses to run, and that it leaves a user's model as it found it."""

import copy
import runpy

import families
import pytest
import tiny
import torch
import transformers
from paths import ROOT

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.stack import Stack, Unsupported
from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.kernels import linear
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Edit, Row, Sampling


def card_of(network):
    return ModelCard("tiny", None, network.config, tiny.tokenizer(), frozenset())


def stack_of(network):
    return Stack(card_of(network), network)


def longrope(original):
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0] * 4 + [8.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    return {"rope_parameters": rope, "original_max_position_embeddings": original}


# The check on loading reads 45 tokens, so it would notice none of the first three.
@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama4_text", {"attention_chunk_size": 300}, "mask is not a causal or sliding one"),
        ("phi3", longrope(300), "depends on the rest of the batch"),
        ("phi3", longrope(64), "depends on the rest of the batch"),
        ("falcon_h1", {}, "keep more than keys and values"),
        ("bloom", {}, "in its own way"),
        ("diffllama", {}, "more than once"),
        ("bitnet", {}, "rescales its heads"),
        ("mamba", {}, "blocks are recurrent"),
    ],
)
def test_a_structure_that_would_give_wrong_results_is_refused(family, changes, reason):
    with pytest.raises(Unsupported, match=reason):
        stack_of(families.network(family, **changes))


def test_experts_that_drop_tokens_beyond_a_capacity_are_refused():
    network = families.network("mixtral")
    network.model.layers[1].mlp.register_forward_hook(
        lambda module, args, y: y * (torch.arange(y.shape[1]) < 8)[:, None]
    )
    with pytest.raises(Unsupported, match="tokens affect each other"):
        stack_of(network)


def test_a_change_between_blocks_is_refused():
    network = families.network("llama")
    network.model.layers[2].register_forward_pre_hook(lambda module, args: (2 * args[0],))
    with pytest.raises(Unsupported, match="between blocks"):
        stack_of(network)


def test_a_window_that_only_the_mask_gives_is_applied():
    network = families.network("phimoe", sliding_window=60)
    tokens = torch.randint(3, 259, (1, 100), generator=torch.Generator().manual_seed(0))
    row = Row(tokens[0].tolist(), sampling=Sampling(1))
    [end] = Engine(card_of(network), network, 0.1).run([row])
    with torch.no_grad():
        best = network(tokens).logits[0, -1].log_softmax(-1).max()
    assert end.logprobs[0] == pytest.approx(float(best), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "waits", "grouped"),
    [
        ("llama", {}, False, False),
        ("gpt2", {}, False, False),
        ("olmoe", {}, False, True),
        ("olmoe", {"experts_implementation": "eager"}, True, False),
    ],
)
def test_work_that_a_cuda_graph_cannot_record_is_noticed(family, changes, waits, grouped):
    use = stack_of(families.network(family, **changes).bfloat16()).host_use()
    assert (use.waits, use.grouped) == (waits, grouped)


def state_of(network):
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    return {
        "config": copy.deepcopy(vars(network.config)),
        "modules": [
            (name, id(m), m.training, sorted(vars(m)), len(m._forward_hooks | m._forward_pre_hooks))
            for name, m in network.named_modules()
        ],
        "tensors": {
            name: (id(x), x.data_ptr(), x.untyped_storage().nbytes(), x.stride(), x.requires_grad)
            for name, x in tensors.items()
        },
        "values": {name: x.tolist() for name, x in tensors.items()},
    }


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "olmoe"])
def test_a_users_model_is_unchanged(family, tmp_path):
    network = families.network(family).train()  # in which GPT-2 has dropout
    before = state_of(network)
    engine, tap = Engine(card_of(network), network, 0.1), Mean(("resid", 2))
    engine.run([Row([5, 6, 7], (), Sampling(4), (Edit(("resid", 1), torch.ones(64)),))], [tap])
    assert engine.plain_reason is None
    assert not engine.lens(tap.take(0)).requires_grad
    assert state_of(network) == before
    network.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_packed_weights_keep_their_values_and_run_as_one_product():
    network = families.network("qwen2")  # whose queries, keys and values have biases
    values = copy.deepcopy(network.state_dict())
    assert len(stack_of(network)._projections) == 7 * families.N_LAYERS
    linear.pack_weights(network)
    torch.testing.assert_close(network.state_dict(), values, rtol=0, atol=0)
    assert len(stack_of(network)._projections) == 4 * families.N_LAYERS
    assert Engine(card_of(network), network, 0.1).plain_reason is None


@pytest.mark.parametrize(("shape", "billions"), [("smollm3-3b", 3.08), ("olmoe-1b-7b", 6.92)])
def test_the_benchmarks_shapes_have_their_models_sizes(shape, billions):
    settings = runpy.run_path(ROOT / "benchmarks/shapes.py")["SHAPES"][shape]
    config = transformers.AutoConfig.for_model(**settings)
    card = ModelCard(shape, None, config, None, frozenset())
    assert round(card.parameters / 1e9, 2) == billions
