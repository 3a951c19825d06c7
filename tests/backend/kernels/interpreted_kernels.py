"""The cases that test_triton_interpreter.py runs, with TRITON_INTERPRET=1.

The interpreter computes with NumPy, so float16 stands in for bfloat16. It runs one program at a
time, so it checks indexing, masks and arithmetic, but cannot show a race between threads.
"""

from types import SimpleNamespace

import numpy as np
import plain
import pytest
import tiny
import torch
from batches import tokens
from torch.nn import functional

from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels import matmul
from reasonscope.backend.kernels.attention import NO_WINDOW, Scoring
from reasonscope.backend.kernels.batch import Piece, Tiling, lay_out
from reasonscope.backend.kernels.graphs import pack
from reasonscope.backend.kernels.triton_attention import KernelAttention
from reasonscope.backend.rows import EVERYWHERE, FINAL, Edit, Row, Sampling, Span

PAGE, N_PAGES = 16, 64
PREFIX_LENGTHS = [70, 5]
ROWS = [(0, 40), (0, 0), (0, 15), (1, 3), (None, 33)]  # its prefix, and its own cached tokens
NEW_TOKENS = [1, 19, 3, 8, 2]  # of each row, in a prefill
MODELS = {
    "grouped heads": {},
    "window": {"window": 24},
    "soft cap and odd sizes": {"softcap": 2.0, "n_heads": 3, "n_kv": 1, "d_head": 24},
    "sinks in float16": {"sinks": True, "window": 50, "dtype": torch.float16},
    "float16 on Hopper": {"dtype": torch.float16, "hopper": True, "n_heads": 2},
}


