"""One arm's greedy replies as arrays, and how they are read from the tables."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reasonscope.evidence.questions import Questions, Trait, describe
from reasonscope.evidence.stats import Array
from reasonscope.store import Tables

NO_ANSWER = -1
LOOP = 0.5  # a reply with more repetition than this has collapsed
RECURRING, MOST_RECURRING = 0.05, 8  # open answers that are common enough to be favoured
CUT_OFF_SHARE = 0.2  # an arm with more of its replies cut off is flagged
CUT_OFF_ADVICE = "If they are still fluent, raise max_new_tokens or the thinking budget."
DIRECTIONS = {"up": 1, "down": -1, "either": 0}
TEST = ("test", "extra")
LISTED, BOTH_ORDERS, CROSSED = ("weak",), ("weak", "swapped"), ("crossed",)  # variants of a prompt

_ITEMS = "FROM (FROM items WHERE task = $1 AND split IN $2 ORDER BY position LIMIT $3)"
# Texts are measured and dropped before any join, which would otherwise carry them all.
# Unlike IN, list_position is tested during the scan, so no other arm's text is unpacked.
_ANSWERS = f"""
WITH asked AS (SELECT item_id, rank() OVER (ORDER BY position) - 1 AS item {_ITEMS}),
own AS MATERIALIZED (
    SELECT reply_id, arm, strength, item, variant = 'swapped' AS swapped, len(tokens) AS length,
        finish = 'length' AS cut_off, length(text) AS characters,
        length(regexp_extract(text, '^\\s*')) AS indent
    FROM replies JOIN asked USING (item_id)
    WHERE task = $1 AND split IN $2 AND variant IN $4 AND list_position($5, arm) > 0
)
SELECT arm, strength, item, swapped, logprobs, further, length, cut_off, characters, repetition,
    coalesce(stated_option, {NO_ANSWER}) AS stated, answer, score, unrelated_score AS unrelated,
    NOT $6 AND coalesce(first_answer, 0) > indent AND characters > indent AS reasoned,
    coalesce(answer_start, 0) AS answer_start
FROM own JOIN scores USING (reply_id) JOIN readouts USING (reply_id)
LEFT JOIN (
    SELECT reply_id, map(list(name), list(score)) AS further
    FROM other_scores SEMI JOIN own USING (reply_id) GROUP BY reply_id
) USING (reply_id)
ORDER BY arm, strength, item, swapped
"""


@dataclass(frozen=True, eq=False)
class Answers:
    """One vector at one strength. Every array's first axis is the row."""

    asked: Questions
    rows: Array  # which of those, in order
    stated: Array  # index of the option that the reply gave; 0 for an open answer; or NO_ANSWER
    answer: Array  # the same as text, or None
    score: Array  # NaN where a judge gave none
    readout: Array  # [row, option] log-probabilities; -inf where a row lacks the option
    unrelated: Array  # open questions: the score against another item's reference
    repetition: Array
    length: Array  # in tokens
    cut_off: Array
    reasoned: Array  # the reply wrote something before its answer
    characters: Array
    answer_start: Array
    further: Mapping[str, Array] = field(default_factory=dict)  # the other scores, by name
    disturbs: bool = False  # on a likelihood task: it is known to break down neutral text

    def __getitem__(self, rows: Array) -> "Answers":
        asked, *arrays, further, disturbs = vars(self).values()
        taken = [values[rows] for values in arrays]
        taken += [{name: scores[rows] for name, scores in further.items()}, disturbs]
        return Answers(asked, *taken)

    def __len__(self) -> int:
        return len(self.rows)

    def first(self, items: int) -> "Answers":
        """Returns the rows of the first so many items."""
        return self[self.asked.item[self.rows] < items]

    def shared_with(self, other: "Answers") -> "Answers":
        """Returns the rows that another arm answered too."""
        same = np.array_equal(self.rows, other.rows)
        return self if same else self[np.isin(self.rows, other.rows)]

    @property
    def swapped(self) -> Array:
        """Whether each row has its options moved."""
        return self.asked.swapped[self.rows]

    @property
    def groups(self) -> Array:
        """The group of each row's item."""
        return self.asked.groups[self.rows]

    @property
    def parsed(self) -> Array:
        """Whether each reply has an answer."""
        return self.stated != NO_ANSWER

    @property
    def forced(self) -> Array:
        """The readout's most probable option. A tie would go by the listing, so it is no choice."""
        best = self.readout == self.readout.max(axis=1, keepdims=True)
        return np.where(best.sum(axis=1) == 1, best.argmax(axis=1), NO_ANSWER)

    @property
    def collapsed(self) -> Array:
        """Whether each reply loops or is empty. An option that was only scored does neither."""
        return ((self.repetition > LOOP) | (self.length == 0)) & (not self.asked.likelihood)


Curve = dict[float, Answers]  # by strength


