"""How probable given text is under a row's edits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import FINAL, Row, Span, Tokens

_KL_ROWS = 64  # The hidden states of this many rows are held at once.


class _Targets(Keep):
    """Log-probabilities of chosen next tokens. A row's targets are [pos, choice]."""

    def __init__(self, engine: Engine, targets: Sequence[np.ndarray]) -> None:
        super().__init__(FINAL)
        self._engine, self._each = engine, targets

    def open(self, rows: Sequence[Row]) -> None:
        super().open(rows)
        starts = np.cumsum([0] + [len(each) for each in self._each])
        padded = np.zeros((starts[-1], max(each.shape[1] for each in self._each)), np.int64)
        for start, each in zip(starts, self._each, strict=False):
            padded[start : start + len(each), : each.shape[1]] = each
        self._targets = torch.from_numpy(padded)
        self._origins = torch.from_numpy(starts[:-1] - [row.read.start for row in rows])

    def values(self, x: Tensor, row: Tensor, pos: Tensor) -> Tensor:
        targets = upload(self._targets[self._origins[row] + pos], x.device)
        return self._engine.logits(x).log_softmax(-1).gather(1, targets)


def _score(engine: Engine, rows: Sequence[Row], targets: Sequence[np.ndarray]) -> list[Tensor]:
    if not rows:
        return []
    tap = _Targets(engine, targets)
    engine.run(rows, [tap])
    return [tap.take(index) for index in range(len(rows))]


def _predicting(row: Row) -> Row:
    """The row, read at the positions that predict its reply."""
    return replace(row, sampling=None, read=Span(-1, len(row.reply) - 1))


def reply_logprobs(engine: Engine, rows: Sequence[Row]) -> list[Tensor]:
    """For each row, the log-probability of each token of its reply: [pos]."""
    targets = [np.array(row.reply).reshape(-1, 1) for row in rows]
    return [each.flatten() for each in _score(engine, [_predicting(r) for r in rows], targets)]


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
    """For each row, the log-probability that each whole option follows its reply: [option].

    An option's last token is never an input, so options of one token all share one forced row.
    """
    forced: list[Row] = []
    targets: list[np.ndarray] = []
    found: list[list[int]] = []
    for row, choices in zip(rows, options, strict=True):
        stems = [tuple(choice[:-1]) for choice in choices]
        rows_of_stem: dict[tuple[int, ...], int] = {}
        for stem in sorted(stems, key=len, reverse=True):
            if stem in rows_of_stem:
                continue
            for length in range(len(stem) + 1):
                rows_of_stem.setdefault(stem[:length], len(forced))
            read = Span(len(row.reply) - 1)
            forced.append(replace(row, reply=(*row.reply, *stem), sampling=None, read=read))
            depths = range(len(stem) + 1)
            targets.append(np.array([[c[d] if d < len(c) else 0 for c in choices] for d in depths]))
        found.append([rows_of_stem[stem] for stem in stems])
    # NumPy indexes arrays this small more quickly than torch does.
    scores = [each.numpy() for each in _score(engine, forced, targets)]
    return [
        torch.tensor([scores[at][: len(choices[n]), n].sum() for n, at in enumerate(places)])
        for choices, places in zip(options, found, strict=True)
    ]


def reply_kl(engine: Engine, rows: Sequence[Row]) -> list[Tensor]:
    """For each row and reply token, KL(without its edits || with them) of its prediction: [pos]."""
    divergences = []
    for start in range(0, len(rows), _KL_ROWS):
        edited = [_predicting(row) for row in rows[start : start + _KL_ROWS]]
        texts = [(tuple(row.prompt), tuple(row.reply)) for row in edited]
        plain = {text: replace(row, edits=()) for text, row in zip(texts, edited, strict=True)}
        place = {text: len(edited) + n for n, text in enumerate(plain)}
        tap = Keep(FINAL)
        engine.run([*edited, *plain.values()], [tap])
        for index, text in enumerate(texts):
            finals = [tap.take(n, engine.device) for n in (place[text], index)]
            if not text[1]:
                divergences.append(torch.empty(0))
                continue
            before, after = (engine.logits(final).log_softmax(-1) for final in finals)
            divergences.append((before.exp() * (before - after)).sum(-1).cpu())
    return divergences
