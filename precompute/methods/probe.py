"""The logistic probe behind a knowledge vector: zero start, full-batch Adam."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from reasonscope.backend.kernels.graphs import repeat
from reasonscope.precompute.methods import Model, Pairs, method
from reasonscope.vectors import Vector


@method("probe")
def probe(pairs: Pairs, model: Model, steps: int = 300, learning_rate: float = 1e-3) -> Vector:
    """The weights of a logistic regression that tells positive activations from negative ones."""
    x, y = torch.from_numpy(pairs.x).to(model.device), torch.from_numpy(pairs.y)
    [weights], [bias] = fit_probes([x], [y], steps, learning_rate)
    return Vector({pairs.layer: weights.cpu().numpy()}, bias=float(bias))


def fit_probes(
    xs: Sequence[Tensor],
    ys: Sequence[Tensor],
    steps: int,
    lr: float,
    start: tuple[Tensor, Tensor] | None = None,
    penalty: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Fit probes to each task's x [example, d_model] and y [..., example], on x's device.

    A label of NaN leaves its example out. Minimises the sum of the probes' mean cross-entropies
    plus `penalty(weights)`, which alone ties them together. Gives weights [..., task, d_model] and
    bias [..., task].
    """
    with torch.inference_mode(False), torch.enable_grad():
        shape = (*ys[0].shape[:-1], len(xs))
        zeros = xs[0].new_zeros(*shape, xs[0].shape[1]), xs[0].new_zeros(shape)
        weights, bias = (t.to(xs[0]).clone().requires_grad_() for t in start or zeros)
        labels = [y.nan_to_num().to(xs[0]) for y in ys]
        shares = [normalize(y.isfinite().to(xs[0]), p=1, dim=-1) for y in ys]
        optimiser = torch.optim.Adam([weights, bias], lr=lr, fused=True)

        def step() -> None:
            # Autograd's bookkeeping would take longer than these few products.
            tasks = zip(
                xs, labels, shares, weights.data.unbind(-2), bias.data.unbind(-1), strict=True
            )
            errors = [
                share * ((w @ x.T + b[..., None]).sigmoid() - y) for x, y, share, w, b in tasks
            ]
            weights.grad = torch.stack([e @ x for e, x in zip(errors, xs, strict=True)], -2)
            bias.grad = torch.stack([e.sum(-1) for e in errors], -1)
            if penalty:
                penalty(weights).backward()
            recording = weights.is_cuda and torch.cuda.is_current_stream_capturing()
            optimiser.param_groups[0]["capturable"] = recording  # at other times it would warn
            optimiser.step()

        # Backward passes stay on this thread, or other fits' would mix with one being recorded.
        with torch.autograd.set_multithreading_enabled(False):
            repeat(step, steps, weights.device)
    return weights.detach(), bias.detach()
