"""Joining two of transformers' caches, so that rows which began at different times share a pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

# A subclass may hold more than these do, so only the exact types are joined.
_KNOWN_LAYERS = {
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
}


def can_join(cache: Any) -> bool:
    """Whether `join` knows everything that this cache holds."""
    return type(cache) is cache_utils.DynamicCache and all(
        type(layer) in _KNOWN_LAYERS for layer in cache.layers
    )


def join(cache: Any, other: Any, width: int) -> None:
    """Put the rows of `other` after those of `cache`, and give them all `width` positions.

    The rows are padded at their start, so that is where positions are added or dropped.
    """
    for ours, theirs in zip(cache.layers, other.layers, strict=True):
        if isinstance(ours, cache_utils.LinearAttentionLayer):
            for name in ("conv_states", "recurrent_states"):
                states, added = getattr(ours, name), getattr(theirs, name)
                states |= {n: torch.cat([x, added[n]]) for n, x in states.items() if x is not None}
        if isinstance(ours, cache_utils.DynamicLayer) and ours.is_initialized:
            kept = width
            if isinstance(ours, cache_utils.DynamicSlidingWindowLayer):
                ours.cumulative_length, kept = width, min(width, ours.sliding_window - 1)
            ours.keys = stacked(ours.keys, theirs.keys, kept, axis=-2)
            ours.values = stacked(ours.values, theirs.values, kept, axis=-2)


def stacked(a: Any, b: Any, width: int, axis: int = -1) -> Tensor:
    """The rows of two tensors, each cut or padded with zeros at the start of `axis`."""
    later = (0, 0) * (-axis - 1)
    return torch.cat([functional.pad(x, (*later, width - x.shape[axis], 0)) for x in (a, b)])
