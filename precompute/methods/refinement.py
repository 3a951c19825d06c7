"""SAE subspaces and the joint refinement of probes (equations 3 to 10 of Wang and Lei)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from reasonscope.evidence.refinement import APART
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.study.sae import PAPER_WEIGHTS

EPSILON = 1e-6


class Weights(NamedTuple):
    """The weights of the two losses that refinement adds to the probes' own."""

    complementary: float
    subspace: float


PAPER = Weights(*PAPER_WEIGHTS)
# The paper's weights, and then ever less of the loss that draws the vectors together.
LADDER = [PAPER] + [Weights(w, PAPER.subspace) for w in (0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 0.0)]


def candidates(success: Tensor, failure: Tensor, quantile: float) -> Tensor:
    """Features whose ratio of mean squared activations, [feature], reaches the quantile.

    The quantile is over live features: counting dead ones would drag it to 0 and admit them all.
    """
    ratio = success / (failure + EPSILON)
    live = ratio[(success > 0) | (failure > 0)]
    if not len(live):
        return torch.empty(0, dtype=torch.long)
    return ((ratio >= live.quantile(quantile)) & (success > 0)).nonzero().flatten()


def strongest(features: Tensor, mean: Tensor, cap: int) -> list[int]:
    """At most `cap` of the features, by their `mean` activation from the largest down."""
    return features[mean[features].argsort(descending=True, stable=True)][:cap].tolist()


def span(directions: Tensor) -> Tensor:
    """An orthonormal basis, [rank, d_model], of directions, [direction, d_model].

    QR would not do, as it invents an axis for each direction that depends on the others.
    """
    if not len(directions):
        return directions
    # The Gram matrix is used, as an SVD of thousands of directions takes a GPU several seconds.
    rows = directions.to(_solver(directions)).double()
    squares, axes = torch.linalg.eigh(rows @ rows.T)
    noise = max(rows.shape) * torch.finfo(directions.dtype).eps
    real = squares > squares[-1] * noise**2
    return ((axes[:, real] / squares[real].sqrt()).T @ rows).to(directions.dtype).to(directions)


def random_span(like: Tensor, seed: int) -> Tensor:
    """The basis of a uniformly random subspace, with the same rank as the basis `like`."""
    noise = torch.randn(like.T.shape, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(noise.to(_solver(like))).Q.T.to(like)


def _solver(tensor: Tensor) -> torch.device:
    """Where to decompose a tensor. Apple's GPUs have neither float64 nor the decompositions."""
    return tensor.device if tensor.is_cuda else torch.device("cpu")


def outside(vectors: Tensor, basis: Tensor) -> Tensor:
    """Squared length of the part of each vector, [..., d_model], outside a subspace."""
    return (vectors - vectors @ basis.T @ basis).square().sum(-1)


def other_cosines(vectors: Tensor) -> Tensor:
    """[..., task, d_model] -> [..., task]: each vector's cosines with the others, summed."""
    unit = normalize(vectors, dim=-1)
    return (unit * (unit.sum(-2, keepdim=True) - unit)).sum(-1)


def largest_cosine(vectors: Tensor) -> float:
    """The cosine of the two most alike among the tasks' vectors, [task, d_model]."""
    unit = normalize(vectors, dim=-1)
    return float((unit @ unit.T).fill_diagonal_(-1).max())


def first_apart(fitted: Mapping[Weights, Tensor]) -> Weights:
    """The first step of the ladder whose vectors, [task, d_model], stay apart; else its last."""
    return next((step for step in LADDER if largest_cosine(fitted[step]) <= APART), LADDER[-1])


def refine(
    xs: Sequence[Tensor],
    ys: Sequence[Tensor],
    start: tuple[Tensor, Tensor],
    bases: Sequence[Tensor],
    settings: Sequence[Weights],
    steps: int,
    lr: float,
) -> Tensor:
    """Refined vectors, [setting, task, d_model], from each task's pairs, probe and subspace.

    Adam treats every number alone, so one fit of all settings equals a fit of each.
    """
    complementary, subspace = torch.tensor(settings).to(xs[0]).T

    def penalty(vectors: Tensor) -> Tensor:
        strays = torch.stack([outside(vectors[:, i], basis) for i, basis in enumerate(bases)])
        return (subspace * strays.sum(0) - complementary * other_cosines(vectors).sum(-1)).sum()

    n = len(settings)
    start = start[0].repeat(n, 1, 1), start[1].repeat(n, 1)
    return fit_probes(xs, [y.expand(n, -1) for y in ys], steps, lr, start, penalty)[0]
