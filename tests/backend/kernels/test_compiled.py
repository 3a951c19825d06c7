"""The layers that CUDA compiles, put through the same compiler on a CPU."""

import shutil
from contextlib import contextmanager
from itertools import product

import pytest
import tiny
import torch

from reasonscope.backend.analysis.likelihood import Question, arm_logprobs
from reasonscope.backend.analysis.patching import Cell, patch
from reasonscope.backend.engine import Engine, executor, sampling, stack
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels import compiler, linear
from reasonscope.backend.model import load_network, read_card
from reasonscope.backend.rows import EVERYWHERE, Edit, Row, Sampling


def compiled_stack(card, network):
    linear.pack_weights(network)
    made = stack.Stack(card, network)
    made.compile(fold=True)
    return made


def as_on_hopper(monkeypatch):
    monkeypatch.setattr(linear, "project", torch.nn.functional.linear)
    monkeypatch.setattr(executor, "Stack", compiled_stack)
    torch._dynamo.reset()


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
@pytest.mark.slow
def test_compiled_layers_decode_read_and_patch_as_plain_ones_do(tmp_path, monkeypatch):
    # With the heads as wide as the stream, the compiler reuses the attention output's memory.
    tiny.config(hidden_size=64, intermediate_size=96).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    card = read_card(tmp_path)
    network = load_network(card, "cpu", random_weights=True)
    value = torch.randn(64, generator=torch.Generator().manual_seed(0))
    steered = Row(range(3, 90), range(50, 92), Sampling(4), (Edit(("resid", 0), value),))
    unsteered = Row(steered.prompt, steered.reply, Sampling(4))
    everywhere = [(Edit(("resid", n), value, at=EVERYWHERE),) for n in (1, 2, 2)]
    arms = [Row(range(3, 40), (), Sampling(4, stop=frozenset()), edits) for edits in everywhere]
    cells = [[], [Cell(("z", 1), 2)], [Cell(("z", n)) for n in (1, 2, 3)], [Cell(("resid", 2))]]

    def measure():
        engine, taps = Engine(card, network, 0.2), [Keep(("z", 1)), Keep(("resid", 1))]
        ends = engine.run([steered, unsteered], taps)
        patched = patch(engine, steered, unsteered, cells, engine.logits)
        engine._executor.pass_cost = 0  # so that arms branch, and options share a stem
        ends += engine.run(arms)
        asked = Question(steered.prompt, steered.reply, [[5, 6], [7, 8]], [r.edits for r in arms])
        found = [tap.take(0) for tap in taps], patched, arm_logprobs(engine, [asked])
        return [end.tokens for end in ends], found

    expected = measure()
    as_on_hopper(monkeypatch)
    monkeypatch.setattr(executor, "Sampler", lambda stack, _: sampling.Sampler(stack, True))
    # The check on loading decodes a lone token, which only a GPU pads to two.
    monkeypatch.setattr("reasonscope.backend.engine.check_against_transformers", lambda _: None)
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    torch.testing.assert_close(measure(), expected, atol=2e-4, rtol=1e-4)
    assert graphs["unique_graphs"] - before == 2, "a graph for all layers, and one to sample"


@pytest.mark.parametrize(
    ("family", "folded"), [("qwen2", ["add", "silu", "add"]), ("gemma2", ["gelu"])]
)
def test_gates_and_additions_are_folded_into_products(family, folded, monkeypatch):
    found, plain = [], tiny.engine(family)

    def spy(traced, inputs, options):
        calls = [node.args for node in traced.graph.nodes if node.target is compiler.multiply]
        found.append([gate or "add" for _, _, gate, stream in calls if gate or stream])
        return traced

    as_on_hopper(monkeypatch)
    monkeypatch.setattr(torch._inductor, "compile", spy)
    Engine(plain.card, plain.network, 0.1)  # which compares itself with transformers
    assert found and all(each == folded for each in found)


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("n_vocab", [259, 1000, 1280])
def test_choosing_in_two_rounds_equals_one_argmax(n_vocab, cap):
    draw = torch.Generator().manual_seed(n_vocab)
    raw = torch.randint(-9, 9, (40, n_vocab), generator=draw).float()  # so greedy rows have ties
    raw[::3, : n_vocab // 2] = -torch.inf
    raw[::5, -2] = 20  # which leaves a nucleus with only one chunk
    noise = torch.randn(2 * n_vocab, generator=draw)
    temperature, window = torch.arange(40.0) % 4 / 2, torch.arange(40, dtype=torch.int32)
    logits = sampling.cap_logits(raw, cap)
    floor = sampling._nucleus_floor(logits, temperature, torch.linspace(0.1, 1, 40))
    scores = logits + temperature[:, None] * noise.unfold(0, n_vocab, 1)[:40]
    expected = scores.masked_fill(logits < floor[:, None], -torch.inf).argmax(-1)
    tokens, logprobs = sampling._choose(noise, cap, raw, temperature, window, floor)
    assert tokens.tolist() == expected.tolist()
    torch.testing.assert_close(logprobs, logits.log_softmax(-1)[range(40), expected])


@pytest.mark.parametrize("n_vocab", [259, 1000, 1280, 12800])
def test_the_likeliest_tokens_are_found_from_the_best_chunks(n_vocab):
    raw = torch.randn(9, n_vocab, generator=torch.Generator().manual_seed(n_vocab))
    raw[0, 30:50] += 9  # all in one chunk
    values, tokens = sampling._likeliest(raw, 20)
    assert torch.equal(values, raw.topk(20).values) and torch.equal(tokens, raw.topk(20).indices)


def test_logits_between_steps_are_computed_on_the_models_own_gpu(monkeypatch):
    """Triton launches on the thread's current device, wherever its operands are."""
    engine, current = tiny.engine(), []
    unembed = engine._executor.stack.unembed

    @contextmanager
    def device_of(tensor):
        current.append(tensor.device)
        yield
        current.pop()

    def launch(final):
        assert current == [engine.device]
        return unembed(final)

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(engine._executor.stack, "unembed", launch)
    assert engine.lens(torch.ones(3, 48)).shape == (3, 259)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9,
    reason="the kernel is for Hopper GPUs",
)
def test_the_product_kernel_equals_float32_arithmetic():
    torch.manual_seed(0)
    kinds, counts = ["", "add", "silu", "gelu"], [2, 16, 17, 512, 1021]
    sizes = [(4096, 592), (4088, 256), (6144, 512), (14336, 256), (1001, 64)]
    for kind, n_rows, (n_out, n_in) in product(kinds, counts, sizes):
        gate = "" if kind == "add" else kind
        shapes = (1, n_rows, n_in), (n_out * (2 if gate else 1), n_in), (1, n_rows, n_out)
        x, weight, stream = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
        operands = x * 3 * n_in**-0.5, weight, gate, stream if kind == "add" else None
        ours = compiler.multiply(*operands).cpu().float()
        exact = compiler.multiply(*(x.cpu().float() if torch.is_tensor(x) else x for x in operands))
        torch.testing.assert_close(ours, exact, atol=0.1, rtol=0.03)
        assert (ours - exact).norm() < 0.005 * exact.norm()
