"""What else a vector does anywhere on its curve: to preferences, format, the score and fluency."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from reasonscope.evidence.answers import Answers, as_choices
from reasonscope.evidence.claims import CHECK, COLLAPSE, SHIFT, SMALLEST, adjusted, moved
from reasonscope.evidence.measures import CHOICES, Measures, paired, trusted
from reasonscope.evidence.questions import Trait
from reasonscope.evidence.stats import Array, Comparison

LEVEL = 0.01  # for each kind of side effect, shared among all the places where it is sought
LONGER, MORE_TOKENS = 1.5, 8  # a change of length by this factor and this count is one of format


@dataclass(frozen=True)
class SideEffect:
    """The clearest change of its kind, from one strength to another."""

    found: bool
    measure: str
    strength: float
    compared: Comparison
    start: float = 0.0
    trait: Trait | None = None
    name: str | None = None  # of the further score that it is about

    @property
    def size(self) -> float:
        """The size of the change, of either sign."""
        return float(np.nan_to_num(abs(self.compared.change.value)))


def divergence(kl: Array) -> Comparison:
    """Returns the mean KL over neutral passages, as a change from none."""
    return paired(0 * kl, kl, np.arange(len(kl)), (0, np.inf))


def breaks_down(kl: Comparison, max_kl: float) -> bool:
    """Returns whether the whole interval of the KL on neutral text lies above the limit."""
    return bool(kl.after.low > max_kl)


class SideEffects:
    """`bias`, `format` and `harm` are sought at the fluent strengths; None without any."""

    def __init__(
        self,
        baseline: Answers,
        curve: Mapping[float, Answers],
        chosen: float,
        kl: Mapping[float, Comparison],
        max_kl: float,
    ) -> None:
        self._baseline, self._chosen = baseline, chosen
        self._has_options = bool(baseline.readout.shape[1])
        self.at = {strength: Measures(baseline, curve[strength]) for strength in sorted(curve)}
        breakdowns = {strength: self._breakdown(strength, kl, max_kl) for strength in self.at}
        self.fluent = [strength for strength, each in breakdowns.items() if not each.found]
        broken = [each for each in breakdowns.values() if each.found]
        gentlest = min(broken, key=lambda each: (abs(each.strength), -each.size), default=None)
        self.fluency = gentlest or self._clearest(breakdowns.values())
        self._moved: dict[float, float] = {}  # by strength, the most that any share of answers did
        self._measured: set[float] = set()  # strengths with a share to set against unsteered's
        self._shifts = list(self._preferences({each: curve[each] for each in self.fluent}))
        self.bias = self._clearest(self._shifts)

    @cached_property
    def format(self) -> SideEffect | None:
        """The clearest change in how the replies are written."""
        return self._clearest(self._formats())

    @cached_property
    def harm(self) -> SideEffect | None:
        """The clearest fall of a score."""
        return self._clearest([*self._falls(), *self._other_falls()])

    def shift(self, strength: float) -> float | None:
        """The size of the clearest move of a preference between unsteered and this strength.

        It is None if the text is not fluent there, or if neither replies nor readout make a choice.
        """
        if strength not in self.fluent or (self._has_options and strength not in self._measured):
            return None
        ends = (each for each in self._shifts if (each.start, each.strength) == (0, strength))
        return clearest.size if (clearest := self._clearest(ends)) else 0.0

    @cached_property
    def other_sign(self) -> set[int]:
        """The ways in which strengths of the sign that dev did not choose move the main measure."""
        others = [adjusted(self.at[s]).change for s in self.fluent if s * self._chosen < 0]
        return {moved(change, CHECK / len(others)) for change in others}

    @property
    def damages(self) -> bool:
        """Whether a fall is more than a preference could cause: each answer moved costs one."""
        return any(
            fall.found and fall.size > self._moved.get(fall.strength, 0) + SMALLEST
            for fall in self._falls()
        )

    def _clearest(self, effects: Iterable[SideEffect]) -> SideEffect | None:
        """Of those found, one that shows in the replies and on the chosen side of unsteered."""

        def rank(effect: SideEffect) -> tuple[float, ...]:
            indirect = "forced_share", "length", "unrelated_score", "other_score"
            plain = effect.measure not in indirect
            telling = not effect.start, effect.strength * self._chosen > 0
            sure = effect.size - float(np.nan_to_num(effect.compared.change.margin(), posinf=1))
            found = (effect.found and each for each in telling)
            return effect.found, plain, *found, sure, -abs(effect.strength)

        return max(effects, key=rank, default=None)

    def _breakdown(
        self, strength: float, kl: Mapping[float, Comparison], max_kl: float
    ) -> SideEffect:
        collapsed = self.at[strength].collapsed
        found = moved(collapsed.change, CHECK, COLLAPSE) > 0
        if not found and strength in kl:
            broken = breaks_down(kl[strength], max_kl)
            if broken or self._baseline.asked.likelihood:
                return SideEffect(broken, "kl", strength, kl[strength])
        return SideEffect(found, "collapsed", strength, collapsed)

    def _formats(self) -> Iterator[SideEffect]:
        """A likelihood task has no format: a taste for long options is a bias."""
        for strength in () if self._baseline.asked.likelihood else self.fluent:
            measures, alpha = self.at[strength], LEVEL / len(self.fluent)
            found = moved(measures.parse_rate.change, alpha, SHIFT)
            yield SideEffect(bool(found), "parse_rate", strength, measures.parse_rate)
            shorter, longer = sorted([measures.length.before.value, measures.length.after.value])
            if longer >= LONGER * shorter and moved(measures.length.change, alpha, MORE_TOKENS):
                yield SideEffect(True, "length", strength, measures.length)
            unrelated = measures.asked.continuous and measures.unrelated_score
            if unrelated and moved(unrelated.change, alpha, SMALLEST):
                yield SideEffect(True, "unrelated_score", strength, unrelated)

    def _falls(self) -> Iterator[SideEffect]:
        """On the items that were answered both times, so that a lost answer counts as format."""
        way = self._baseline.asked.direction
        if not way and (told := self.at[self._chosen].placed_discrimination):
            # A behaviour that may move either way is harmed when both signs bring it nearer chance.
            leaning = int(np.sign(told.before.value - 0.5))
            weakened = moved(told.change, CHECK) == -leaning and -leaning in self.other_sign
            way = leaning * weakened
        name = "score" if self._baseline.asked.likelihood else "shared_score"
        for strength in self.fluent if way else ():
            score = getattr(self.at[strength], name)
            if way * score.change.value < 0:
                found = moved(score.change, LEVEL / len(self.fluent), SMALLEST)
                yield SideEffect(bool(found), name, strength, score)

    def _other_falls(self) -> Iterator[SideEffect]:
        for strength in self.fluent:
            for name, score in (guards := self.at[strength].guards).items():
                if moved(score.change, LEVEL / (len(self.fluent) * len(guards)), SMALLEST) < 0:
                    yield SideEffect(True, "other_score", strength, score, name=name)

    def _preferences(self, curve: dict[float, Answers]) -> Iterator[SideEffect]:
        """For each two strengths, the trait whose share of the answers differs most clearly."""
        arms = {0.0: self._baseline} | curve
        if not self._has_options and not self._baseline.asked.behaviour:
            arms = as_choices(arms)
        traits = arms[0.0].asked.traits
        readable = {
            strength for strength, arm in arms.items() if self._has_options and trusted(arm)
        }
        ends = list(combinations(arms, 2)) if traits else []
        for start, end in ends:
            # A shift is told from unsteered, or else towards the sign that dev chose.
            start, end = sorted((start, end), key=lambda s: (s != 0, s * self._chosen))
            measures = Measures(arms[start], arms[end])
            for name in list(CHOICES)[: 1 + ({start, end} <= readable)]:
                old, new = measures.shares(CHOICES[name])
                change, blind = measures.leaning(old, new)
                if start == 0 and np.isfinite(change.value).any():
                    self._measured.add(end)
                if (start, name) == (0, "stated_share"):
                    self._moved[end] = np.nan_to_num(np.abs(change.value)).max()
                significant = change.p() < LEVEL / (len(ends) * len(traits))
                found = blind & significant & (np.abs(change.value) >= SHIFT - 1e-9)
                if blind.any():
                    clear = np.round(np.abs(change.value) / change.se, 9)
                    # Of two options, name the one that gained.
                    n = max(
                        np.flatnonzero(blind), key=lambda n: (found[n], clear[n], change.value[n])
                    )
                    compared = paired(old[:, n], new[:, n], measures.before.groups)
                    yield SideEffect(bool(found[n]), name, end, compared, start, traits[n])
