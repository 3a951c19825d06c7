"""Code with no source file, as in a notebook, is known by all that can change its result."""

import os
import subprocess
import sys

import pytest

from reasonscope.disk.live_fingerprint import live_fingerprint

CELL = '''
import functools, re, threading
from dataclasses import dataclass
import numpy as np
from reasonscope import thoughts

WORDS, PATTERN, WEIGHTS = {"sad", "low", "blue"}, re.compile("a+"), np.array([1.5, 2.5])
LOCK, UNUSED = threading.Lock(), 10

@functools.cache
def helper(text, times=11):
    return helper(text[1:]) if text else times

@dataclass
class Rule:
    size: int
    limit = 12

    @property
    def share(self):
        return self.size / 13

def make(offset):
    def grade(text):
        """Says what it does."""
        import math
        with LOCK:  # a comment
            found = [word for word in text.split() if word in WORDS or PATTERN.match(word)]
        total = math.floor(np.sum(WEIGHTS, axis=0))
        return RULE.share + helper(text) + offset + total, thoughts.split_thought
    return grade

RULE = Rule(14)
grade = functools.partial(make(15), text="a 16")
'''


def hashed(cell):
    exec(cell, scope := {"__name__": "__main__"})
    return live_fingerprint(scope["grade"])


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        *[(str(n), "0", n != 10) for n in range(10, 17)],
        ('"low"', '"high"', True),
        ("a+", "a*", True),
        ("2.5", "3.5", True),
        (" or ", " and ", True),
        ("floor", "ceil", True),
        ("axis=", "initial=", True),
        ("Says what", "Tells what", False),
        ("# a comment", "\n\n", False),
    ],
)
def test_an_edit_counts_if_it_can_change_a_result(old, new, counts):
    assert old in CELL
    assert (hashed(CELL) != hashed(CELL.replace(old, new))) == counts


def test_the_hash_is_the_same_in_another_process_and_names_the_packages_own_code():
    found, roots = hashed(CELL)
    program = (
        f"{CELL}\nfrom {live_fingerprint.__module__} import *\nprint(live_fingerprint(grade)[0])"
    )
    other = os.environ | {"PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=other, text=True)
        == f"{found}\n"
    )
    assert roots == {("reasonscope.thoughts", "split_thought")}


@pytest.mark.parametrize(
    "cell",
    [
        "import own_helpers\ngrade = lambda: own_helpers.limit()",
        "def grade():\n    from own_helpers import limit\n    return limit()",
    ],
)
def test_a_users_other_modules_are_followed(cell, tmp_path, monkeypatch):
    (tmp_path / "own_helpers.py").write_text("LIMIT = 1\ndef limit(): return LIMIT")
    monkeypatch.syspath_prepend(tmp_path)
    before = hashed(cell)
    sys.modules["own_helpers"].LIMIT = 2
    assert hashed(cell) != before
    del sys.modules["own_helpers"]


def test_tensors_count_by_their_values():
    cell = "import torch\nW = torch.nn.Parameter(torch.ones(2, 3).bfloat16().T)\ngrade = lambda: W"
    assert hashed(cell) == hashed(cell) != hashed(cell.replace("ones", "zeros"))
