"""Making a model's card: from a hub id or a folder, or from a model that is already loaded."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import GatedRepoError

from reasonscope.backend.model import adapters
from reasonscope.backend.model.card import Checkpoint, ModelCard
from reasonscope.errors import UserError


def read_card(name: str | Path, revision: str | None = None) -> ModelCard:
    """The card of a model or a LoRA adapter, given its hub id or folder. No weights are read."""
    asked = Checkpoint(str(name), revision)
    try:
        base = adapters.read_base(asked)
        own = _pinned(asked, adapters.CONFIG if base else "config.json")
    except (OSError, ValueError) as error:
        raise not_loaded(asked.name, error) from error
    try:
        whole = _pinned(base, "config.json") if base else own
        config = read_config(whole)
        words = own if base and adapters.find_file(own, "tokenizer_config.json") else whole
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            words.name, revision=words.revision, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        refusal = not_loaded((base or own).name, error)
        context = f"The base of {own.name} is named in its {adapters.CONFIG}. " if base else ""
        raise UserError(f"{context}{refusal}") from error
    text, loader = config.get_text_config(decoder=True), loader_for(own.name, config)
    text.dtype = text.dtype or config.dtype  # a multimodal config may state it only for the whole
    if quantisation := getattr(config, "quantization_config", None):
        text.quantization_config = quantisation
    if base and len(tokenizer) > text.vocab_size:  # the adapter brings the new tokens' embeddings
        text.vocab_size = adapters.vocabulary_size(own) or text.vocab_size
    try:
        generation = transformers.GenerationConfig.from_pretrained(
            whole.name, revision=whole.revision
        )
    except OSError:  # the file is optional
        generation = text
    card = _card(own, text, tokenizer, generation)
    if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        card = replace(card, builder=lambda **how: loader.from_config(copy.deepcopy(config), **how))
    return replace(card, base=whole if base else None)


def card_from(network: Any, tokenizer: Any) -> ModelCard:
    """The card of a loaded transformers or peft model and its tokenizer. Neither is changed."""
    network = adapters.unwrap(network)
    if not isinstance(network, transformers.PreTrainedModel) or not network.can_generate():
        raise UserError(
            f"A {type(network).__name__} does not generate text: load the model with "
            "transformers' AutoModelForCausalLM."
        )
    kind, config = type(network), copy.deepcopy(network.config)
    name = Checkpoint(network.name_or_path or kind.__name__, None)
    _refuse_encoder_decoder(name.name, config)
    card = _card(name, config.get_text_config(decoder=True), tokenizer, network.generation_config)
    return replace(card, builder=lambda **how: kind._from_config(copy.deepcopy(config), **how))


def _card(own: Checkpoint, config: Any, tokenizer: Any, generation: Any) -> ModelCard:
    ends = getattr(generation, "eos_token_id", None)
    stops = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    card = ModelCard(*own, config, tokenizer, frozenset(stops))
    return replace(card, stop_tokens=card.stop_tokens | card.closing_tokens)


def _pinned(checkpoint: Checkpoint, file: str) -> Checkpoint:
    """With the commit that its revision means now. The hub's cache names a folder after that."""
    if Path(checkpoint.name).is_dir():
        return checkpoint
    saved = transformers.utils.cached_file(checkpoint.name, file, revision=checkpoint.revision)
    if saved is None:
        raise OSError(f"it has no {file}")
    return Checkpoint(checkpoint.name, Path(saved).parent.name)


def read_config(checkpoint: Checkpoint) -> Any:
    """The config of a whole checkpoint, of which the text model may be one part."""
    return transformers.AutoConfig.from_pretrained(
        checkpoint.name, revision=checkpoint.revision, trust_remote_code=False
    )


def loader_for(name: str, config: Any) -> Any:
    """The auto class that loads a checkpoint. One with no text decoder of its own is refused."""
    _refuse_encoder_decoder(name, config)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise UserError(
        f"{name} is a {config.model_type} model, which does not generate text: choose a decoder."
    )


def _refuse_encoder_decoder(name: str, config: Any) -> None:
    if config.is_encoder_decoder:
        raise UserError(f"{name} needs its encoder: choose a model that is a decoder alone.")


def not_loaded(name: str, error: Exception) -> UserError:
    """One line that says why transformers could not read a model, and what to do."""
    if isinstance(error.__cause__, GatedRepoError):
        return UserError(
            f"{name} is gated: accept its licence at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    cause = str(error).strip().splitlines()[0].split(". ")[0].rstrip(".")
    return UserError(
        f'Cannot load the model "{name}" ({cause}): give a Hugging Face id that this machine can '
        "reach, or a folder with config.json, a tokenizer and safetensors weights."
    )
