"""Finding a model: its card (config and tokenizer) at once, its weights only when needed."""

import contextlib
import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import psutil
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from rich.filesize import decimal

from reasonscope.backend.model import devices
from reasonscope.backend.model.markers import Markers
from reasonscope.errors import UserError
from reasonscope.thoughts import HARMONY

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3_text", "gpt_oss")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# Some templates print today's date, which would change every prompt overnight.
_FIXED_DATE = """{%- macro strftime_now(format) -%}
{{ format.replace("%Y", "2025").replace("%m", "08").replace("%d", "05")
    .replace("%b", "Aug").replace("%B", "August") }}
{%- endmacro -%}"""

_REPLY = "A sample reply"
_SAMPLE = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY})

_SLICE = 2**15  # characters; a tokenizer needs some hundred bytes of memory for each
_CUTS = 1.1  # cutting a text into such slices adds far less than a tenth to its tokens

Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True, eq=False)
class ModelCard:
    """All that can be known of a model without its weights."""

    name: str
    revision: str | None  # the hub's commit; None for a folder
    config: Any  # of the text model
    tokenizer: Any
    stop_tokens: frozenset[int]

    @cached_property
    def n_layers(self) -> int:
        return self.config.num_hidden_layers

    @cached_property
    def n_heads(self) -> int:
        return self.config.num_attention_heads

    @cached_property
    def n_kv_heads(self) -> int:
        return self.config.num_key_value_heads

    @cached_property
    def d_model(self) -> int:
        return self.config.hidden_size

    @cached_property
    def d_head(self) -> int:
        return getattr(self.config, "head_dim", None) or self.d_model // self.n_heads

    @cached_property
    def context(self) -> int:
        return self.config.max_position_embeddings

    @property
    def cache_width(self) -> int:
        """How many numbers the cache holds for each token."""
        return 2 * self.n_layers * self.n_kv_heads * self.d_head

    @cached_property
    def parameters(self) -> int:
        return _skeleton(self.config).num_parameters()

    @property
    def closing_tokens(self) -> set[int]:
        """The marker by which the template closes a reply, which some configs leave out."""
        after = self._sample.partition(_REPLY)[2].lstrip()
        # In harmony, that token also ends the thought that comes before the answer.
        closing = self._markers.ids.keys() - {HARMONY.ends}
        return {self._markers.ids[x] for x in closing if after.startswith(x)}

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.tokenizer, self._sample)

    @cached_property
    def _sample(self) -> str:
        """A finished exchange as the template writes it, if there is a template that can."""
        with contextlib.suppress(UserError, TypeError, ValueError):
            return self._render(_SAMPLE, add_generation_prompt=False)
        return ""

    def render(self, messages: Messages, **template_args: Any) -> str:
        """The text that the model is given for a conversation, up to the start of its reply."""
        return self._render(messages, add_generation_prompt=True, **template_args)

    def _render(self, messages: Messages, /, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template: use its instruction-tuned version.")
        template = self.tokenizer.get_chat_template()
        try:
            return self.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                chat_template=_FIXED_DATE + template if "strftime_now" in template else template,
                tokenize=False,
                **options,
            )
        except jinja2.TemplateError as error:
            raise UserError(
                f"{self.name}'s chat template refuses these messages ({error}): change their roles."
            ) from error

    def prompt(self, messages: Messages, **template_args: Any) -> list[int]:
        """The tokens of `render`. Only the template writes markers: in a message they are text."""
        text = self.render(messages, **template_args)
        self._refuse_endless(text)
        escaped = [self._markers.escape(message) for message in messages]
        if escaped == list(messages):
            return self._tokenise(text)
        return self._markers.encode(self.render(escaped, **template_args))

    def encode(self, text: str) -> list[int]:
        """A text's tokens, markers included. Text far beyond the context is refused."""
        self._refuse_endless(text)
        return self._tokenise(text)

    def _tokenise(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _refuse_endless(self, text: str) -> None:
        """Count a long text slice by slice, so that the work is bounded by the context."""
        count = 0
        for start in range(0, len(text), _SLICE) if len(text) > _SLICE else ():
            count += len(self._tokenise(text[start : start + _SLICE]))
            if count > _CUTS * self.context:
                raise UserError(
                    f"A text of {len(text):,} characters does not fit {self.name}'s context of "
                    f"{self.context:,} tokens: shorten it."
                )

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are kept, because they mark thoughts and channels."""
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def read_card(name: str | Path, revision: str | None = None) -> ModelCard:
    """Read a hub id or a folder. Models that the engine cannot run exactly are refused here."""
    name = str(name)
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    if (Path(name) / "adapter_config.json").exists():
        raise UserError(f"{name} is an adapter: merge it into its base model and save the result.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        _refuse_inexact(name, config)
        if not Path(name).is_dir():  # the hub's cache names a snapshot's folder by its commit
            saved = transformers.utils.cached_file(name, "config.json", revision=revision)
            source["revision"] = revision = Path(saved).parent.name
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        raise _not_loaded(name, error) from error
    try:
        ends = transformers.GenerationConfig.from_pretrained(name, revision=revision).eos_token_id
    except OSError:  # the file is optional
        ends = config.get_text_config().eos_token_id
    stops = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    card = ModelCard(name, revision, config.get_text_config(), tokenizer, frozenset(stops))
    return replace(card, stop_tokens=card.stop_tokens | card.closing_tokens)


def resolve_precision(device: str = "auto", dtype: str = "auto") -> str:
    """The name of the dtype that `load_network` uses on this machine for these settings."""
    if dtype != "auto":
        return dtype
    return "bfloat16" if devices.has_bfloat16(devices.find_device(device)) else "float32"


def load_network(
    card: ModelCard, device: str = "auto", dtype: str = "auto", random_weights: bool = False
) -> Any:
    """The plain transformers model. It first prints where it will run, and checks that it fits."""
    where, dtype = devices.find_device(device), resolve_precision(device, dtype)
    size = card.parameters * DTYPES[dtype].itemsize
    lines = [f"Loading {card.name} on {devices.describe(where)} in {dtype}: {decimal(size)}."]
    if device == "auto" and (reason := devices.unused_gpu()):
        lines.append(f"No GPU is used. {reason}")
    if where.type == "cuda" and (reason := devices.triton_problem(where)):
        lines.append(f"Running without Triton, which is slower: {reason}.")
    print(*lines, sep="\n", flush=True)
    # A computer's own memory counts in full, as the system can move other programs aside.
    if size > (free_bytes(where) if where.type == "cuda" else psutil.virtual_memory().total):
        raise _too_large(card, where, dtype)
    # Only eager attention applies a soft cap or sinks.
    eager = card.config.model_type in ("gemma2", "gpt_oss")
    options = {"dtype": DTYPES[dtype], "attn_implementation": "eager" if eager else "sdpa"}
    try:
        if random_weights:
            with torch.random.fork_rng([where] if where.type == "cuda" else []), where:
                torch.manual_seed(0)
                network = transformers.AutoModelForCausalLM.from_config(card.config, **options)
        else:
            network = _load_weights(card, where, options)
    except torch.OutOfMemoryError as error:
        raise _too_large(card, where, dtype) from error
    return network.eval().requires_grad_(False)


def _too_large(card: ModelCard, where: torch.device, dtype: str) -> UserError:
    fix = "free some memory, or use a smaller model or a machine with more"
    if dtype == "float32":
        half = "bfloat16" if where.type == "cpu" or devices.has_bfloat16(where) else "float16"
        fix = f'set dtype to "{half}", which halves that, or {fix}'
    return UserError(
        f"{card.name} needs {decimal(card.parameters * DTYPES[dtype].itemsize)} for its weights in "
        f"{dtype}, more than {where} has free: {fix}."
    )


def sharing_weights(module: Any) -> Any:
    """A copy whose modules can be changed, over the same weights."""
    weights = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(weight): weight for weight in weights})


def weight_bytes(module: Any) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def free_bytes(device: torch.device) -> float:
    """What may be taken now. Half of a computer's own memory is left to others."""
    if device.type != "cuda":
        return 0.5 * psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return 0.95 * torch.cuda.mem_get_info(device)[0]


def spare_bytes(network: Any, memory_gb: float | None) -> float:
    """What may be taken beside the weights."""
    free = free_bytes(network.device)
    weights = weight_bytes(network)
    if memory_gb is not None and memory_gb * 1e9 <= weights:
        raise UserError(
            f"The weights alone take {weights / 1e9:.1f} GB: raise memory_gb above that."
        )
    return free if memory_gb is None else min(free, memory_gb * 1e9 - weights)


def logit_cap(config: Any) -> float | None:
    return getattr(config, "final_logit_softcapping", None)


def _load_weights(card: ModelCard, where: torch.device, options: dict[str, Any]) -> Any:
    if getattr(card.config, "quantization_config", None):
        options = {**options, "quantization_config": transformers.Mxfp4Config(dequantize=True)}
    # Like the hub's bars for a download, those for reading weights show only on a terminal.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": None, "leave": False})
    )
    try:
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            card.name,
            revision=card.revision,
            device_map="cpu" if where.type == "mps" else where,  # it copies on several threads
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except OSError as error:
        raise _not_loaded(card.name, error) from error
    finally:
        transformers.logging.set_tqdm_hook(hook)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise UserError(f"{card.name} lacks weights such as {missing[0]}: save or fetch it again.")
    if network.config.model_type == "gemma3":  # keep the text model, drop the vision tower
        whole, network = network, _skeleton(network.config.text_config)
        network.model, network.lm_head = whole.model.language_model, whole.lm_head
    for weight in network.parameters():
        if weight.dtype == torch.bfloat16:  # transformers 5.17 expands MXFP4 to this in any case
            weight.data = weight.data.to(options["dtype"])
    return network.to(where)


def _skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def _refuse_inexact(name: str, config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise UserError(
            f"{name} is a {config.model_type} model, which the engine cannot run exactly: "
            f"choose one of these families: {', '.join(FAMILIES)}."
        )
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "mxfp4")
    if method != "mxfp4":
        raise UserError(f"{name} is quantised ({method}): use its unquantised weights.")
    # These rescale positions by the longest row in the batch, so rows would affect each other.
    rope = config.get_text_config().rope_parameters.get("rope_type")
    if rope in ("dynamic", "longrope"):
        raise UserError(f"{name} uses {rope} position scaling: use a copy with a fixed scaling.")


def _not_loaded(name: str, error: Exception) -> UserError:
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
