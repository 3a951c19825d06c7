"""OpenAI's chat completions."""

from reasonscope.backend.model.pieces import TextStream
from reasonscope.backend.rows import Row, Token
from reasonscope.backend.server import models
from reasonscope.backend.server.choices import Choice, choice_rows, spelling
from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.server.protocol import ChatRequest, Json
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.thinking import ThoughtParser


def choices(service: Service, body: ChatRequest) -> list[Choice]:
    """Check a chat request, and return its `n` choices, ready to run."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "it needs logprobs to be true", "top_logprobs")
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    vectors = models.named_in(service, body.model) + service.vectors(body.steering)
    prompt = service.prompt(body, body.reasoning_effort)
    rows = choice_rows(service, body, prompt, vectors, body.top_logprobs)
    return [_Message(service, body, row) for row in rows]


class _Message(Choice):
    """A chat reply. Its answer goes in `content`, and its thought in `reasoning_content`.

    Stop strings act only on the answer.
    """

    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, body: ChatRequest, row: Row) -> None:
        super().__init__(service.pieces, row, body.stop)
        self._scores = body.logprobs
        self._parser = ThoughtParser(service.pieces, row.prompt)
        self._thinking, self._thought = TextStream(service.pieces), ""
        self._tokens: list[Token] = []

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def add(self, token: Token) -> None:
        self.written += 1
        self._tokens.append(token)
        part = self._parser.part_of(token.token)
        if part == "thought":
            self._thought += self._thinking.add(token.token)
        elif part == "answer":
            self.text += self.stream.add(token.token)

    def end(self, reason: str) -> None:
        super().end(reason)
        self._thought += self._thinking.end()

    def flush(self, streamed: bool) -> Json:
        message = {"content": self.text} | ({} if streamed else {"role": "assistant"})
        if self._thought:
            message["reasoning_content"] = self._thought
        logprobs = None
        if self._scores:
            numbered = enumerate(self._tokens, self.written - len(self._tokens))
            logprobs = {"content": [self._scored(token, n == 0) for n, token in numbered]}
        self.text, self._thought, self._tokens = "", "", []
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _scored(self, event: Token, first: bool) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self.pieces.raw(token, first)
            return {"token": spelling(raw), "logprob": logprob, "bytes": list(raw)}

        top = [entry(*pair) for pair in event.top]
        return entry(event.token, event.logprob) | {"top_logprobs": top}
