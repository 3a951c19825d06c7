"""Attention that autograd can follow, from the branches of a block to their contexts."""

import torch
from torch import Tensor

from reasonscope.backend.kernels.attention import Scoring
from reasonscope.backend.training.blocks import Layout


class BranchAttention:
    """Each token attends to its context and to its own branch. All vectors share the contexts."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._masks: dict[int, Tensor] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, how: Scoring) -> Tensor:
        """q is [vector * token, head, d_head], and so is the result; k and v have kv_heads.

        `cache` is [key or value, context, kv_head, pos, d_head].
        """
        grid, places = self._layout.grid, self._layout.places
        _, n_contexts, n_kv, context_length, d_head = cache.shape
        length, group = grid.shape[2], q.shape[1] // n_kv

        def padded(x: Tensor) -> Tensor:
            """To [context, kv_head, vector * branch, pos * head of the group, d_head]."""
            x = x.unflatten(0, (-1, len(places))).index_select(1, grid.flatten())
            x = x.view(len(x), *grid.shape, n_kv, -1, d_head).permute(1, 4, 0, 2, 3, 5, 6)
            return x.flatten(4, 5).flatten(2, 3)

        queries, keys, values = padded(q * how.scale), padded(k), padded(v)
        rows = queries.shape[2:4]
        of_context = (queries.flatten(2, 3) @ cache[0].mT).unflatten(2, rows)
        parts = [of_context, queries @ keys.mT]
        if how.softcap:
            parts = [torch.tanh(each / how.softcap) * how.softcap for each in parts]
        # Further columns hold any sink, and keep the rows aligned, which makes products faster.
        spare = q.new_full((n_kv, 1, length, group, 8 - length % 8), -torch.inf)
        if how.sinks is not None:
            spare[..., 0] = how.sinks.view(n_kv, 1, 1, group)
        parts.append(spare.flatten(2, 3).expand(*of_context.shape[:-1], -1))
        scores = torch.cat(parts, -1).unflatten(3, (length, group))
        scores = scores + self._mask(context_length, how.window, scores)
        sizes = [each.shape[-1] for each in parts]
        to_context, to_branch, _ = scores.softmax(-1).flatten(3, 4).split(sizes, -1)
        z = (to_context.flatten(2, 3) @ cache[1]).unflatten(2, rows) + to_branch @ values
        z = z.view(n_contexts, n_kv, -1, *grid.shape[1:], group, d_head)
        z = z.permute(2, 0, 3, 4, 1, 5, 6).flatten(1, 3)
        return z.index_select(1, places).reshape(q.shape)

    def _mask(self, context_length: int, window: int, scores: Tensor) -> Tensor:
        """What to add to the scores: [context, 1, 1, pos, 1, key]."""
        if window not in self._masks:
            lengths, length = self._layout.lengths[:, None], self._layout.grid.shape[2]
            steps = torch.arange(max(context_length, length), device=lengths.device)
            own = lengths + steps[:length]  # [context, pos]
            # A context's padding is put after every query, where none can see it.
            before = steps[:context_length].where(steps[:context_length] < lengths, 2**40)
            distance = own[:, :, None] - torch.cat([before, own], 1)[:, None]
            hidden = (distance < 0) | (distance >= window)
            mask = scores.new_zeros(*hidden.shape[:2], scores.shape[-1])
            mask[..., : hidden.shape[2]].masked_fill_(hidden, -torch.inf)
            self._masks[window] = mask[:, None, None, :, None]
        return self._masks[window]
