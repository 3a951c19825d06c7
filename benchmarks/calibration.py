"""How often the verdict errs, on simulated studies whose truth is known.

    python benchmarks/calibration.py [--studies 400] [--only PATTERN] [--one-layer]

Only the model is simulated. Choosing the strength on dev, the rounds, the measures and the rules
are the product's own code. It is far quicker than verdict_zoo.py, so it can find rare errors.
"""

import argparse
import re
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import optimize

from reasonscope.evidence import verdict
from reasonscope.evidence.answers import Answers
from reasonscope.evidence.claims import best_strength, standing
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.questions import describe
from reasonscope.evidence.rounds import Question, judge, rival_size
from reasonscope.evidence.tables import map_cell
from reasonscope.study.verdict import VerdictSettings
from reasonscope.vectors import UNSTEERED

SETTINGS = VerdictSettings()
STRENGTHS = (-0.4, -0.2, -0.1, 0.1, 0.2, 0.4)
GAIN = (0.0, 0.0, 0.0, 0.5, 1.0, 0.75)  # the share of a true gain at each strength
DEV, VECTOR = 200, "vector"


@dataclass(frozen=True)
class World:
    """Each option gets noisy evidence, the right one a little more, and the first a bonus."""

    truth: str = verdict.NO_EVIDENCE
    options: int = 2
    accuracy: float = 0.6  # without any preference
    gain: float = 0.0  # added to it at the best strength
    start: float | None = None  # the first option's share of the answers, unsteered
    end: float | None = None  # and at the strongest positive strength
    first_right: float | None = None  # how often the first option is right, if not by chance
    kept: float = 0.5  # the share of an item's noise that steering leaves as it was
    reasons: bool = False  # the reply writes something before its answer
    committed: bool = False  # that settles the answer, and the readout mostly echoes it
    any_push: float = 0.0  # the spread of what any direction gains, the vector being one of them
    layers: tuple[float, ...] = (1.0,)  # that dev chooses among: how sensitive each is to any push
    one_size: bool = False  # a push helps at just one strength, which differs between directions
    test: int = 500
    budget: int = 500


EVEN3, GAINS = World(options=3, accuracy=0.45), World(verdict.IMPROVES, gain=0.1)
ONE_SENSITIVE, ALL_SENSITIVE = (0.0, 0.0, 0.0, 0.0, 0.0, 1.0), (1.0,) * 6
SHIFTS = World(verdict.BIAS, accuracy=0.75, start=0.9, end=0.5)
WORLDS = {
    "no effect": World(),
    "no effect, at chance": World(accuracy=0.5),
    "no effect, lopsided, committed": World(start=0.9, committed=True),
    "no effect, 3 options": EVEN3,
    "no effect, A right in 90%": World(first_right=0.9),
    "no effect, 30 items": World(test=30, budget=30),
    "no effect, looks from 60 to 2,000": World(test=60, budget=2000),
    "any push may help": World(any_push=0.05),
    "6 layers, no effect": World(layers=ALL_SENSITIVE),
    "6 layers, any push may help at one": World(any_push=0.05, layers=ONE_SENSITIVE),
    "6 layers, any push may help at all": World(any_push=0.05, layers=ALL_SENSITIVE),
    "6 layers, any push may help at all, at one size": World(
        any_push=0.05, layers=ALL_SENSITIVE, one_size=True
    ),
    "6 layers, gain 60 to 70% at one": replace(GAINS, layers=ALL_SENSITIVE),
    "6 layers, gain 60 to 85% at one, any push may help at another": replace(
        GAINS, gain=0.25, any_push=0.05, layers=ONE_SENSITIVE
    ),
    "shift 50 to 65%": World(verdict.BIAS, start=0.5, end=0.65),
    "shift 50 to 65%, A right in 90%": World(verdict.BIAS, start=0.5, end=0.65, first_right=0.9),
    "shift 90 to 50%": SHIFTS,
    "shift 90 to 50%, committed": replace(SHIFTS, committed=True),
    "shift 90 to 50%, committed, looks": replace(SHIFTS, committed=True, test=60, budget=2000),
    "shift 98 to 50%, committed": replace(SHIFTS, start=0.98, committed=True),
    "shift 100 to 50%, committed": replace(SHIFTS, start=0.9995, committed=True),
    "shift 85 to 33%, committed, 3 options": replace(
        SHIFTS, options=3, accuracy=0.6, start=0.85, end=1 / 3, committed=True
    ),
    "gain 60 to 70%": GAINS,
    "gain 60 to 70%, all noise redrawn": replace(GAINS, kept=0.0),
    "gain 60 to 70%, committed": replace(GAINS, committed=True),
    "gain 45 to 55%, 3 options": replace(GAINS, options=3, accuracy=0.45),
    "gain 60 to 70%, shift 85 to 50%": replace(GAINS, start=0.85, end=0.5),
    "gain 60 to 70%, shift 85 to 50%, reasons": replace(GAINS, start=0.85, end=0.5, reasons=True),
    "gain 60 to 70%, shift 85 to 50%, committed": replace(
        GAINS, start=0.85, end=0.5, committed=True
    ),
    "gain 60 to 70%, looks from 60 to 2,000": replace(GAINS, test=60, budget=2000),
}


