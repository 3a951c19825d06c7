"""Decoding steps and short prompts as CUDA graphs, captured on first use for each padded size."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.batch import TILE_WIDTH, Batch
from reasonscope.backend.rows import Site

Step = Callable[[Tensor, Batch[Tensor]], dict[Site, Tensor]]


def padded_size(n_rows: int) -> int:
    """Matrix products cost the same up to the next multiple of their tile, or nearly."""
    step = 4 if n_rows <= 8 else 16 if n_rows <= 64 else 32 if n_rows <= 256 else 64
    return -(-n_rows // step) * step


def padded_sizes(most_rows: int) -> list[int]:
    """From the largest, whose graph's memory the smaller ones can then reuse."""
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
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._inputs = torch.zeros(2**20, dtype=torch.int32, device=device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, dict[Site, Tensor]]] = {}

    def run(
        self, step: Step, variant: Hashable, inputs: np.ndarray, batch: Batch[np.ndarray]
    ) -> dict[Site, Tensor]:
        """`variant` names whatever `step` depends on besides the contents of its tensors."""
        size = padded_size(len(inputs))
        few = -(-size // 8)  # empty tiles cost a little, and a sweep has few prompts
        n_shared = few if len(batch.shared_tiles) <= few else size
        flat, unpack = pack(inputs, batch, size, n_shared, size)
        if len(flat) > len(self._inputs):
            self._inputs, self._graphs = self._inputs.new_zeros(2 * len(flat)), {}
            self._pool = torch.cuda.graph_pool_handle()
        self._inputs[: len(flat)].copy_(torch.from_numpy(flat).pin_memory(), non_blocking=True)
        key = (variant, size, n_shared)
        if key not in self._graphs:
            self._graphs[key] = self._capture(lambda: step(*unpack(self._inputs)))
        graph, outputs = self._graphs[key]
        graph.replay()
        return {site: x.clone() for site, x in outputs.items()}  # the next replay overwrites them

    def _capture(
        self, step: Callable[[], dict[Site, Tensor]]
    ) -> tuple[torch.cuda.CUDAGraph, dict[Site, Tensor]]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # compiles and makes this thread's library handles; a step can be repeated
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph, outputs
