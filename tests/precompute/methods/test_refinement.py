import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, normalize

from reasonscope.backend.rows import Row
from reasonscope.backend.sae import Sae, SaeInfo
from reasonscope.backend.sae.tap import FeatureTap
from reasonscope.precompute.methods import refinement
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.precompute.methods.refinement import Weights

D_MODEL, TASKS, STEPS, LR = 32, 3, 300, 1e-3


@pytest.fixture
def draw():
    return torch.Generator().manual_seed(0)


def test_planted_features_are_the_subspace(draw):
    from sae_lens import StandardSAE, StandardSAEConfig

    # 100 orthogonal features: 5 fire in successes, 5 in failures, 40 in both and 50 never.
    directions = torch.linalg.qr(torch.randn(128, 100, generator=draw)).Q.T
    module = StandardSAE(StandardSAEConfig(d_in=128, d_sae=100))
    module.W_dec.data, module.W_enc.data = 3 * directions, directions.T / 3
    module.b_enc.data.fill_(-0.01)
    sae = Sae(SaeInfo("planted", 0, 100, "folder", None, None, "{}"), module)
    rates = torch.zeros(2, 100)
    rates[:, 10:50], rates[1, :5], rates[0, 5:10] = 0.2, 0.1, 0.1
    rates[0, :5] = 0.005
    group = torch.arange(2000) % 2
    sizes = torch.cat([torch.tensor([1.0, 2, 5, 4, 3]), torch.full((95,), 9.0)])
    x = (torch.bernoulli(rates[group], generator=draw) * sizes) @ directions

    tap = FeatureTap(sae, [0, 1], 2)
    tap.open([Row([0])] * 2)
    tap.update(x, group, torch.arange(2000) // 2)
    failure, success = tap.totals().mean_square
    found = refinement.candidates(success, failure, 0.9)
    assert found.tolist() == [0, 1, 2, 3, 4]
    assert refinement.strongest(found, tap.totals().mean[1], cap=3) == [2, 3, 4]
    basis = refinement.span(sae.directions(found.tolist()))
    outside = refinement.outside(directions, basis)
    torch.testing.assert_close(outside, (torch.arange(100) >= 5).float())


def test_features_that_never_fire_in_a_success_are_no_candidates():
    success, failure = torch.zeros(40), torch.ones(40)
    assert refinement.candidates(success, success, 0.9).tolist() == []
    success[7] = 1
    assert refinement.candidates(success, failure, 0.9).tolist() == [7]


def test_dependent_directions_add_no_rank(draw):
    directions = torch.randn(12, 4, generator=draw) @ torch.randn(4, D_MODEL, generator=draw)
    basis = refinement.span(normalize(directions))
    random = refinement.random_span(basis, seed=1)
    assert refinement.outside(directions, basis).max() < 1e-8
    assert refinement.outside(normalize(directions), random).min() > 0.3
    for rows in (basis, random):
        torch.testing.assert_close(rows @ rows.T, torch.eye(4))


@pytest.fixture
def problem(draw):
    """Each task's classes differ along a direction of its own, and noise hides that in part."""
    planted = torch.eye(D_MODEL)[:TASKS]
    ys = [(torch.arange(40 + 10 * task) % 2).float() for task in range(TASKS)]
    xs = [
        torch.randn(len(y), D_MODEL, generator=draw) + (2 * y[:, None] - 1) * direction
        for y, direction in zip(ys, planted, strict=True)
    ]
    extras = torch.randn(TASKS, 7, D_MODEL, generator=draw)
    bases = [refinement.span(rows) for rows in torch.cat([planted[:, None], extras], 1)]
    return xs, ys, fit_probes(xs, ys, STEPS, LR), bases


def test_each_weight_does_what_it_says(problem):
    rising = (0.0, 0.01, 0.1, 1.0)
    settings = [Weights(w, 0.01) for w in rising] + [Weights(0.1, w) for w in rising]
    unit = normalize(refinement.refine(*problem, settings, STEPS, LR), dim=-1)
    cosines = torch.stack([cosine_similarity(v, v.roll(1, 0)) for v in unit[:4]])
    assert (cosines.diff(dim=0) > 0).all() and cosines[0].max() < 0.4 and cosines[-1].min() > 0.8
    outside = torch.stack([refinement.outside(unit[4:, i], b) for i, b in enumerate(problem[3])])
    assert (outside.diff(dim=1) < 0).all() and (outside[:, -1] < outside[:, 0] / 3).all()


def test_a_joint_fit_of_all_settings_minimises_equation_10_for_each(problem):
    xs, ys, start, bases = problem
    settings = [Weights(0.1, 0.01), Weights(0.0, 0.3)]
    ours = refinement.refine(*problem, settings, 40, LR)
    for found, (complementary, subspace) in zip(ours, settings, strict=True):
        theta, bias = (part.clone().requires_grad_() for part in start)
        adam = torch.optim.Adam([theta, bias], lr=LR)
        for _ in range(40):
            loss = 0
            for r in range(TASKS):
                loss += binary_cross_entropy_with_logits(xs[r] @ theta[r] + bias[r], ys[r])
                away = torch.eye(D_MODEL) - bases[r].T @ bases[r]
                loss += subspace * (away @ theta[r]).norm() ** 2
                for s in set(range(TASKS)) - {r}:
                    loss -= complementary * cosine_similarity(theta[r], theta[s], dim=0)
            adam.zero_grad()
            loss.backward()
            adam.step()
        torch.testing.assert_close(found, theta.detach(), atol=1e-4, rtol=0)


def test_pairs_that_the_papers_weights_merge_keep_three_vectors_at_the_start(draw):
    # Few pairs, far apart and of a large norm, so that one direction separates every task's.
    width = 128
    planted, ys = torch.eye(width)[:TASKS], [(torch.arange(30) % 2).float()] * TASKS
    xs = [
        3 * torch.randn(len(y), width, generator=draw) + 15 * (2 * y[:, None] - 1) * direction
        for y, direction in zip(ys, planted, strict=True)
    ]
    extras = torch.randn(TASKS, 15, width, generator=draw)
    bases = [refinement.span(rows) for rows in torch.cat([planted[:, None], extras], 1)]
    probes = fit_probes(xs, ys, STEPS, LR)
    vectors = refinement.refine(xs, ys, probes, bases, refinement.LADDER, STEPS, LR)
    fitted = dict(zip(refinement.LADDER, vectors, strict=True))
    start = refinement.first_apart(fitted)
    merged, kept = (cosine_similarity(v, v.roll(1, 0)) for v in (vectors[0], fitted[start]))
    assert merged.min() > 0.95 and kept.max() <= 0.7 and start.complementary > 0
    assert (fitted[start] @ planted.T).argmax(1).tolist() == [0, 1, 2]


def test_the_start_is_the_papers_setting_unless_that_merges():
    apart, alike = torch.eye(3), torch.tensor([[1.0, 0, 0], [1, 0.1, 0], [0, 0, 1]])
    assert refinement.first_apart(dict.fromkeys(refinement.LADDER, apart)) == (0.1, 0.01)
    assert refinement.first_apart(dict.fromkeys(refinement.LADDER, alike)) == (0, 0.01)
