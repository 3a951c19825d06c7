"""transformers spells out an RMS norm in seven operations, which autograd follows one by one."""

import inspect
from typing import Any

import torch
from torch import nn

from reasonscope.backend.model import sharing_weights


@torch.no_grad()
def with_fused_norms(network: Any) -> Any:
    """A copy over the same weights, with PyTorch's one operation wherever it computes the same."""
    copy = sharing_weights(network)
    for owner in list(copy.modules()):
        for name, module in list(owner.named_children()):
            if type(module).__name__.endswith("RMSNorm") and (fused := _fused(module)):
                setattr(owner, name, fused)
    return copy


def _fused(module: nn.Module) -> nn.RMSNorm | None:
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if weight is None or epsilon is None or len(inspect.signature(module.forward).parameters) > 1:
        return None
    fused = nn.RMSNorm(weight.shape[-1], epsilon, device="meta")
    fused.weight = weight
    x = torch.linspace(-1, 3, weight.shape[-1], device=weight.device)[None]
    expected = nn.functional.rms_norm(x, x.shape[1:], None, epsilon) * weight
    same = weight.ndim == 1 and torch.allclose(module(x).float(), expected, rtol=1e-4, atol=1e-6)
    return fused if same else None
