"""Linear layers. Those that read one input, and whose weights lie end to end, run as one product.

`pack_weights` lays weights out that way. It moves them, so it is only for a model that this
program loaded itself. In any other model, each layer keeps its own product.
"""

import os
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_SHARE_AN_INPUT = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
# oneDNN builds a kernel for each new batch size, which takes longer than a smaller product does.
_LEAST_TILED = 2**18
# oneDNN and torch each keep their last 1,024 kernels, which take up to a gigabyte beyond
# `memory_gb`. They read these limits at a process's first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer. On a CPU the weights go on the left, which is up to four times faster."""
    if not x.is_cpu:
        return nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    # With few rows, BLAS is fast only if they are contiguous.
    y = (weight @ (rows.contiguous() if len(rows) < 16 else rows).T).T
    return (y if bias is None else y + bias).unflatten(0, x.shape[:-1] or (1,))


def pack_weights(network: nn.Module) -> None:
    """Move the weights of layers that usually share an input into one tensor. Values are kept."""
    for module in network.modules():
        for names in _SHARE_AN_INPUT:
            layers = [getattr(module, name, None) for name in names]
            if all(type(layer) is nn.Linear for layer in layers):
                _pack([layer.weight for layer in layers if layer])
                _pack([layer.bias for layer in layers if layer])


def _pack(parts: Sequence[Tensor]) -> None:
    plain = all(type(part) is nn.Parameter for part in parts)  # neither absent nor quantised
    if plain and len({(part.shape[1:], part.dtype, part.device) for part in parts}) == 1:
        whole = torch.cat([part.data for part in parts])
        for part, view in zip(parts, whole.split([len(part) for part in parts]), strict=True):
            part.data = view


def _follows(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether b begins where a ends, in one tensor's memory. Two absent biases also count."""
    if a is None or b is None:
        return a is b
    shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    dense = a.is_contiguous() and b.is_contiguous()
    return shared and dense and a.data_ptr() + a.nbytes == b.data_ptr()


def _spanning(parts: Sequence[Tensor]) -> nn.Parameter:
    """One view of tensors that lie end to end."""
    first, length = parts[0].data, sum(len(part) for part in parts)
    view = first.as_strided((length, *first.shape[1:]), first.stride())
    return nn.Parameter(view, requires_grad=False)


class Joined(nn.Module):
    """Stands in for each of some layers, which are called in order on one input.

    The first call computes all their outputs, and the later calls take theirs from `waiting`.
    """

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.sizes = [linear.out_features for linear in linears]
        self.weight = _spanning([linear.weight for linear in linears])
        biased = linears[0].bias is not None
        self.bias = _spanning([linear.bias for linear in linears]) if biased else None
        self.waiting: list[Tensor] = []
        self._tiled: Tensor | None = None

    def tile(self, room: float) -> int:
        """Keep a copy of the weights in the order in which a CPU's kernel reads them.

        Products of a few rows are then two to four times as fast. Returns the bytes that this
        takes, which are 0 if it would gain nothing or need more than `room`.
        """
        weight = self.weight.data
        suits = weight.is_cpu and has_cpu_kernels(weight.dtype)
        if not (suits and weight.numel() >= _LEAST_TILED and weight.nbytes <= room):
            return 0
        self._tiled = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        return weight.nbytes

    def forward(self, x: Tensor) -> Tensor:
        """The output of the next layer in the group, for x of [..., in_features]."""
        if not self.waiting:
            # The tiled product has no gradient.
            if self._tiled is None or x.requires_grad or not x.numel():
                y = project(x, self.weight, self.bias)
            else:
                y = torch.ops.mkldnn._linear_pointwise(x, self._tiled, self.bias, "none", [], "")
            if len(self.sizes) == 1:
                return y
            self.waiting.extend(y.split(self.sizes, -1))
        return self.waiting.pop(0)


def has_cpu_kernels(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies in this dtype here. Its kernels for Arm have not been tried."""
    needs = {torch.float32: "avx2", torch.bfloat16: "avx512_bw"}.get(dtype, "")
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get(needs)):
        return False
    # ONEDNN_MAX_CPU_ISA can keep it from instructions that the processor has.
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def join_projections(block: nn.Module, calls: Sequence[tuple[nn.Module, Tensor]]) -> list[Joined]:
    """Replace a block's linear layers, given each call to one and its input in a forward pass.

    Returns the replacements. No weight is moved or copied.
    """
    counts = Counter(layer for layer, _ in calls)
    groups: list[list[nn.Linear]] = []
    last_input = None
    for layer, x in calls:
        hooked = layer._forward_hooks or layer._forward_pre_hooks
        if type(layer) is not nn.Linear or counts[layer] > 1 or hooked:
            last_input = None
            continue
        last = groups[-1][-1] if x is last_input else None
        if last and _follows(last.weight, layer.weight) and _follows(last.bias, layer.bias):
            groups[-1].append(layer)
        else:
            groups.append([layer])
        last_input = x
    joined = [Joined(group) for group in groups]
    stand_ins = {layer: new for new, group in zip(joined, groups, strict=True) for layer in group}
    for owner in list(block.modules()):
        for name, child in list(owner.named_children()):
            if child in stand_ins:
                setattr(owner, name, stand_ins[child])
    return joined
