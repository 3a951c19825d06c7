"""CUDA graphs. Decoding steps and short prompts are captured on first use for each padded size."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reasonscope.backend.kernels.batch import TILE_WIDTH, Batch
from reasonscope.backend.rows import Site

T = TypeVar("T")
Step = Callable[[Tensor, Batch[Tensor]], dict[Site, Tensor]]

_CAPTURING = threading.RLock()  # torch allows a process one capture at a time
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostUse(TorchDispatchMode):
    """While it is entered, it notes the operations that a CUDA graph cannot record."""

    def __init__(self) -> None:
        super().__init__()
        self.waits = False  # the host reads a value from the device, or copies one to it
        self.grouped = False  # experts' grouped products, which on most GPUs also read on the host

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if name in ("index", "index_put", "index_put_"):  # a mask's true entries must be counted
            self.waits |= any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            self.waits |= not _DATA_DEPENDENT.isdisjoint(op.tags) or name == "grouped_mm_fallback"
        self.waits |= name == "lift_fresh" and not result.is_cpu  # as torch.tensor makes one
        # Elementwise operations take a number from the host as part of their launch.
        self.waits |= len({x.device for x in tensors}) > 1 and torch.Tag.pointwise not in op.tags
        self.grouped |= "grouped_mm" in name
        return result


def capture(
    step: Callable[[], T], stream: torch.cuda.Stream, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Run a step once, and then record it. Each replay fills the outputs that are returned.

    Destroy a stream's graphs together: destroying one frees the cuBLAS workspace of them all.
    """
    graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(stream.device)
    with _CAPTURING, torch.cuda.stream(stream):
        stream.wait_stream(main)
        step()  # compiles, and makes this thread's library handles
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = step()
        finally:
            graph.capture_end()
        main.wait_stream(stream)
    return graph, outputs


def repeat(step: Callable[[], object], times: int, device: torch.device) -> None:
    """Run a step several times. On a GPU it is replayed from a graph, which saves launches."""
    if device.type != "cuda" or times < 2:
        for _ in range(times):
            step()
        return
    with _CAPTURING:
        torch.cuda.empty_cache()  # a capture that lacks memory cannot free any
        # torch deals streams from a pool for each priority, so this is never an engine's.
        graph, _ = capture(step, torch.cuda.Stream(device, priority=-1))
        for _ in range(times - 1):
            graph.replay()
        # Its memory belongs to the other stream, which would reuse it without waiting.
        torch.cuda.current_stream(device).synchronize()
        graph.reset()


def padded_size(n_rows: int) -> int:
    """The batch size whose graph runs this many rows. Padding to a product's tile costs little."""
    step = 4 if n_rows <= 8 else 16 if n_rows <= 64 else 32 if n_rows <= 256 else 64
    return -(-n_rows // step) * step


def padded_sizes(most_rows: int) -> list[int]:
    """Every padded size up to `most_rows`, largest first so that the rest reuse its memory."""
    return sorted({padded_size(n) for n in range(1, most_rows + 1)}, reverse=True)


def pack(
    inputs: np.ndarray, batch: Batch[np.ndarray], n_tokens: int, n_shared: int, n_own: int
) -> tuple[np.ndarray, Callable[[Tensor], tuple[Tensor, Batch[Tensor]]]]:
    """One zero-padded array to send to the device, and the function that takes it apart there."""
    sizes = [n_tokens] * 3 + [n_shared * TILE_WIDTH, n_own * TILE_WIDTH, len(batch.pages)]
    # Triton compiles anew for a pointer that is not aligned to 16 bytes.
    starts = np.cumsum([0] + [-(-size // 4) * 4 for size in sizes]).tolist()
    flat = np.zeros(starts[-1], np.int32)
    for start, array in zip(starts, (inputs, *batch), strict=False):
        flat[start : start + array.size] = array.ravel()

    def unpack(sent: Tensor) -> tuple[Tensor, Batch[Tensor]]:
        first, positions, cells, shared, own = (
            sent[start : start + size] for start, size in zip(starts, sizes[:-1], strict=False)
        )
        shared, own = shared.view(-1, TILE_WIDTH), own.view(-1, TILE_WIDTH)
        return first, Batch(positions, cells, shared, own, sent[starts[-2] :])

    return flat, unpack


class Graphs:
    """The CUDA graphs of one engine, which share an input buffer and a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._inputs = torch.zeros(2**20, dtype=torch.int32, device=device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, dict[Site, Tensor]]] = {}

    def run(
        self, step: Step, variant: Hashable, inputs: np.ndarray, batch: Batch[np.ndarray]
    ) -> dict[Site, Tensor]:
        """Pad a batch and replay its graph, capturing `step` first if there is none yet.

        `variant` names whatever `step` depends on besides the contents of its tensors.
        """
        size = padded_size(len(inputs))
        few = max(4, -(-size // 8))  # empty tiles cost a little, and a sweep has few prompts
        n_tiles = [few if len(x) <= few else size for x in (batch.shared_tiles, batch.own_tiles)]
        flat, unpack = pack(inputs, batch, size, *n_tiles)
        if len(flat) > len(self._inputs):
            self._inputs, self._graphs = self._inputs.new_zeros(2 * len(flat)), {}
            self._pool = torch.cuda.graph_pool_handle()
        self._inputs[: len(flat)].copy_(torch.from_numpy(flat).pin_memory(), non_blocking=True)
        key = (variant, size, *n_tiles)
        if key not in self._graphs:
            sent = self._inputs  # capturing runs the pass again, which changes nothing
            self._graphs[key] = capture(lambda: step(*unpack(sent)), self._stream, self._pool)
        graph, outputs = self._graphs[key]
        graph.replay()
        return {site: x.clone() for site, x in outputs.items()}  # the next replay overwrites them
