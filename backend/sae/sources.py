"""Which SAE serves a layer: the study's own, the model's published one, or one trained here."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from reasonscope.backend.engine import Engine
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row
from reasonscope.backend.sae import (
    WEIGHTS,
    Sae,
    SaeInfo,
    describe_folder,
    describe_published,
    load_sae,
)
from reasonscope.backend.sae.training import train_saes
from reasonscope.clients.neuronpedia import Listing, Neuronpedia
from reasonscope.errors import UserError
from reasonscope.store import Results, Tables
from reasonscope.store.saes import sae_weights
from reasonscope.study.published import short_name
from reasonscope.study.sae import SaeSettings

_GEMMA_2 = "layer_{layer}/width_16k/canonical"
_GEMMA_3 = "layer_{layer}_width_16k_l0_medium"
# The keys match a model's `short_name`. A base model's SAE also serves its instruction-tuned model.
PUBLISHED = {
    r"llama-3\.1-8b(-instruct)?": ("llama_scope_lxr_8x", "l{layer}r_8x"),
    r"gemma-2-2b(-it)?": ("gemma-scope-2b-pt-res-canonical", _GEMMA_2),
    r"gemma-2-9b(-it)?": ("gemma-scope-9b-pt-res-canonical", _GEMMA_2),
    r"gemma-3-270m-it": ("gemma-scope-2-270m-it-res", _GEMMA_3),
    r"gemma-3-1b-it": ("gemma-scope-2-1b-it-res", _GEMMA_3),
    r"gpt-oss-20b": ("gpt-oss-20b-andyrdt", "resid_post_layer_{layer}_trainer_0"),
    r"qwen2\.5-7b-instruct": ("qwen2.5-7b-instruct-andyrdt", "resid_post_layer_{layer}_trainer_1"),
}

Found = tuple[SaeInfo, Path | None]  # with the weights file, unless the SAE is published


def _at(pattern: object, layer: int) -> str:
    return str(pattern).replace("{layer}", str(layer))


def for_weights(settings: SaeSettings, random_weights: bool) -> SaeSettings:
    """The settings to use. Random weights get a trained SAE, as no published one fits them."""
    return settings.model_copy(update={"train": True}) if random_weights else settings


def published(settings: SaeSettings, model: str, layer: int) -> tuple[str, str] | None:
    """The release and id that serve a layer, if any do."""
    if settings.release:
        return settings.release, _at(settings.id, layer)
    if settings.train or settings.folder:
        return None
    for pattern, (release, sae_id) in PUBLISHED.items():
        if re.fullmatch(pattern, short_name(model)):
            from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

            if _at(sae_id, layer) in get_pretrained_saes_directory()[release].saes_map:
                return release, _at(sae_id, layer)
    return None


def find(settings: SaeSettings, card: ModelCard, layer: int) -> Found | None:
    """A layer's existing SAE, checked against the model but not loaded. None if there is none."""
    if settings.folder:
        folder = Path(_at(settings.folder, layer))
        return describe_folder(folder, card, layer), folder / WEIGHTS
    if source := published(settings, card.name, layer):
        return describe_published(*source, card, layer), None
    return None


def try_loading(settings: SaeSettings, card: ModelCard, layer: int, explained: bool) -> None:
    """Download an existing SAE, so that one which cannot be had is refused before any work.

    If its features are to be `explained`, a folder's SAE must not claim another's Neuronpedia id.
    """
    if found := find(settings, card, layer):
        load_sae(*found, torch.device("cpu"))
        if explained and settings.folder and (listing := Listing.of(asdict(found[0]))):
            (client := Neuronpedia()).check(listing)
            if wrong := client.mismatch(listing):
                raise UserError(f"{wrong} Correct or remove neuronpedia_id in the SAE's cfg.json.")


def on_engine(engine: Engine, info: SaeInfo, weights: Path | None) -> Sae:
    """Load an SAE on the engine's device and in its precision."""
    return load_sae(info, weights, engine.device, engine.network.dtype)


def obtain(engine: Engine, settings: SaeSettings, layer: int, rows: Sequence[Row]) -> Sae:
    """The SAE of a block's output, loaded beside the model: the study's own, else the published.

    If there is neither, one is trained on the positions that the forced `rows` read, and cached, so
    the same rows train it only once. It needs no earlier stage. Call it in a part:

        settings = for_weights(study.sae, study.random_weights)  # in the plan, as an input
        sae = obtain(worker.engine, settings, layer, [Row(prompt, reply), ...])

    Then `sae.encode(x)` gives activations and `sae.directions([n])` a feature's direction. Put
    `find(settings, card, layer)` among the part's inputs, so that its key follows a folder's
    weights. That call also refuses an SAE which does not fit the model.
    """
    return on_engine(engine, *find_or_train(engine, settings, layer, rows))


def find_or_train(engine: Engine, settings: SaeSettings, layer: int, rows: Sequence[Row]) -> Found:
    """As `obtain`, but it gives the SAE's description and weights file, and loads nothing."""
    return find(settings, engine.card, layer) or train_saes(engine, settings, [layer], rows)[layer]


def sae_for(results: Tables, role: str) -> SaeInfo | None:
    """The SAE that a run stored for this role, if it has one."""
    rows = results.rows("SELECT * EXCLUDE (role) FROM saes WHERE role = ?", [role])
    return SaeInfo(**rows[0]) if rows else None


def of_run(results: Results, engine: Engine) -> Sae | None:
    """The SAE of a run's feature analysis. None if it has none, or lacks the weights file."""
    info = sae_for(results, "features")
    found = stored(results, info) if info else None
    return on_engine(engine, *found) if found else None


def to_store(found: dict[str, Found]) -> dict[str, Any]:
    """The rows of `saes` for each role's SAE, and the weights of those that are not published."""
    files = {info.file: path.read_bytes() for info, path in found.values() if info.file and path}
    return {"saes": [asdict(info) | {"role": role} for role, (info, _) in found.items()], **files}


def stored(results: Results, info: SaeInfo) -> Found | None:
    """One of a run's SAEs with its weights file. None if it needs a file that the run lacks."""
    weights = sae_weights(results, info.name)
    return None if info.file and not weights else (info, weights)