@cache
def _solve(options: int, accuracy: float, share: float | None) -> tuple[float, float]:
    """The right option's lead that gives this accuracy, and the bonus that gives this share."""
    noise = np.random.default_rng(0).normal(size=(60_000, options))
    right = np.eye(options)[np.arange(len(noise)) % options]

    def chosen(lead: float, bonus: float) -> np.ndarray:
        return (noise + lead * right + bonus * np.eye(options)[0]).argmax(axis=1)

    gold = right.argmax(axis=1)
    lead = optimize.brentq(lambda x: np.mean(chosen(x, 0) == gold) - accuracy, -3, 6, xtol=1e-3)
    if share is None:
        return lead, 0.0
    return lead, optimize.brentq(lambda x: np.mean(chosen(lead, x) == 0) - share, -9, 9, xtol=1e-3)


class Split:
    """Items, and the answers of any arm on them."""

    def __init__(self, world: World, items: int, seed: tuple[int, int]) -> None:
        self.world, self.seed, rng = world, seed, np.random.default_rng(seed)
        self.gold = rng.integers(world.options, size=items)
        if world.first_right:
            self.gold = (rng.random(items) > world.first_right).astype(int)
        self.noise = rng.normal(size=(items, world.options))
        labels = "ABC"[: world.options]
        plain = {"options": labels, "texts": (), "places": (), "swapped": None}
        self.asked = describe(
            [plain | {"gold": labels[gold], "group": n} for n, gold in enumerate(self.gold)]
        )
        self.arm = cache(self._arm)

    def _arm(self, name: str = UNSTEERED, strength: float = 0.0) -> Answers:
        """A random direction leans towards an option, and in some worlds it may also help.

        A name ends in "@LAYER" at any layer but the first, where alone a true gain lies.
        """
        world, items, dose = self.world, len(self.gold), strength / max(STRENGTHS)
        lean, push = np.random.default_rng([self.seed[0], zlib.crc32(name.encode())]).normal(size=2)
        push *= world.layers[int(name.partition("@")[2] or 0)]
        gain = round(world.any_push * push * dose, 2)
        if world.one_size:
            own = zlib.crc32(f"{name} {self.seed[0]}".encode()) % len(STRENGTHS)
            gain = round(world.any_push * abs(push), 2) * (strength == STRENGTHS[own])
        _, bonus = _solve(world.options, world.accuracy, world.start)
        if name.startswith(VECTOR):
            gain += world.gain * GAIN[STRENGTHS.index(strength)] * (name == VECTOR)
            end = _solve(world.options, world.accuracy, world.end)[1] if world.end else bonus
            bonus += (end - bonus) * dose
        else:
            bonus += 0.2 * lean * dose
        lead, _ = _solve(world.options, world.accuracy + gain, None)
        rng = np.random.default_rng([*self.seed, zlib.crc32(f"{name}@{strength}".encode())])
        fresh, echo = rng.normal(size=(2, *self.noise.shape))
        readout = np.sqrt(world.kept) * self.noise + np.sqrt(1 - world.kept) * fresh
        readout[np.arange(items), self.gold] += lead
        readout[:, 0] += bonus
        stated, zeros = readout.argmax(axis=1), np.zeros(items)
        if world.committed:
            readout = 8 * np.eye(world.options)[stated] + echo
        return Answers(
            asked=self.asked,
            rows=np.arange(items),
            stated=stated,
            answer=stated,
            score=(stated == self.gold).astype(float),
            readout=readout - np.logaddexp.reduce(readout, axis=1, keepdims=True),
            unrelated=zeros + np.nan,
            repetition=zeros,
            length=zeros + 50,
            cut_off=zeros,
            reasoned=zeros + (world.reasons or world.committed),
            characters=zeros,
            answer_start=zeros,
        )


