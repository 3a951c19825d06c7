"""Compiling for any batch size. A gate or an addition can be folded into the product before it."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

_GATES: dict[str, tuple[Callable[..., Tensor], dict[str, str]]] = {
    "silu": (functional.silu, {}),
    "gelu": (functional.gelu, {"approximate": "tanh"}),
}


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """Apply a function to each tensor within tuples and dicts, in a way that compiles."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, tuple):
        return tuple([map_tensors(function, each) for each in nested])
    if isinstance(nested, dict):
        return {name: map_tensors(function, each) for name, each in nested.items()}
    return nested


def compiled(function: Callable[..., Any], n_fixed: int, fold: bool = False) -> Callable[..., Any]:
    """Compile a function once for every batch size. With `fold`, its products are `multiply`'s.

    The batch is the first axis of each tensor in the arguments after the first `n_fixed`.
    """
    fast = torch.compile(function, dynamic=False, backend=functools.partial(_backend, fold))

    def call(*args: Any) -> Any:
        map_tensors(lambda x: torch._dynamo.maybe_mark_dynamic(x, 0), args[n_fixed:])
        return fast(*args)

    return call


def opaque(function: Callable[..., Tensor], like: Callable[..., Tensor]) -> Any:
    """An operator that compiled code calls as it is. `like` makes an empty result.

    `torch.library.custom_op` does the same, with checks that take longer than a small kernel.
    """
    name = function.__name__.lstrip("_")
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(f"reasonscope::{name}", schema)
    torch.library.impl(f"reasonscope::{name}", "default", function)
    torch.library.register_fake(f"reasonscope::{name}", like)
    return getattr(torch.ops.reasonscope, name).default


def _multiply(x: Tensor, weight: Tensor, gate: str, stream: Tensor | None) -> Tensor:
    """A linear layer. Its result may be added to `stream`, or its first half gate its second."""
    if x.is_cuda and x.itemsize == 2 and weight.is_contiguous():  # a router may be in float32
        from reasonscope.backend.kernels import matmul  # Triton comes only with CUDA

        if (y := matmul.multiply(x, weight, gate, stream)) is not None:
            return y
    y = functional.linear(x, weight)
    if not gate:
        return y if stream is None else y.add_(stream)
    (activation, options), (gates, values) = _GATES[gate], y.chunk(2, -1)
    return activation(gates, **options) * values


multiply = opaque(
    _multiply,
    lambda x, weight, gate, stream: x.new_empty(*x.shape[:-1], len(weight) // (2 if gate else 1)),
)


def _backend(fold: bool, traced: fx.GraphModule, inputs: list[Any]) -> Any:
    for node in reversed(traced.graph.nodes) if fold else ():
        if args := _added(node) or _gated(node) or _plain(node):
            node.target, node.args = multiply, args  # the compiler drops what is left unused
    traced.recompile()
    # Whether to split a reduction would be decided by the first batch, which may be a small one.
    return torch._inductor.compile(traced, inputs, {"split_reductions": False})


def _added(node: fx.Node) -> tuple[Any, ...] | None:
    """`multiply`'s arguments, if the node is stream + linear(x)."""
    if node.target is operator.add and (operands := _unbiased(node.args[1])):
        return (*operands, "", node.args[0]) if _alike(*node.args) else None
    return None


def _alike(*nodes: Any) -> bool:
    """Whether all are tensors of one shape and dtype, so that adding them broadcasts nothing."""
    values: list[Any] = [getattr(node, "meta", {}).get("example_value") for node in nodes]
    if not all(isinstance(x, Tensor) for x in values):
        return False
    return all(x.dtype == values[0].dtype and x.shape == values[0].shape for x in values)


def _gated(node: Any) -> tuple[Any, ...] | None:
    """`multiply`'s arguments, if the node is activation(a) * b for the halves of linear(x)."""
    if not _calls(node, operator.mul):
        return None
    active, values = node.args
    if not _calls(values, operator.getitem) or not _calls(split := values.args[0], "split"):
        return None
    for gate, (activation, options) in _GATES.items():
        if (
            _calls(active, activation)
            and options.items() <= active.kwargs.items()
            and (active.args[0].args, values.args) == ((split, 0), (split, 1))
            and len(split.meta["example_value"]) == 2
            and (operands := _unbiased(split.args[0]))
        ):
            return *operands, gate, None
    return None


def _plain(node: fx.Node) -> tuple[Any, ...] | None:
    return (*operands, "", None) if (operands := _unbiased(node)) else None


def _unbiased(node: Any) -> tuple[Any, ...] | None:
    return node.args[:2] if _calls(node, functional.linear) and node.args[2:] == (None,) else None


def _calls(node: Any, target: Any) -> bool:
    return isinstance(node, fx.Node) and node.target == target
