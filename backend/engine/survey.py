"""Whether the fast engine can run a model exactly, found by watching one short forward pass.

The engine packs the tokens of many rows into one sequence and replaces only attention. That is
exact if attention is the only way in which one token affects another, if it is causal attention
within a window, and if the residual stream is all that passes from one block to the next.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from reasonscope.backend.engine.block_inputs import BlockInputs, stream_of
from reasonscope.backend.kernels import attention
from reasonscope.backend.kernels.attention import NO_WINDOW, AttentionShape
from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.anatomy import Anatomy, Heads
from reasonscope.backend.model.memory import out_of_memory
from reasonscope.errors import UserError

_NAME = "reasonscope_survey"  # of the attention implementation that only watches
_N_TOKENS = 19  # unlike any width, so that a tensor's axis of tokens can be told by its size
_FARTHEST = 2**20  # the last position at which a mask is inspected
_OWN_ATTENTION = "it computes attention or its mask in its own way"
_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "position_ids", "is_causal"}
_KNOWN_OPTIONS |= {"dropout", "use_cache", "cache_position"}


class Unsupported(Exception):
    """The fast engine cannot run this model exactly. The message gives the reason."""


@dataclass
class SeenBlock:
    """What one block did in the survey."""

    arguments: Any = None  # its positional and its keyword arguments
    output: Any = None
    heads: list[AttentionShape] = field(default_factory=list)  # for each time that it attended
    z: Tensor | None = None  # [token, head, d_value]
    inputs: list[tuple[nn.Module, Tensor]] = field(default_factory=list)  # of its projections

    @property
    def takes_complex_numbers(self) -> bool:
        """Whether it does, as for a rotary embedding. It then needs contiguous queries."""
        return any(x.is_complex() for x in _tensors(self.arguments))


@dataclass
class _Mask:
    """Stands in for an attention mask, and keeps the rule that it would be made from."""

    allows: Callable[..., Tensor]  # takes indices of the batch, head, query and key
    window: int

    def _refuse(self, *args: Any) -> NoReturn:
        raise Unsupported(_OWN_ATTENTION)

    __getitem__ = __radd__ = to = size = _refuse  # what models do to a mask that they apply
    dtype = property(_refuse)


class _KeysAndValues:
    """Stands in for the KV cache, and shows a block that keeps anything else between steps."""

    def update(self, keys: Tensor, values: Tensor, *rest: Any, **more: Any) -> tuple[Tensor, ...]:
        """Return the new keys and values, as a cache that was empty would."""
        return keys, values

    def __getattr__(self, name: str) -> Any:
        raise Unsupported("its blocks keep more than keys and values from earlier tokens")


def _mask(mask_function: Any, local_size: int | None = None, **unused: Any) -> _Mask:
    return _Mask(mask_function, local_size or NO_WINDOW)


def _attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return module.surveyed(module, *args, **kwargs), None


transformers.AttentionMaskInterface.register(_NAME, _mask)
transformers.AttentionInterface.register(_NAME, _attention)


def survey(card: ModelCard, anatomy: Anatomy) -> tuple[BlockInputs, list[SeenBlock]]:
    """Study a copy of a model, give it the engine's attention, and take its blocks out.

    Returns what makes the blocks' inputs, and what each block did. Raises Unsupported.
    """
    _require(
        all(anatomy.attention_outputs),
        "some of its blocks are recurrent, or lack the usual attention",
    )
    _require(type(anatomy.unembedding) is nn.Linear, "its unembedding is not a linear layer")
    seen = [SeenBlock() for _ in anatomy.blocks]
    tokens = torch.full((1, _N_TOKENS), anatomy.unembedding.out_features // 2)
    tokens = tokens.to(anatomy.unembedding.weight.device)
    _use_attention(anatomy, _NAME)
    with _watching(anatomy, seen, card.context):
        ones = torch.ones_like(tokens)
        final = anatomy.decoder(input_ids=tokens, position_ids=ones, use_cache=True)[0]
    for block, projection, heads in zip(seen, anatomy.attention_outputs, card.heads, strict=True):
        _check_block(block, projection, heads, card.d_model)
    received = [*(block.arguments[0][0] for block in seen[1:]), final]
    given = [stream_of(block.output) for block in seen]
    given[-1] = anatomy.norm(given[-1])
    _require(all(map(_equal, received, given)), "it changes the residual stream between blocks")
    _use_attention(anatomy, attention.NAME)
    inputs = BlockInputs(anatomy, [block.output for block in seen])
    _check_inputs(inputs, seen, tokens[0], card.context)
    return inputs, seen


def _use_attention(anatomy: Anatomy, name: str) -> None:
    for module in anatomy.decoder.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = name


@contextlib.contextmanager
def _watching(anatomy: Anatomy, seen: list[SeenBlock], context: int) -> Iterator[None]:
    """Meanwhile, each block's doings are noted in its entry of `seen`."""

    def enter(notes: SeenBlock, block: Any, *arguments: Any) -> Any:
        _require(notes.arguments is None, "it runs a block more than once")
        notes.arguments = arguments
        return tree_map_only(transformers.Cache, lambda cache: _KeysAndValues(), arguments)

    def leave(notes: SeenBlock, block: Any, args: Any, output: Any) -> None:
        _require(len(notes.heads) > 0, _OWN_ATTENTION)
        notes.output = output

    def project(notes: SeenBlock, module: Any, args: Any) -> None:
        notes.inputs.append((module, args[0]))

    with contextlib.ExitStack() as hooks:
        keep = hooks.enter_context
        for block, notes, out in zip(anatomy.blocks, seen, anatomy.attention_outputs, strict=True):
            keep(block.register_forward_pre_hook(functools.partial(enter, notes), with_kwargs=True))
            keep(block.register_forward_hook(functools.partial(leave, notes)))
            for module in block.modules():
                module.surveyed = functools.partial(_attend, notes, context)
                hooks.callback(vars(module).pop, "surveyed", None)
                if type(module) is nn.Linear or module is out:
                    keep(module.register_forward_pre_hook(functools.partial(project, notes)))
        yield


