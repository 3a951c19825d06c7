"""The trainer's scores and gradients, against autograd through transformers with plain hooks."""

import functools

import families
import numpy as np
import plain
import pytest
import tiny
import torch

from reasonscope.backend.engine import Engine
from reasonscope.backend.model import load_network, read_card
from reasonscope.backend.rows import EVERYWHERE, FROM_LAST_PROMPT_TOKEN, GENERATED, Edit, Row, Span
from reasonscope.backend.training import passes, storage, trainer
from reasonscope.backend.training.adam import Adam
from reasonscope.backend.training.blocks import STOP, Example, Reply
from reasonscope.backend.training.loss import Labels, stack
from reasonscope.backend.training.trainer import Trainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KL_WEIGHT = 3.0


def examples(span=FROM_LAST_PROMPT_TOKEN, seed=0):
    """Prompts longer than a window, which begin alike, and replies of which some begin others."""
    rng = np.random.default_rng(seed)

    def tokens(count):
        return rng.integers(3, 259, count).tolist()

    opening, found = tokens(5), []
    for length in (0, 3, 30, 41, 12):
        stem = tokens(4)
        replies = [(tokens(1), 0), ([*stem, *tokens(2)], 4), ([*tokens(length // 2 + 1), STOP], 0)]
        found.append(Example(opening + tokens(length), [Reply(*each, span) for each in replies]))
    return found


NEUTRAL = Example([5, 6, 7], [Reply([8, 9, 10, 11])])
PAIRS = [(3 * n + a, 3 * n + b) for n in range(5) for a, b in ((n % 3, (n + 1) % 3), (1, 2))]
TRAITS = np.tile(np.eye(3), (5, 1))
OWN = np.linspace(-0.2, 0.3, 15)


def logprobs(network, prompt, reply, by_layer):
    """[pos, vocab] at each position that predicts a token of the reply."""
    edits = tuple(Edit(("resid", n), x, at=reply.steered) for n, x in by_layer.items())
    ids = torch.tensor([[*prompt, *reply.tokens[:-1]]], device=network.device)
    with plain.hooked(network, Row(prompt, edits=edits)):
        return network(ids, use_cache=False).logits[0, len(prompt) - 1 :].float().log_softmax(-1)


def expected(engine, batch, by_layer):
    """The scores, the KL divergence and the gradient for one vector."""
    by_layer = {n: x.clone().requires_grad_() for n, x in by_layer.items()}
    scores, stops = [], sorted(engine.card.stop_tokens)
    for prompt, replies in batch:
        for reply in replies:
            found = logprobs(engine.network, prompt, reply, by_layer)
            each = [
                found[n, stops].logsumexp(0) if token == STOP else found[n, token]
                for n, token in enumerate(reply.tokens)
            ]
            scores.append(sum(each[reply.given :]))
    scores = torch.stack(scores).cpu().double()
    better, worse = np.array(PAIRS).T
    apart = TRAITS[better] - TRAITS[worse]
    unexplained = torch.tensor(np.eye(len(PAIRS)) - apart @ np.linalg.pinv(apart))
    margins = 0.5 * unexplained @ (scores[better] - scores[worse])
    loss = -torch.nn.functional.logsigmoid(margins).sum() - torch.tensor(OWN) @ scores
    before, after = (
        logprobs(engine.network, NEUTRAL.prompt, *NEUTRAL.replies, each) for each in ({}, by_layer)
    )
    kl = torch.nn.functional.kl_div(after, before.detach(), log_target=True, reduction="batchmean")
    total = loss + KL_WEIGHT * kl.cpu()
    gradient = torch.stack(torch.autograd.grad(total, list(by_layer.values())))
    return scores.detach().float(), loss.item(), kl.item(), gradient.cpu()


def compare(engine, layers, span=FROM_LAST_PROMPT_TOKEN, keep=True, tolerance=2e-4):
    """Returns the batch, once three vectors' gradients have been found right in several steps."""
    noise = torch.Generator().manual_seed(0)
    shape = 3, len(layers), engine.card.d_model
    labels = stack([Labels.of(OWN, PAIRS, traits=TRAITS, scale=0.5)] * 3, engine.device)
    with Trainer(engine, layers, 1000, 100) as fitting:
        batches = [fitting.batch(examples(span, seed)) for seed in (0, 1)]
        neutral = fitting.batch([NEUTRAL])
        if keep:
            fitting.keep([*batches, neutral], 3)
        # On a GPU the later steps are replayed from a graph, with other inputs.
        for seed in (0, 1, 0) if DEVICE == "cuda" else (0,):
            weights = (0.3 * torch.randn(shape, generator=noise)).to(engine.device)
            found = fitting.gradient(batches[seed], labels, weights)
            kl = fitting.divergence(neutral, weights)
            gradient = (found.weights + KL_WEIGHT * kl.weights).cpu()
        scores = fitting.scores(batches[0], weights).cpu()
    for n in (0, 2):
        right = expected(engine, examples(span), dict(zip(layers, weights[n], strict=True)))
        assert (scores[n] - right[0]).norm() < tolerance * right[0].norm()
        assert found.loss[n].item() == pytest.approx(right[1], rel=10 * tolerance)
        assert kl.loss[n].item() == pytest.approx(right[2], rel=10 * tolerance)
        assert (gradient[n] - right[3]).norm() < tolerance * right[3].norm()
    return batches[0]


@functools.cache
def engine_of(model_type):
    card = read_card(families.folder(model_type))
    return Engine(card, load_network(card, DEVICE, "float32"), memory_gb=0.5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_equal_autograd_through_transformers(family):
    batch = compare(tiny.engine(family, DEVICE), [1])
    assert len(batch.blocks) == len(batch.kept) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "deepseek_v3", "olmoe", "phi3", "smollm3", "qwen3_next", "mamba", "bloom"],
)
def test_so_do_those_of_other_families_on_either_engine(model_type):
    compare(engine_of(model_type), [0, 2], tolerance=1e-3)


@pytest.mark.parametrize("layers", [[0], [3], [0, 1, 2, 3]], ids=str)
def test_at_any_layers(layers):
    compare(tiny.engine("gemma2", DEVICE), layers)


@pytest.mark.parametrize("span", [GENERATED, EVERYWHERE, Span(-1, 2), Span(3)], ids=str)
def test_at_any_positions(span):
    compare(tiny.engine("mistral", DEVICE), [1], span)


def test_through_plain_hooks_which_leave_the_model_without_gradients():
    card = read_card(tiny.folder())
    network = load_network(card, DEVICE, "float32").requires_grad_().train()
    compare(Engine(card, network, memory_gb=0.5, plain=True), [1, 2])
    assert network.training and all(weight.grad is None for weight in network.parameters())


@pytest.mark.parametrize("keep", [True, False])
def test_little_memory_splits_the_work_and_changes_no_gradient(monkeypatch, keep):
    monkeypatch.setattr(trainer, "_WORK_BYTES", 2e5)
    batch = compare(tiny.engine("llama", DEVICE), [1], keep=keep)
    assert len(batch.blocks) > 5 and bool(batch.kept) == keep


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_passes_shrink_when_memory_runs_out(monkeypatch, error):
    final, sizes = passes.CachedPasses.final, []

    def limited(self, block, weights):
        sizes.append(len(weights))
        if len(sizes) == 1:
            raise error
        return final(self, block, weights)

    monkeypatch.setattr(trainer, "_WORK_BYTES", 1.2e7)
    monkeypatch.setattr(passes.CachedPasses, "final", limited)
    compare(tiny.engine("llama", DEVICE), [1])
    assert sizes[0] == 3 > sizes[1]


@pytest.mark.cuda
@pytest.mark.skipif(DEVICE != "cuda", reason="needs an NVIDIA GPU")
def test_keys_and_values_can_wait_in_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(trainer, "Storage", lambda device, _: storage.Storage(device, 0))
    batch = compare(tiny.engine("llama", DEVICE), [1])
    assert batch.kept[0].kept.is_cpu


def test_the_engine_gets_its_memory_back_even_from_a_trainer_that_is_only_dropped():
    engine = tiny.engine("llama", DEVICE)
    cells = engine._executor.cache.n_cells
    fitting = Trainer(engine, [1], 1000, 100)
    assert engine._executor.cache.n_cells < cells
    del fitting
    assert engine._executor.cache.n_cells == cells


def test_no_preference_for_a_trait_changes_the_ranking_loss():
    rng = np.random.default_rng(0)
    traits = np.column_stack([TRAITS, rng.integers(1, 9, 15)])
    labels, scores = Labels.of(np.zeros(15), PAIRS, traits=traits), rng.normal(size=15)
    losses = [
        labels.ranking_loss(torch.tensor(each, dtype=torch.float32)[None]).item()
        for each in (scores, scores + traits @ [3, -2, 0, 0.7], scores + rng.normal(size=15))
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4) != losses[2]


def test_each_vector_takes_the_steps_of_torchs_adam_at_its_own_layers():
    ours = Adam.at_zero([[4], [4, 7]], {4: 10.0, 7: 30.0}, d_model=4, learning_rate=0.1)
    theirs = [torch.zeros(4, requires_grad=True) for _ in range(3)]
    rates = zip(theirs, (0.5, 0.25, 0.75), strict=True)
    optimiser = torch.optim.Adam([{"params": [x], "lr": rate} for x, rate in rates], eps=1e-12)
    gradients = torch.randn(5, 2, 2, 4, generator=torch.Generator().manual_seed(0))
    for number, gradient in enumerate(gradients, 1):
        ours.step(number, gradient)
        for x, own in zip(theirs, (gradient[0, 0], *gradient[1]), strict=True):
            x.grad = own
        optimiser.step()
    assert not ours.weights[0, 1].any()
    torch.testing.assert_close(ours.weights.flatten(0, 1)[[0, 2, 3]], torch.stack(theirs).detach())
