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


def _labels(first: str, second: str) -> tuple[str, str, bool] | None:
    """Any labels at which two replies first differ, and whether the rest is the same."""
    a, b = _PIECE.findall(first), _PIECE.findall(second)
    at = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    if at is None:
        return None
    bare = a[at + 1 :] == b[at + 1 :]
    # "A cat" and "I think" begin with words, and "2 cats" and "1.5" with numbers.
    label = r"[A-Za-z1-9](?:[).:\]](?:\s|$)|$)" + r"|[A-Z]\b" * bare
    return (a[at], b[at], bare) if all(re.match(label, "".join(x[at:])) for x in (a, b)) else None


@dataclass(frozen=True)
class Letters:
    """The letter with which each example answers."""

    marks: Floats  # [example, letter]: 1 for its own, if it has one, with the positive side first
    bare: bool  # whether most pairs' replies differ in nothing else

    @classmethod
    def of(cls, examples: Examples) -> Self | None:
        """The examples' letters, or None unless most pairs' replies differ first at a label."""
        pairs = zip(examples.positive, examples.negative, strict=False)
        found = [_labels(a.reply or "", b.reply or "") or ("", "", False) for a, b in pairs]
        positive, negative, bare = zip(*found, strict=True)
        letters = np.array([*positive, *negative])
        if len(examples.positive) != len(examples.negative) or np.mean(letters != "") <= 0.5:
            return None
        marks = letters[:, None] == np.unique(letters[letters != ""])
        return cls(marks.astype(np.float32), bool(np.mean(bare) > 0.5))

    @property
    def _design(self) -> Floats:
        """[pair, 1 + letter]: a pair's difference is the behaviour's plus that of its letters."""
        positive, negative = np.split(self.marks, 2)
        return np.column_stack([np.ones(len(positive), np.float32), positive - negative])

    @property
    def separable(self) -> bool:
        """Whether the letters change sides enough for their effect to be told from the side's."""
        design, rank = self._design, np.linalg.matrix_rank
        lettered = design[design[:, 1:].any(1)]
        return len(lettered) > 0 and bool(rank(lettered) > rank(lettered[:, 1:]))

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
