"""Where prompts' keys and values wait between epochs: on the device, or else on the host."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from reasonscope.backend.model import free_bytes

Put = Callable[[Tensor], Tensor]


class Storage:
    """Hands out `device_bytes` of the device. Beside a GPU, the host's free memory comes next."""

    def __init__(self, device: torch.device, device_bytes: float) -> None:
        self._device, self._device_bytes = device, device_bytes
        self._on_cuda = device.type == "cuda"
        self._host_bytes = free_bytes(torch.device("cpu")) if self._on_cuda else 0
        self._pinned: list[Future[Tensor]] = []
        # Pinning memory takes about as long as reading the prompts, so it is done meanwhile.
        self._pinning = ThreadPoolExecutor(4)
        self._stream = torch.cuda.Stream(device) if self._on_cuda else None
        # On a GPU, one buffer holds the block in use, while the next arrives in the other.
        self._largest, self._buffers = 0, dict[str, Tensor]()

    def reserve(self, n_bytes: int) -> Put | None:
        """A function that stores a flat tensor of this size, or None if there is no room for it."""
        self._largest = max(self._largest, n_bytes)
        if n_bytes <= self._device_bytes:
            self._device_bytes -= n_bytes
            return lambda x: x
        if n_bytes > self._host_bytes:
            return None
        self._host_bytes -= n_bytes
        self._pinned.append(place := self._pinning.submit(self._pin, n_bytes))
        return lambda x: self._copy(place.result().view(x.dtype), x)

    def _pin(self, n_bytes: int) -> Tensor:
        """torch's own pinned memory is rounded up to a power of two, and never given back."""
        memory = torch.zeros(n_bytes, dtype=torch.uint8)
        with torch.cuda.device(self._device):
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), n_bytes, 0)
            )
        return memory

    def _copy(self, place: Tensor, x: Tensor) -> Tensor:
        assert self._stream
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        x.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            return place.copy_(x, non_blocking=True)

    def fetch(self, stored: Tensor) -> Tensor:
        """A stored tensor on the device, valid until the next call.

        On a GPU it always lies at one address, where a CUDA graph can read it.
        """
        if not (self._stream and len(stored)):
            return stored
        main = torch.cuda.current_stream(self._device)
        in_use = self._buffer("in use", stored)
        if not stored.is_cpu:
            return in_use.copy_(stored)
        arriving = self._buffer("arriving", stored)
        with torch.cuda.stream(self._stream):  # so that it travels while the last step runs
            arriving.copy_(stored, non_blocking=True)
        main.wait_stream(self._stream)
        in_use.copy_(arriving)
        self._stream.wait_stream(main)
        return in_use

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = torch.empty(self._largest, dtype=torch.uint8, device=self._device)
            # Work that is queued may still use its memory.
            torch.cuda.current_stream(self._device).synchronize()
        return self._buffers[name][: like.nbytes].view(like.dtype)

    def close(self) -> None:
        """Give back the pinned memory."""
        self._pinning.shutdown(cancel_futures=True)
        if self._stream:
            self._stream.synchronize()
        self._buffers.clear()
        while self._pinned:
            if not ((place := self._pinned.pop()).cancelled() or place.exception()):
                torch.cuda.cudart().cudaHostUnregister(place.result().data_ptr())
