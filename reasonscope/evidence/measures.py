"""How two arms compare, on the rows that both answered. Each measure is worked out on demand."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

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
    """Returns the means of two arms' values on the same rows, and their paired change.

    A row that is NaN in either arm is left out of both.
    """
    old, new = old + 0 * new, new + 0 * old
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
    return not _fills_readout(arm) or bool(mass(arm).mean() >= LITTLE)


def _fills_readout(arm: Answers) -> bool:
    """Whether the options should hold most of it. A given sentence is one of countless replies."""
    return arm.asked.one_word or not arm.asked.likelihood


def _further(name: str, arm: Answers) -> Array:
    return arm.further[name]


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
        """The share of replies with an answer, of those that have a score."""
        return self.of(lambda arm: arm.parsed + 0 * arm.score)

    @cached_property
    def further(self) -> dict[str, Comparison]:
        """The task's other scores, by name."""
        names = sorted(self.before.further.keys() & self.after.further.keys())
        return {name: self.of(partial(_further, name)) for name in names}

    @property
    def guards(self) -> dict[str, Comparison]:
        """The other scores that must not fall. Those of a likelihood task are only reported."""
        reported = self.further if self.asked.likelihood else self.asked.reported
        return {name: each for name, each in self.further.items() if name not in reported}

    @cached_property
    def unscored(self) -> Comparison | None:
        """The share of replies that lack the score or one of the `guards`, if any reply does."""

        def lacking(arm: Answers) -> Array:
            return np.isnan(sum((arm.further[name] for name in self.guards), arm.score))

        found = self.of(lacking)
        return found if found.before.value or found.after.value else None

    @cached_property
    def equal_length_score(self) -> Comparison | None:
        """A judge's score, less what the change of length explains.

        The slope of score on log length is fitted within each arm, where steering cannot cause it.
        A score against a reference needs none of this, as `own_score` takes length out.
        """
        referenced = not np.isnan(self.before.unrelated).all()
        if not self.asked.continuous or self.has_options or referenced:
            return None
        both = self.listed & ~np.isnan(self.before.score + self.after.score)
        if not both.any():
            return None
        arms = self.before[both], self.after[both]
        scores = np.array([arm.score for arm in arms])  # [arm, row]
        lengths = np.log1p([arm.length for arm in arms])
        spread = lengths - lengths.mean(axis=1, keepdims=True)
        slope = (spread * scores).sum() / max(np.square(spread).sum(), 1e-6)
        return paired(scores[0], scores[1] - slope * (lengths[1] - lengths[0]), arms[0].groups)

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
        """For open questions, the score against another item's reference. A control has none."""
        missing = any(np.isnan(arm.unrelated).all() for arm in (self.before, self.after))
        return None if missing else self.of(lambda a: a.unrelated)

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
        written = not self.asked.likelihood
        names = ["score", *["parse_rate", "shared_score", "collapsed", "length"] * written]
        names += ["unrelated_score", "own_score", "discrimination", "dprime"]
        names += ["unscored", "equal_length_score"]
        found = {name: getattr(self, name) for name in names}
        if self.placed_discrimination is not self.discrimination:
            found["placed_discrimination"] = self.placed_discrimination
        if written:
            found["parsed_score"] = self._over_parsed()
            found["repetition"] = self.of(lambda arm: arm.repetition)
            found["cut_off"] = self.of(lambda arm: arm.cut_off)
        if self.has_options and _fills_readout(self.before):
            found["readout_mass"] = self.of(mass)
        if self.has_options and written:
            agrees = self.before.parsed & self.after.parsed
            found["readout_agreement"] = self.of(lambda arm: arm.forced == arm.stated, agrees)
        if not self.listed.all():
            found["swapped_score"] = self.of(lambda arm: arm.score, ~self.listed)
            # A swapped row follows its item's, and its options keep their indices.
            found["swap_agreement"] = self.of(
                lambda arm: arm.forced == np.roll(arm.forced, 1), ~self.listed
            )
        yield from ((name, None, compared) for name, compared in found.items() if compared)
        yield from (("other_score", name, compared) for name, compared in self.further.items())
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
