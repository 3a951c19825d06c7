"""Choosing tokens. A draw is the argmax of logits plus Gumbel noise fixed by key and position.

Unlike an inverse-CDF draw, this survives the rounding that another batch brings, and arms with one
key get the same noise, which pairs their samples.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine.stack import Stack, cap_logits
from reasonscope.backend.kernels.compiler import compiled
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import Sampling

# A step's noise is a window into one long table, which is far cheaper than hashing each logit.
_WINDOWS = 2**22
# The vocabulary is reduced in chunks, so that many of a GPU's processors can share one row.
_CHUNK = 256
_BLOCK = 2**18  # logits that a CPU works on at once


class Drawn(NamedTuple):
    """The sampled tokens, their log-probabilities, and the most probable alternatives."""

    tokens: Tensor  # [row]
    logprobs: Tensor  # [row]
    top_tokens: Tensor  # [row, rank]
    top_logprobs: Tensor  # [row, rank]


@functools.cache
def _noise(n_vocab: int, device: torch.device) -> Tensor:
    uniform = np.random.default_rng(0).random(_WINDOWS + n_vocab)
    return torch.from_numpy(-np.log(-np.log(uniform))).float().to(device)


def _windows(keys: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """Where in the noise table each row's window begins."""
    x = _mix(np.array([key % 2**64 for key in keys], np.uint64))
    x = _mix(x + np.array(positions, np.uint64))
    return x % _WINDOWS


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash of each number."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _choose(
    noise: Tensor,
    cap: float | None,
    raw: Tensor,  # [row, vocab]
    temperature: Tensor,  # [row], and likewise below
    window: Tensor,
    floor: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability. Logits below `floor` are never chosen."""
    width = math.gcd(raw.shape[1], _CHUNK)
    logits = cap_logits(raw, cap)
    # An Apple GPU would copy the whole unfolded view, which has a vocabulary for each window.
    if torch.compiler.is_compiling() or not raw.is_cpu:  # the index is always in range
        offsets = torch.arange(raw.shape[1], device=raw.device, dtype=window.dtype)
        gumbel = torch.ops.aten._unsafe_index(noise, [window[:, None] + offsets])
    else:
        gumbel = noise.unfold(0, raw.shape[1], 1).index_select(0, window)

    def scores(logits: Tensor, gumbel: Tensor) -> Tensor:
        noisy = gumbel.mul_(temperature[:, None]).add_(logits)
        return noisy.masked_fill_(logits < floor[:, None], -torch.inf)

    # A maximum is cheaper to find than its index, so only the best chunk is searched for that.
    best = scores(logits, gumbel).unflatten(1, (-1, width)).amax(-1)  # [row, chunk]
    ids = best.argmax(-1, keepdim=True) * width + torch.arange(width, device=raw.device)
    within = scores(cap_logits(raw.gather(1, ids), cap), noise[window[:, None] + ids])
    tokens = ids.gather(1, within.argmax(-1, keepdim=True))
    total = logits.unflatten(1, (-1, width)).logsumexp(-1).logsumexp(-1)
    return tokens[:, 0], cap_logits(raw.gather(1, tokens)[:, 0], cap) - total


def _blocks(raw: Tensor, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Logits and their rows' settings, in blocks small enough to stay in a CPU's cache."""
    size = max(1, _BLOCK // raw.shape[1]) if raw.is_cpu else 256
    logits = (block.contiguous() for block in raw.split(size))
    return zip(logits, *(x.split(size) for x in by_row), strict=True)


def _choose_in_blocks(noise: Tensor, cap: float | None, *by_row: Tensor) -> tuple[Tensor, Tensor]:
    """`_choose` for uncompiled use."""

    def choose(raw: Tensor, temperature: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        if not raw.is_cpu or temperature.any():
            return _choose(noise, cap, raw, temperature, *rest)
        # Greedy rows need no noise, and NumPy finds an index far sooner than torch does.
        logits = cap_logits(raw, cap)
        tokens = torch.from_numpy(logits.numpy().argmax(-1))
        return tokens, logits.log_softmax(-1)[range(len(tokens)), tokens]

    tokens, logprobs = zip(*itertools.starmap(choose, _blocks(*by_row)), strict=True)
    return torch.cat(tokens), torch.cat(logprobs)


def _nucleus_floor(logits: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
    """The lowest logit among the fewest tokens whose probability reaches top_p."""
    if logits.is_cpu:  # NumPy sorts fifteen times as fast
        ranked = torch.from_numpy(np.sort(logits.numpy())).flip(-1)
    else:
        ranked = logits.sort(-1, descending=True).values
    probability = (ranked / temperature.clamp_min(1e-6)[:, None]).softmax(-1)
    dropped = (probability.cumsum(-1) - probability >= top_p[:, None]) & (top_p[:, None] < 1)
    dropped[:, 0] = False
    # A little lower, because compiled code may round a capped logit the other way.
    return ranked.masked_fill(dropped, torch.inf).amin(-1) - 1e-4


def _likeliest(raw: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """Each row's highest logits and their tokens. They all lie in its best `ranks` chunks."""
    width = math.gcd(raw.shape[1], _CHUNK)
    best = raw.unflatten(1, (-1, width)).amax(-1)
    chunks = best.topk(min(ranks, best.shape[1])).indices
    ids = (chunks[..., None] * width + torch.arange(width, device=raw.device)).flatten(1)
    values, places = raw.gather(1, ids).topk(ranks)
    return values, ids.gather(1, places)


class Sampler:
    """Draws each row's next token from its final hidden state."""

    def __init__(self, stack: Stack, compile_it: bool) -> None:
        self._stack, self._padded = stack, compile_it
        self._noise = _noise(len(stack.unembedding), stack.unembedding.device)
        self._choose = compiled(_choose, n_fixed=2) if compile_it else _choose_in_blocks

    def draw(self, final: Tensor, how: Sequence[Sampling], positions: Sequence[int]) -> Drawn:
        """Draw a token for each row, given its settings and the token's position in its reply.

        `final` is [row, d_model], and may be padded with further rows.
        """
        if self._padded and len(final) == 1:  # a batch of one would be compiled separately
            final = final.expand(2, -1)
        n_rows, device, cap = len(how), final.device, self._stack.logit_cap

        def column(values: Sequence[float] | np.ndarray, dtype: type) -> Tensor:
            padded: np.ndarray = np.zeros(len(final), dtype)
            padded[:n_rows] = values
            return upload(padded, device)

        raw = self._stack.unembed(final)
        temperature = column([each.temperature for each in how], np.float32)
        window = column(_windows([each.key for each in how], positions), np.int32)
        floor = torch.full_like(temperature, -torch.inf)
        if any(each.top_p < 1 for each in how):
            top_p = column([each.top_p for each in how], np.float32)
            blocks = _blocks(raw, temperature, top_p)
            floor = torch.cat([_nucleus_floor(cap_logits(x, cap), *rest) for x, *rest in blocks])
        tokens, logprobs = self._choose(self._noise, cap, raw, temperature, window, floor)
        top_logprobs = top_tokens = tokens.new_empty(n_rows, 0)
        if ranks := max(each.top_logprobs for each in how):
            highest, top_tokens = _likeliest(raw, ranks)
            chosen = cap_logits(raw.gather(1, tokens[:, None]), cap)
            top_logprobs = logprobs[:, None] + (cap_logits(highest, cap) - chosen)
        return Drawn(tokens[:n_rows], logprobs[:n_rows], top_tokens[:n_rows], top_logprobs[:n_rows])
