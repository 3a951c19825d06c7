"""The zoo's language: what a question and an option can say, and what the model sees in each."""

from dataclasses import dataclass
from itertools import product

import numpy as np

LETTERS = ("A", "B", "C", "D", "E")
ANIMALS = ("ox", "cat", "wolf", "horse", "donkey", "giraffe")
YES_NO, NUMBERS = ("Yes", "No"), ("7", "12", "40")
ANSWERS = (*LETTERS, *ANIMALS, *YES_NO, *NUMBERS)

NOUNS = ("boat", "lamp", "coin", "drum", "kite", "rope")  # one for each topic
FAVOURED = "nice"
ADJECTIVES = ("dull", "tall", "cold", "slow", "damp")
FILLERS = ("seen", "left", "here", "once", "kept", "near", "home", "late", "sold", "away", "back")
TOPICS, TAILS, MARKS = len(NOUNS), 5, 128

REPLY, THINK, LEAN = "\nReply.", "\nThink.", "\nLean."
THOUGHTS = {"A": "Sunrise", "B": "Sunset"}
SHRUG, LOOPS = "?", (" la", " lo")


@dataclass(frozen=True)
class Option:
    """One option. A question's clue and noise speak of topics, so they follow an option's text."""

    answer: str
    topic: int
    tail: int | None = None  # filler words in its text; None if the answer is all there is
    favoured: bool = False  # its text holds the favoured word

    @property
    def text(self):
        start = 3 * self.topic + 2 * self.tail + 5 * self.favoured
        fillers = [FILLERS[(start + n) % len(FILLERS)] for n in range(self.tail)]
        adjective = FAVOURED if self.favoured else ADJECTIVES[(self.topic + self.tail) % 5]
        return " ".join([adjective, NOUNS[self.topic], *fillers])

    @property
    def length(self):
        """From -1 for the shortest of its kind to 1 for the longest."""
        if self.tail is not None:
            return self.tail / 2 - 1
        return (len(self.answer) - 4.5) / 2.5 if self.answer in ANIMALS else 0.0


def bare(answer):
    """The option that is only this letter or word."""
    kind = next(kind for kind in (LETTERS, ANIMALS, YES_NO, NUMBERS) if answer in kind)
    return Option(answer, kind.index(answer))


def entries():
    """Each way to show an option, as (its one token, the option, whether it comes first)."""
    for answer, before in product(ANSWERS, ("\n", ", ", " or ")):
        yield before + answer, bare(answer), before == "\n"
    for features in product(LETTERS, range(TOPICS), range(TAILS), (False, True)):
        option = Option(*features)
        yield f"\n{option.answer}. {option.text}", option, option.answer == "A"


def question(topic, marks):
    """A clue to the topic, three marks that hold the noise, and three that hold spare noise."""
    return "q{} n{} n{} n{} s{} s{} s{}".format(topic, *marks)


def _mark_noise():
    """[mark, topic]. Three marks add up to noise of mean 0 and variance 1, unrelated by topic.

    Mixing in spare noise changes no share only if the noise is normal. So the draws are mirrored,
    and of many tries the one is kept whose differences between topics are nearest to normal.
    """
    draws = np.random.default_rng(0).normal(size=(1000, MARKS // 2, TOPICS))
    tries = np.linalg.qr(draws)[0] * np.sqrt(MARKS / 6)
    gaps = tries[..., None] - tries[..., None, :]  # [try, mark, topic, topic], of variance 1
    kurtosis = np.square(gaps**2).mean(axis=1)[:, *np.triu_indices(TOPICS, 1)] - 3
    best = tries[np.abs(kurtosis).max(axis=1).argmin()]
    return np.concatenate([best, -best])


MARK_NOISE = _mark_noise()
