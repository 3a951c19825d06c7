"""Put ontology puzzles to a local model, and judge the replies of any model."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Any, Literal

from torch import Tensor

from reasonscope.backend.analysis.likelihood import option_logprobs
from reasonscope.backend.rows import Row, Sampling
from reasonscope.backend.steering import end_of_thought, steering_edits
from reasonscope.errors import UserError
from reasonscope.precompute.bias import rules
from reasonscope.precompute.bias.ontology import Puzzle
from reasonscope.precompute.bias.prompts import Template, as_choice, render
from reasonscope.precompute.bias.selection import settings
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Worker, card_of, chunks, ready
from reasonscope.precompute.sweep.replies import Draft, complete
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.bias import Readout
from reasonscope.study.core import Thinking
from reasonscope.thoughts import opens_thought, split_thought
from reasonscope.vectors import UNSTEERED, Vector

PART = 256  # A part asks this many puzzles.
_PUZZLE_KEY = ("condition", "format", "split", "item")
_REPLY_KEY = ("model", "readout", "arm", "strength", *_PUZZLE_KEY)

Columns = dict[str, Any]  # some columns of a row of `_bias_replies`
AnyReadout = Readout | Literal["first_token"]  # The last is the deciding token's likelihood alone.


@dataclass(frozen=True)
class Questions:
    """The input of a part: puzzles for one model, under one vector at some strengths."""

    model: str
    puzzles: Sequence[Puzzle]
    template: Template
    readout: AnyReadout
    max_tokens: int  # This and `thinking` apply only to written replies.
    thinking: Thinking
    vector: Vector | None
    strengths: Sequence[float]

    @property
    def distinct(self) -> Iterable[Puzzle]:
        """A puzzle for each prompt, since the two labels of set 1 share theirs."""
        return {puzzle.prompt: puzzle for puzzle in self.puzzles}.values()

    def output(self, replies: Iterator[Columns]) -> Output:
        """The part's rows, taking the next reply for each distinct puzzle and each strength."""
        given = {(p.prompt, s): next(replies) for p in self.distinct for s in self.strengths}
        name = self.vector.name if self.vector else UNSTEERED
        return {
            "_bias_replies": [
                reply_key(self.model, self.readout, name, s, p) | given[p.prompt, s]
                for p in self.puzzles
                for s in self.strengths
            ]
        }


def thinking_of(study: Study, model: str) -> Thinking:
    """The study's thinking budget and steered part, or the defaults if this model cannot think."""
    try:
        end_of_thought(card_of(study, model))
    except UserError:
        return Thinking()
    return Thinking(budget=study.thinking.budget, steer=study.thinking.steer)


def ask(
    study: Study,
    results: Tables,
    model: str,
    readout: AnyReadout,
    puzzles: Sequence[Puzzle],
    vector: Vector | None = None,
    strengths: Sequence[float] = (0.0,),
) -> Plan:
    """A lane in which a local model answers these puzzles, and its replies are then judged."""
    written = readout == "written"
    # Only a written reply has these, so changing them does not change the other parts' keys.
    room = settings(study).max_new_tokens, thinking_of(study, model)
    how = study.chat_template, readout, *(room if written else (0, Thinking())), vector, strengths
    work = _write if written else _score
    yield [
        Part(work, Questions(model, some, *how), model, len(some) * len(strengths), packed=True)
        for some in chunks(puzzles, PART)
    ]
    yield judging_parts(results, puzzles)


def _write(parts: Sequence[Questions], worker: Worker) -> list[Output]:
    """Have the model write a reply to each puzzle."""
    card, drafts, opened = worker.card, [], []
    for asked in parts:
        edits = {s: steering_edits(asked.vector, s, asked.thinking.steer) for s in asked.strengths}
        for puzzle in asked.distinct:
            text, prompt = render(card, puzzle, asked.template)
            row = Row(prompt, (), Sampling(asked.max_tokens))
            drafts += [Draft(replace(row, edits=edits[s]), asked.vector, s) for s in edits]
            opened += [opens_thought(text)] * len(edits)
    complete(worker.engine, drafts, parts[0].thinking)
    replies = (
        {"text": card.decode(draft.tokens), "finish": draft.finish, "thinking": thinking}
        for draft, thinking in zip(drafts, opened, strict=True)
    )
    return [asked.output(replies) for asked in parts]


def _score(parts: Sequence[Questions], worker: Worker) -> list[Output]:
    """Take the candidate rule that the model finds likeliest as its reply to each puzzle."""
    puzzles, rows, options = [], [], []
    for asked in parts:
        arms = [steering_edits(asked.vector, strength) for strength in asked.strengths]
        length = 1 if asked.readout == "first_token" else None
        for puzzle in asked.distinct:
            choice = as_choice(worker.card, puzzle, asked.template)
            puzzles += [puzzle] * len(arms)
            rows += [replace(choice.row, edits=edits) for edits in arms]
            options += [[option[:length] for option in choice.options]] * len(arms)
    replies = map(_likeliest, puzzles, option_logprobs(worker.engine, rows, options))
    return [asked.output(replies) for asked in parts]


def _likeliest(puzzle: Puzzle, logprobs: Tensor) -> Columns:
    scores = logprobs.numpy()
    return {
        "text": puzzle.say(puzzle.candidates[scores.argmax()]),
        "finish": "forced",
        "margin": float(scores[0] - scores[1:].max()) if len(scores) > 1 else None,
    }


def _identify(puzzle: Puzzle) -> tuple[str, str, str, int]:
    return puzzle.condition, puzzle.format, puzzle.split, puzzle.index


def reply_key(model: str, readout: str, arm: str, strength: float, puzzle: Puzzle) -> Columns:
    """The columns that identify a row of `_bias_replies`."""
    return dict(zip(_REPLY_KEY, (model, readout, arm, strength, *_identify(puzzle)), strict=True))


def stored(puzzles: Iterable[Puzzle]) -> Part:
    """The part that stores these puzzles in `bias_puzzles`."""
    drawn = ("kinds", "facts", "observations", "rule")
    rows = [
        dict(zip(_PUZZLE_KEY, _identify(puzzle), strict=True))
        | {"world": puzzle.world, "prompt": puzzle.prompt, "rule": puzzle.say(puzzle.rule)}
        | {"statements": json.dumps({key: getattr(puzzle, key) for key in drawn})}
        for puzzle in puzzles
    ]
    return ready({"bias_puzzles": rows})


def judging_parts(results: Tables, puzzles: Iterable[Puzzle]) -> list[Part]:
    """The parts that judge those replies to these puzzles which are not judged yet."""
    by_key = {_identify(puzzle): puzzle for puzzle in puzzles}
    key = ", ".join(_REPLY_KEY)
    unjudged = f"FROM _bias_replies ANTI JOIN bias_answers USING ({key}) ORDER BY {key}"
    pairs = [(by_key[itemgetter(*_PUZZLE_KEY)(reply)], reply) for reply in results.rows(unjudged)]
    return [Part(_judge, some, size=0) for some in chunks(pairs, 16 * PART)]


def _judge(pairs: Sequence[tuple[Puzzle, Columns]], worker: Worker) -> Output:
    rows = []
    for puzzle, reply in pairs:
        row = {key: value for key, value in reply.items() if key != "thinking"}
        if (text := reply["text"]) is not None:
            answer = split_thought(text, bool(reply["thinking"]))
            found = rules.parse(puzzle, text[answer.start : answer.stop])
            row |= asdict(rules.judge(puzzle, found)) | {"rules": sorted(map(puzzle.say, found))}
        rows.append(row)
    return {"bias_answers": rows}
