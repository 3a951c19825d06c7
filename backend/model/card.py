"""A model's card: its sizes, its tokenizer, and how messages become its prompt."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import torch
import transformers

from reasonscope.backend.model.anatomy import Heads, anatomy_of, count_layers
from reasonscope.backend.model.markers import Markers
from reasonscope.errors import UserError
from reasonscope.thoughts import HARMONY

# Some templates print today's date, which would change every prompt overnight.
_FIXED_DATE = """{%- macro strftime_now(format) -%}
{{ format.replace("%Y", "2025").replace("%m", "08").replace("%d", "05")
    .replace("%b", "Aug").replace("%B", "August") }}
{%- endmacro -%}"""

_REPLY = "A sample reply"
_SAMPLE = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY})

# A tokenizer needs some hundred bytes for each character, so long texts are counted in slices.
_SLICE = 2**15
_CUTS = 1.1  # the cuts between slices add far less than a tenth to a text's tokens

# Recurrent and ALiBi models have no last position, but the work on a text must have some bound.
_UNSTATED_CONTEXT = 2**17

Messages = Sequence[Mapping[str, str]]


class Checkpoint(NamedTuple):
    """Where weights are saved."""

    name: str  # a hub id or a folder
    revision: str | None  # the hub's commit; None for a folder


@dataclass(frozen=True, eq=False)
class ModelCard:
    """All that can be known of a model without its weights."""

    name: str
    revision: str | None  # the hub's commit; None for a folder
    config: Any  # of the text model
    tokenizer: Any
    stop_tokens: frozenset[int]
    base: Checkpoint | None = None  # if `name` is an adapter, the model that it is merged into
    builder: Callable[..., Any] | None = None  # for `build`, where `config` alone is not enough

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """All that the weights are read from: the model, or an adapter and then its base."""
        return [Checkpoint(self.name, self.revision), *([self.base] if self.base else [])]

    @cached_property
    def n_layers(self) -> int:
        return count_layers(self.config)

    @cached_property
    def n_heads(self) -> int:
        """0 for a model without attention."""
        return self._setting("num_attention_heads") or 0

    @cached_property
    def n_kv_heads(self) -> int:
        return self._setting("num_key_value_heads") or self.n_heads

    @cached_property
    def d_model(self) -> int:
        return self.config.hidden_size

    @cached_property
    def d_head(self) -> int:
        """The width of one head's output. Where blocks differ in that, see `heads`."""
        return self._setting("v_head_dim", "head_dim") or self.d_model // max(1, self.n_heads)

    @cached_property
    def heads(self) -> tuple[Heads | None, ...]:
        """The shape of each block's site "z", or None for a block without attention."""
        return anatomy_of(self.skeleton).heads

    @cached_property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        names: tuple[str, ...] = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        names += ("max_inference_chunksize",)  # hooks cannot follow xLSTM's longer passes
        return max(0, self._setting(*names) or 0) or _UNSTATED_CONTEXT

    def _setting(self, *names: str) -> Any:
        """The first of these that the config has. One that varies is read for the first block."""
        varies = getattr(self.config, "is_heterogeneous", False)
        config = self.config.per_layer_config[0] if varies else self.config
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    @property
    def cache_width(self) -> int:
        """How many numbers the KV cache holds for each token."""
        return 2 * self.n_layers * self.n_kv_heads * self.d_head

    @cached_property
    def parameters(self) -> int:
        return self.skeleton.num_parameters()

    @cached_property
    def skeleton(self) -> Any:
        """The model's modules, with no memory behind their weights."""
        with torch.device("meta"):
            return self.build()

    def build(self, **options: Any) -> Any:
        """A new model with random weights. `options` are those of transformers' `from_config`."""
        if self.builder:
            return self.builder(**options)
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self.config), **options)

    @property
    def is_base_model(self) -> bool:
        """Whether it has no chat template, and so continues its prompt as plain text."""
        return not self.tokenizer.chat_template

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
        """The text that the model is given for a conversation, up to the start of its reply.

        A base model is given the messages' texts alone, with a blank line between them.
        """
        return self._render(messages, add_generation_prompt=True, **template_args)

    def _render(self, messages: Messages, /, **options: Any) -> str:
        if self.is_base_model:
            return "\n\n".join(message["content"] for message in messages)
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
            tokens = self._tokenise(text)
        else:
            tokens = self._markers.encode(self.render(escaped, **template_args))
        if not self.is_base_model:
            return tokens
        # As in transformers' `generate`, an empty prompt is the token that begins a text.
        begins = self.tokenizer.bos_token_id
        return [*self._opening, *tokens] or ([] if begins is None else [begins])

    @cached_property
    def _opening(self) -> list[int]:
        """The special tokens that the tokenizer itself puts before a text."""
        tokens = self.tokenizer.encode("a")
        return tokens[: tokens.index(self._tokenise("a")[0])]

    def encode_reply(self, text: str) -> list[int]:
        """The tokens of a given reply. A base model's runs on from its prompt, after a space."""
        if not self.is_base_model or not text:
            return self.encode(text)
        # Some tokenizers add a space to the start of any text, so the reply is read after a word.
        spaced = text if text[0].isspace() else f" {text}"
        return self.encode(f"a{spaced}")[len(self._tokenise("a")) :]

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
        """The text of tokens. Special ones are kept, because they mark thoughts and channels."""
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
