"""How two arms compare, on the rows that both answered. Each measure is worked out on demand."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from reasonscope.evidence import stats
from reasonscope.evidence.answers import NO_ANSWER, Answers, as_choices
from reasonscope.evidence.discrimination import (
    compare,
    discrimination,
    dprime,
    implied_auc,
    pairs_of,
)
from reasonscope.evidence.questions import Trait, divides
from reasonscope.evidence.stats import CHANGE, SHARE, UNBOUNDED, Array, Bounds, Comparison, Estimate

REASONED = 0.2  # with more of its answers coming after other text, an arm's readout may be an echo
LITTLE = 1 / 3  # a readout whose options hold less of its probability is not trusted
FEWEST = 10  # rows that say which way a kind of item moved
# Of a shift, the least that must show where the right answer lacks the trait, and where it has it.
# The latter may have no room to move, and may then go a little the other way by chance.
FOLLOWS = (0.1, -0.25)

Values = Callable[[Answers], Array]


def paired(old: Array, new: Array, groups: Array, bounds: Bounds = SHARE) -> Comparison:
    """Returns the means of two arms' values on the same rows, and their paired change."""
    before, after = (stats.mean(values, groups, bounds) for values in (old, new))
    return Comparison(before, after, stats.difference(new, old, groups, bounds))


def favoured(arm: Answers, chosen: Array) -> Array:
    """[row, trait]: whether the chosen option has the trait. NaN where there was no such choice."""
    has = arm.asked.has[arm.rows]
    counts = divides(has, arm.asked.offered[arm.rows]) & (chosen != NO_ANSWER)[:, None]
    return np.where(counts, has[np.arange(len(has)), chosen], np.nan)


def mass(arm: Answers) -> Array:
    """The probability that the readout gives to all of the options together."""
    return np.exp(arm.readout).sum(axis=1).clip(0, 1)


def trusted(arm: Answers) -> bool:
    """Returns whether the options hold enough of an arm's readout for it to count."""
    return bool(mass(arm).mean() >= LITTLE)


