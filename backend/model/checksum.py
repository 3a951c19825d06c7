"""What identifies a model in memory, which its owner may change at any time."""

import hashlib
import itertools
import secrets
from typing import Any

import torch
from torch import Tensor, nn

from reasonscope.disk.live_fingerprint import live_fingerprint

_PROCESS = secrets.token_hex()


def checksum(network: Any, tokenizer: Any) -> str:
    """A hash of the weights, settings and hooks. Weights are summed on their device."""
    ends = network.generation_config.eos_token_id, tokenizer.eos_token_id
    about = network.config.to_dict(), ends, len(tokenizer), tokenizer.chat_template
    digest = hashlib.sha256(repr([about, *map(_state, network.modules())]).encode())
    for name, tensor in itertools.chain(network.named_parameters(), network.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape} {tensor.device}".encode())
        if tensor.is_meta or type(tensor.data) is not Tensor:
            # Offloaded or packed weights cannot be read, so they match only themselves.
            digest.update(f"{_PROCESS} {id(network)}".encode())
            continue
        rows = torch.atleast_2d(tensor.detach()).flatten(0, -2).contiguous()
        # Sums of wider integers would overflow, and so miss a change of sign or of scale.
        bits = rows.view(torch.int8 if rows.element_size() == 1 else torch.int16)
        for axis in (0, 1):  # Both, so that values which only change places are noticed.
            digest.update(bits.sum(axis, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def foreign_hooks(module: nn.Module) -> list[Any]:
    """The forward hooks that a module's owner has put on it."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    # transformers leaves hooks of its own on a model that was once asked for its hidden states.
    return [h for h in hooks if not getattr(h, "__module__", "").startswith("transformers.")]


def _state(module: nn.Module) -> tuple[Any, ...]:
    """A module's plain settings, such as whether an adapter is on, and the code of its hooks."""
    settings = {
        name: value
        for name, value in vars(module).items()
        if _is_plain(value) and value and name != "training"
    }
    foreign = foreign_hooks(module)
    # The `forward` that accelerate sets only moves data between devices.
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        foreign.append(module.forward)
    return type(module).__name__, settings, foreign and live_fingerprint(foreign)[0]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str)