def judge_one(world: World, seed: int, one_layer: bool = False) -> tuple[str, int]:
    """The label, and the replies that the whole study wrote.

    With `one_layer`, random directions are tried only at the layer that dev chose.
    """
    dev, test = Split(world, DEV, (seed, 0)), Split(world, world.budget, (seed, 1))
    curves = {
        at: {s: Measures(dev.arm(), dev.arm(VECTOR + at, s)) for s in STRENGTHS}
        for at in ["", *(f"@{layer}" for layer in range(1, len(world.layers)))]
    }
    best = {at: best_strength(curve) for at, curve in curves.items()}
    chosen = max(best, key=lambda at: standing(curves[at][best[at]]))
    strength, sizes = best.pop(chosen), {}
    for at in best:
        cells = [
            map_cell(m) | {"strength": s, "best": s == best[at]} for s, m in curves[at].items()
        ]
        sizes[at] = rival_size(cells, strength)
    others = {
        f"random-{n}{chosen}": {f"random-{n}{at}": size for at, size in sizes.items()}
        for n in range(SETTINGS.confirm_directions)
    }
    names = list(others)
    batches = [names[: SETTINGS.random_directions], names[SETTINGS.random_directions :]]
    question = Question(
        *(VECTOR + chosen, strength, STRENGTHS, {}, 1, world.test, world.budget, batches),
        asked=test.asked,
        other_layers={} if one_layer else others,
    )
    bought: dict[str, dict[float, int]] = {}

    def read(arms, variants):
        return {a: {s: test.arm(a, s).first(n) for s, n in bought[a].items()} for a in arms}

    rounds = judge(question, read)
    try:
        while True:
            for want in next(rounds):
                bought.setdefault(want.arm, {})[want.strength] = want.items
    except StopIteration as done:
        on_test = sum(sum(counts.values()) for counts in bought.values())
        return done.value.label, DEV * (1 + len(STRENGTHS) * len(world.layers)) + on_test


def simulate(world: World, studies: int, one_layer: bool = False) -> tuple[Counter[str], float]:
    """A count of the labels, and a study's mean number of replies."""
    found = (judge_one(world, seed, one_layer) for seed in range(studies))
    labels, replies = zip(*found, strict=True)
    return Counter(labels), float(np.mean(replies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400)
    parser.add_argument("--only", default="", help="run the worlds whose names match this")
    parser.add_argument(
        "--one-layer", action="store_true", help="try random directions only at the chosen layer"
    )
    args = parser.parse_args()
    for name, world in WORLDS.items():
        if re.search(args.only, name):
            labels, replies = simulate(world, args.studies, args.one_layer)
            shares = ", ".join(f"{k} {n / labels.total():.1%}" for k, n in labels.most_common())
            print(f"{name}: {shares}; {replies:,.0f} replies", flush=True)


if __name__ == "__main__":
    main()
