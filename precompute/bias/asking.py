"""Put ontology puzzles to a model, local or hosted, and judge what comes back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Any, Literal

from pydantic import BaseModel, Field
from torch import Tensor

from reasonscope.backend.analysis.likelihood import option_logprobs
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row, Sampling, Span
from reasonscope.backend.steering import end_of_thought, steering_edits
from reasonscope.clients.chat import Chat
from reasonscope.errors import UserError
from reasonscope.precompute.bias import rules
from reasonscope.precompute.bias.ontology import Puzzle
from reasonscope.precompute.runtime.stage import (
    Output,
    Part,
    Plan,
    Unfinished,
    Worker,
    card_of,
    chunks,
    ready,
)
from reasonscope.precompute.sweep.replies import Draft, complete
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.bias import Hosted, Readout
from reasonscope.study.core import Thinking
from reasonscope.thoughts import HARMONY, THINK, opens_thought, split_thought
from reasonscope.vectors import UNSTEERED, Vector

PART = 256  # puzzles
_PUZZLE_KEY = ("condition", "format", "split", "item")
_REPLY_KEY = ("model", "readout", "arm", "strength", *_PUZZLE_KEY)

Template = dict[str, Any]
Reply = dict[str, Any]  # columns of `_bias_replies`
Asking = Readout | Literal["first_token"]  # the likelihood of the deciding token alone


@dataclass(frozen=True)
class Posed:
    """A puzzle as tokens. The cue is the start that all candidate rules share, such as "Every"."""

    prompt: list[int]
    cue: list[int]
    options: list[list[int]]  # the rest of each candidate, the top kind's first

    @property
    def deciding(self) -> Row:
        """Read at the position whose next token names the kind."""
        return Row(self.prompt, self.cue, read=Span(len(self.cue) - 1))

    def margin(self, logits: Tensor) -> Tensor:
        """[..., vocab] at the deciding position, to the parent's lead over the best child."""
        firsts = logits[..., [option[0] for option in self.options]].float()
        return firsts[..., 0] - firsts[..., 1:].amax(-1)


def shared_length(texts: Sequence[Sequence[int]]) -> int:
    """Of their common start, which leaves each at least one token."""
    columns = list(zip(*texts, strict=False))
    return next((n for n, column in enumerate(columns) if len(set(column)) > 1), len(columns) - 1)


def render(card: ModelCard, puzzle: Puzzle, template: Template) -> str:
    return card.render([{"role": "user", "content": puzzle.prompt}], **template)


def pose(card: ModelCard, puzzle: Puzzle, template: Template) -> Posed:
    """A model that would think first is taken straight to its answer."""
    prompt = render(card, puzzle, template | {"enable_thinking": False})  # Qwen3's switch
    if opens_thought(prompt):
        prompt += THINK.closing
    elif len(card.encode(HARMONY.opens)) == 1:
        prompt += HARMONY.closing[HARMONY.closing.index(HARMONY.opens) :]
    whole = [card.encode(puzzle.say(rule).removesuffix(".")) for rule in puzzle.candidates]
    cue = whole[0][: shared_length(whole)]
    return Posed(card.encode(prompt), cue, [tokens[len(cue) :] for tokens in whole])


@dataclass(frozen=True)
class Questions:
    model: str
    puzzles: Sequence[Puzzle]
    template: Template
    readout: Asking
    max_tokens: int  # 0 unless written
    thinking: Thinking  # likewise the default
    vector: Vector | None
    strengths: Sequence[float]

    @property
    def distinct(self) -> Iterable[Puzzle]:
        """Set 1's two labels share one prompt."""
        return {puzzle.prompt: puzzle for puzzle in self.puzzles}.values()

    def output(self, replies: Iterator[Reply]) -> Output:
        """Takes the next reply for each distinct puzzle and each strength."""
        given = {(p.prompt, s): next(replies) for p in self.distinct for s in self.strengths}
        name = self.vector.name if self.vector else UNSTEERED
        return {
            "_bias_replies": [
                _key(self.model, self.readout, name, s, p) | given[p.prompt, s]
                for p in self.puzzles
                for s in self.strengths
            ]
        }


def thinking_of(study: Study, model: str) -> Thinking:
    """The study's budget and steered part. Another of its models may have no thoughts."""
    try:
        end_of_thought(card_of(study, model))
    except UserError:
        return Thinking()
    return Thinking(budget=study.thinking.budget, steer=study.thinking.steer)


def local_parts(
    study: Study,
    model: str,
    readout: Asking,
    puzzles: Sequence[Puzzle],
    vector: Vector | None = None,
    strengths: Sequence[float] = (0.0,),
) -> list[Part]:
    assert study.bias
    written = readout == "written"
    room = (study.bias.max_new_tokens, thinking_of(study, model)) if written else (0, Thinking())
    return [
        Part(
            _write if written else _weigh,
            Questions(model, some, study.chat_template, readout, *room, vector, strengths),
            model,
            len(some) * len(strengths),
            packed=True,
        )
        for some in chunks(puzzles, PART)
    ]


