"""The rule by which dev chooses the weights of the refinement."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reasonscope.evidence import claims
from reasonscope.evidence.answers import Answers
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.stats import CHANGE, Estimate

APART = 0.7  # Up to this cosine, over half of a vector's squared length is not along the other.
LEVEL = 0.05  # two-sided, divided among the rivals


class Arms(NamedTuple):
    """One task's dev answers: unsteered, and under two settings, each at its strength."""

    unsteered: Answers
    start: Answers
    rival: Answers


class Lead(NamedTuple):
    """How a rival setting compares with the start, over all the tasks."""

    gain: Estimate  # in the measure that chooses strengths; the mean over tasks
    items: int
    sound: bool  # On no task does it lose the fluency or the answers that the start keeps.


def lead(tasks: Sequence[Arms]) -> Lead:
    """Returns the rival's lead on the items that it answered, given each task's arms."""
    gains, errors, groups, items, sound = [], [], 0, 0, True
    for unsteered, start, rival in tasks:
        old, new = Measures(unsteered, start.shared_with(rival)), Measures(unsteered, rival)
        paired = claims.adjusted(Measures(start, rival)).change
        gains.append(claims.merit(new) - claims.merit(old))
        errors.append(paired.se)
        groups, items = groups + paired.n, items + new.items
        was, now = claims.standing(old), claims.standing(new)
        sound &= now.fluent >= was.fluent and now.usable >= was.usable
    error = np.linalg.norm(errors) / len(tasks)
    return Lead(Estimate(np.mean(gains), error, groups, CHANGE), items, sound)


def winner(leads: Sequence[Lead]) -> int | None:
    """Returns the index of the best rival that is clearly ahead, or None to keep the start."""
    clear = [
        n
        for n, each in enumerate(leads)
        if each.sound and claims.moved(each.gain, LEVEL / len(leads), claims.LEAST) > 0
    ]
    return max(clear, key=lambda n: leads[n].gain.value, default=None)
