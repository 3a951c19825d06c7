"""A training step as a CUDA graph. Without one, the GPU would mostly wait for launches."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from reasonscope.backend.kernels.graphs import capture

Step = Callable[..., tuple[Tensor, ...]]

MOST_GRAPHS = 128


class Replay:
    """Runs functions of nested tensors from graphs, with one graph for each set of shapes."""

    def __init__(self, device: torch.device) -> None:
        # torch deals streams from a pool for each priority, so this is never an engine's.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._inputs: dict[Hashable, Tensor] = {}  # all of a function's graphs share them
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step, *args: Any, fixed: Tensor) -> tuple[Tensor, ...]:
        """`step(*args)`, which must change nothing. Functions are told apart by their names.

        `fixed` is among the arguments, and is not copied, as it has the same address at each call.
        """
        given, structure = tree_flatten(args)
        key = step.__name__, *(x.shape for x in given)
        inputs = [
            x if x is fixed else self._input((step.__name__, n), x) for n, x in enumerate(given)
        ]

        def recorded() -> tuple[Tensor, ...]:
            if torch.cuda.is_current_stream_capturing():
                return step(*tree_unflatten(inputs, structure))
            # Only the first graph needs a trial run, which cannot use the memory that graphs hold.
            if not self._graphs:
                step(*tree_unflatten(inputs, structure))
            torch.cuda.empty_cache()  # a capture that lacks memory cannot free any
            return ()

        if key not in self._graphs:
            self._graphs[key] = capture(recorded, self._stream, self._pool)
        graph, outputs = self._graphs[key]
        graph.replay()
        return tuple(x.clone() for x in outputs)  # the next replay overwrites them

    def _input(self, key: Hashable, x: Tensor) -> Tensor:
        if key in self._inputs and len(self._inputs[key]) < x.numel():
            self.clear()  # the graphs read the input that is too small
            del self._inputs[key]
        if key not in self._inputs:
            self._inputs[key] = x.new_empty(x.numel())
        return self._inputs[key][: x.numel()].view(x.shape).copy_(x)

    def clear(self) -> None:
        """Drop all graphs."""
        torch.cuda.synchronize(self._stream.device)  # one may still be running
        self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()
