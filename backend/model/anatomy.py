"""Where a decoder keeps its parts. They are found by their shape and their usual names."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from reasonscope.errors import UserError

_ATTENTION = re.compile("Attention|Attn|MLA")  # in the class name of an attention module
_OUTPUT_NAMES = ("o_proj", "out_proj", "c_proj", "dense", "wo", "Wo")
# These come first where a decoder has several norms. The last one also joins residual streams.
_NORM_NAMES = ("norm", "embedding_norm", "hyper_connection_mixer")


class Heads(NamedTuple):
    """The shape of a site "z"."""

    number: int
    width: int


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The logits are `unembedding(final) * logit_scale`, softly capped at `logit_cap`."""

    decoder: Any  # the module that holds the blocks
    blocks: Any  # a ModuleList; each block's output is a site "resid"
    attention_outputs: tuple[Any, ...]  # for each block, the projection that takes "z", or None
    heads: tuple[Heads | None, ...]  # for each block, the shape of "z", or None
    norm: Any  # the norm after the last block, or an Identity where each block ends in one
    embedding: Any
    projections: tuple[Any, ...]  # the modules between the norm and the unembedding; most have none
    unembedding: Any
    logit_scale: float
    logit_cap: float | None


def anatomy_of(network: Any) -> Anatomy:
    """The parts of a transformers model that generates text. It needs no weights."""
    config = network.config.get_text_config(decoder=True)
    decoder, blocks = _find_blocks(network, config)
    unembedding = network.get_output_embeddings()
    if unembedding is None:
        raise UserError(f"A {config.model_type} model has no unembedding: choose another model.")
    kinds = getattr(config, "layer_types", None) or ()
    recurrent = {n for n, kind in enumerate(kinds) if kind == "linear_attention"}
    attentions = [None if n in recurrent else _find_attention(b) for n, b in enumerate(blocks)]
    between = getattr(decoder, "project_out", None), getattr(network, "lm_head", None)
    return Anatomy(
        decoder=decoder,
        blocks=blocks,
        attention_outputs=tuple(found and found[1] for found in attentions),
        heads=tuple(found and _heads(config, *found) for found in attentions),
        norm=_final_norm(decoder),
        embedding=network.get_input_embeddings(),
        projections=tuple(x for x in between if x is not None and x is not unembedding),
        unembedding=unembedding,
        logit_scale=_logit_scale(config),
        logit_cap=logit_cap(config),
    )


def logit_cap(config: Any) -> float | None:
    """The value at which a text model's config softly caps the logits, if it does."""
    names = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def count_layers(config: Any) -> int:
    """How many blocks a text model's config gives its decoder."""
    names = ("decoder_layers", "num_layers", "num_hidden_layers")
    if not (count := next(filter(None, (getattr(config, name, None) for name in names)), None)):
        raise _not_a_stack(config)
    return count


def _not_a_stack(config: Any) -> UserError:
    return UserError(
        f"A {config.model_type} model is not one stack of blocks, so it has no layers to steer: "
        "choose another model."
    )


def _logit_scale(config: Any) -> float:
    """The check on loading compares the logits, so a scale that is missed here is noticed."""
    if scaling := getattr(config, "logits_scaling", None):
        return scaling if config.model_type.startswith("hyperclovax") else 1 / scaling
    if config.model_type.startswith("cohere"):
        return config.logit_scale or 1.0
    divisor = getattr(config, "logits_mup_width_multiplier", 1.0)
    return getattr(config, "lm_head_multiplier", 1.0) / divisor


def _find_blocks(network: Any, config: Any) -> tuple[Any, Any]:
    """The first list with a module for each layer, and the module that holds it."""
    # The text decoder is searched first, since a vision tower may have as many layers.
    for holder in (*network.get_decoder().modules(), *network.modules()):
        for child in holder.children():
            if isinstance(child, nn.ModuleList) and len(child) == count_layers(config):
                return holder, child
    raise _not_a_stack(config)


def _final_norm(decoder: Any) -> Any:
    children = dict(decoder.named_children())
    named = [children[name] for name in _NORM_NAMES if name in children]
    others = [
        child
        for name, child in reversed(children.items())
        if "norm" in type(child).__name__.lower() and "emb" not in name
    ]
    return [*named, *others, nn.Identity()][0]


def _find_attention(block: Any) -> tuple[Any, Any] | None:
    """A block's attention module and its output projection, if it has exactly one."""
    found = [
        (module, projection)
        for module in block.modules()
        if _ATTENTION.search(type(module).__name__)
        for projection in (getattr(module, each, None) for each in _OUTPUT_NAMES)
        if _input_width(projection)
    ]
    return found[0] if len(found) == 1 else None


def _input_width(projection: Any) -> int | None:
    return getattr(projection, "in_features", None) or getattr(projection, "nx", None)  # GPT-2's


def _heads(config: Any, attention: Any, projection: Any) -> Heads:
    total = _input_width(projection) or 0
    stated = (getattr(attention, name, None) for name in ("v_head_dim", "head_dim", "head_size"))
    width = next(filter(None, stated), None) or total // config.num_attention_heads
    return Heads(total // width, width)