def plain_attention(q, k, v, how):
    """q is [new, head, d_head], and k and v are [all, kv_head, d_head] with the new tokens last."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * how.scale
    if how.softcap:
        scores = how.softcap * (scores / how.softcap).tanh()
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((distance < 0) | (distance >= how.window), -torch.inf)
    if how.sinks is not None:
        scores = torch.cat([scores, how.sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_attention(name, decoding, together):
    usual = {"n_heads": 4, "n_kv": 2, "d_head": 16, "dtype": torch.float32, "hopper": False}
    usual |= {"window": NO_WINDOW, "softcap": 0.0, "sinks": False}
    model = SimpleNamespace(**usual | MODELS[name])
    torch.manual_seed(0)
    sinks = 2 + torch.randn(model.n_heads) if model.sinks else None
    how = Scoring(model.d_head**-0.5, model.window, model.softcap, sinks)
    shape = (2, model.n_kv, N_PAGES * PAGE, model.d_head)
    cache = torch.full(shape, torch.nan, dtype=model.dtype)  # so that a stray read shows
    expected_cache, free_pages = cache.clone(), torch.randperm(N_PAGES).tolist()

    def segment(cached, new=0):
        """Scattered pages, and [2, token, kv_head, d_head] keys and values, not all stored yet."""
        pages = np.array([free_pages.pop() for _ in range(0, cached + new, PAGE)])
        cells = [pages[n // PAGE] * PAGE + n % PAGE for n in range(cached + new)]
        kv = torch.randn(2, cached + new, model.n_kv, model.d_head).to(model.dtype)
        cache[:, :, cells[:cached]] = kv[:, :cached].transpose(1, 2)
        expected_cache[:, :, cells] = kv.transpose(1, 2)
        return SimpleNamespace(pages=pages, kv=kv, tokens=range(cached))

    prefixes, pieces, inputs, expected = [segment(n) for n in PREFIX_LENGTHS], [], [], []
    for (which, cached), new in zip(ROWS, [1] * len(ROWS) if decoding else NEW_TOKENS, strict=True):
        prefix, own = None if which is None else prefixes[which], segment(cached, new)
        pieces.append(Piece(prefix, own.pages, cached, new))
        q = torch.randn(new, model.n_heads, model.d_head).to(model.dtype)
        inputs.append(torch.cat([q, *own.kv[:, cached:]], 1))  # as one joined projection gives them
        whole = torch.cat([prefix.kv, own.kv], 1) if prefix else own.kv
        expected.append(plain_attention(q, *whole, how))

    tile_tokens = 16 // (model.n_heads // model.n_kv) * (1 if decoding else 2)
    batch, n_tokens = lay_out(pieces, PAGE, tile_tokens), sum(piece.length for piece in pieces)
    # A CUDA graph pads the batch with empty tiles.
    n_tiles = len(batch.shared_tiles) + 1, len(batch.own_tiles) + 1
    flat, unpack = pack(np.zeros(n_tokens, int), batch, n_tokens, *n_tiles)
    tiling = Tiling(1 if decoding and together else tile_tokens, decoding, together)
    attend = KernelAttention(unpack(torch.from_numpy(flat))[1], PAGE, tiling, model.hopper)
    z = attend(*torch.cat(inputs).split([model.n_heads, model.n_kv, model.n_kv], 1), cache, how)

    tolerance = 1e-5 if model.dtype == torch.float32 else 3e-3
    torch.testing.assert_close(z.double(), torch.cat(expected), atol=tolerance, rtol=0)
    torch.testing.assert_close(cache, expected_cache, atol=0, rtol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:divide by zero")  # the log of an empty prefix's weight
def test_arms_and_options_copy_keys_and_values_that_end_within_a_page():
    engine, prompt, reply = tiny.engine("gemma2"), tokens(21), tokens(9)
    executor, logits = engine._executor, Keep(FINAL, engine.logits)
    executor.fast, executor.page, executor.pass_cost = True, PAGE, 0
    engine._fast.resize(N_PAGES * PAGE)
    for layer in executor.cache.layers:
        layer.fill_(torch.nan)
    values = torch.randn(3, 48, generator=torch.Generator().manual_seed(0))
    arms = [(Edit(("resid", n), x, at=EVERYWHERE),) for n, x in zip((1, 2, 2), values, strict=True)]
    kinds = ([], Sampling(3, stop=frozenset())), ([5], None), ([6], None)
    rows = [Row(prompt, reply + tail, how, e, Span(8)) for tail, how in kinds for e in arms]
    for n, (row, end) in enumerate(zip(rows, engine.run(rows, [logits]), strict=True)):
        whole = Row(prompt, [*row.reply, *end.tokens[:-1]], None, row.edits)
        theirs = plain.forward(engine.network, whole)[0][len(prompt) + 8 :]
        torch.testing.assert_close(logits.take(n), theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("n_rows", "tiling", "n_programs"),
    [
        (5, matmul._FEW, None),
        (16, matmul._FEW_NARROW, None),
        (200, matmul._MANY, 3),
        (1100, matmul._MANY_NARROW, 4),  # more than one band of rows
        (7, None, None),  # torch multiplies, and the kernel only gates
    ],
)
@pytest.mark.parametrize("gate", ["", "silu", "gelu"])
def test_matmul(monkeypatch, n_rows, tiling, n_programs, gate):
    # The interpreter has no libdevice, and a plan is made from a GPU's number of processors.
    monkeypatch.setattr(matmul, "libdevice", SimpleNamespace(fast_dividef=lambda a, b: a / b))
    width, n_in = 320, 512
    plan = tiling and (tiling, n_programs or tiling.tiles(n_rows, width))
    monkeypatch.setattr(matmul, "_plan", lambda *_: plan)
    torch.manual_seed(0)
    x, weight = torch.randn(n_rows, n_in).half(), (torch.randn(width, n_in) / n_in**0.5).half()
    stream = None if gate else torch.randn(n_rows, width).half()

    y, product = matmul.multiply(x, weight, gate, stream), x.float() @ weight.float().T
    if gate:
        gates, values = product.chunk(2, -1)
        gelu = functional.gelu(gates, approximate="tanh")
        expected = values * (functional.silu(gates) if gate == "silu" else gelu)
    else:
        expected = product + stream
    if gate or tiling:
        torch.testing.assert_close(y.float(), expected, atol=3e-3, rtol=3e-3)
    else:
        assert y is None
