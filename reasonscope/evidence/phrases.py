"""The few tokens of a reply that steering made likeliest."""

from collections.abc import Sequence
from typing import Any

LONGEST = 5  # tokens


NOISE = 1e-3  # a smaller shift is rounding


def describe(pieces: Sequence[str], shifts: Sequence[float]) -> dict[str, Any]:
    """The window of at most `LONGEST` tokens with the largest sum; of equals, the shortest."""
    felt = [shift if abs(shift) > NOISE else 0.0 for shift in shifts]
    windows = (
        (start, start + length)
        for length in range(1, LONGEST + 1)
        for start in range(len(shifts) - length + 1)
    )
    start, stop = max(windows, key=lambda ends: sum(felt[slice(*ends)]))
    total, text = sum(felt[start:stop]), " ".join("".join(pieces[start:stop]).split())
    phrase = text if text and total > 0 else None
    return {"start": start, "stop": stop, "total": total, "phrase": phrase}
