"""A model that is already loaded, which a run uses in place of loading its own."""

import hashlib
import itertools
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from reasonscope.errors import UserError
from reasonscope.study import Settings

if TYPE_CHECKING:
    from reasonscope.backend.engine import Engine

_PROCESS = secrets.token_hex()


@dataclass(frozen=True)
class Loaded:
    engine: "Engine"
    weights: str | None  # what identifies them in a part's key
    random_weights: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of a study that this model decides."""
        card, engine = self.engine.card, self.engine
        return {
            "model": card.name,
            "revision": card.revision,
            "device": str(engine.device) if engine.device.type == "cuda" else engine.device.type,
            "dtype": str(engine.network.dtype).removeprefix("torch."),
            "random_weights": self.random_weights,
        }


_LENT: dict[tuple[str, str | None], Loaded] = {}  # by name and revision


@contextmanager
def lending(loaded: Loaded) -> Iterator[None]:
    """Meanwhile, a study that names this model gets its card and engine."""
    key = loaded.engine.card.name, loaded.engine.card.revision
    if _LENT.setdefault(key, mine := replace(loaded)) is not mine:
        raise UserError(f"Another study is running on {key[0]}. Wait until it ends.")
    try:
        yield
    finally:
        del _LENT[key]


def lent(study: Settings, model: str) -> Loaded | None:
    """The loaded model that stands for one of the study's, if there is one."""
    return _LENT.get((model, study.revision)) if model == study.model else None


def checksum(network: Any, tokenizer: Any) -> str:
    """What identifies a model in memory. It is summed on the device, so that it takes a moment."""
    import torch

    adapters = (
        getattr(network, "active_adapters", None) if hasattr(network, "peft_config") else None
    )
    about = network.config.to_dict(), len(tokenizer), tokenizer.chat_template, adapters
    digest = hashlib.sha256(repr(about).encode())
    for name, tensor in itertools.chain(network.named_parameters(), network.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape} {tensor.device}".encode())
        if tensor.is_meta or type(tensor.data) is not torch.Tensor:
            # Offloaded or packed weights cannot be read, so they match only themselves.
            digest.update(f"{_PROCESS} {id(network)}".encode())
            continue
        rows = tensor.detach().reshape(-1, *tensor.shape[-1:] or (1,)).contiguous()
        bits = rows.view({1: torch.int8, 2: torch.int16}.get(rows.element_size(), torch.int32))
        for axis in (0, 1):  # Both, so that values which only change places are noticed.
            digest.update(bits.sum(axis, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