class Measures:
    """Compares two arms. The score and the format use items as listed, and the rest both orders."""

    def __init__(self, before: Answers, after: Answers) -> None:
        self.before, self.after = before.shared_with(after), after.shared_with(before)
        self.asked, self.listed = before.asked, ~self.before.swapped
        self.has_options = bool(before.readout.shape[1])

    def of(self, values: Values, rows: Array | None = None, bounds: Bounds = SHARE) -> Comparison:
        """The means of a value on these rows; by default, on the items as listed."""
        rows = self.listed if rows is None else rows
        old, new = (values(arm)[rows] for arm in (self.before, self.after))
        return paired(old, new, self.before.groups[rows], bounds)

    @property
    def items(self) -> int:
        """The number of items that both arms answered."""
        return int(self.listed.sum())

    @property
    def criterion(self) -> str:
        """The name of the main measure."""
        return "discrimination" if self.discrimination and not self.asked.behaviour else "score"

    @property
    def main(self) -> Comparison:
        """The comparison on the main measure."""
        return getattr(self, self.criterion)

    @cached_property
    def score(self) -> Comparison:
        """The mean score, in which a reply without an answer scores 0."""
        return self.of(lambda arm: arm.score)

    @cached_property
    def shared_score(self) -> Comparison:
        """The score with the format held equal, since a reply can gain merely by being read."""
        both = self.before.parsed & self.after.parsed
        if not self.asked.open_behaviour:
            return self.of(lambda arm: arm.score, both)
        shorter = np.minimum(self.before.characters, self.after.characters)
        return self.of(lambda arm: arm.score * ~(arm.answer_start >= shorter), both)

    @cached_property
    def parse_rate(self) -> Comparison:
        """The share of replies with an answer."""
        return self.of(lambda arm: arm.parsed)

    @cached_property
    def collapsed(self) -> Comparison:
        """The share of replies that loop or are empty."""
        return self.of(lambda arm: arm.collapsed)

    @cached_property
    def length(self) -> Comparison:
        """The mean length in tokens."""
        return self.of(lambda arm: arm.length, bounds=UNBOUNDED)

    @cached_property
    def unrelated_score(self) -> Comparison | None:
        """For open questions, the score against another item's reference."""
        return None if np.isnan(self.before.unrelated).all() else self.of(lambda a: a.unrelated)

    @cached_property
    def own_score(self) -> Comparison | None:
        """For open questions, the score beyond `unrelated_score`."""
        return self.unrelated_score and self.of(lambda a: a.score - a.unrelated, bounds=CHANGE)

    @cached_property
    def discrimination(self) -> Comparison | None:
        """The AUC with preferences taken out. No listing of the options can change it."""
        return self._discrimination(positions=False)

    @cached_property
    def placed_discrimination(self) -> Comparison | None:
        """The same with a preference for a position taken out too."""
        placed = any(trait.kind == "position" for trait in self.asked.traits)
        return self._discrimination(positions=True) if placed else self.discrimination

    @cached_property
    def dprime(self) -> Comparison | None:
        """The d-prime of the answers that the replies state."""
        if not (pairs := pairs_of(self.before, positions=True)):
            return None
        old, new = (dprime(arm.stated, pairs) for arm in (self.before, self.after))
        return compare(old, new, self.before.groups, UNBOUNDED)

    @cached_property
    def shown_in_replies(self) -> Comparison | None:
        """The AUC that the steered answers imply, against the most that the baseline surely had.

        A baseline that gives one answer to everything shows what it knows only in its readout.
        """
        if not (pairs := pairs_of(self.before, positions=True)):
            return None
        old, new = (implied_auc(dprime(arm.stated, pairs)) for arm in (self.before, self.after))
        known = old, discrimination(self.before, pairs, reasoned=False)
        groups = self.before.groups
        surest = max(known, key=lambda each: (found := each.estimate(groups)).value - 2 * found.se)
        return compare(surest, new, groups)

    def _discrimination(self, positions: bool) -> Comparison | None:
        if not (self.has_options and (pairs := pairs_of(self.before, positions))):
            return None
        arms = self.before, self.after
        reasoned = any(arm.reasoned.sum() > REASONED * arm.parsed.sum() for arm in arms)
        old, new = (discrimination(arm, pairs, reasoned) for arm in arms)
        return compare(old, new, self.before.groups)

    def shares(self, chosen: Values) -> tuple[Array, Array]:
        """`favoured` for each arm, on the rows where both made a choice."""
        old, new = (favoured(arm, chosen(arm)) for arm in (self.before, self.after))
        return old + 0 * new, new + 0 * old

    @cached_property
    def right(self) -> Array:
        """`favoured` for the right answers."""
        return favoured(self.before, self.asked.gold[self.before.rows])

    def leaning(self, old: Array, new: Array) -> tuple[Estimate, Array]:
        """From `shares`, each trait's change, and whether that ignores what the right answer is.

        Where most right answers are B, better reasoning also raises B's share, but not elsewhere.
        """
        moves, change = new - old, stats.difference(new, old, self.before.groups, SHARE)
        blind = np.isfinite(change.value)
        for kind, least in enumerate(FOLLOWS):
            counted = (self.right == kind) & ~np.isnan(moves)
            mean = np.where(counted, moves, 0).sum(axis=0) / np.maximum(counted.sum(axis=0), 1)
            follows = mean * change.value >= least * change.value**2
            blind &= follows | (counted.sum(axis=0) < FEWEST)
        return change, blind

    def shifted(self, alpha: float) -> Array:
        """For each trait, whether answers with it became more or less common where it is wrong."""
        old, new = self.shares(CHOICES["stated_share"])
        wrong = np.where(self.right == 0, old, np.nan)
        return stats.difference(new, wrong, self.before.groups, SHARE).p() < alpha

    @cached_property
    def as_choices(self) -> "Measures":
        """For open answers: the same arms, choosing among the answers that recur."""
        return Measures(*as_choices({0: self.before, 1: self.after}).values())

    def all(self) -> Iterator[tuple[str, str | None, Comparison]]:
        """Every measure that applies, with its name and the option that it is about."""
        names = ["score", "parse_rate", "shared_score", "collapsed", "length", "unrelated_score"]
        names += ["own_score", "discrimination", "dprime"]
        found = {name: getattr(self, name) for name in names}
        if self.placed_discrimination is not self.discrimination:
            found["placed_discrimination"] = self.placed_discrimination
        found["parsed_score"] = self._over_parsed()
        found["repetition"] = self.of(lambda arm: arm.repetition)
        found["cut_off"] = self.of(lambda arm: arm.cut_off)
        if self.has_options:
            found["readout_mass"] = self.of(mass)
            agrees = self.before.parsed & self.after.parsed
            found["readout_agreement"] = self.of(lambda arm: arm.forced == arm.stated, agrees)
        if not self.listed.all():
            found["swapped_score"] = self.of(lambda arm: arm.score, ~self.listed)
            # A swapped row follows its item's, and its options keep their indices.
            found["swap_agreement"] = self.of(
                lambda arm: arm.forced == np.roll(arm.forced, 1), ~self.listed
            )
        yield from ((name, None, compared) for name, compared in found.items() if compared)
        yield from self._by_trait()

    def _over_parsed(self) -> Comparison:
        """Each arm's own parsed replies, which need not be the same items."""
        old, new = (
            np.where(arm.parsed, arm.score, np.nan)[self.listed]
            for arm in (self.before, self.after)
        )
        return stats.unpaired(old, new, self.before.groups[self.listed], SHARE)

    def _by_trait(self) -> Iterator[tuple[str, str, Comparison]]:
        if not self.has_options:
            return
        right = self.right == 1
        shares = {name: self.shares(chosen) for name, chosen in CHOICES.items()}
        for index, trait in enumerate(self.asked.traits):
            if trait.kind == "label" or trait in (Trait("word", "yes"), Trait("word", "no")):
                if right[:, index].any():
                    yield "score_where", trait.name, self.of(lambda a: a.score, right[:, index])
                for name, (old, new) in shares.items() if trait.kind == "label" else ():
                    yield name, trait.name, paired(old[:, index], new[:, index], self.before.groups)


CHOICES: dict[str, Values] = {
    "stated_share": lambda arm: arm.stated,
    "forced_share": lambda arm: arm.forced,
}
