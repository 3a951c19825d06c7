"""What a model's own forward pass gives to its blocks, found by running it without them.

That covers whatever a family does before its blocks, such as scaling the embeddings, adding
learned positions, or making a different rotary embedding for each kind of layer.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reasonscope.backend.kernels.compiler import map_tensors
from reasonscope.backend.model.anatomy import Anatomy


class Arguments(NamedTuple):
    """A block's arguments besides the residual stream. Each tensor is [token, ...]."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call_block(block: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: Any) -> Tensor:
    """Run a block on a packed batch, as one sequence. x and the result are [token, d_model]."""
    args, kwargs = map_tensors(lambda each: each[None], (args, kwargs))
    return stream_of(block(x[None], *args, **kwargs))[0]


def stream_of(output: Any) -> Tensor:
    """The residual stream in a block's output, which some families put first in a tuple."""
    return output if isinstance(output, Tensor) else output[0]


class _AllCalled(Exception):
    """Ends the forward pass at the last block."""


class _Stub(nn.Module):
    """Stands in for a block: it notes its arguments, and returns the residual stream as it is."""

    def __init__(self, block: nn.Module, output: Any, calls: list[Any], n_blocks: int) -> None:
        super().__init__()
        # A model's loop may read a block's settings, such as its kind of attention.
        settings = {name: x for name, x in vars(block).items() if name not in dir(self)}
        vars(self).update(settings)
        self._extras = None if isinstance(output, Tensor) else [None] * (len(output) - 1)
        self._calls, self._n_blocks = calls, n_blocks

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._calls.append((x, args, kwargs))
        if len(self._calls) == self._n_blocks:
            raise _AllCalled
        return x if self._extras is None else (x, *self._extras)


class BlockInputs:
    """Takes the blocks out of a model, which must be a copy. `outputs` has a sample of each's."""

    def __init__(self, anatomy: Anatomy, outputs: Sequence[Any]) -> None:
        self._decoder, blocks = anatomy.decoder, anatomy.blocks
        self._calls: list[Any] = []
        for n, output in enumerate(outputs):
            blocks[n] = _Stub(blocks[n], output, self._calls, len(blocks))
        # A packed batch has no padding, and looking for some would make the host wait for a GPU.
        self._decoder.warn_if_padding_and_no_attention_mask = lambda *args: None

    def __call__(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, list[Arguments]]:
        """For [token] ids and positions: the first block's input, and each block's arguments."""
        self._calls.clear()
        # A copy, because blocks would be compiled again for a view into the batch's buffer.
        positions = positions.to(torch.long, copy=True)
        with contextlib.suppress(_AllCalled):
            self._decoder(input_ids=tokens[None], position_ids=positions[None], use_cache=False)
        rows: dict[int, Tensor] = {}  # blocks share most of their arguments

        def only_row(x: Tensor) -> Tensor:
            if id(x) not in rows:
                rows[id(x)] = x.squeeze(0)
            return rows[id(x)]

        calls = map_tensors(only_row, tuple(self._calls))
        self._calls.clear()
        return calls[0][0], [Arguments(args, kwargs) for _, args, kwargs in calls]