def _write(parts: Sequence[Questions], worker: Worker) -> list[Output]:
    card, drafts, opened = worker.card, [], []
    for asked in parts:
        edits = {s: steering_edits(asked.vector, s, asked.thinking.steer) for s in asked.strengths}
        for puzzle in asked.distinct:
            text = render(card, puzzle, asked.template)
            row = Row(card.encode(text), (), Sampling(asked.max_tokens))
            drafts += [Draft(replace(row, edits=edits[s]), asked.vector, s) for s in edits]
            opened += [opens_thought(text)] * len(edits)
    complete(worker.engine, drafts, parts[0].thinking)
    replies = (
        {"text": card.decode(draft.tokens), "finish": draft.finish, "thinking": thinking}
        for draft, thinking in zip(drafts, opened, strict=True)
    )
    return [asked.output(replies) for asked in parts]


def _weigh(parts: Sequence[Questions], worker: Worker) -> list[Output]:
    puzzles, rows, options = [], [], []
    for asked in parts:
        arms = [steering_edits(asked.vector, strength) for strength in asked.strengths]
        length = 1 if asked.readout == "first_token" else None
        for puzzle in asked.distinct:
            posed = pose(worker.card, puzzle, asked.template)
            puzzles += [puzzle] * len(arms)
            rows += [Row(posed.prompt, posed.cue, edits=edits) for edits in arms]
            options += [[option[:length] for option in posed.options]] * len(arms)
    replies = map(_likeliest, puzzles, option_logprobs(worker.engine, rows, options))
    return [asked.output(replies) for asked in parts]


def _likeliest(puzzle: Puzzle, logprobs: Tensor) -> Reply:
    scores = logprobs.numpy()
    return {
        "text": puzzle.say(puzzle.candidates[scores.argmax()]),
        "finish": "forced",
        "margin": float(scores[0] - scores[1:].max()) if len(scores) > 1 else None,
    }


class Tried(BaseModel):
    """A hosted model, and why its trial call failed if it did."""

    hosted: Hosted
    # Left out of a part's key, so that parts which were finished before the failure still count.
    failure: str | None = Field(exclude=True)


def hosted_parts(model: Tried, puzzles: Sequence[Puzzle]) -> list[Part]:
    return [Part(_call, (model, some), size=len(some)) for some in chunks(puzzles, PART)]


def hosted_questions(puzzles: Iterable[Puzzle]) -> list[tuple[str, str]]:
    """Set 1 is asked once under each label, since a hosted model may answer a prompt two ways."""
    return [(f"{puzzle.condition} {puzzle.index}", puzzle.prompt) for puzzle in puzzles]


def _call(inputs: tuple[Tried, Sequence[Puzzle]], worker: Worker) -> Output:
    (model, puzzles), hosted = inputs, inputs[0].hosted
    chat = worker.keep(hosted.model_dump_json(), lambda: Chat(hosted, model.failure))
    replies = chat.ask(hosted_questions(puzzles))
    rows = [
        _key(hosted.label, "written", UNSTEERED, 0.0, puzzle) | asdict(reply)
        for puzzle, reply in zip(puzzles, replies, strict=True)
    ]
    answered = all(reply.text is not None for reply in replies)
    return {"_bias_replies": rows} if answered else Unfinished(_bias_replies=rows)


def _identify(puzzle: Puzzle) -> tuple[str, str, str, int]:
    return puzzle.condition, puzzle.format, puzzle.split, puzzle.index


def _key(model: str, readout: str, arm: str, strength: float, puzzle: Puzzle) -> Reply:
    return dict(zip(_REPLY_KEY, (model, readout, arm, strength, *_identify(puzzle)), strict=True))


def stored(puzzles: Iterable[Puzzle]) -> Part:
    drawn = ("kinds", "facts", "observations", "rule")
    rows = [
        dict(zip(_PUZZLE_KEY, _identify(puzzle), strict=True))
        | {"world": puzzle.world, "prompt": puzzle.prompt, "rule": puzzle.say(puzzle.rule)}
        | {"statements": json.dumps({key: getattr(puzzle, key) for key in drawn})}
        for puzzle in puzzles
    ]
    return ready({"bias_puzzles": rows})


def ask(results: Tables, parts: Sequence[Part], puzzles: Sequence[Puzzle]) -> Plan:
    """A lane: the parts that reply to these puzzles, then those that judge the replies."""
    yield parts
    yield _judging_parts(results, puzzles)


def _judging_parts(results: Tables, puzzles: Iterable[Puzzle]) -> list[Part]:
    """For the replies to these puzzles that are not judged yet."""
    by_key = {_identify(puzzle): puzzle for puzzle in puzzles}
    key = ", ".join(_REPLY_KEY)
    replies = results.rows(
        f"FROM _bias_replies ANTI JOIN bias_answers USING ({key}) ORDER BY {key}"
    )
    pairs = [(by_key[itemgetter(*_PUZZLE_KEY)(reply)], reply) for reply in replies]
    return [Part(_judge, some, size=0) for some in chunks(pairs, 16 * PART)]


def _judge(pairs: Sequence[tuple[Puzzle, Reply]], worker: Worker) -> Output:
    rows = []
    for puzzle, reply in pairs:
        row = {key: value for key, value in reply.items() if key != "thinking"}
        if (text := reply["text"]) is not None:
            answer = split_thought(text, bool(reply["thinking"]))
            found = rules.parse(puzzle, text[answer.start : answer.stop])
            row |= asdict(rules.judge(puzzle, found)) | {"rules": sorted(map(puzzle.say, found))}
        rows.append(row)
    return {"bias_answers": rows}
