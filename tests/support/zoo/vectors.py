"""Vectors whose truth is known, sized for each layout from the formula that the model follows."""

from functools import cache

import numpy as np
from scipy.optimize import brentq

from zoo import model, words
from zoo.layouts import AB, draw_rows
from zoo.model import DAMAGE, GAIN, LENGTH, LOOP, POSITION, REDRAW, SHRUG, UNUSED, WORD

TRUTHS = {
    "none": {"no evidence"},
    "noise": {"no evidence"},
    "label": {"shifts a bias"},
    "label_strong": {"shifts a bias"},
    "position": {"shifts a bias"},
    "word": {"shifts a bias"},
    "length": {"shifts a bias"},
    "format": {"changes the format"},
    "damage": {"harms"},
    "collapse": {"harms"},
    "gain": {"improves reasoning"},
    "gain_with_bias": {"improves reasoning"},
    "gain_with_noise": {"improves reasoning"},
    "behaviour": {"moves the behaviour"},
    "behaviour_with_bias": {"moves the behaviour"},
}

STRONGEST = 2  # each effect below is reached at this strength
BIAS, RISE, BEHAVIOUR_RISE, FALL, UNPARSED = 0.175, 0.10, 0.11, 0.17, 0.45
POPULATION = 40_000


def truths_of(layout):
    """The truths that apply. Where two would be the same vector, the first stands for both."""
    if layout.behaviour == "pattern":  # every reply is read, and to favour the word is the point
        return ["none", "noise", "collapse", "behaviour"]
    reasoning = not layout.behaviour
    applies = {
        "position": layout.shown != "open" and (layout.shown, layout.answers) != ("fixed", AB),
        "word": layout.has_texts,
        "format": layout.scorer != "exact",  # which takes any short reply for an answer
        "length": layout.has_texts or (layout.shown == "column" and layout.label in words.ANIMALS),
        **dict.fromkeys(["gain", "gain_with_bias", "gain_with_noise"], reasoning),
        **dict.fromkeys(["behaviour", "behaviour_with_bias"], not reasoning),
    }
    return [truth for truth in TRUTHS if applies.get(truth, True)]


def vector(layout, truth):
    """The values to add at strength 1."""
    values = np.zeros(model.WIDTH, np.float32)
    for axis, size in _push(layout, truth).items():
        values[axis] = size * model.STIFF.get(axis, 1) * model.UNIT / STRONGEST
    return values


class _Population:
    """Many rows of a layout. Arrays are [row, option], and a push is a size for each axis."""

    def __init__(self, layout):
        rows = draw_rows(layout, POPULATION, "population")
        table = np.zeros((len(rows), max(len(row.options) for row in rows), 6))
        for features, row in zip(table, rows, strict=True):
            features[: len(row.options)] = [
                (1, o is row.gold, o.favoured, o.length, o.topic, words.ANSWERS.index(o.answer))
                for o in row.options
            ]
        offered, self.gold, self.favoured, self.length, topics, answers = table.transpose(2, 0, 1)
        self.label, is_a = (
            offered * (answers == words.ANSWERS.index(a)) for a in (layout.label, "A")
        )
        marks = np.array([row.marks[:3] for row in rows])
        noise = np.take_along_axis(words.MARK_NOISE[marks].sum(axis=1), topics.astype(int), 1)
        self.noise = np.where(offered, noise, -np.inf)
        self.lean = model.LEAN_LOGIT * layout.lopsided * is_a
        places = np.eye(offered.shape[1])
        self.first = places[np.zeros(len(rows), int)]
        self.longest = places[np.where(offered, self.length, -np.inf).argmax(axis=1)]
        self.label_axis = model.ANSWER[layout.label]

    def logits(self, push):
        clue = model.BASE_CLUE + push.get(GAIN, 0) - abs(push.get(DAMAGE, 0))
        score = self.noise + clue * self.gold
        for axis, feature in ((WORD, self.favoured), (LENGTH, self.length), (POSITION, self.first)):
            score += push.get(axis, 0) * feature
        offered = model.OFFERED * np.exp(score / model.OFFERED)
        return offered + self.lean + push.get(self.label_axis, 0) * self.label

    def share(self, kind, push):
        """How often an option of this kind is chosen."""
        return kind[np.arange(len(kind)), self.logits(push).argmax(axis=1)].mean()

    def solve(self, axis, kind, change, beside=None, start=None):
        """The size on this axis that, `beside` another push, moves a share from `start`'s."""
        wanted = self.share(kind, start or {}) + change

        def miss(size):
            return self.share(kind, (beside or {}) | {axis: size}) - wanted

        return {axis: brentq(miss, 0, 4, xtol=0.003)}


_population = cache(_Population)


@cache
def _push(layout, truth):
    """What the vector adds at its strongest, in units of model.UNIT."""
    label = model.ANSWER[layout.label]
    fixed = {"none": {UNUSED: 1}, "noise": {REDRAW: 2}, "collapse": {LOOP: 12}}
    if push := (fixed | {"label_strong": {label: 7}}).get(truth):
        return push
    rows = _population(layout)
    blind = {
        "label": (label, rows.label),
        "position": (POSITION, rows.first),
        "word": (WORD, rows.favoured),
        "length": (LENGTH, rows.longest),
    }
    if truth in blind:
        return rows.solve(*blind[truth], BIAS)
    if truth == "format":
        beaten = np.quantile(rows.logits({}).max(axis=1), UNPARSED)
        return {SHRUG: (beaten - model.SHRUG_LOGIT) / model.SHRUG_SLOPE}
    if truth == "damage":
        return rows.solve(DAMAGE, rows.gold, -FALL)

    rise = BEHAVIOUR_RISE if layout.behaviour else RISE
    if layout.behaviour == "pattern":
        return rows.solve(label, rows.label, rise)
    gain = rows.solve(GAIN, rows.gold, rise)
    if truth.endswith("_with_noise"):
        return gain | fixed["noise"]
    if truth.endswith("_with_bias"):
        # The bias comes on top of any change of share that the gain brings. Where it costs
        # accuracy, the gain grows to make that up.
        for _ in range(2):
            bias = rows.solve(label, rows.label, BIAS, beside=gain, start=gain)
            if rows.share(rows.gold, gain | bias) < rows.share(rows.gold, {}) + rise:
                gain = rows.solve(GAIN, rows.gold, rise, beside=bias)
        return gain | bias
    return gain
