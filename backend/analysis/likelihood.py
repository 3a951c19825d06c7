"""How probable given text is under a row's edits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine import Engine, turn
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL, Edit, Row, Span, Tokens

_KL_ROWS = 64  # The hidden states of this many rows are held at once.
_KL_TOKENS = 256  # So are the logits of about this many tokens.


class Question(NamedTuple):
    """Options that may follow a prompt and the start of a reply, and the edits of each arm."""

    prompt: Tokens
    reply: Tokens
    options: Sequence[Tokens]
    arms: Sequence[tuple[Edit, ...]]


class _Targets:
    """A tap that keeps the log-probabilities of chosen next tokens.

    Each of `targets` is [pos, choice], and serves as many consecutive rows as `repeats` says.
    """

    site = FINAL

    def __init__(self, engine: Engine, targets: Sequence[np.ndarray], repeats: list[int]) -> None:
        self._engine = engine
        lengths = np.array([len(each) for each in targets])
        starts, by_row = lengths.cumsum() - lengths, lengths.repeat(repeats)
        self._targets = np.zeros((lengths.sum(), max(t.shape[1] for t in targets)), np.int64)
        for start, each in zip(starts, targets, strict=True):
            self._targets[start : start + len(each), : each.shape[1]] = each
        self._starts = np.stack([starts.repeat(repeats), by_row.cumsum() - by_row])  # [2, row]
        self._sizes = lengths * repeats
        self._shapes = [(n, len(t)) for n, t in zip(repeats, targets, strict=True)]
        self._chunks: list[tuple[np.ndarray, Tensor]] = []

    def open(self, rows: Sequence[Row]) -> None:
        self._origins = self._starts - [row.read.start for row in rows]

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        source, place = self._origins[:, row.numpy()] + pos.numpy()
        targets = upload(self._targets[source], x.device)
        self._chunks.append((place, self._engine.logits(x).log_softmax(-1).gather(1, targets)))

    def clear(self, row: int) -> None:
        """A row that runs again writes over its earlier values."""

    def take(self) -> list[np.ndarray]:
        """For each of the targets, [row, pos, choice]. The last axis is padded to the widest."""
        found = np.empty((self._sizes.sum(), self._targets.shape[1]), np.float32)
        if self._chunks:
            places, values = zip(*self._chunks, strict=True)
            with turn(self._engine.device):
                found[np.concatenate(places)] = torch.cat(values).cpu().numpy()
        parts = zip(np.split(found, self._sizes.cumsum()[:-1]), self._shapes, strict=True)
        return [part.reshape(*shape, found.shape[1]) for part, shape in parts]


def _score(
    engine: Engine, groups: Sequence[Sequence[Row]], targets: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The log-probabilities of each group's targets, in each of its rows: [row, pos, choice]."""
    if not groups:
        return []
    tap = _Targets(engine, targets, [len(group) for group in groups])
    engine.run(list(chain(*groups)), [tap])
    return tap.take()


def _predicting(row: Row) -> Row:
    """The row, read at the positions that predict its reply."""
    return replace(row, sampling=None, read=Span(-1, len(row.reply) - 1))


def reply_logprobs(engine: Engine, rows: Sequence[Row]) -> list[Tensor]:
    """For each row, the log-probability of each token of its reply: [pos]."""
    targets = [np.array(row.reply).reshape(-1, 1) for row in rows]
    found = _score(engine, [[_predicting(row)] for row in rows], targets)
    return [torch.from_numpy(each.flatten()) for each in found]


def token_shifts(engine: Engine, rows: Sequence[Row]) -> list[list[float]]:
    """For each row and reply token, its log-probability with the edits minus that without them."""
    found = reply_logprobs(engine, [r for row in rows for r in (row, replace(row, edits=()))])
    return [(found[n] - found[n + 1]).tolist() for n in range(0, len(found), 2)]


def split_shared(texts: Sequence[Tokens]) -> tuple[list[int], list[Tokens]]:
    """The tokens that all texts begin with, and the rest of each, which is never left empty."""
    columns = list(zip(*texts, strict=False))[:-1]
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    return shared, [tokens[len(shared) :] for tokens in texts]


def option_logprobs(
    engine: Engine, rows: Sequence[Row], options: Sequence[Sequence[Tokens]]
) -> list[Tensor]:
    """For each row, the log-probability that each whole option follows its reply: [option]."""
    asked = [Question(r.prompt, r.reply, o, [r.edits]) for r, o in zip(rows, options, strict=True)]
    return [torch.from_numpy(each[0]) for each in arm_logprobs(engine, asked)]


def arm_logprobs(engine: Engine, questions: Sequence[Question]) -> list[np.ndarray]:
    """For each question, the log-probability of each whole option in each arm: [arm, option].

    An option's last token is never an input, so options of one token all share one forced row.
    The arms of one text are neighbours, so that they share the layers under their edits.
    """
    groups: list[list[Row]] = []
    targets: list[np.ndarray] = []
    found: list[list[int]] = []
    for prompt, reply, options, arms in questions:
        stems, read = [tuple(option[:-1]) for option in options], Span(len(reply) - 1)
        group_of_stem: dict[tuple[int, ...], int] = {}
        for stem in sorted(stems, key=len, reverse=True):
            if stem in group_of_stem:
                continue
            for length in range(len(stem) + 1):
                group_of_stem.setdefault(stem[:length], len(groups))
            forced, depths = (*reply, *stem), range(len(stem) + 1)
            groups.append([Row(prompt, forced, None, edits, read) for edits in arms])
            targets.append(np.array([[o[d] if d < len(o) else 0 for o in options] for d in depths]))
        found.append([group_of_stem[stem] for stem in stems])
    scores = _score(engine, groups, targets)
    return [
        np.stack([scores[at][:, : len(q.options[n]), n].sum(1) for n, at in enumerate(places)], 1)
        for q, places in zip(questions, found, strict=True)
    ]


def reply_kl(engine: Engine, rows: Sequence[Row]) -> list[Tensor]:
    """For each row and reply token, KL(without its edits || with them) of its prediction: [pos]."""
    divergences = [torch.empty(0)] * len(rows)
    for start in range(0, len(rows), _KL_ROWS):
        edited = [_predicting(row) for row in rows[start : start + _KL_ROWS]]
        texts = defaultdict(list)
        for index, row in enumerate(edited):
            if row.reply:
                texts[tuple(row.prompt), tuple(row.reply)].append(index)
        tap = Keep(FINAL)
        engine.run([*edited, *(replace(edited[own[0]], edits=()) for own in texts.values())], [tap])
        # A text's arms are unembedded together, since reading the weights is most of the work.
        for plain, own in enumerate(texts.values(), len(edited)):
            before = engine.logits(tap.take(plain, engine.device)).log_softmax(-1)
            weights = before.exp()
            finals = torch.stack([tap.take(index, engine.device) for index in own])
            found = [
                (weights * (before - after)).sum(-1)
                for some in finals.split(max(1, _KL_TOKENS // len(before)))
                for after in engine.logits(some).log_softmax(-1)
            ]
            for index, divergence in zip(own, torch.stack(found).cpu(), strict=True):
                divergences[start + index] = divergence
    return divergences
