"""Answer letters, and how their effect is taken out of a contrast's activations.

Equal counts of each letter would not be enough. They cancel in a mean, but the letter would still
be what varies most between the sides of a pair, and so the first principal component.
"""

import re
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
from numpy.typing import NDArray

from reasonscope.precompute.contrasts.examples import Examples
from reasonscope.precompute.methods import Pairs
from reasonscope.vectors import Floats, Vector
from reasonscope.vectors.cosines import cosine

_PIECE = re.compile(r"\w+|\W")


def _letters(first: str, second: str) -> tuple[str, str] | None:
    """The labels at which two replies first differ, as in "(A)" or "It is B. Yes", if they do."""
    a, b = _PIECE.findall(first), _PIECE.findall(second)
    at = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    if at is None or not all(re.fullmatch(r"[A-Za-z1-9]", each[at]) for each in (a, b)):
        return None
    # "A cat" and "I think" begin with words, and "1.5" with part of a number.
    marked = all(re.match(r"[).:\]]\s", "".join(each[at + 1 : at + 3])) for each in (a, b))
    return (a[at], b[at]) if marked or a[at + 1 :] == b[at + 1 :] else None


@dataclass(frozen=True)
class Letters:
    """The letter with which each example answers."""

    marks: Floats  # [example, letter]: 1 for its own, with the positive side first

    @classmethod
    def of(cls, examples: Examples) -> Self | None:
        """The examples' letters, or None unless every pair's replies differ first at a label."""
        pairs = zip(examples.positive, examples.negative, strict=False)
        found = [_letters(a.reply or "", b.reply or "") for a, b in pairs]
        if len(examples.positive) != len(examples.negative) or None in found:
            return None
        letters = np.array(found).T.ravel()
        return cls((letters[:, None] == np.unique(letters)).astype(np.float32))

    @property
    def _design(self) -> Floats:
        """[pair, 1 + letter]: a pair's difference is the behaviour's plus that of its letters."""
        positive, negative = np.split(self.marks, 2)
        return np.column_stack([np.ones(len(positive), np.float32), positive - negative])

    @property
    def separable(self) -> bool:
        """Whether the letters change sides enough for their effect to be told from the side's."""
        rank = np.linalg.matrix_rank
        return bool(rank(self._design) > rank(self._design[:, 1:]))

    def examples(self, kept: NDArray[np.bool_]) -> Self:
        """The letters of the examples that a mask selects."""
        return replace(self, marks=self.marks[kept])

    def effects(self, pairs: Pairs) -> Floats:
        """What each letter adds to the activations, [letter, width], by least squares."""
        design = self._design
        design[:, 0] = self.separable  # where they cannot be told apart, all of it is the letters'
        return (np.linalg.pinv(design, 1e-5) @ (pairs.positive - pairs.negative))[1:]

    def removed_from(self, pairs: Pairs) -> Pairs:
        """The pairs without their letters' effects. In a mean, each letter then counts the same."""
        positive, negative = np.split(pairs.x - self.marks @ self.effects(pairs), 2)
        return replace(pairs, positive=positive, negative=negative)

    def cosine(self, vector: Vector, layers: list[Pairs]) -> float | None:
        """The largest cosine, in size, of a vector with the direction between two letters."""
        own = [pairs for pairs in layers if pairs.layer in vector.weights]
        if not own or len(vector.weights[own[0].layer]) != own[0].positive.shape[1]:
            return None  # a method of the user's own may steer elsewhere than it reads
        weights = np.concatenate([vector.weights[pairs.layer] for pairs in own])
        # Heads that the vector leaves alone would only dilute the cosine.
        effects = np.hstack([self.effects(pairs) for pairs in own]) * (weights != 0)
        return max(abs(cosine(weights, a - b) or 0) for a, b in combinations(effects, 2))
