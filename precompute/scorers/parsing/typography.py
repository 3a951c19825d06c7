"""One spelling for what only looks different, so that no parser needs to know about typography."""

import re
import unicodedata
from collections.abc import Sequence

# Unicode's normal forms keep these apart from their ASCII look-alikes, or keep them though unseen.
_ASCII = str.maketrans(
    "‘’ʼ“”‐‒–−⁄", "'''\"\"----/", "\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\r"
)
_UNIT = re.compile(
    r"(?P<power>[¹²³⁰⁴-⁻]+)|(?P<part>[¼-¾⅐-⅞])|.[\u0300-\u036f\u1160-\u11ff\u3099\u309a]{0,8}",
    re.DOTALL,
)
_APART = {"power": "^", "part": " "}  # or 4² would become 42, and 4½ would become 41/2


def normalise(text: str) -> tuple[str, Sequence[int]]:
    """Return the text in NFKC with plain quotes and dashes, and a map back to the original.

    The map gives an offset in `text` for each offset in the result, its end included.
    """
    if text.isascii() and "\r" not in text:
        return text, range(len(text) + 1)
    pieces, origins = [], []
    for unit in _UNIT.finditer(text):
        piece = unicodedata.normalize("NFKC", unit[0]).translate(_ASCII)
        pieces.append(_APART.get(unit.lastgroup or "", "") + piece)
        origins += [unit.start()] * len(pieces[-1])
    return "".join(pieces), [*origins, len(text)]


def normal(text: str) -> str:
    """`normalise` without the offsets."""
    return normalise(text)[0]
