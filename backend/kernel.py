"""Attention on CUDA: one Triton kernel, launched once for each of a token's two segments."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from reasonscope.backend.attention import NO_WINDOW, Scoring
from reasonscope.backend.batch import TILE_WIDTH, Batch

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = tl.constexpr(NO_WINDOW)
_TILE_WIDTH = tl.constexpr(TILE_WIDTH)


@triton.jit
def _attend_segment(  # type: ignore[no-untyped-def]
    q, k, v, keys, values, z, log_weight, sinks, tiles, pages, positions, cells,
    q_token, q_head, k_token, k_head, v_token, v_head, cache_head,
    SHARED: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Online softmax of one tile and key head. The own segment resumes from the shared one."""
    n_kv: tl.constexpr = HEADS // GROUP
    tile = tiles + tl.program_id(0) // n_kv * _TILE_WIDTH
    kv_head = tl.program_id(0) % n_kv
    count = tl.load(tile + 1)
    if count == 0:  # padding of a CUDA graph
        return
    table, length, base = pages + tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)

    row, dim = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    real = row // GROUP < count
    token = tl.load(tile) + tl.minimum(row // GROUP, count - 1)
    head = kv_head * GROUP + row % GROUP
    place = tl.load(positions + token) - base  # counted from the segment's first key
    used = real[:, None] & (dim < D)
    query = tl.load(q + (token * q_token + head * q_head)[:, None] + dim, used, other=0.0)
    keys += kv_head.to(tl.int64) * cache_head
    values += kv_head.to(tl.int64) * cache_head
    state = token * HEADS + head

    if SHARED:  # no tile reads these before the second launch
        once = used & (row % GROUP == 0)[:, None]
        cell = tl.load(cells + token).to(tl.int64)[:, None] * D + dim
        new_key = tl.load(k + (token * k_token + kv_head * k_head)[:, None] + dim, once)
        new_value = tl.load(v + (token * v_token + kv_head * v_head)[:, None] + dim, once)
        tl.store(keys + cell, new_key, once)
        tl.store(values + cell, new_value, once)
        peak = tl.full([BLOCK_M], -1e30, tl.float32)
        total = tl.zeros([BLOCK_M], tl.float32)
        mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    else:
        before = tl.load(log_weight + state)
        peak = tl.maximum(before, -1e30)
        total = tl.exp2(before - peak)
        mixed = tl.load(z + state[:, None] * D + dim, used, other=0.0).to(tl.float32)

    newest, oldest = tl.minimum(place, length - 1), 0
    if WINDOW < _NO_WINDOW:
        oldest = tl.maximum(tl.min(place) - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    for start in range(oldest, length, BLOCK_N):
        index = start + tl.arange(0, BLOCK_N)
        held = index < length
        page = tl.load(table + index // PAGE, held, other=0)
        where = (page * PAGE + index % PAGE).to(tl.int64)[:, None] * D + dim
        key = tl.load(keys + where, held[:, None] & (dim < D), other=0.0)
        value = tl.load(values + where, held[:, None] & (dim < D), other=0.0)
        score = tl.dot(query, tl.trans(key), input_precision=PRECISION)
        if SOFTCAP > 0:  # a tanh
            score = (2 * tl.sigmoid(score * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            score *= SCALE * _LOG2_E
        seen = index[None, :] <= newest[:, None]
        if WINDOW < _NO_WINDOW:
            seen &= index[None, :] > (place - WINDOW)[:, None]
        score = tl.where(seen, score, float("-inf"))
        higher = tl.maximum(peak, tl.max(score, 1))
        weight, decay = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
        total = total * decay + tl.sum(weight, 1)
        mixed = tl.dot(
            weight.to(value.dtype), value, mixed * decay[:, None], input_precision=PRECISION
        )
        peak = higher

    if SHARED:
        tl.store(log_weight + state, peak + tl.log2(total), real)
    elif sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * _LOG2_E - peak)
    mixed /= tl.where(total > 0, total, 1.0)[:, None]
    tl.store(z + state[:, None] * D + dim, mixed.to(z.dtype.element_ty), used)


def _launch_shape(
    n_rows: int, block_d: int, dtype: torch.dtype, narrow_keys: int
) -> dict[str, int]:
    """Up to 64 keys at a time, these stay within the shared memory of any Ampere card."""
    rows = max(16, triton.next_power_of_2(n_rows))
    if dtype == torch.float32:
        keys, warps, stages = 16, 4, 1
    elif block_d > 128:
        keys, warps, stages = 32, 4, 2
    elif rows == 16:
        keys, warps, stages = narrow_keys, 8 if narrow_keys > 64 else 4, 2
    else:
        keys, warps, stages = 64, 4, 3
    return {"BLOCK_M": rows, "BLOCK_N": keys, "num_warps": warps, "num_stages": stages}


@dataclass
class KernelAttention:
    batch: Batch[Tensor]
    page: int
    tile_tokens: tuple[int, int]  # the most in a shared tile, and in an own tile
    hopper: bool

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, how: Scoring) -> Tensor:
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
        n_tokens, n_heads, d_head = q.shape
        n_kv, batch = k.shape[1], self.batch
        group, block_d = n_heads // n_kv, max(16, triton.next_power_of_2(d_head))
        z = q.new_empty(q.shape)
        log_weight = q.new_empty((n_tokens, n_heads), dtype=torch.float32)
        for segment, tiles in enumerate((batch.shared_tiles, batch.own_tiles)):
            # Few programs wait on each load, so they take more keys at once. Many short ones waste
            # less with fewer.
            few = self.hopper and len(tiles) * n_kv <= 128
            narrow_keys = ((256, 64) if few else (64, 32))[segment]
            _attend_segment[(len(tiles) * n_kv,)](
                q, k, v, cache[0], cache[1], z, log_weight, how.sinks,
                tiles, batch.pages, batch.positions, batch.cells,
                *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], cache.stride(1),
                SHARED=segment == 0, SCALE=how.scale, WINDOW=how.window, SOFTCAP=how.softcap,
                HEADS=n_heads, GROUP=group, D=d_head, PAGE=self.page, BLOCK_D=block_d,
                # Triton's default would round float32 operands to 10 bits.
                PRECISION="tf32x3" if q.dtype == torch.float32 else "tf32",
                **_launch_shape(self.tile_tokens[segment] * group, block_d, q.dtype, narrow_keys),
            )  # fmt: skip
        return z
