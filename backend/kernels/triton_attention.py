"""Attention on CUDA: one Triton kernel, which reads a token's two segments together or apart."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reasonscope.backend.kernels.attention import NO_WINDOW, Scoring
from reasonscope.backend.kernels.batch import FEW_ROWS, TILE_WIDTH, Batch, Tiling

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = tl.constexpr(NO_WINDOW)
_TILE_WIDTH = tl.constexpr(TILE_WIDTH)


@triton.jit
def _read_segment(  # type: ignore[no-untyped-def]
    query, keys, values, table, length, place, peak, total, mixed,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, D: tl.constexpr,
    PAGE: tl.constexpr, PRECISION: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Take an online softmax further. `place` is each query's, counted from the first key."""
    dim = tl.arange(0, query.shape[1])[None, :]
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
    return peak, total, mixed


@triton.jit
def _attend_tile(  # type: ignore[no-untyped-def]
    q, k, v, keys, values, z, log_weight, sinks, tiles, pages, positions, cells,
    q_token, q_head, k_token, k_head, v_token, v_head, cache_head,
    STORE: tl.constexpr, SHARED_KEYS: tl.constexpr, OWN_KEYS: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Attend for one tile and key head.

    SHARED_KEYS and OWN_KEYS say how many keys of each segment to read at a time, and 0 skips it.
    In a launch of its own, the own segment resumes from the shared one's `z` and `log_weight`.
    """
    n_kv: tl.constexpr = HEADS // GROUP
    tile = tiles + tl.program_id(0) // n_kv * _TILE_WIDTH
    kv_head = tl.program_id(0) % n_kv
    first, count = tl.load(tile), tl.load(tile + 1)
    shared_table, n_shared = pages + tl.load(tile + 2), tl.load(tile + 3)
    own_table, n_own = pages + tl.load(tile + 4), tl.load(tile + 5)
    if count == 0:  # padding of a CUDA graph
        return

    row, dim = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    real = row // GROUP < count
    token = first + tl.minimum(row // GROUP, count - 1)
    head = kv_head * GROUP + row % GROUP
    place = tl.load(positions + token)
    used = real[:, None] & (dim < D)
    query = tl.load(q + (token * q_token + head * q_head)[:, None] + dim, used, other=0.0)
    keys += kv_head.to(tl.int64) * cache_head
    values += kv_head.to(tl.int64) * cache_head
    state = token * HEADS + head

    if STORE:
        once = used & (row % GROUP == 0)[:, None]
        cell = tl.load(cells + token).to(tl.int64)[:, None] * D + dim
        new_key = tl.load(k + (token * k_token + kv_head * k_head)[:, None] + dim, once)
        new_value = tl.load(v + (token * v_token + kv_head * v_head)[:, None] + dim, once)
        tl.store(keys + cell, new_key, once)
        tl.store(values + cell, new_value, once)
    if SHARED_KEYS:
        peak, total, mixed = _read_segment(
            query, keys, values, shared_table, n_shared, place,
            tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32),
            tl.zeros([BLOCK_M, BLOCK_D], tl.float32),
            SCALE, WINDOW, SOFTCAP, D, PAGE, PRECISION, SHARED_KEYS,
        )  # fmt: skip
    elif OWN_KEYS:
        before = tl.load(log_weight + state)
        peak = tl.maximum(before, -1e30)
        total = tl.exp2(before - peak)
        mixed = tl.load(z + state[:, None] * D + dim, used, other=0.0).to(tl.float32)
    if OWN_KEYS:
        if STORE:
            tl.debug_barrier()  # another of this program's threads stored the newest key
        peak, total, mixed = _read_segment(
            query, keys, values, own_table, n_own, place - n_shared, peak, total, mixed,
            SCALE, WINDOW, SOFTCAP, D, PAGE, PRECISION, OWN_KEYS,
        )  # fmt: skip
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + head).to(tl.float32) * _LOG2_E - peak)
    elif SHARED_KEYS:
        tl.store(log_weight + state, peak + tl.log2(total), real)
    if SHARED_KEYS + OWN_KEYS:
        mixed /= tl.where(total > 0, total, 1.0)[:, None]
        tl.store(z + state[:, None] * D + dim, mixed.to(z.dtype.element_ty), used)


@triton.jit
def _set_one(x):  # type: ignore[no-untyped-def]
    tl.store(x, 1.0)


def launch_trial(device: torch.device) -> None:
    """Compile and run a trivial kernel, which raises an error where Triton lacks something."""
    with torch.cuda.device(device):
        _set_one[(1,)](torch.zeros(1, device=device))


class _Shape(NamedTuple):
    shared_keys: int  # at a time
    own_keys: int
    warps: int
    stages: int
    registers: int | None = None  # the most for a thread


def _launch_shape(rows: int, block_d: int, dtype: torch.dtype, hopper: bool, few: bool) -> _Shape:
    """The kernel's settings. With up to 64 keys at a time, they fit any Ampere card's memory."""
    if dtype == torch.float32:
        return _Shape(16, 16, 4, 1)
    if block_d > 128:
        return _Shape(32, 32, 4, 2)
    if rows == 16:
        # When programs are few, they spend their time waiting for loads, so each loads more keys
        # at once. When they are many and short, smaller loads waste less.
        return _Shape(256, 128, 8, 2) if hopper and few else _Shape(64, 32, 4, 2)
    if hopper:
        # With so few registers, a processor runs four programs, which hide each other's waits.
        return _Shape(64 if block_d <= 64 else 32, 32, 4, 2, 128)
    return _Shape(64, 64, 4, 3)


@dataclass
class KernelAttention:
    """Attention for one batch, by the Triton kernel. It takes what `attention.Attention` takes."""

    batch: Batch[Tensor]
    page: int
    tiling: Tiling
    hopper: bool

    def _launches(self) -> list[tuple[bool, bool, bool]]:
        """Whether each stores the new keys, reads the shared segment and reads the own one."""
        if not self.tiling.fused:
            return [(True, True, False), (False, False, True)]
        if self.tiling.decoding:  # no tile reads what another stores
            return [(True, True, True)]
        return [(True, False, False), (False, True, True)]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, how: Scoring) -> Tensor:
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
        n_tokens, n_heads, d_head = q.shape
        n_kv, batch, tiling = k.shape[1], self.batch, self.tiling
        group, block_d = n_heads // n_kv, max(16, triton.next_power_of_2(d_head))
        z = q.new_empty(q.shape)
        log_weight = q.new_empty((n_tokens, n_heads), dtype=torch.float32)
        for store, shared, own in self._launches():
            tiles, tokens = batch.own_tiles, 1 if tiling.decoding else tiling.tokens
            if shared and not own:
                tiles, tokens = batch.shared_tiles, tiling.tokens
            rows = max(16, triton.next_power_of_2(tokens * group))
            few = tiling.fused and len(tiles) <= FEW_ROWS
            shape = _launch_shape(rows, block_d, q.dtype, self.hopper, few)
            _attend_tile[(len(tiles) * n_kv,)](
                q, k, v, cache[0], cache[1], z, log_weight, how.sinks,
                tiles, batch.pages, batch.positions, batch.cells,
                *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], cache.stride(1),
                STORE=store, SHARED_KEYS=shared * shape.shared_keys, OWN_KEYS=own * shape.own_keys,
                SCALE=how.scale, WINDOW=how.window, SOFTCAP=how.softcap, HEADS=n_heads,
                GROUP=group, D=d_head, PAGE=self.page, BLOCK_M=rows, BLOCK_D=block_d,
                # Triton's default would round float32 operands to 10 bits.
                PRECISION="tf32x3" if q.dtype == torch.float32 else "tf32",
                num_warps=shape.warps, num_stages=shape.stages, maxnreg=shape.registers,
            )  # fmt: skip
        return z
