"""What every route needs: a request's prompt, its sampling and its vectors."""

import inspect
import random
from collections.abc import Sequence

import anyio
import numpy as np
import torch

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.edits import site_width
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.rows import Sampling
from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.server.library import Library
from reasonscope.backend.server.protocol import (
    DEFAULT_TOKENS,
    Prompted,
    Sampled,
    Steering,
    TemplateArguments,
)
from reasonscope.backend.server.steered_rows import ScaledVector
from reasonscope.backend.server.thinking import for_template
from reasonscope.errors import UserError
from reasonscope.vectors import Vector


class Service:
    """The engine and the run, as the routes use them.

    The methods that read a request may tokenise or read the run, so call them off the event loop.
    """

    def __init__(self, engine: Engine, library: Library) -> None:
        self.engine, self.library, self.card = engine, library, engine.card
        self.pieces = Pieces(self.card)
        self._reserved = {*inspect.signature(self.card.tokenizer.apply_chat_template).parameters}
        self._reserved |= {"self", "messages", "conversations"}
        # Requests that wait for an SAE to load must not use up the thread pool.
        self.sae_limiter = anyio.CapacityLimiter(1)
        bos = [self.card.tokenizer.bos_token_id]
        self.start_of_text: list[int] = bos if self.card.tokenizer.encode("a")[:1] == bos else []

    @property
    def device(self) -> torch.device:
        return self.engine.device

    @property
    def dtype(self) -> str:
        """The name of the precision in which the model computes."""
        return str(self.engine.network.dtype).removeprefix("torch.")

    def template_arguments(self, given: TemplateArguments | None) -> TemplateArguments:
        """A request's arguments for the chat template, or if it gives none, the run's."""
        arguments = self.library.published().template_args if given is None else given
        for name in self._reserved & set(arguments):
            raise ApiError(400, f"{name} is not a variable of the template", "chat_template_kwargs")
        return arguments

    def prompt(self, body: Prompted, reasoning_effort: str | None = None) -> list[int]:
        """The tokens of a request's messages, through the model's chat template."""
        arguments = self.template_arguments(body.chat_template_kwargs)
        if reasoning_effort:
            if "reasoning_effort" not in str(self.card.tokenizer.chat_template):
                raise ApiError(400, "this model's template has no such setting", "reasoning_effort")
            arguments = arguments | {"reasoning_effort": reasoning_effort}
        messages = [for_template(self.card, message) for message in body.messages]
        try:
            return self.card.prompt(messages, **arguments)
        except UserError as error:
            raise ApiError(400, str(error), "messages") from error

    def prompt_before(self, body: Prompted, reply: Sequence[int]) -> list[int]:
        """As `prompt`, for a request whose `tokens` are a given reply, which must fit after it."""
        self.check_ids(reply, "tokens")
        prompt, context = self.prompt(body), self.card.context
        if len(prompt) + len(reply) > context:
            raise ApiError(400, f"with the prompt, they exceed the context of {context}", "tokens")
        return prompt

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        """Refuse token ids that the model lacks, naming the field `param`."""
        if max(tokens, default=0) >= (n_vocab := self.card.config.vocab_size):
            raise ApiError(400, f"ids run from 0 to {n_vocab - 1}", param)

    def sampling(self, body: Sampled, prompt: Sequence[int], choice: int = 0) -> Sampling:
        """How to sample one choice. `max_tokens` is lowered to the room that the prompt leaves."""
        longest, budget = self.engine.longest_row, body.thinking_budget or 0
        wanted = DEFAULT_TOKENS if body.max_tokens is None else body.max_tokens
        room, least = longest - len(prompt), min(wanted, 1)
        if room - budget < least:
            limit = "the context" if longest == self.card.context else "the backend's memory"
            given = "messages" if isinstance(body, Prompted) else "prompt"
            raise ApiError(
                400,
                f"{len(prompt):,} prompt tokens and {budget + least:,} new ones exceed the limit "
                f"of {longest:,} that {limit} sets",
                given if room < least else "thinking_budget",
            )
        source = random.Random(None if body.seed is None else f"{body.seed}/{choice}")
        most = min(wanted, room - budget)
        return Sampling(most, body.temperature, source.getrandbits(60), body.top_p)

    def named(self, name: str, strength: float, param: str, status: int = 400) -> ScaledVector:
        """The run's vector of this name. An unknown name is refused with `status`."""
        published = self.library.published()
        if name not in published.vectors:
            offer = published.problem or "GET /health lists those that are served"
            raise ApiError(status, f"there is no vector {name[:100]!r}. {offer}", param)
        return ScaledVector(published.vectors[name], strength, published.part)

    def vectors(self, entries: Sequence[Steering]) -> list[ScaledVector]:
        """The vectors of a request's `steering` entries, each checked against the model."""
        return [self._vector(entry, f"steering[{n}]") for n, entry in enumerate(entries)]

    def _vector(self, entry: Steering, param: str) -> ScaledVector:
        if entry.values is None or entry.layer is None:
            return self.named(entry.vector or "", entry.strength, f"{param}.vector")
        if entry.layer >= self.card.n_layers:
            raise ApiError(400, f"layers run from 0 to {self.card.n_layers - 1}", f"{param}.layer")
        width = site_width(self.card, (entry.site, entry.layer))
        if entry.head is not None:
            if entry.site != "z" or entry.head >= self.card.n_heads:
                message = f'heads run from 0 to {self.card.n_heads - 1}, at the site "z"'
                raise ApiError(400, message, f"{param}.head")
            width = site_width(self.card, (entry.site, entry.layer), entry.head)
        if len(entry.values) != width:
            message = f"this model needs {width} values, not {len(entry.values)}"
            raise ApiError(400, message, f"{param}.values")
        values = np.array(entry.values)
        if entry.mode != "add" and not values.any():
            raise ApiError(400, f"zeros give no direction to {entry.mode}", f"{param}.values")
        if entry.mode == "ablate":
            values /= np.abs(values).max()  # tiny values would vanish in float32
        how = entry.model_dump(include={"site", "head", "mode", "steer_from"})
        vector = Vector({entry.layer: values.astype(np.float32)}, param, **how)
        return ScaledVector(vector, entry.strength, entry.part)
