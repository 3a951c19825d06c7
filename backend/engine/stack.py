"""transformers' own layers, run over a packed batch, with edits and taps between them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reasonscope.backend.engine import edits
from reasonscope.backend.kernels import attention, linear
from reasonscope.backend.kernels.attention import Attention, Scoring
from reasonscope.backend.kernels.compiler import compiled, multiply
from reasonscope.backend.model import logit_cap, sharing_weights
from reasonscope.backend.rows import FINAL, Site


def _block(layer: nn.Module, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return layer(x[None], position_embeddings=(cos[None], sin[None]), attention_mask=None)[0]


class _Attended(Exception):
    """Ends a block at its attention, and carries the output."""


class Stack:
    def __init__(self, network: Any, compile_layers: bool, fold: bool) -> None:
        self._model = sharing_weights(network.model)  # so the user's model keeps its attention
        self._model.config._attn_implementation = attention.NAME
        self._projections = linear.join_projections(self._model)
        self._block = compiled(_block, n_fixed=1, fold=fold) if compile_layers else _block
        self._fold = fold and compile_layers
        self.norm: Callable[[Tensor], Tensor] = self._model.norm
        self.unembedding: Tensor = network.lm_head.weight  # [vocab, d_model]
        self.logit_cap = logit_cap(network.config)

    def unembed(self, final: Tensor) -> Tensor:
        """[..., d_model] to [..., vocab], before any cap."""
        final = final.to(self.unembedding)
        if self._fold:
            return multiply(final, self.unembedding, "", None)
        return linear.project(final, self.unembedding, None)

    def run(
        self,
        tokens: Tensor,  # [token]
        positions: Tensor,  # [token]
        attend: Attention,
        cache: Sequence[Tensor],
        tables: Mapping[edits.Kind, edits.Table],
        read: Collection[Site],
        first: int = 0,
        wanted: Tensor | None = None,  # indices of the only tokens that will be read
    ) -> dict[Site, Tensor]:
        """Run from layer `first` as far as the last site read. Returns [token, width] for each.

        Above layer 0, a "set" edit must supply the residual stream that enters `first`.
        """
        changes, seen = edits.by_site(tables), {}

        def visit(site: Site, x: Tensor) -> Tensor:
            for op, table in changes.get(site, ()):
                x = edits.apply(x, op, table)
            if site in read:
                # A compiled layer owns the attention output, and writes over it once it is used.
                seen[site] = x.clone() if site[0] == "z" else x
            return x

        def attend_in(layer: int, q: Tensor, k: Tensor, v: Tensor, how: Scoring) -> Tensor:
            return visit(("z", layer), attend(q, k, v, cache[layer], how).flatten(1)).view(q.shape)

        for projections in self._projections:  # an interrupted pass may have left some
            projections.waiting.clear()
        x = self._model.embed_tokens(tokens)
        rotations = self._rotations(x, positions)
        if first:
            x = visit(("resid", first - 1), x)
        stop = len(cache) if FINAL in read else 1 + max(layer for _, layer in read)
        for layer in range(first, stop):
            attention.current.attend = functools.partial(attend_in, layer)
            block = self._block
            if layer == stop - 1 and wanted is not None:
                block = functools.partial(self._top_block, wanted)
            x = block(self._model.layers[layer], x, *rotations[layer])
            x = visit(("resid", layer), x)
        vars(attention.current).clear()  # or it would keep the cache alive
        if FINAL in read:
            visit(FINAL, self.norm(x))
        return seen

    def _top_block(self, wanted: Tensor, layer: nn.Module, *by_token: Tensor) -> Tensor:
        """Nothing attends to the top layer's outputs, so only wanted tokens go past attention."""
        attend = attention.current.attend

        def attend_and_stop(*args: Any) -> Tensor:
            raise _Attended(attend(*args)[wanted])

        attention.current.attend = attend_and_stop
        try:
            self._block(layer, *by_token)
        except _Attended as stopped:
            [z] = stopped.args
        attention.current.attend = lambda *args: z
        few = self._block(layer, *(each[wanted] for each in by_token))
        return torch.zeros_like(by_token[0]).index_copy_(0, wanted, few)

    def _rotations(self, x: Tensor, positions: Tensor) -> list[list[Tensor]]:
        """Each layer's cosines and sines, [token, d_head]. Gemma-3 has two kinds."""
        rotary, config = self._model.rotary_emb, self._model.config
        by_type = isinstance(rotary.rope_type, dict)
        kinds = [(t,) for t in config.layer_types] if by_type else [()] * len(self._model.layers)
        made = {kind: [y[0] for y in rotary(x, positions[None], *kind)] for kind in set(kinds)}
        return [made[kind] for kind in kinds]
