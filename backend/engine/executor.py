"""The device's side of the engine: it owns the cache and runs the passes that it is given."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine import edits
from reasonscope.backend.engine.cache import Cache
from reasonscope.backend.engine.edits import Kind, Stretch, Table
from reasonscope.backend.engine.sampling import Sampler
from reasonscope.backend.engine.stack import Stack, Unsupported
from reasonscope.backend.kernels.attention import Attention, TorchAttention
from reasonscope.backend.kernels.batch import FEW_ROWS, Batch, Piece, Tiling, lay_out
from reasonscope.backend.kernels.graphs import Graphs, pack
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.model import ModelCard, free_bytes, spare_bytes
from reasonscope.backend.model.devices import has_triton
from reasonscope.backend.rows import Site

# In a pass with fewer tokens than this, leaving the unread ones out of the top layer gains nothing.
_LEAST_SKIP = 64
# Wider heads, or more heads for each key, would overflow the attention kernel's shared memory.
_WIDEST_HEAD, _LARGEST_GROUP = 256, 64
# This many kinds of edit stay in use when no row needs them, which is cheaper than new CUDA graphs.
_IDLE_KINDS = 4


def _shares_little(batch: Batch[np.ndarray]) -> bool:
    """Whether shared tiles would save too few reads of prefixes to pay for their launch."""
    return bool(batch.own_tiles[:, 3].sum() <= 1.5 * batch.shared_tiles[:, 3].sum())


class Executor:
    """Runs forward passes of a model on the fast engine, or raises Unsupported.

    Each decoding row holds a slot, which is its index in the buffers of last tokens and of edits.
    """

    def __init__(
        self, card: ModelCard, network: Any, memory_gb: float | None, max_rows: int | None
    ) -> None:
        self.card, self.device, self.dtype = card, network.device, network.dtype
        self.on_cuda, self.fast = self.device.type == "cuda", has_triton(self.device)
        self.stack = Stack(card, network)
        heads = self.stack.heads
        self.cell_bytes = sum(2 * h.n_kv_heads * h.width for h in heads) * self.dtype.itemsize
        self._head_width = max(h.width for h in heads)
        group = max(h.n_heads // h.n_kv_heads for h in heads)
        if self.fast and (self._head_width > _WIDEST_HEAD or group > _LARGEST_GROUP):
            raise Unsupported("its attention heads are too large for the engine's GPU kernel")
        self._hopper = self.fast and torch.cuda.get_device_capability(self.device)[0] == 9
        self.compiles = self._graphed = False
        if self.fast:
            self._choose_speedups()
        self.sampler = Sampler(self.stack, self.compiles)
        # Up to this many tokens of prompt, launching the kernels takes longer than running them.
        self.graphed_tokens = 1024 if self._graphed else 0
        self.max_rows = max_rows or (1024 if self.on_cuda else 256)
        self.pass_tokens = 8192 if self.on_cuda else 1024
        # A pass takes about as long as this many tokens do, just to read the weights.
        self.pass_cost = 256 if self.on_cuda else 16
        self.page = 16 if self.fast else 1  # the kernel reads runs of cells; small pages share more
        self.looks_ahead = self.on_cuda  # a GPU runs a step while the host reads the last one
        self.tokens_run = 0
        self.last_tokens = torch.zeros(self.max_rows + 1, dtype=torch.long, device=self.device)
        self._slot_edits: dict[Kind, Tensor] = {}  # each [slot, width]; slot 0 is padding
        self._kinds: frozenset[Kind] = frozenset()  # the kinds of edit that decoding applies
        # The kernel multiplies 16 or 64 queries at once, and heads that share keys share a tile.
        self._narrow_tile = max(1, 16 // group)
        self._wide_tile = max(1, (64 if self.compiles else 16) // group) if self.fast else 32
        self._allocate(self._cache_tokens(network, memory_gb))

    def _choose_speedups(self) -> None:
        """Compile the blocks and capture CUDA graphs, as far as the model's code allows."""
        host = self.stack.host_use()
        # In float32, which is for checking, compiling would take longer than the work.
        self.compiles = self.dtype != torch.float32 and not host.waits
        if self.compiles:
            self.stack.compile(fold=self._hopper)
        # Experts' grouped products read their routing on the host, except in bf16 on Hopper.
        routes_on_device = self._hopper and self.dtype == torch.bfloat16
        self._graphed = not host.waits and (routes_on_device or not host.grouped)

    def _cache_tokens(self, network: Any, memory_gb: float | None) -> int:
        """How many tokens the KV cache should hold, once other uses of memory have their share."""
        if self.device.type == "cpu":
            tiled = self.stack.tile(spare_bytes(network, memory_gb) / 2)
            memory_gb = memory_gb and memory_gb - tiled / 1e9
        free = spare_bytes(network, memory_gb)
        self.working_bytes = min(free / 2, 6e9)  # activations, logits, taps and an SAE
        if free < 12e9 and self.on_cuda:
            self.pass_tokens //= 4
        fits = int(free - self.working_bytes) // self.cell_bytes
        wanted = self.max_rows * (1024 if self.on_cuda else 256)
        return min(fits, max(wanted, self.card.context + 32))

    def _allocate(self, n_tokens: int) -> None:
        n_pages = max(2, n_tokens // self.page)
        self.cache = Cache(self.stack.heads, n_pages, self.page, self.device, self.dtype)
        self._graphs = Graphs(self.device) if self._graphed else None

    def has_room(self, n_cells: int) -> bool:
        """Whether the cache could be this much larger, with some memory left to work in."""
        return free_bytes(self.device) >= n_cells * self.cell_bytes + self.working_bytes / 4

    def reallocate(self, n_tokens: int) -> None:
        """Replace the KV cache by an empty one for this many tokens."""
        self.cache.free()
        self._graphs = None
        if self.on_cuda:
            torch.cuda.empty_cache()
        self._allocate(n_tokens)

    def forward(
        self,
        tokens: Sequence[int],
        pieces: Sequence[Piece],
        stretches: Sequence[Stretch],
        read: Collection[Site],
        wanted: np.ndarray,
        first_layer: int = 0,
        entering: Tensor | None = None,
    ) -> dict[Site, Tensor]:
        """Run given tokens, which `pieces` places in the KV cache and `stretches` gives edits.

        Returns [token, width] for each site in `read`, valid only at the `wanted` token indices.
        `first_layer` and `entering` are as in `Stack.run`.
        """
        batch, cache = self._lay_out(pieces, self._wide_tile), self.cache.layers
        tiles = Tiling(self._wide_tile, decoding=False, fused=_shares_little(batch))
        if self._graphs and not stretches and len(tokens) <= self.graphed_tokens:
            return self._graphs.run(
                lambda ids, sent: self.stack.run(
                    ids, sent.positions, self._kernel(sent, tiles), cache, {}, read
                ),
                (frozenset(read), tiles),
                np.array(tokens),
                batch,
            )
        ids, positions, attend = self._send(np.array(tokens), batch, tiles)
        tables = edits.tabulate(self.card, stretches, len(ids), self.device)
        few = None
        if len(tokens) > max(4 * len(wanted), _LEAST_SKIP):
            # A lone token is repeated, because a batch of one would be compiled separately.
            few = upload(np.resize(wanted, max(2, len(wanted))), self.device)
        if entering is not None:
            entering = entering.expand(len(ids), -1).contiguous()  # a lone token may be padded
        return self.stack.run(
            ids, positions, attend, cache, tables, read, first_layer, few, entering
        )

    def assign_edits(self, slots: Tensor, stretches: Sequence[Stretch], alone: bool) -> None:
        """Store the edits of rows that start decoding. `alone` says that no other row is."""
        tables = edits.tabulate(self.card, stretches, len(slots), self.device)
        kept = self._kinds if not alone or len(self._kinds) <= _IDLE_KINDS else frozenset()
        self._kinds = kept.union(tables)
        for kind in tables.keys() - self._slot_edits.keys():
            n_slots = len(self.last_tokens)
            self._slot_edits[kind] = edits.neutral(self.card, kind, n_slots, self.device)
        for kind, buffer in self._slot_edits.items():
            table = tables.get(kind)
            buffer[slots] = table.values[table.entries] if table else buffer[0].clone()

    def decode(
        self, slots: np.ndarray, pieces: Sequence[Piece], read: frozenset[Site]
    ) -> dict[Site, Tensor]:
        """Run each slot's last token. Returns [row, width] for each site in `read`."""

        def step(slots: Tensor, positions: Tensor, attend: Attention) -> dict[Site, Tensor]:
            tables = {kind: Table(self._slot_edits[kind], slots) for kind in self._kinds}
            tokens = self.last_tokens.index_select(0, slots)
            return self.stack.run(tokens, positions, attend, self.cache.layers, tables, read)

        # Tiles are narrow where prompts have few arms. A row's own tile is its one token.
        few_arms = len(pieces) <= self._narrow_tile * len({piece.prefix for piece in pieces})
        tokens = self._narrow_tile if few_arms else self._wide_tile
        batch = self._lay_out(pieces, tokens)
        fused = len(pieces) <= FEW_ROWS or _shares_little(batch)
        tiles = Tiling(1 if fused else tokens, decoding=True, fused=fused)
        if self._graphs is None:
            return step(*self._send(slots, batch, tiles))
        return self._graphs.run(
            lambda slots, sent: step(slots, sent.positions, self._kernel(sent, tiles)),
            (self._kinds, read, tiles),
            slots,
            batch,
        )

    def _lay_out(self, pieces: Sequence[Piece], tile_tokens: int) -> Batch[np.ndarray]:
        batch = lay_out(pieces, self.cache.page, tile_tokens)
        self.tokens_run += len(batch.positions)
        return batch

    def _send(
        self, inputs: np.ndarray, batch: Batch[np.ndarray], tiles: Tiling
    ) -> tuple[Tensor, Tensor, Attention]:
        """Copy a batch to the device. Returns its inputs, its positions and its attention."""
        size = max(len(inputs), 2 if self.fast else 1)  # a lone token would be compiled separately
        flat, unpack = pack(inputs, batch, size, len(batch.shared_tiles), len(batch.own_tiles))
        sent_inputs, sent = unpack(upload(flat, self.device))
        if self.fast:
            return sent_inputs, sent.positions, self._kernel(sent, tiles)
        width = self.card.n_heads * max(self._head_width, self._wide_tile)
        attend = TorchAttention(batch, self.cache.page, width, self.device)
        return sent_inputs, sent.positions, attend

    def _kernel(self, batch: Batch[Tensor], tiles: Tiling) -> Attention:
        from reasonscope.backend.kernels.triton_attention import (
            KernelAttention,  # Triton comes only with CUDA
        )

        return KernelAttention(batch, self.cache.page, tiles, self._hopper)
