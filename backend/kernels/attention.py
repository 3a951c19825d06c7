"""The attention function that transformers' layers call, and its portable PyTorch form."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from reasonscope.backend.kernels.batch import Batch
from reasonscope.backend.kernels.compiler import opaque
from reasonscope.backend.kernels.transfer import upload

NAME = "reasonscope"
NO_WINDOW = 2**30
# The most numbers in the scores or gathered keys of one block. On a CPU they stay in its cache.
_MOST_ELEMENTS, _MOST_ON_CPU = 2**24, 2**21


class AttentionShape(NamedTuple):
    """The shape of one layer's attention."""

    n_heads: int
    n_kv_heads: int
    width: int  # of a key; narrower values are padded to it


class Scoring(NamedTuple):
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    window: int
    softcap: float  # 0: none
    sinks: Tensor | None  # [head]


class Attention(Protocol):
    """Attention for one batch: stores k and v in a layer's cache, and returns z shaped like q.

    q is [token, head, d_head]; k and v are [token, kv_head, d_head].
    """

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, how: Scoring) -> Tensor: ...


class _Current(threading.local):
    attend: Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]


# The layer being run sets this. Behind a custom operator, the compiler sees no batch, cache or
# edit, so one compiled layer serves them all.
current = _Current()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float, sinks: Tensor | None
) -> Tensor:
    return current.attend(q, k, v, Scoring(scale, window, softcap, sinks))


_operator = opaque(_attend, lambda q, k, v, *rest: q.new_empty(*q.shape[:2], v.shape[2]))


def _from_transformers(
    module: Any,
    query: Tensor,  # [1, head, token, d_head], and likewise key and value
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """The engine's attention, in the form that transformers' attention interface calls."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = q.shape[2] ** -0.5 if scaling is None else scaling
    how = Scoring(scale, module.engine_window, softcap or 0.0, s_aux)  # the survey set the window
    attend = _attend if q.requires_grad else _operator  # the operator has no gradient
    return attend(q, k, v, *how)[None], None


AttentionInterface.register(NAME, _from_transformers)


def with_any_values(
    attend: Attention, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, how: Scoring
) -> Tensor:
    """Call `attend` with values that may be narrower than the keys, as in latent attention."""
    z = attend(q, k, widened(v, k), cache, how)
    return z if z.shape[2] == v.shape[2] else z[..., : v.shape[2]].contiguous()


def widened(v: Tensor, k: Tensor) -> Tensor:
    """Values, [token, kv_head, d_value], padded with zeros to the width of the keys."""
    missing = k.shape[2] - v.shape[2]
    return torch.nn.functional.pad(v, (0, missing)) if missing else v


@dataclass
class _Block:
    """Tiles of similar shape, padded to one. Padding repeats the last token or key."""

    tokens: Tensor  # [tile * query]
    cells: Tensor  # [tile * key]
    distance: Tensor  # [tile, query, 1, key]: negative for padding and the future
    masks: dict[int, Tensor] = field(default_factory=dict)

    def mask(self, window: int) -> Tensor:
        """What to add to the scores, so that each query sees only the keys in its window."""
        if window not in self.masks:
            # Finite, so that a segment wholly outside the window weighs 0 rather than NaN.
            self.masks[window] = ((self.distance < 0) | (self.distance >= window)) * -1e30
        return self.masks[window]


class TorchAttention:
    """Attention in plain PyTorch, for a CPU or a GPU without Triton.

    `width` is about how many numbers each key adds to a block, which limits the blocks' size.
    """

    def __init__(self, batch: Batch[np.ndarray], page: int, width: int, device: torch.device):
        self._cells = upload(batch.cells.astype(np.int64), device)
        # Columns: the tokens, a segment's place and length, and the position at which it begins.
        segments = batch.shared_tiles[:, :5], batch.own_tiles[:, [0, 1, 4, 5, 3]]
        most_keys = (_MOST_ON_CPU if device.type == "cpu" else _MOST_ELEMENTS) // width
        self._segments = [
            [_block(batch, part, page, device) for part in _similar(tiles, most_keys)]
            for tiles in segments
        ]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, how: Scoring) -> Tensor:
        n_tokens, n_heads, d_head = q.shape
        n_kv = k.shape[1]
        cache.index_copy_(2, self._cells, torch.stack([k, v]).transpose(1, 2))
        q = (q.float() * how.scale).reshape(n_tokens, n_kv, -1, d_head).transpose(0, 1)
        # For each segment, its output and the log of its total weight: [kv_head, token, group, ...]
        z = q.new_zeros(2, *q.shape)
        log_weight = q.new_full((3, *q.shape[:-1]), -torch.inf)
        for segment, blocks in enumerate(self._segments):
            for block in blocks:
                n_tiles, n_queries, _, n_keys = block.distance.shape
                gathered = cache.index_select(2, block.cells).float()
                keys, values = gathered.view(2, -1, n_keys, d_head)
                scores = q.index_select(1, block.tokens).view(len(keys), -1, d_head) @ keys.mT
                if how.softcap:
                    scores.div_(how.softcap).tanh_().mul_(how.softcap)
                scores.view(n_kv, n_tiles, n_queries, -1, n_keys).add_(block.mask(how.window))
                weights = scores.softmax(-1)
                total = scores.amax(-1) - weights.amax(-1).log()  # log-sum-exp, without more exps
                shape = (n_kv, len(block.tokens), -1)
                z[segment].index_copy_(1, block.tokens, (weights @ values).view(*shape, d_head))
                log_weight[segment].index_copy_(1, block.tokens, total.view(shape))
        if how.sinks is not None:
            log_weight[2] = how.sinks.view(n_kv, 1, -1)
        share = log_weight.softmax(0)[..., None]
        merged = (z[0] * share[0]).addcmul_(z[1], share[1])
        return merged.transpose(0, 1).reshape(n_tokens, n_heads, d_head).to(k.dtype).contiguous()


def _similar(tiles: np.ndarray, most_keys: int) -> list[np.ndarray]:
    """Group tiles of about one shape, so that padding them to it wastes little."""
    tiles = tiles[tiles[:, 3] > 0]
    _, count, _, length, _ = tiles.T
    kind = np.ceil(np.log2(count) / 2) * 64 + np.ceil(np.log2(np.maximum(length, 32)))
    parts = []
    for group in (tiles[kind == each] for each in np.unique(kind)):
        most = max(1, most_keys // int(group[:, 3].max()))
        parts += [group[i : i + most] for i in range(0, len(group), most)]
    return parts


def _block(batch: Batch[np.ndarray], tiles: np.ndarray, page: int, device: torch.device) -> _Block:
    first, count, table, length, base = tiles.T[..., None]  # each [tile, 1]
    tokens = first + np.minimum(np.arange(count.max()), count - 1)
    index = np.arange(length.max())
    clamped = np.minimum(index, length - 1)
    cells = batch.pages[table + clamped // page] * page + clamped % page
    key_positions = np.where(index < length, base + index, NO_WINDOW)
    distance = batch.positions[tokens][:, :, None, None] - key_positions[:, None, None]
    sent = [upload(x, device) for x in (tokens.ravel(), cells.ravel(), distance)]
    return _Block(sent[0], sent[1], sent[2])
