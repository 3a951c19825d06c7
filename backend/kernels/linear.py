"""Linear layers. Those that read one input run as one product."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_GROUPS = {
    "self_attn": [("q_proj", "k_proj", "v_proj"), ("o_proj",)],
    "mlp": [("gate_proj", "up_proj"), ("down_proj",)],
}


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On a CPU, BLAS is up to four times faster with the weights on the left."""
    if not x.is_cpu:
        return nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    y = (weight @ (rows.contiguous() if len(rows) < 16 else rows).T).T  # few must be row-major
    return (y if bias is None else y + bias).unflatten(0, x.shape[:-1] or (1,))


class Joined(nn.Module):
    """Stands in for each of some layers, called in order. Their weights become views of its own."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.sizes = [linear.out_features for linear in linears]
        self.weight = self._join([linear.weight for linear in linears])
        biased = linears[0].bias is not None
        self.bias = self._join([linear.bias for linear in linears]) if biased else None
        self.waiting: list[Tensor] = []

    def _join(self, parts: Sequence[Tensor]) -> nn.Parameter:
        if len(parts) == 1:
            return nn.Parameter(parts[0].data, requires_grad=False)
        whole = torch.cat([part.data for part in parts])
        for part, view in zip(parts, whole.split(self.sizes), strict=True):
            part.data = view
        return nn.Parameter(whole, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.waiting:
            y = project(x, self.weight, self.bias)
            self.waiting.extend(y.split(self.sizes, -1) if len(self.sizes) > 1 else [y])
        return self.waiting.pop(0)


def join_projections(model: Any) -> list[Joined]:
    """Replace the linear layers of every block. A mixture of experts keeps its own."""
    joined = []
    for layer, (name, groups) in itertools.product(model.layers, _GROUPS.items()):
        owner = getattr(layer, name)
        for group in (group for group in groups if hasattr(owner, group[0])):
            joined.append(Joined([getattr(owner, each) for each in group]))
            for each in group:
                setattr(owner, each, joined[-1])
    return joined
