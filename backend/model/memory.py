"""How much memory a model's weights take, and how much is left beside them."""

import copy
import itertools
from typing import Any

import psutil
import torch

from reasonscope.errors import UserError


def out_of_memory(error: BaseException) -> bool:
    """Whether an error means that a device or the host had too little memory."""
    words = ("out of memory", "ALLOC_FAILED", "can't allocate memory")  # GPUs; cuBLAS; the CPU
    failed = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return failed or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def sharing_weights(module: Any) -> Any:
    """A copy whose modules can be changed, over the same weights."""
    weights = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(weight): weight for weight in weights})


def weight_bytes(module: Any) -> int:
    """The size of a module's parameters, apart from those that are offloaded."""
    return sum(weight.nbytes for weight in module.parameters() if not weight.is_meta)


def device_of(network: Any) -> torch.device:
    """Where a model takes its input. accelerate names that for weights that it has offloaded."""
    embedding = network.get_input_embeddings()
    named = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return next(embedding.parameters()).device if named is None else torch.device(named)


def free_bytes(device: torch.device) -> float:
    """The bytes that may be taken on a device now. Half of a CPU's are left to other programs."""
    if device.type != "cuda":
        return 0.5 * psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return 0.95 * torch.cuda.mem_get_info(device)[0]


def spare_bytes(network: Any, memory_gb: float | None) -> float:
    """The bytes that may be taken beside the weights, so that both stay within `memory_gb`."""
    free = free_bytes(device_of(network))
    weights = weight_bytes(network)
    if memory_gb is not None and memory_gb * 1e9 <= weights:
        raise UserError(
            f"The weights alone take {weights / 1e9:.1f} GB: raise memory_gb above that."
        )
    return free if memory_gb is None else min(free, memory_gb * 1e9 - weights)