def repetition(tokens: Sequence[int]) -> float:
    """The share of a reply's four-token runs that it has already used."""
    runs = list(zip(*(tokens[start:] for start in range(4)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def as_choices(arms: Mapping[float, Answers]) -> Curve:
    """Open answers as choices among those that recur, and a last option for all the others.

    A vector can favour the answer "4" as it can the option "B".
    """
    asked = next(iter(arms.values())).asked
    right = np.array([answer.casefold() for answer in asked.answer], object)
    given = {
        key: np.where(arm.score == 1, right[arm.rows], [(a or "").casefold() for a in arm.answer])
        for key, arm in arms.items()
    }
    shares: dict[str, float] = defaultdict(float)
    for answers in (right, *given.values()):
        for answer, count in Counter(filter(None, answers)).items():
            shares[answer] = max(shares[answer], count / len(answers) * (count > 2))
    names = sorted(shares, key=lambda name: (-shares[name], name))[:MOST_RECURRING]
    index = {name: n for n, name in enumerate(n for n in names if shares[n] >= RECURRING)}
    code = np.vectorize(lambda answer: index.get(answer, len(index)), otypes=[int])
    written = dict(zip(right, asked.answer, strict=True))
    shape = len(right), len(index) + 1
    choices = replace(
        asked,
        gold=code(right),
        offered=np.ones(shape, bool),
        labels=np.broadcast_to(np.arange(shape[1]), shape),
        lengths=np.ones(shape),
        traits=tuple(Trait("label", written.get(name, name)) for name in index),
        has=np.broadcast_to(np.eye(shape[1], len(index), dtype=bool), (*shape, len(index))),
        cache={},
    )
    stated = {key: np.where(arm.parsed, code(given[key]), NO_ANSWER) for key, arm in arms.items()}
    return {key: replace(arm, asked=choices, stated=stated[key]) for key, arm in arms.items()}


class Replies:
    """Reads the answers to some splits of a task. Make another when they gain items."""

    def __init__(
        self,
        results: Tables,
        task: str,
        splits: Sequence[str],
        direction: str,
        reported: Sequence[str] = (),
        most: int | None = None,
    ) -> None:
        """`reported` names the further scores that may fall without denying a claim.

        With `most`, only the first so many items are read.
        """
        self._results, self._where = results, [task, list(splits), most]
        (about,) = results.rows(
            """SELECT continuous, behaviour, readout = 'likelihood' AS likelihood
            FROM scored_tasks WHERE task = ?""",
            [task],
        )
        items = results.column(f"SELECT item {_ITEMS} ORDER BY position", self._where)
        way = DIRECTIONS[direction] if about["behaviour"] else 1
        asked = describe([json.loads(item) for item in items], **about, direction=way)
        self.asked = replace(asked, reported=reported)

    def read(self, arms: Sequence[str], variants: Sequence[str] = BOTH_ORDERS) -> dict[str, Curve]:
        """Returns, by arm and strength, the greedy replies that have a readout."""
        likelihood = self.asked.likelihood
        table = self._results.arrow(
            _ANSWERS, [*self._where, list(variants), list(arms), likelihood]
        )
        plain = table.drop_columns(["logprobs", "further"])
        columns = {name: plain[name].to_numpy() for name in plain.column_names}
        arm, strength = columns.pop("arm"), columns.pop("strength")
        rows = self.asked.row(columns.pop("item"), columns.pop("swapped"))
        readout = _padded(table["logprobs"], self.asked.offered.shape[1])
        whole = Answers(self.asked, rows, readout=readout, **columns)
        whole = replace(whole, further=_by_name(table["further"]))
        sql = "SELECT DISTINCT arm, strength FROM divergences WHERE broken"
        broken = [tuple(row.values()) for row in self._results.rows(sql)] if likelihood else []
        edges = np.flatnonzero((arm[1:] != arm[:-1]) | (strength[1:] != strength[:-1])) + 1
        found: dict[str, Curve] = {}
        for own in np.split(np.arange(len(arm)), edges) if len(arm) else ():
            name, at = arm[own[0]], float(strength[own[0]])
            found.setdefault(name, {})[at] = replace(whole[own], disturbs=(name, at) in broken)
        return found


def _by_name(scores: pa.ChunkedArray) -> dict[str, Array]:
    """Turns a map for each row into an array for each name, with NaN where a row has no score."""
    names = sorted({name for chunk in scores.chunks for name in chunk.keys.unique().to_pylist()})
    return {name: pc.map_lookup(scores, name, "first").to_numpy() for name in names}


def _padded(lists: pa.ChunkedArray, width: int) -> Array:
    lengths = pc.list_value_length(lists).to_numpy()
    padded = np.full((len(lengths), width), -np.inf)
    padded[np.arange(width) < lengths[:, None]] = pc.list_flatten(lists).to_numpy()
    return padded
