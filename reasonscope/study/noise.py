"""The sampling noise of a study's replies, which the Live page must be able to draw again."""

import hashlib
import json


def sample_key(seed: int, task: str, item: str, sample: int) -> int:
    """The 60-bit key of the noise that all arms share for one sample of an item."""
    return int(hashlib.sha256(json.dumps([seed, task, item, sample]).encode()).hexdigest()[:15], 16)
