"""OpenAI's text completions, which also score a given text."""

from collections.abc import Iterable
from dataclasses import replace

from reasonscope.backend.model.pieces import TextStream
from reasonscope.backend.rows import Row, Span, Token, Tokens
from reasonscope.backend.server import models
from reasonscope.backend.server.choices import Choice, choice_rows, spelling
from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.server.protocol import MAX_ECHOED, CompletionRequest, Json
from reasonscope.backend.server.scores import Scored, Scores
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.steered_rows import ScaledVector
from reasonscope.errors import UserError


def choices(service: Service, body: CompletionRequest) -> list[Choice]:
    """Check a completion request, and return `n` choices for each prompt, ready to run."""
    vectors, echoed = _vectors(service, body), 0
    # The engine would hide the model's end token, which `logprobs` must list.
    stop = None if body.logprobs is None else frozenset[int]()
    found: list[Choice] = []
    for given in body.prompt:
        prompt, added = _tokens(service, given)
        echoed += body.echo * body.n * len(prompt)
        if echoed > MAX_ECHOED:
            raise ApiError(400, f"at most {MAX_ECHOED:,} tokens can be echoed at once", "prompt")
        rows = choice_rows(service, body, prompt, vectors, body.logprobs or 0, stop)
        found += [_Text(service, body, row, added) for row in rows]
    return found


def _vectors(service: Service, body: CompletionRequest) -> list[ScaledVector]:
    """The request's vectors. A text that is scored is steered at every position.

    Clients send a question and its answer as one prompt, and never say where the answer begins.
    Steering only generated positions, as most vectors do, would leave every score unchanged. An
    entry that names its own positions keeps them.
    """

    def placed(scaled: ScaledVector) -> ScaledVector:
        everywhere = ScaledVector(replace(scaled.vector, steer_from="prompt"), scaled.strength)
        return everywhere if body.scores_prompt else scaled

    vectors = [placed(scaled) for scaled in models.named_in(service, body.model)]
    for entry, scaled in zip(body.steering, service.vectors(body.steering), strict=True):
        names_positions = entry.model_fields_set & {"steer_from", "part"}
        vectors.append(scaled if names_positions else placed(scaled))
    return vectors


def _tokens(service: Service, given: str | list[int]) -> tuple[Tokens, int]:
    """A prompt's tokens, and how many of them were put in front of its text."""
    if not isinstance(given, str):
        service.check_ids(given, "prompt")
        return given, 0
    try:
        tokens = service.card.encode(given)
    except UserError as error:
        raise ApiError(400, str(error), "prompt") from error
    start = [] if tokens[:1] == service.start_of_text else service.start_of_text
    return start + tokens, len(start)


class _Text(Choice):
    """A text completion. `added` counts the tokens that were put before the client's prompt."""

    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, service: Service, body: CompletionRequest, row: Row, added: int) -> None:
        super().__init__(service.pieces, row, body.stop)
        self._ends, self._scores = service.card.stop_tokens, body.logprobs is not None
        self._tokens: list[Scored] = []
        self._tap = Scores(service.engine, body.logprobs or 0)
        if body.scores_prompt:
            self.row, self.taps = replace(row, read=Span(-len(row.prompt), -1)), [self._tap]
        if not body.max_tokens:
            self.row = Row(row.prompt, edits=row.edits, read=self.row.read)
        # An added start token is not echoed, as clients find positions by their own tokenising.
        self._echo = row.prompt[added:] if body.echo else ()
        self.slow_to_flush = body.echo
        # Offsets are counted in the whole text, which no stop string cuts.
        self._uncut, self._offset = TextStream(service.pieces), 0
        # The reply continues a text, so a space that opens it must stay.
        self.stream.count = len(row.prompt) - added
        self._uncut.count = 0 if body.echo else self.stream.count

    def add(self, token: Token) -> None:
        # The end token is listed too. Clients drop the last entry to get the prompt's own.
        self._tokens.append(Scored(token.token, token.logprob, token.top))
        if token.token in self._ends:
            self.end("stop")
        else:
            self.written += 1
            self.text += self.stream.add(token.token)

    def flush(self, streamed: bool) -> Json:
        text, logprobs = "".join(self.pieces.split(self._echo)) + self.text, None
        if self._scores:
            logprobs = self._columns([*self._echoed_scores(), *self._tokens])
        self.text, self._tokens, self._echo, self.slow_to_flush = "", [], (), False
        return {"text": text, "logprobs": logprobs}

    def _echoed_scores(self) -> list[Scored]:
        if not self._echo:
            return []
        return [Scored(self.row.prompt[0], None, ()), *self._tap.take()][-len(self._echo) :]

    def _columns(self, tokens: Iterable[Scored]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in tokens:
            first = self._uncut.count == 0
            name, likeliest = spelling(self.pieces.raw(token, first)), dict[str, float]()
            for other, value in top:
                likeliest.setdefault(spelling(self.pieces.raw(other, first)), value)
            if logprob is not None:
                likeliest[name] = logprob  # exactly, as clients compare it with the largest
            columns["tokens"].append(name)
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(likeliest or None)
            columns["text_offset"].append(self._offset)
            self._offset += len(self._uncut.add(token))
        return columns
