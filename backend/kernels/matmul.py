"""Matrix products on Hopper that gate their result, or add it to the stream, as they write it.

cuBLAS would need another pass over memory for either. It still takes the shapes that fit no tiling.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

_BAND = tl.constexpr(8)  # tiles of rows that take each tile of weights in turn, while it is cached


@triton.jit
def _gated(gates, values, GATE: tl.constexpr):  # type: ignore[no-untyped-def]
    # GELU's tanh form is also x times a sigmoid.
    inner = gates if GATE == "silu" else 1.5957691216 * gates * (1 + 0.044715 * gates * gates)
    return libdevice.fast_dividef(gates * values, 1 + tl.exp(-inner))


@triton.jit
def _halves(tile):  # type: ignore[no-untyped-def]
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit(do_not_specialize=["n_rows"])
def _few_rows(  # type: ignore[no-untyped-def]
    x, weights, stream, y, n_rows, n_out, n_in, GATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """All the time goes to reading weights, and plain loads start sooner than the copy engine."""
    row, step, part = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :], tl.arange(0, WIDTH)
    first = tl.program_id(0) * COLUMNS
    x += row * n_in + step
    weight_row = first + part % COLUMNS + part // COLUMNS * n_out
    weights += weight_row.to(tl.int64)[:, None] * n_in + step
    place = row * n_out + first + tl.arange(0, COLUMNS)[None, :]
    if stream is not None:
        added = tl.load(stream + place, row < n_rows)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(0, n_in, DEPTH):
        block = tl.load(x + start, row < n_rows, other=0.0)
        total = tl.dot(block, tl.load(weights + start).T, total)
    if stream is not None:
        total += added
    if GATE == "":
        tl.store(y + place, total, row < n_rows)
    else:
        gates, values = _halves(total)
        tl.store(y + place, _gated(gates, values, GATE), row < n_rows)


@triton.jit
def _corner(tile, n_rows, n_out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    per_band = _BAND * tl.cdiv(n_out, COLUMNS)
    first, within = tile // per_band * _BAND, tile % per_band
    height = min(tl.cdiv(n_rows, ROWS) - first, _BAND)
    return (first + within % height) * ROWS, within // height * COLUMNS


@triton.jit(do_not_specialize=["n_rows"])
def _many_rows(  # type: ignore[no-untyped-def]
    x, weights, stream, y, n_rows, n_out, n_in, GATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`weights` is [part, out, in]. With a gate, its parts are the gates' and the values'."""
    program, n_programs = tl.program_id(0), tl.num_programs(0)
    n_tiles = tl.cdiv(n_rows, ROWS) * tl.cdiv(n_out, COLUMNS)
    done = program - n_programs  # a second counter lets one tile load while the last is stored
    for tile in tl.range(program, n_tiles, n_programs, flatten=True):
        m, n = _corner(tile, n_rows, n_out, ROWS, COLUMNS)
        total = tl.zeros([ROWS, WIDTH], tl.float32)
        for step in range(tl.cdiv(n_in, DEPTH)):
            block = weights.load([0, n, step * DEPTH]).reshape(WIDTH, DEPTH)
            total = tl.dot(x.load([m, step * DEPTH]), block.T, total)
        done += n_programs
        m, n = _corner(done, n_rows, n_out, ROWS, COLUMNS)
        left, right = _halves(total)
        if GATE == "":  # in halves, as shared memory has no room for a whole tile
            y.store([m, n], (left + stream.load([m, n])).to(y.dtype))
            y.store([m, n + WIDTH // 2], (right + stream.load([m, n + WIDTH // 2])).to(y.dtype))
        else:
            y.store([m, n], _gated(left, right, GATE).to(y.dtype))


@triton.jit
def _gate_only(both, y, n_out, GATE: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates = tl.load(both + 2 * row * n_out + column, column < n_out).to(tl.float32)
    values = tl.load(both + (2 * row + 1) * n_out + column, column < n_out).to(tl.float32)
    tl.store(y + row * n_out + column, _gated(gates, values, GATE), column < n_out)


class _Tiling(NamedTuple):
    rows: int
    width: int  # in rows of weights
    depth: int
    warps: int
    stages: int

    def tiles(self, n_rows: int, width: int) -> int:
        """How many tiles cover an output of this shape."""
        return -(-n_rows // self.rows) * -(-width // self.width)


_FEW, _FEW_NARROW = _Tiling(16, 32, 256, 4, 7), _Tiling(16, 16, 128, 2, 6)
_MANY, _MANY_NARROW = _Tiling(128, 256, 64, 8, 3), _Tiling(128, 128, 64, 4, 4)


@functools.lru_cache(maxsize=1024)
def _plan(
    n_rows: int, shape: torch.Size, gated: bool, added: bool, device: torch.device
) -> tuple[_Tiling, int] | None:
    """A tiling and a number of programs, or None where cuBLAS and a second pass are faster."""
    width, n_in = shape
    processors = torch.cuda.get_device_properties(device).multi_processor_count

    def used(tiling: _Tiling) -> float:
        """The share of the processors' work that is not padding or waiting for the last."""
        waves = -(-tiling.tiles(n_rows, width) // processors)
        return n_rows * width / (waves * processors * tiling.rows * tiling.width)

    if not n_rows or width % 32 or n_in % 16:
        return None
    if n_rows <= _FEW.rows:
        tiling = _FEW_NARROW if used(_FEW_NARROW) > 1.1 * used(_FEW) and not gated else _FEW
        return None if n_in % tiling.depth else (tiling, tiling.tiles(n_rows, width))
    tiling = _MANY_NARROW if gated and used(_MANY_NARROW) > 1.05 * used(_MANY) else _MANY
    if (gated and used(tiling) > 0.9) or (added and used(tiling) > 0.95):
        return tiling, min(processors, tiling.tiles(n_rows, width))
    return None


def multiply(x: Tensor, weight: Tensor, gate: str, stream: Tensor | None) -> Tensor | None:
    """`compiler.multiply` on a GPU, or None where cuBLAS alone does better."""
    parts, rows = 2 if gate else 1, x.reshape(-1, x.shape[-1]).contiguous()
    (n_rows, n_in), n_out = rows.shape, len(weight) // parts
    plan = _plan(n_rows, weight.shape, bool(gate), stream is not None, x.device)
    if plan is None and not gate:
        return None
    y = x.new_empty(n_rows, n_out)
    if plan is None:
        _gate_only[n_rows, -(-n_out // 1024)](rows @ weight.T, y, n_out, gate, 1024)
        return y.view(*x.shape[:-1], n_out)

    (tiling, n_programs), kernel = plan, _few_rows
    stream = None if stream is None else stream.reshape(y.shape).contiguous()
    operands, columns = [rows, weight.view(parts, n_out, n_in), stream, y], tiling.width // parts
    if n_rows > _FEW.rows:
        kernel, half = _many_rows, [tiling.rows, tiling.width // 2]
        blocks = [tiling.rows, tiling.depth], [parts, columns, tiling.depth], half, half
        operands = [
            None if operand is None else TensorDescriptor.from_tensor(operand, block)
            for operand, block in zip(operands, blocks, strict=True)
        ]
    kernel[(n_programs,)](
        *operands, n_rows, n_out, n_in, gate, tiling.rows, columns, tiling.width, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return y.view(*x.shape[:-1], n_out)
