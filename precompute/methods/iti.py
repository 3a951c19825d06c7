"""Inference-time intervention (Li et al., 2023): shift the heads that tell the two sides apart."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reasonscope.errors import UserError
from reasonscope.precompute.methods import Model, Pairs, method
from reasonscope.vectors import Floats, Vector

SHARE = 48 / 1024  # of all heads, as in the paper
NEWTON_STEPS = 25


@method("iti")
def iti(outputs: Sequence[Pairs], model: Model, heads: int | None = None) -> Vector:
    """The best `heads` of these layers, each along its difference of means by its deviation there.

    Heads are ranked by the accuracy of a logistic probe on rows that it was not fitted to. By
    default it takes the paper's share of them, and at least a quarter of one layer's.
    """
    shapes = model.engine.card.heads
    by_head = {p.layer: p.x.reshape(len(p.x), *shapes[p.layer] or ()) for p in outputs}
    y, odd = outputs[0].y, outputs[0].groups % 2 == 1
    if not (odd[y == 1].any() and odd[y == 0].any()):
        raise UserError("The method iti holds pairs out to choose its heads: give at least two.")
    accuracy = {
        (layer, head): value
        for layer, x in by_head.items()
        for head, value in enumerate(_held_out_accuracy(x, y, odd, model.device))
    }
    if heads is None:
        heads = max(1, len(accuracy) // (4 * len(outputs)), round(SHARE * len(accuracy)))
    best = sorted(accuracy, key=lambda place: -accuracy[place])[:heads]
    shifts = {layer: np.zeros_like(by_head[layer][0]) for layer, _ in sorted(best)}
    for layer, head in best:
        x = by_head[layer][:, head]
        direction = x[y == 1].mean(0) - x[y == 0].mean(0)
        direction /= np.linalg.norm(direction) or 1
        shifts[layer][head] = (x @ direction).std() * direction
    details = "heads " + ", ".join(f"{layer}.{head}" for layer, head in best)
    return Vector({n: shift.ravel() for n, shift in shifts.items()}, site="z", details=details)


def _held_out_accuracy(x: Floats, y: Floats, odd: np.ndarray, device: torch.device) -> list[float]:
    """For each head of x, [example, head, d_head], by two-fold cross-validation."""
    # Centring changes only the intercept, which is the last weight, and keeps float32 accurate.
    inputs = torch.from_numpy(x - x.mean(0)).to(device).transpose(0, 1)
    inputs = torch.nn.functional.pad(inputs, (0, 1), value=1.0)
    labels, fold = torch.from_numpy(y).to(device)[:, None], torch.from_numpy(odd).to(device)
    right = [
        (inputs[:, held] @ _logistic(inputs[:, ~held], labels[~held]) > 0) == labels[held]
        for held in (fold, ~fold)
    ]
    return (torch.cat(right, 1).sum((1, 2)) / len(y)).tolist()


def _logistic(x: Tensor, y: Tensor) -> Tensor:
    """Weights [head, width, 1] for x [head, example, width], under scikit-learn's usual penalty.

    Newton's method fits all heads at once, where scikit-learn would take a call for each.
    """
    penalty = torch.eye(x.shape[-1], device=x.device)
    penalty[-1, -1] = 1e-6  # the intercept is all but free
    weights = x.new_zeros(len(x), x.shape[-1], 1)
    for _ in range(NEWTON_STEPS):
        p = (x @ weights).sigmoid()
        curvature = x.mT @ (p * (1 - p) * x) + penalty
        step = torch.linalg.solve(curvature, x.mT @ (p - y) + penalty @ weights)
        weights -= step
        if (x @ step).abs().max() < 1e-2:
            break
    return weights