def _attend(
    notes: SeenBlock,
    context: int,
    module: Any,
    query: Tensor,  # [1, head, token, width], and likewise key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Tensor:
    """Note the shape and window of a block's attention. Each token attends only to itself."""
    given = {name for name, x in options.items() if x is not None and x is not False}
    unknown = ", ".join(sorted(given - _KNOWN_OPTIONS))
    _require(not unknown, f"its attention also takes {unknown}")
    _require(isinstance(attention_mask, _Mask), _OWN_ATTENTION)
    _require(query.shape[2] == key.shape[2] == _N_TOKENS, "it attends to more than its tokens")
    _require(value.shape[3] <= key.shape[3], "its values are wider than its keys")
    _require(query.dtype == key.dtype == value.dtype, "its attention mixes precisions")
    _check_mask(attention_mask, context, query.device)
    # The mask decides, since some families tell the attention function nothing of their window.
    module.engine_window = attention_mask.window
    notes.heads.append(AttentionShape(query.shape[1], key.shape[1], key.shape[3]))
    notes.z = value[0].repeat_interleave(query.shape[1] // key.shape[1], 0).transpose(0, 1)
    return notes.z[None].contiguous()


def _check_mask(mask: _Mask, context: int, device: torch.device) -> None:
    """The rule is tried far beyond the survey's tokens, where real models' windows begin."""
    last = min(context, _FARTHEST) - 1
    keys = torch.arange(last + 1, device=device)
    queries = keys[[0, min(mask.window, last), last], None]
    allowed = mask.allows(keys[0], keys[0], queries, keys)
    causal = (keys <= queries) & (keys > queries - mask.window)
    _require(torch.equal(allowed, causal), "its attention mask is not a causal or sliding one")


def _check_block(
    block: SeenBlock, projection: nn.Module, heads: Heads | None, d_model: int
) -> None:
    _require(block.output is not None, "its forward pass skips a block")
    _require(len(block.heads) == 1, "a block attends more than once")
    stream = stream_of(block.output)
    _require(stream.shape == (1, _N_TOKENS, d_model), "it has several residual streams")
    assert block.z is not None
    _require(block.z.shape[1:] == heads, "its heads are not shaped as its config says")
    projected = [x for module, x in block.inputs if module is projection]
    _require(
        len(projected) == 1 and _equal(projected[0].flatten(), block.z.flatten()),
        "it gates or rescales its heads' outputs",
    )
    # All the survey's tokens are alike, so only their place in the batch could tell them apart.
    _require(_close(stream[0], stream[0, :1]), "its tokens affect each other outside attention")


def _check_inputs(inputs: BlockInputs, seen: list[SeenBlock], tokens: Tensor, context: int) -> None:
    """A token's inputs must follow from its id and position alone."""
    ones = torch.ones_like(tokens)
    for ours, block in zip(inputs(tokens, ones)[1], seen, strict=True):
        plain = all(isinstance(x, Tensor | int | float | str | None) for x in tree_leaves(ours))
        args, kwargs = block.arguments
        theirs = [x[0] for x in _tensors((args[1:], kwargs))]
        same = len(theirs) == len(_tensors(ours)) and all(map(_equal, _tensors(ours), theirs))
        _require(plain and same, "its blocks take more than the residual stream and positions")
    # One token comes first in a batch of short rows, and then last in one with a longest row.
    for position in (n for n in (4, 32, 256, 2048) if n < context):
        others, far = tokens + 1, ones * (context - 1)
        others[-1], far[-1] = tokens[0], position
        first, last = _tensors(inputs(tokens, ones * position)), _tensors(inputs(others, far))
        for a, b in {id(a): (a, b) for a, b in zip(first, last, strict=True)}.values():
            _require(
                len(a) == _N_TOKENS and _close(a[0].flatten(), b[-1].flatten()),
                "a token's embedding or position encoding depends on the rest of the batch",
            )


def _tensors(nested: Any) -> list[Tensor]:
    """Each tensor in some arguments, in order."""
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor)]


def _equal(a: Tensor, b: Tensor) -> bool:
    """NaN equals NaN here, so that an overflow is left for the check on loading to name."""
    return a.shape == b.shape and torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True)


def _close(a: Tensor, b: Tensor) -> bool:
    """Whether vectors along the last axis differ by no more than rounding."""
    share = tolerance(a.dtype) if a.is_floating_point() or a.is_complex() else 0
    distance, length = (x.abs().float().norm(dim=-1) for x in (a - b, b))
    return not (distance > share * length).any()


def tolerance(dtype: torch.dtype) -> float:
    """The share of its length by which rounding may move a block's output."""
    return max(1e-3, 2 * torch.finfo(dtype).eps)


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@contextlib.contextmanager
def unsupported_on_error() -> Iterator[None]:
    """A model's code that fails on the engine's stand-ins needs something that they lack."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Unsupported | UserError) or out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise Unsupported(f"its code fails with the engine's attention ({cause})") from error
