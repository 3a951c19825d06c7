"""On loading, the engine's work on a short row is compared with transformers', block by block.

Each of transformers' blocks is given the engine's own input to it. Rounding then does not add up
over the depth of the model, so even in half precision a fault stands out.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from reasonscope.backend.engine.block_inputs import stream_of
from reasonscope.backend.engine.stack import frozen_copy
from reasonscope.backend.engine.survey import Unsupported, tolerance, unsupported_on_error
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.rows import EVERYWHERE, FINAL, Row, Sampling
from reasonscope.errors import UserError

if TYPE_CHECKING:
    from reasonscope.backend.engine import Engine

_TEXT = (
    "Every heron is a bird, and no bird has scales. On Monday, 17 of them stood in the river "
    "(near the old mill) while Ada counted fish; why did nobody else notice?"
)
_PROMPT, _NEW = 40, 6  # tokens, at most
# Where a block rounds badly, the engine may be this many times as far from float32 as transformers.
_ROUNDING = 3


@unsupported_on_error()
def check_against_transformers(engine: "Engine") -> None:
    """Raises Unsupported, naming the first block to differ on the prompt or in decoding.

    A model that overflows float16 gets a UserError, since it would do so however it is run.
    """
    card, network = engine.card, frozen_copy(engine.network)
    prompt = card.encode(_TEXT)[: min(_PROMPT, card.context - _NEW)]
    taps = [*(Keep(("resid", n)) for n in range(card.n_layers)), Keep(FINAL, engine.logits)]
    row = Row(prompt, (), Sampling(_NEW, 1.0, stop=frozenset()), read=EVERYWHERE)
    [end] = engine.run([row], taps)
    *streams, logits = (tap.take(0) for tap in taps)
    tokens = torch.tensor([[*prompt, *end.tokens[:-1]]], device=engine.device)
    with torch.no_grad(), _following(anatomy_of(network).blocks, streams) as calls:
        plain = network(tokens, use_cache=False).logits
    allowed = tolerance(network.dtype)
    for n, (ours, (block, inputs, theirs)) in enumerate(zip(streams, calls, strict=True)):
        if not (error := _error(ours, theirs)) <= allowed:
            exact = _in_float32(block, inputs)
            rounding = max(float(part.median()) for part in _distances(theirs, exact))
            if not _error(ours, exact) <= max(allowed, _ROUNDING * rounding):
                raise _refusal(engine, f"outputs of block {n}", error)
    if not (error := _error(logits, plain)) <= allowed:
        raise _refusal(engine, "logits", error)


def _distances(a: Tensor, b: Tensor) -> Sequence[Tensor]:
    """Each token's distance from a to b, as a share of b's length: prompt, then decoding."""
    a, b = (x.float().cpu().flatten(0, -2) for x in (a, b))
    shares = (a - b).norm(dim=-1) / b.norm(dim=-1).clamp_min(1e-30)
    return shares.tensor_split([len(shares) - (_NEW - 1)])


def _error(a: Tensor, b: Tensor) -> float:
    """The typical distance. A fault reaches every token, but rounding upsets only a few."""
    prompt, decoding = _distances(a, b)
    return float(prompt.median().maximum(decoding.min()))


@contextlib.contextmanager
def _following(blocks: Sequence[Any], streams: Sequence[Tensor]) -> Iterator[list[Any]]:
    """Record each block with its inputs and output, and pass on the engine's output instead."""
    calls: list[Any] = []

    def swap(block: Any, args: Any, kwargs: Any, output: Any) -> Any:
        calls.append((block, (args, kwargs), stream_of(output)))
        ours = streams[len(calls) - 1][None].to(stream_of(output))
        return ours if isinstance(output, Tensor) else (ours, *output[1:])

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(swap, with_kwargs=True))
        yield calls


@torch.no_grad()
def _in_float32(block: Any, inputs: Any) -> Tensor:
    """A block's output in float32. It runs on the CPU, since the KV cache has filled the GPU."""

    def widen(x: Tensor) -> Tensor:
        return x.cpu().float() if x.is_floating_point() else x.cpu()

    weights = dict(block.named_parameters()) | dict(block.named_buffers())
    weights, (args, kwargs) = tree_map_only(Tensor, widen, (weights, inputs))
    return stream_of(torch.func.functional_call(block, weights, args, kwargs))


def _refusal(engine: "Engine", what: str, error: float) -> Exception:
    name, dtype = engine.card.name, engine.network.dtype
    if not math.isfinite(error) and dtype == torch.float16:
        return UserError(f'{name} overflows in float16: set dtype to "bfloat16" or "float32".')
    return Unsupported(f"the engine's {what} differ from transformers' by {error:.1%}")
