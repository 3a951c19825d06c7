"""Sparse autoencoders (SAEs) on the residual stream, loaded and run by SAELens."""

import difflib
import hashlib
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.devices import turn
from reasonscope.backend.model.memory import out_of_memory
from reasonscope.backend.rows import Site
from reasonscope.errors import UserError

WEIGHTS = "sae_weights.safetensors"

Origin = Literal["published", "folder", "trained"]


@dataclass(frozen=True)
class SaeInfo:
    """A row of the `saes` table. An SAE that is not published is named by its contents."""

    name: str
    layer: int
    width: int
    origin: Origin
    trained_on: str | None
    neuronpedia: str | None
    config: str

    @property
    def file(self) -> str | None:
        """The name of a run's copy of the weights. None for a published SAE, which has no copy."""
        return None if self.origin == "published" else f"{self.name}.safetensors"

    @property
    def files(self) -> tuple[str, ...]:
        """The same as a part's `files`."""
        return (self.file,) if self.file else ()


class Sae:
    """An SAE that takes raw residuals. SAELens applies each release's scaling and thresholds."""

    def __init__(self, info: SaeInfo, module: Any) -> None:
        self.info, self.module = info, module.requires_grad_(False)
        self.site: Site = ("resid", info.layer)
        loaded_with = module.cfg.metadata.model_from_pretrained_kwargs or {}
        self._centred = bool(loaded_with.get("center_writing_weights"))

    def _input(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self._centred else x

    def encode(self, x: Tensor) -> Tensor:
        """The features' activations, [token, feature], for residuals x, [token, d_model]."""
        return self.module.encode(self._input(x))

    def encode_with_error(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Activations, and the squared error of each token's reconstruction."""
        x = self._input(x)
        z = self.module.encode(x)
        return z, (self.module.decode(z).float() - x.float()).square().sum(-1)

    def directions(self, features: list[int]) -> Tensor:
        """Unit decoder rows, [feature, d_model]."""
        return torch.nn.functional.normalize(self.module.W_dec[features].float(), dim=-1)


def load_sae(
    info: SaeInfo, weights: Path | None, device: torch.device, dtype: torch.dtype = torch.float32
) -> Sae:
    """Load an SAE from its weights file, or from the hub if `weights` is None.

    `dtype` is the model's. Float16 is widened to float32, since squared activations overflow it.
    """
    from sae_lens import SAE
    from sae_lens.loading.pretrained_sae_loaders import read_sae_components_from_disk

    # Scales are folded into the weights in float32, before any cast.
    with _reading(weights or info.name), warnings.catch_warnings():
        # `Sae` acts on the first of these warnings, and the check below on the second.
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty|norm_scaling_factor not")
        if weights is None:
            module = SAE.from_pretrained(*info.name.split(":", 1))
        else:
            config = json.loads(info.config) | {"device": "cpu", "dtype": "float32"}
            module = SAE.load_from_disk(
                weights, converter=lambda *_, **__: read_sae_components_from_disk(config, weights)
            )
    if module.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
        raise UserError(
            f"The SAE {weights or info.name} expects scaled input but does not record the scale. "
            "Use one whose normalisation is folded into its weights, or set sae.train = true."
        )
    with needing_memory(f"The SAE {weights or info.name}", "choose a narrower one"), turn(device):
        return Sae(info, module.to(device, dtype if dtype == torch.bfloat16 else torch.float32))


def describe_published(
    release: str, sae_id: str, card: ModelCard, layer: int | None = None
) -> SaeInfo:
    """Describe a SAELens release's SAE and check it against the model, fetching no weights.

    Without a `layer` that it must read, it may read any block's output.
    """
    from sae_lens.loading.pretrained_sae_loaders import load_sae_config_from_huggingface
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    releases = get_pretrained_saes_directory()
    if release not in releases and "/" not in release:
        nearest = ", ".join(difflib.get_close_matches(release, releases, cutoff=0))
        raise UserError(f"SAELens has no release {release}. The nearest are: {nearest}.")
    name = f"{release}:{sae_id}"
    with _reading(name):
        config = load_sae_config_from_huggingface(release, sae_id)
    if layer is None:
        layer = _layer_of(config.get("metadata", {}).get("hook_name") or "")
        if layer is None or layer not in range(card.n_layers):
            raise UserError(f"The SAE {name} reads no block's output. Choose another layer's.")
    return _describe(name, name, "published", config, card, layer)


def describe_folder(
    folder: Path, card: ModelCard, layer: int, origin: Origin = "folder"
) -> SaeInfo:
    """Describe the SAE that SAELens saved in a folder, and check it against the model."""
    from sae_lens.loading.pretrained_sae_loaders import handle_config_defaulting

    with _reading(folder), (folder / WEIGHTS).open("rb") as weights:
        saved = (folder / "cfg.json").read_bytes()
        config = handle_config_defaulting(json.loads(saved))
        name = hashlib.file_digest(weights, lambda: hashlib.sha256(saved)).hexdigest()[:32]
    return _describe(f"sae-{name}", folder, origin, config, card, layer)


def _describe(
    name: str, source: object, origin: Origin, config: dict[str, Any], card: ModelCard, layer: int
) -> SaeInfo:
    metadata = config.get("metadata", {})
    if config.get("d_in") != card.d_model:
        raise UserError(
            f"The SAE {source} reads {config.get('d_in')} dimensions, but {card.name} has "
            f"{card.d_model}. Choose an SAE of this model, or set sae.train = true."
        )
    hook = metadata.get("hook_name")
    if hook and _layer_of(hook) != layer:
        raise UserError(
            f"The SAE {source} reads {hook}, but the output of block {layer} is needed. Write "
            "{layer} in sae.id or sae.folder, or change layer or features.layer."
        )
    if "transcoder" in config["architecture"] or config["architecture"] == "temporal":
        raise UserError(
            f"The SAE {source} is of the kind {config['architecture']}. Choose one that rebuilds "
            "each token's residual by itself."
        )
    return SaeInfo(
        name=name,
        layer=layer,
        width=config["d_sae"],
        origin=origin,
        trained_on=metadata.get("model_name"),
        neuronpedia=metadata.get("neuronpedia_id"),
        config=json.dumps(config, sort_keys=True),
    )


def _layer_of(hook: str) -> int | None:
    """The block whose output a hook reads; None for anything but the residual stream."""
    if match := re.fullmatch(r"blocks\.(\d+)\.hook_(resid_pre|in)", hook):
        return int(match[1]) - 1
    match = re.fullmatch(r"(?:blocks|[\w.]*layers)\.(\d+)(?:\.hook_resid_post|\.hook_out)?", hook)
    return int(match[1]) if match else None


@contextmanager
def needing_memory(what: str, fix: str) -> Iterator[None]:
    """Turn running out of memory into an error that names `what` needed it, and the `fix`.

    The KV cache takes most of a GPU, and shrinks only when the engine's own work runs short.
    """
    try:
        yield
    except Exception as error:
        if not out_of_memory(error):
            raise
        raise UserError(
            f"{what} needs more memory than the model and its cache leave: {fix}, or set "
            "max_rows = 64, which makes the cache smaller."
        ) from error


@contextmanager
def _reading(source: object) -> Iterator[None]:
    """SAELens, the hub and safetensors each raise their own errors, for the same few causes."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(
            f"Cannot read the SAE {source}: {cause}. Check sae.release and sae.id (and the "
            "network) or sae.folder, or set sae.train = true."
        ) from error
