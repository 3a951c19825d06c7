"""The objectives "answer" and "preference": rank given replies, with the prompts read once."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.training.loss import Labels, stack
from reasonscope.backend.training.trainer import Batch, Gradient, Trainer
from reasonscope.precompute.training.examples import Ranked, shuffled
from reasonscope.precompute.training.job import Job

# A ranking alone would let a model go on saying "Yes" to everything, or stop giving either reply.
# This much of the right reply's own likelihood makes what the model writes follow the ranking.
LIKELIHOOD_WEIGHT = 0.1
# Merely making a model less sure lowers its loss, so dev takes the lowest loss at these scales.
DAMPINGS = [2 ** (-n / 4) for n in range(25)]


def answer_labels(examples: Sequence[Ranked]) -> Labels:
    """Each right option should beat each wrong one by more than their traits explain."""
    # A model may lean one way after the cue, and another when it answers at once.
    most = max(each.forms for each in examples)
    traits = np.concatenate([np.kron(np.eye(each.forms, most), each.traits) for each in examples])
    return Labels.of(_likelihood(examples), *_pairs(examples), traits)


def preference_labels(examples: Sequence[Ranked], baseline: Tensor, beta: float) -> Labels:
    """Each better reply should gain more on its unsteered score, `baseline`, than the worse one."""
    return Labels.of(_likelihood(examples), *_pairs(examples), scale=beta, baseline=baseline.cpu())


def _likelihood(examples: Sequence[Ranked]) -> list[float]:
    """The weight of each reply's own score, so that a long reply counts as much as a short one."""
    return [
        LIKELIHOOD_WEIGHT
        * each.weight
        * right
        / sum(each.right * each.forms)
        / (len(reply.tokens) - reply.given)
        for each in examples
        for reply, right in zip(each.example.replies, each.right * each.forms, strict=True)
    ]


def _pairs(examples: Sequence[Ranked]) -> tuple[list[tuple[int, int]], list[float]]:
    """Each right option with each wrong one of the same form. An example's weights add up to 1."""
    pairs, weights, first = list[tuple[int, int]](), list[float](), 0
    for each in examples:
        sides = [[n for n, x in enumerate(each.right) if x == right] for right in (True, False)]
        starts = range(first, first + len(each.example.replies), len(each.right))
        own = [(start + a, start + b) for start, a, b in product(starts, *sides)]
        pairs, first = pairs + own, starts.stop
        weights += [1 / len(own) for _ in own]
    return pairs, weights


class Ranking:
    """A job's batches with their labels. `others` are batches of neutral text to keep too."""

    def __init__(self, job: Job, trainer: Trainer, others: Sequence[Batch]) -> None:
        self._job, self._trainer = job, trainer
        self._train, self._dev = (
            [(some, trainer.batch([each.example for each in some])) for some in job.batches(own)]
            for own in (job.train, job.dev)
        )
        batches = [batch for _, batch in self._train + self._dev]
        trainer.keep([*others, *batches], len(job.placements))
        self._labels: dict[int | None, Labels] = {}

    def gradient(self, batch: int, step: int, weights: Tensor, vectors: Tensor) -> Gradient:
        """The mean loss on a batch and its gradient, for the job's `vectors` at these weights."""
        examples, laid_out = self._train[batch]
        if batch not in self._labels:
            baseline = self._baseline([laid_out], weights)
            rngs = (self._job.rng("labels", batch, n) for n in range(len(self._job.placements)))
            if self._job.shuffled:
                own = [self._labelled(shuffled(examples, rng), baseline) for rng in rngs]
            else:
                own = [self._labelled(examples, baseline)] * len(self._job.placements)
            self._labels[batch] = stack(own, weights.device)
        found = self._trainer.gradient(laid_out, self._labels[batch].select(vectors), weights)
        return Gradient(*(each / len(examples) for each in found))

    def check(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For each vector on dev: the mean ranking loss, and the share of pairs ranked rightly."""
        batches = [batch for _, batch in self._dev]
        if None not in self._labels:
            own = self._labelled(self._job.dev, self._baseline(batches, weights))
            self._labels[None] = stack([own], weights.device)
        labels = self._labels[None].select(weights.new_zeros(len(weights), dtype=torch.long))
        scores = torch.cat([self._trainer.scores(batch, weights) for batch in batches], 1)
        won, total = (labels.margins(scores).sign() + 1) / 2, labels.weights.sum(1).clamp_min(1)
        dampings = DAMPINGS if self._job.spec.objective == "answer" else [1.0]
        loss = torch.stack([labels.ranking_loss(scores * each) for each in dampings]).amin(0)
        return loss / total, (labels.weights * won).sum(1) / total

    def _baseline(self, batches: Sequence[Batch], like: Tensor) -> Tensor | None:
        if self._job.spec.objective == "answer":
            return None
        zeros = torch.zeros_like(like[:1])
        return torch.cat([self._trainer.scores(batch, zeros)[0] for batch in batches])

    def _labelled(self, examples: Sequence[Ranked], baseline: Tensor | None) -> Labels:
        if baseline is None:
            return answer_labels(examples)
        return preference_labels(examples, baseline, self._job.spec.beta)
