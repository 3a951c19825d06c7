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
# Reading this many more keys takes about as long as the operations of one more block.
_BLOCK_COST = 512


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

    def attend(
        self, q: Tensor, cache: Tensor, how: Scoring, weigh: bool
    ) -> tuple[Tensor, Tensor | None]:
        """For its queries, [kv_head, token, group, d_head]: the outputs, in the same shape, and
        with `weigh` the log of each query's total weight."""
        n_tiles, n_queries, _, n_keys = self.distance.shape
        gathered = cache.index_select(2, self.cells).float()
        keys, values = gathered.view(2, -1, n_keys, q.shape[3]).unbind()
        scores = torch.bmm(q.reshape(len(keys), -1, q.shape[3]), keys.mT)
        if how.softcap:
            scores.div_(how.softcap).tanh_().mul_(how.softcap)
        scores.view(len(q), n_tiles, n_queries, -1, n_keys).add_(self.mask(how.window))
        weights = scores.softmax(-1)
        z = torch.bmm(weights, values).view(q.shape)
        if not weigh:
            return z, None
        # This is the log-sum-exp, without more exponentials.
        return z, (scores.amax(-1) - weights.amax(-1).log()).view(q.shape[:-1])


class TorchAttention:
    """Attention in plain PyTorch, for a CPU or a GPU without Triton.

    `width` is about how many numbers each key adds to a block, which limits the blocks' size.
    """

    def __init__(self, batch: Batch[np.ndarray], page: int, width: int, device: torch.device):
        self._cells = upload(batch.cells.astype(np.int64), device)
        own, shared = batch.own_tiles, batch.shared_tiles
        # A segment is some tiles, and the position of the first key that each of them reads.
        segments = [(own, 0 * own[:, 3])]
        if own[:, 3].sum() > 1.25 * shared[:, 3].sum() + _BLOCK_COST:
            segments = [(shared, 0 * shared[:, 3]), (own, own[:, 3])]
        most_keys = (_MOST_ON_CPU if device.type == "cpu" else _MOST_ELEMENTS) // width
        self._segments = [
            [_block(batch, part, page, device) for part in _similar(tiles, starts, most_keys)]
            for tiles, starts in segments
        ]
        # A step of a few rows is one block, and most of its time goes on calling operations.
        self._whole = len(segments) == len(self._segments[0]) == 1 and np.ptp(own[:, 1]) == 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, how: Scoring) -> Tensor:
        n_tokens, _, d_head = shape = q.shape
        cache.index_copy_(2, self._cells, torch.stack([k, v]).transpose(1, 2))
        q = (q.float() * how.scale).reshape(n_tokens, k.shape[1], -1, d_head).transpose(0, 1)
        if self._whole and how.sinks is None:
            z, _ = self._segments[0][0].attend(q, cache, how, weigh=False)
        else:
            z = self._merged(q, cache, how)
        return z.transpose(0, 1).to(k.dtype).reshape(shape).contiguous()

    def _merged(self, q: Tensor, cache: Tensor, how: Scoring) -> Tensor:
        """Each segment's outputs, weighted by its share of the attention beside any sinks."""
        weigh = len(self._segments) > 1 or how.sinks is not None
        z = q.new_zeros(len(self._segments), *q.shape)
        log_weight = q.new_full((len(z) + 1, *q.shape[:-1]), -torch.inf)
        for segment, blocks in enumerate(self._segments):
            for block in blocks:
                found, total = block.attend(q.index_select(1, block.tokens), cache, how, weigh)
                z[segment].index_copy_(1, block.tokens, found)
                if total is not None:
                    log_weight[segment].index_copy_(1, block.tokens, total)
        if not weigh:
            return z[0]
        if how.sinks is not None:
            log_weight[-1] = how.sinks.view(len(q), 1, -1)
        return z.mul_(log_weight.softmax(0)[:-1, ..., None]).sum(0)


def _similar(tiles: np.ndarray, starts: np.ndarray, most_keys: int) -> list[np.ndarray]:
    """Group tiles of about one shape, so that padding them to it wastes little.

    Each gains two columns: the position of its first key, and its number of keys.
    """
    tiles = np.column_stack([tiles, starts, tiles[:, 3] + tiles[:, 5] - starts])
    tiles = tiles[tiles[:, -1] > 0]
    count, length = tiles[:, 1], tiles[:, -1]
    kind = np.ceil(np.log2(count) / 2) * 64
    if (length.max(initial=0) - length).sum() > _BLOCK_COST:
        kind += np.ceil(np.log2(np.maximum(length, 32)))
    parts = []
    for group in (tiles[kind == each] for each in np.unique(kind)):
        most = max(1, most_keys // int(group[:, -1].max()))
        parts += [group[i : i + most] for i in range(0, len(group), most)]
    return parts


def _block(batch: Batch[np.ndarray], tiles: np.ndarray, page: int, device: torch.device) -> _Block:
    first, count, prefix, n_shared, own, _, start, length = tiles.T[..., None]  # each [tile, 1]
    tokens = first + np.minimum(np.arange(count.max()), count - 1)
    index = np.arange(length.max())
    position = start + np.minimum(index, length - 1)
    is_own = position >= n_shared
    table, within = np.where(is_own, own, prefix), position - is_own * n_shared
    cells = batch.pages[table + within // page] * page + within % page
    key_positions = np.where(index < length, position, NO_WINDOW)
    distance = batch.positions[tokens][:, :, None, None] - key_positions[:, None, None]
    sent = [upload(x, device) for x in (tokens.ravel(), cells.ravel(), distance)]
    return _Block(sent[0], sent[1], sent[2])
