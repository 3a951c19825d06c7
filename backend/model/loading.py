"""Loading a model's weights onto a device, as a plain transformers model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import psutil
import torch
import transformers
from rich.filesize import decimal
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from reasonscope.backend.kernels.linear import pack_weights
from reasonscope.backend.model import adapters, devices
from reasonscope.backend.model.card import Checkpoint, ModelCard
from reasonscope.backend.model.memory import free_bytes, out_of_memory
from reasonscope.backend.model.reading import loader_for, not_loaded, read_config
from reasonscope.errors import UserError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

Say = Callable[[str], object]


def silent(line: str) -> None:
    """The `Say` that tells nobody."""


def resolve_precision(cards: Iterable[ModelCard], device: str = "auto", dtype: str = "auto") -> str:
    """The name of the one dtype in which this machine runs these models, for these settings."""
    if dtype != "auto":
        return dtype
    where = devices.find_device(device)
    # A CPU has the memory for float32, so there "auto" never rounds a model's stored weights, nor
    # the small changes that an adapter makes to them.
    exact = (card.config.dtype == torch.bfloat16 and not card.base for card in cards)
    suits = devices.has_bfloat16(where) and (where.type != "cpu" or all(exact))
    return "bfloat16" if suits else "float32"


@torch.inference_mode(False)  # or no gradient could pass through the weights
def load_network(
    card: ModelCard,
    device: str = "auto",
    dtype: str = "auto",
    random_weights: bool = False,
    say: Say = silent,
) -> Any:
    """The card's transformers model, with any adapter merged. One that cannot fit is refused.

    Before any weights are read, `say` is told where the model will run.
    """
    where, dtype = devices.find_device(device), resolve_precision([card], device, dtype)
    size = card.parameters * DTYPES[dtype].itemsize
    say(f"Loading {card.name} on {devices.describe(where)} in {dtype}: {decimal(size)}.")
    if device == "auto" and (reason := devices.unused_gpu()):
        say(f"No GPU is used. {reason}")
    if where.type == "cuda" and (reason := devices.triton_problem(where)):
        say(f"Running without Triton, which is slower: {reason}.")
    # A computer's own memory counts in full, as the system can move other programs aside.
    room = free_bytes(where) if where.type == "cuda" else psutil.virtual_memory().total
    if size > room and _quantiser(card.config) in (None, "mxfp4"):
        raise _too_large(card, where, dtype)
    options = {"dtype": DTYPES[dtype], "attn_implementation": _attention(card)}
    try:
        if random_weights:
            with torch.random.fork_rng([where] if where.type == "cuda" else []), where:
                torch.manual_seed(0)
                network = card.build(**options)
        else:
            network = _load_weights(card, where, options)
        pack_weights(network)
    except Exception as error:
        if not out_of_memory(error):
            raise
        raise _too_large(card, where, dtype) from error
    return network.eval().requires_grad_(False)


def _attention(card: ModelCard) -> str:
    """PyTorch's fused attention is faster, but it would leave out a soft cap or sinks."""
    capped = getattr(card.config, "attn_logit_softcapping", None)
    sinks = any("sink" in name for name, _ in card.skeleton.named_parameters())
    return "sdpa" if card.skeleton._supports_sdpa and not capped and not sinks else "eager"


def _quantiser(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return settings.get("quant_method", "bitsandbytes") if settings else None


def _too_large(card: ModelCard, where: torch.device, dtype: str) -> UserError:
    fix = "free some memory, or use a smaller model or a machine with more"
    if dtype == "float32":
        half = "bfloat16" if where.type == "cpu" or devices.has_bfloat16(where) else "float16"
        fix = f'set dtype to "{half}", which halves that, or {fix}'
    return UserError(
        f"{card.name} needs {decimal(card.parameters * DTYPES[dtype].itemsize)} for its weights in "
        f"{dtype}, more than {where} has free: {fix}."
    )


def _load_weights(card: ModelCard, where: torch.device, options: dict[str, Any]) -> Any:
    # An Apple GPU is filled afterwards, because transformers copies weights on several threads.
    options = options | {"device_map": "cpu" if where.type == "mps" else where}
    network = _read_weights(card.checkpoints[-1], options)
    if card.base:
        with torch.random.fork_rng([where] if where.type == "cuda" else []):
            network = adapters.merge(network, card.checkpoints[0], card.config.vocab_size)
    if getattr(network, "is_quantized", False):
        return network
    for weight in network.parameters():
        if weight.dtype == torch.bfloat16:  # transformers 5.17 expands MXFP4 to this in any case
            weight.data = weight.data.to(options["dtype"])
    return _text_model(card, network.eval()).to(where)


def _read_weights(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    name, config = checkpoint.name, read_config(checkpoint)
    if (quantiser := _quantiser(config)) == "mxfp4":  # expanded, so that the fast engine runs it
        options = options | {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    # Like the hub's bars for a download, those for reading weights show only on a terminal.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": None, "leave": False})
    )
    try:
        if quantiser and not any(known.startswith(quantiser) for known in AUTO_QUANTIZER_MAPPING):
            raise ValueError("transformers does not know it")  # and would read the weights as plain
        network, report = loader_for(name, config).from_pretrained(
            name,
            revision=checkpoint.revision,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except OSError as error:
        if "file named" in str(error) and "model.safetensors" in str(error):
            raise UserError(
                f"{name} has no safetensors weights. Those in a .bin file are not read, since "
                "they can run code: if you trust them, load the model with transformers and save "
                "it again with save_pretrained."
            ) from error
        raise not_loaded(name, error) from error
    except (ImportError, RuntimeError, ValueError) as error:
        if not quantiser or out_of_memory(error):
            raise
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{name} is quantised with {quantiser}, which cannot be loaded here ({cause}): "
            "install what that needs, or use the unquantised weights."
        ) from error
    finally:
        transformers.logging.set_tqdm_hook(hook)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise UserError(f"{name} lacks weights such as {missing[0]}: save or fetch it again.")
    return network


@torch.no_grad()
def _text_model(card: ModelCard, whole: Any) -> Any:
    """A multimodal model without its other towers, if what is left gives the same logits."""
    decoder = whole.get_decoder()
    if type(whole) is type(card.skeleton) or type(decoder) is not type(card.skeleton.base_model):
        return whole
    text = replace(card, config=decoder.config).skeleton
    text.config = decoder.config
    setattr(text, text.base_model_prefix, decoder)
    text.set_output_embeddings(whole.get_output_embeddings())
    tokens = torch.tensor([card.encode("A short text")], device=whole.device)
    return text if torch.allclose(text.eval()(tokens).logits, whole(tokens).logits) else whole
