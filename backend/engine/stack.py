"""transformers' own blocks, run over a packed batch, with edits and taps between them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reasonscope.backend.engine import edits
from reasonscope.backend.engine.block_inputs import call_block
from reasonscope.backend.engine.survey import Unsupported as Unsupported
from reasonscope.backend.engine.survey import survey, unsupported_on_error
from reasonscope.backend.kernels import attention, linear
from reasonscope.backend.kernels.attention import Attention, Scoring
from reasonscope.backend.kernels.compiler import compiled, map_tensors, multiply
from reasonscope.backend.kernels.graphs import HostUse
from reasonscope.backend.model import ModelCard, sharing_weights
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.rows import FINAL, Site


class _Attended(Exception):
    """Ends a block at its attention, and carries the attention's output."""


def cap_logits(raw: Tensor, cap: float | None) -> Tensor:
    """Logits in float32, softly limited to plus or minus `cap` if there is one."""
    return raw.float() if cap is None else torch.tanh(raw.float() / cap) * cap


def frozen_copy(network: Any) -> Any:
    """A copy for inference over the same memory, so that the model itself is never changed."""
    copy = sharing_weights(network).eval()
    for module in copy.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.data, requires_grad=False))
    return copy


class Stack:
    """A model's blocks and its unembedding. Raises Unsupported if they cannot be run exactly."""

    def __init__(self, card: ModelCard, network: Any) -> None:
        with torch.no_grad(), unsupported_on_error():
            anatomy = anatomy_of(frozen_copy(network))
            self._blocks = list(anatomy.blocks)  # now, since the survey takes them out
            self._inputs, seen = survey(card, anatomy)
        self.heads = [block.heads[0] for block in seen]
        self._projections = [
            joined
            for block, notes in zip(self._blocks, seen, strict=True)
            if not notes.takes_complex_numbers
            for joined in linear.join_projections(block, notes.inputs)
        ]
        self._block: Callable[..., Tensor] = call_block
        self._fold = False
        self.norm: Callable[[Tensor], Tensor] = anatomy.norm
        self.unembedding: Tensor = anatomy.unembedding.weight  # [vocab, d_model]
        self._unembed = linear.Joined([anatomy.unembedding])
        self._logit_scale, self.logit_cap = anatomy.logit_scale, anatomy.logit_cap

    def host_use(self) -> HostUse:
        """Try a pass without attention, to see what in it would make a GPU wait for the host."""
        device = self.unembedding.device
        ones = torch.ones(4, dtype=torch.int32, device=device)
        no_cache = [ones] * len(self._blocks)
        with torch.no_grad(), unsupported_on_error(), HostUse() as use:
            self.run(ones, ones, lambda q, k, v, cache, how: q.contiguous(), no_cache, {}, {FINAL})
        return use

    def compile(self, fold: bool) -> None:
        """Compile the blocks. With `fold`, gates and additions become part of their products."""
        self._block, self._fold = compiled(call_block, n_fixed=1, fold=fold), fold

    def tile(self, room: float) -> int:
        """Speed up a CPU's products with copies of weights, within `room`. Returns their bytes."""
        taken = 0
        for layer in (self._unembed, *self._projections):
            taken += layer.tile(room - taken)
        return taken

    def unembed(self, final: Tensor) -> Tensor:
        """[..., d_model] at FINAL to logits [..., vocab], before any soft cap."""
        final = final.to(self.unembedding)
        if self._fold and self._unembed.bias is None:
            raw = multiply(final, self.unembedding, "", None)
        else:
            raw = self._unembed(final)
        return raw if self._logit_scale == 1 else raw * self._logit_scale

    def logits(self, final: Tensor) -> Tensor:
        """[..., d_model] at FINAL to the model's logits, [..., vocab] in float32."""
        with torch.cuda.device_of(self.unembedding):  # Triton runs on the thread's current GPU
            logits = cap_logits(self.unembed(final), self.logit_cap)
        return logits.contiguous().view(*final.shape[:-1], -1)

    def run(
        self,
        tokens: Tensor,  # [token]
        positions: Tensor,  # [token]
        attend: Attention,
        cache: Sequence[Any],  # for each layer, what `attend` is given
        tables: Mapping[edits.Kind, edits.Table],
        read: Collection[Site],
        first: int = 0,
        wanted: Tensor | None = None,  # indices of the only tokens that will be read
        entering: Tensor | None = None,  # [token, d_model]
    ) -> dict[Site, Tensor]:
        """Run from layer `first` as far as the last site read. Returns [token, width] for each.

        Above layer 0, the residual stream below `first` is `entering` before its edits. If that is
        not given, a "set" edit must supply it.
        """
        changes, seen = edits.by_site(tables), {}
        reads_keys, keys = any(kind == "kv" for kind, _ in read), []

        def visit(site: Site, x: Tensor) -> Tensor:
            for op, table in changes.get(site, ()):
                x = edits.apply(x, op, table)
            if site in read:
                # A compiled layer owns the attention output, and writes over it once it is used.
                seen[site] = x.clone() if site[0] == "z" else x
            return x

        def attend_in(layer: int, q: Tensor, k: Tensor, v: Tensor, how: Scoring) -> Tensor:
            if reads_keys:
                keys.append(torch.cat([k, attention.widened(v, k)], -1).flatten(1))
                if ("kv", layer) in read:
                    seen["kv", layer] = torch.cat(keys, 1)
            z = attention.with_any_values(attend, q, k, v, cache[layer], how)
            return visit(("z", layer), z.flatten(1)).view(z.shape)

        for projections in self._projections:  # an interrupted pass may have left some
            projections.waiting.clear()
        x, arguments = self._inputs(tokens, positions)
        if first:
            x = visit(("resid", first - 1), x if entering is None else entering)
        stop = len(cache) if FINAL in read else 1 + max(layer for _, layer in read)
        if reads_keys and len(read) == 1:  # no output of the top layer is needed
            wanted = positions.new_zeros(2, dtype=torch.long)
        for layer in range(first, stop):
            attention.current.attend = functools.partial(attend_in, layer)
            block = self._block
            if layer == stop - 1 and wanted is not None:
                block = functools.partial(self._top_block, wanted)
            x = block(self._blocks[layer], x, *arguments[layer])
            x = visit(("resid", layer), x)
        vars(attention.current).clear()  # or it would keep the cache alive
        if FINAL in read:
            visit(FINAL, self.norm(x))
        return seen

    def _top_block(self, wanted: Tensor, layer: nn.Module, *inputs: Any) -> Tensor:
        """Nothing attends to the top layer's outputs, so only wanted tokens go past attention."""
        attend = attention.current.attend

        def attend_and_stop(*args: Any) -> Tensor:
            raise _Attended(attend(*args)[wanted])

        attention.current.attend = attend_and_stop
        try:
            self._block(layer, *inputs)
        except _Attended as stopped:
            [z] = stopped.args
        attention.current.attend = lambda *args: z
        few = self._block(layer, *map_tensors(lambda each: each[wanted], inputs))
        return torch.zeros_like(inputs[0]).index_copy_(0, wanted, few)
