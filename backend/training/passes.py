"""A pass that autograd can follow: on kept keys and values, or through plain hooks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reasonscope.backend.analysis.likelihood import split_shared
from reasonscope.backend.engine import Engine, edits
from reasonscope.backend.engine.plain.hooks import HookedModel
from reasonscope.backend.engine.stack import Stack
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL, Row, Site, Span
from reasonscope.backend.training.attention import BranchAttention
from reasonscope.backend.training.blocks import Block, Layout
from reasonscope.backend.training.norms import with_fused_norms


class Prefilled(NamedTuple):
    """A block on the device, with all of its pass that no vector can change."""

    layout: Layout
    entering: Tensor  # [token, d_model]: the output of the lowest steered layer
    kept: Tensor  # the contexts' keys and values in each layer above that, end to end


def _entries(layout: Layout, n_vectors: int) -> Tensor:
    """[vector, token]: the vector that is added to each token, counted from 1, or 0 for none."""
    return layout.steered * torch.arange(1, n_vectors + 1, device=layout.steered.device)[:, None]


def _tables(layers: Sequence[int], weights: Tensor, entries: Tensor) -> dict[Site, edits.Table]:
    values = torch.cat([torch.zeros_like(weights[:1]), weights]).unbind(1)
    return {("resid", n): edits.Table(x, entries) for n, x in zip(layers, values, strict=True)}


class _KeysAndValues:
    """A tap that writes each row's keys and values into `out`, which is [row, pos, width]."""

    def __init__(self, site: Site, out: Tensor, owners: list[int]) -> None:
        self.site, self._out, self._owners = site, out, torch.tensor(owners)

    def open(self, rows: Sequence[Row]) -> None:
        self._lengths = torch.tensor([len(row.prompt) for row in rows])

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        where = upload(torch.stack([self._owners[row], self._lengths[row] + pos]), x.device)
        self._out[where[0], where[1]] = x

    def clear(self, row: int) -> None:
        """A row that runs again writes over its earlier values."""


class CachedPasses:
    """For a model on the fast engine: only branches run, and only above the lowest of `layers`."""

    cached = True

    def __init__(self, engine: Engine, layers: Sequence[int]) -> None:
        self._engine, self._layers, self._first = engine, layers, min(layers) + 1
        # The engine's own stack is compiled for inference, and belongs to its thread.
        self._stack = Stack(engine.card, with_fused_norms(engine.network))
        self.logits = self._stack.logits
        self._widths = [2 * each.n_kv_heads * each.width for each in self._stack.heads]
        self.n_layers = len(self._widths) - self._first
        self.read_width, self.kept_width = sum(self._widths), sum(self._widths[self._first :])
        host = self._stack.host_use() if engine.device.type == "cuda" else None
        self.graphed = host is not None and not (host.waits or host.grouped)

    @torch.no_grad()
    def prefill(self, block: Block) -> Prefilled:
        """Read a block's contexts with the engine, and run its branches under the vectors."""
        layout = Layout(*(upload(each, self._engine.device) for each in block.layout))
        heads, attend = self._stack.heads, BranchAttention(layout)
        by_layer = [
            x.unflatten(2, (shape.n_kv_heads, 2, shape.width)).permute(3, 0, 2, 1, 4)
            for x, shape in zip(self._read(block).split(self._widths, 2), heads, strict=True)
        ]
        site: Site = ("resid", self._first - 1)
        seen = self._stack.run(layout.tokens, layout.positions, attend, by_layer, {}, {site})
        n_cells = block.size.contexts * block.size.context_length
        kept = seen[site].new_empty(n_cells * self.kept_width)
        for place, x in zip(self._above(kept, layout), by_layer[self._first :], strict=True):
            place.copy_(x)
        return Prefilled(layout, seen[site].contiguous(), kept)

    def _read(self, block: Block) -> Tensor:
        """The contexts' keys and values in every layer: [context, pos, width]."""
        engine, contexts = self._engine, [tuple(each) for each in block.contexts]
        shape = len(contexts), block.size.context_length, self.read_width
        out = torch.zeros(shape, dtype=engine.network.dtype, device=engine.device)
        # What all the contexts begin with is read for the first, and copied to the others.
        common = len(split_shared([(*each, 0) for each in contexts])[0])
        starts = {n: common * bool(n) - len(each) for n, each in enumerate(contexts)}
        if unread := [n for n, start in starts.items() if start]:
            tap = _KeysAndValues(("kv", len(self._widths) - 1), out, unread)
            engine.run([Row(contexts[n], read=Span(starts[n])) for n in unread], [tap])
        out[1:, :common] = out[0, :common]
        return out

    def _above(self, kept: Tensor, layout: Layout) -> list[Tensor]:
        """For each upper layer, a view of `kept`: [key or value, context, kv_head, pos, d_head]."""
        n_contexts = len(layout.lengths)
        length = len(kept) // (n_contexts * max(1, self.kept_width))
        sizes = [n_contexts * length * width for width in self._widths[self._first :]]
        parts = zip(
            kept.split(sizes) if sizes else (), self._stack.heads[self._first :], strict=True
        )
        return [x.view(2, n_contexts, shape.n_kv_heads, length, shape.width) for x, shape in parts]

    def final(self, block: Prefilled, weights: Tensor) -> Tensor:
        """The site FINAL, [vector, read, d_model], under weights of [vector, layer, d_model]."""
        n_vectors, layout = len(weights), block.layout
        tables = _tables(self._layers, weights, _entries(layout, n_vectors).flatten())
        seen = self._stack.run(
            layout.tokens.repeat(n_vectors),
            layout.positions.repeat(n_vectors),
            BranchAttention(layout),
            [*[None] * self._first, *self._above(block.kept, layout)],
            {edits.Kind(site, "add", 0): table for site, table in tables.items()},
            {FINAL},
            self._first,
            entering=block.entering.repeat(n_vectors, 1),
        )
        return seen[FINAL].unflatten(0, (n_vectors, -1)).index_select(1, layout.read)


class PlainPasses:
    """For any other model: each branch is a whole prompt and reply, which runs through hooks."""

    cached = graphed = False
    read_width = kept_width = 0

    def __init__(self, engine: Engine, layers: Sequence[int]) -> None:
        self._model, self._layers = HookedModel(engine.card, engine.network, gradients=True), layers
        self.logits, self.n_layers = self._model.logits, engine.card.n_layers

    def prefill(self, block: Block) -> Prefilled:
        """The block on the device. Nothing is computed ahead."""
        layout = Layout(*(upload(each, self._model.device) for each in block.layout))
        return Prefilled(layout, torch.empty(0), torch.empty(0))

    def final(self, block: Prefilled, weights: Tensor) -> Tensor:
        """The site FINAL, [vector, read, d_model], under weights of [vector, layer, d_model]."""
        layout = block.layout
        n_vectors, grid, seen = len(weights), layout.grid.flatten(0, 1), []
        tables = _tables(self._layers, weights, _entries(layout, n_vectors)[:, grid].flatten())

        def visit(site: Site, x: Tensor) -> Tensor:
            if site == FINAL:
                seen.append(x[:, 0])
                return x
            return edits.apply(x.transpose(0, 1), "add", tables[site]).transpose(0, 1)

        self._model.read(layout.tokens[grid].repeat(n_vectors, 1), [*tables, FINAL], visit)
        return seen[0].unflatten(0, (n_vectors, -1))[:, layout.places[layout.read]]
