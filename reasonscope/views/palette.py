"""Which colour a task, vector or other series gets."""

import re
import zlib
from collections.abc import Iterable
from itertools import chain

from reasonscope.views.markup import BLUE, GREEN, GREY, ORANGE, RED

_RESERVED = {
    "deductive|justlogic": ["#8a63d2", "#c0a0f2"],
    "inductive|deer": [GREEN, "#68cfab"],
    "abductive|art": ["#d6538f", "#f09bc1"],
}
_BASELINES = {"unsteered", "baseline", "random", "shuffled", "majority", "chance", "published"}
_MUTED = [GREY, "#b89b72", "#4f7f8c", "#9b7f9e"]  # so that two controls can be told apart
_OTHERS = [BLUE, ORANGE, "#a39312", "#1fa9c4", "#a5694f", RED]
_DISTINCT = 4  # the rest of those lie near a reserved colour, so they come later


def colours(names: Iterable[str], by_name: bool = True, baselines: bool = True) -> dict[str, str]:
    """A colour for each name: grey, then other muted ones, for baselines, and bright for the rest.

    A name keeps its colour from chart to chart, unless an earlier name in the chart has it: the
    second name of one kind of reasoning gets a paler shade. Without `by_name`, other names take
    the colours in order. Without `baselines`, no name is taken for one.
    """
    found: dict[str, str] = {}
    for name in dict.fromkeys(names):
        start = zlib.crc32(name.encode()) % _DISTINCT * by_name
        words = set(re.findall("[a-z]+", name.lower()))
        shades = next((s for key, s in _RESERVED.items() if words & set(key.split("|"))), [])
        wanted = [*shades, *_OTHERS[start:], *_OTHERS[:start], *chain(*_RESERVED.values())]
        wanted = _MUTED + wanted if baselines and words & _BASELINES else wanted
        found[name] = next((colour for colour in wanted if colour not in found.values()), wanted[0])
    return found
