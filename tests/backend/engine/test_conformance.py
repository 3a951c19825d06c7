"""The conformance run: every decoder family against plain transformers hooks."""

import re
import runpy
from types import SimpleNamespace

import families
import pytest
import torch
from paths import ROOT

from reasonscope.backend.engine import edits, load_engine
from reasonscope.backend.model import read_card

conformance = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/conformance.py"))
QUICK = ["smollm3", "phi", "olmo2", "granite", "gpt2", "gpt_neox", "qwen3_moe", "deepseek_v3"]


def documented_paths():
    """Each family in the manual's table, and the path that the table gives it."""
    lines = (ROOT / "docs/models.md").read_text(encoding="utf-8").splitlines()
    rows = [line.split(" | ") for line in lines if re.match(r"\| \w+ \(\d+\) \|", line)]
    return {name: row[0].split()[1] for row in rows for name in row[2].split(", ")}


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in families.FAMILIES],
)
def test_a_family_equals_plain_hooks_on_the_path_that_the_manual_gives(family):
    outcome = conformance.conform(family)
    assert outcome.passed, outcome
    assert outcome.path == documented_paths().get(family, outcome.path), outcome


def test_the_manual_puts_at_least_40_installed_families_on_the_fast_engine():
    fast = {name for name, path in documented_paths().items() if path == "fast"}
    assert len(fast.intersection(families.FAMILIES)) >= 40 and fast.issuperset(QUICK)


def test_steering_that_is_a_little_too_weak_fails(monkeypatch):
    apply = edits.apply
    monkeypatch.setattr(edits, "apply", lambda x, *rest: x.lerp(apply(x, *rest), 0.99))
    outcome = conformance.conform("llama")
    assert outcome.path == "fast" and not outcome.passed
    assert "FAILED: fast (1)" in conformance.table([outcome])


@pytest.mark.slow
def test_gpt2_with_real_weights_equals_a_plain_hook():
    name = "openai-community/gpt2"
    engine = load_engine(read_card(name), "cpu", max_rows=8)
    errors = conformance.compare(engine, conformance.Oracle(name, "cpu", "float32", 12))
    assert engine.plain_reason is None
    assert (torch.tensor(errors) <= torch.tensor(conformance.LIMITS["float32"])).all(), errors
