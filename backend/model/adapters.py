"""LoRA adapters: which model one belongs to, and merging it into that model's weights."""

import json
import sys
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open

from reasonscope.backend.model.card import Checkpoint
from reasonscope.errors import UserError

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def find_file(checkpoint: Checkpoint, file: str) -> str | None:
    """The path of one of a checkpoint's files, fetched if need be. None if it is not to be had."""
    try:
        return transformers.utils.cached_file(checkpoint.name, file, revision=checkpoint.revision)
    except OSError:
        return None


def read_base(adapter: Checkpoint) -> Checkpoint | None:
    """The base model that an adapter names, or None if the checkpoint is not an adapter."""
    if not (path := find_file(adapter, CONFIG)):
        return None
    settings = json.loads(Path(path).read_bytes())
    if (kind := settings.get("peft_type")) != "LORA":
        raise UserError(
            f"{adapter.name} is a {kind} adapter, and only LoRA is merged on loading: merge it "
            "with peft and save the result."
        )
    if not (base := settings.get("base_model_name_or_path")):
        raise UserError(f"{adapter.name} names no model: set base_model_name_or_path in {CONFIG}.")
    if find_file(Checkpoint(base, settings.get("revision")), CONFIG):
        raise UserError(
            f"The base of {adapter.name}, {base}, is itself an adapter: set "
            f"base_model_name_or_path in {CONFIG} to a whole model."
        )
    return Checkpoint(base, settings.get("revision"))


def _shapes(adapter: Checkpoint) -> dict[str, list[int]]:
    """Of the adapter's tensors, by name. Without this file, peft would read a pickle."""
    if not (path := find_file(adapter, _WEIGHTS)):
        raise UserError(
            f"{adapter.name} has no {_WEIGHTS}: save it again as safetensors. Weights in a .bin "
            "file are not read, since they can run code."
        )
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}): save or fetch it again.") from error


def vocabulary_size(adapter: Checkpoint) -> int | None:
    """The rows of the embeddings that an adapter saves when tokens were added, if it has any."""
    whole = [shape[0] for name, shape in _shapes(adapter).items() if "lora_" not in name]
    return max(whole, default=None)


def merge(network: Any, adapter: Checkpoint, n_tokens: int) -> Any:
    """The base `network` with the adapter added to its weights, and `n_tokens` embeddings."""
    import peft  # it takes seconds to import

    _shapes(adapter)
    folder = str(Path(find_file(adapter, _WEIGHTS) or "").parent)
    if n_tokens > network.config.get_text_config(decoder=True).vocab_size:
        network.resize_token_embeddings(n_tokens, mean_resizing=False)
    _untie(network, adapter)
    try:
        settings = peft.LoraConfig.from_pretrained(folder)
        wrapped = peft.PeftModel(network, settings)
        report = wrapped.load_adapter(folder, "default", torch_device=str(network.device))
        if strays := [*report.missing_keys, *report.unexpected_keys]:
            raise ValueError(f"only one of them has {strays[0]}")
        # Adding to quantised weights would round most of the adapter away, so it stays beside them.
        if getattr(network, "is_quantized", False):
            return wrapped.get_base_model()
        return wrapped.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError, NotImplementedError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(
            f"The adapter {adapter.name} cannot be merged into {network.name_or_path} ({cause}): "
            f"check base_model_name_or_path in {CONFIG}."
        ) from error


def _untie(network: Any, adapter: Checkpoint) -> None:
    """If the embedding is also the unembedding, an adapter on one must not change the other."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    names = [f".{name}.lora_" for name, module in network.named_modules() if module in ends]
    adapted = any(name in saved for name in names for saved in _shapes(adapter))
    if adapted and ends[0].weight is ends[1].weight:
        ends[1].weight = type(ends[1].weight)(ends[1].weight.detach().clone())
        network.config.tie_word_embeddings = False


def unwrap(network: Any) -> Any:
    """The transformers model inside a peft model, whose layers apply the adapter as they run."""
    peft = sys.modules.get("peft")  # if it was never imported, this is not one of its models
    if not (peft and isinstance(network, peft.PeftModel)):
        return network
    settings = network.active_peft_config
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise UserError(
            "This adapter acts through the prompt, which the engine does not give it: use one "
            "that changes the weights, such as plain LoRA."
        )
    return network.get_base_model()
