"""All that one training depends on besides the model, as plain data that can key its parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from reasonscope.backend.rows import Tokens
from reasonscope.precompute.runtime.stage import number
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.tasks.task import Item
from reasonscope.precompute.training.examples import Steered
from reasonscope.study.core import Thinking
from reasonscope.study.trained import Trained
from reasonscope.vectors import Vector

T = TypeVar("T")

# Dev is checked after each epoch, and up to four times within one that has many steps.
_STEPS_A_CHECK, _MOST_CHECKS = 16, 4


class Prompted(NamedTuple):
    """An item whose replies are sampled."""

    item: Item
    prompt: Tokens


@dataclass(frozen=True)
class Scoring:
    """How sampled replies are written and rewarded."""

    grader: Grader
    sign: int  # -1 for a behaviour that is to become rarer
    max_tokens: int
    thinking: Thinking
    in_thought: bool  # the prompt opens a thought


@dataclass(frozen=True)
class Job:
    """Some vectors that are fitted together. `train` and `dev` hold Ranked, or for reward Prompted.

    With `shuffled`, each vector has its own random labels, and takes that many steps without dev.
    """

    name: str
    spec: Trained
    placements: list[list[int]]  # each vector's layers
    train: Sequence[Any]
    dev: Sequence[Any]
    steered: Steered
    template: dict[str, Any]
    seed: int
    longest: int  # the most tokens of a prompt and its reply
    scoring: Scoring | None = None
    seen: str | None = None  # as the vector records it
    shuffled: int = 0

    @property
    def layers(self) -> list[int]:
        """The layers of the weights: those at which any of the vectors acts."""
        return sorted({layer for own in self.placements for layer in own})

    @property
    def steps_an_epoch(self) -> int:
        """The number of batches."""
        return math.ceil(len(self.train) / self.spec.batch)

    @property
    def checks(self) -> list[int]:
        """The steps after which dev is checked and the state is saved."""
        steps = self.steps_an_epoch
        count = min(max(1, steps // _STEPS_A_CHECK), _MOST_CHECKS)
        planned = [steps * (n + 1) // count for n in range(count * self.spec.epochs)]
        return (
            [*(n for n in planned if n < self.shuffled), self.shuffled]
            if self.shuffled
            else planned
        )

    def batches(self, examples: Sequence[T]) -> list[Sequence[T]]:
        """The examples in order, in batches of nearly one size. Every epoch has the same."""
        count = math.ceil(len(examples) / self.spec.batch)
        ends = [len(examples) * n // max(1, count) for n in range(count + 1)]
        return [examples[ends[n] : ends[n + 1]] for n in range(count)]

    def batch_at(self, step: int) -> int:
        """The batch of a step, which counts from 1."""
        epoch, place = divmod(step - 1, self.steps_an_epoch)
        return int(self.rng("order", epoch).permutation(self.steps_an_epoch)[place])

    def rng(self, *purpose: Any) -> np.random.Generator:
        """A generator that depends only on the seed and on these values."""
        return np.random.default_rng(number(self.seed, *purpose))

    def vector(self, weights: Tensor, layers: Sequence[int], **about: Any) -> Vector:
        """The vector that adds some `layers` of weights, [layer, d_model]."""
        by_layer = {n: weights[self.layers.index(n)].numpy() for n in layers}
        about = {"name": self.name, "kind": "trained", "method": self.spec.objective} | about
        return Vector(by_layer, steer_from=self.steered.steer_from, **about)
