"""A slice of benchmarks/verdict_zoo.py: vectors of known truth, through the whole pipeline."""

import pytest
import zoo

from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study.files import load_study
from reasonscope.views import findings


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    zoo.save_model(folder := tmp_path_factory.mktemp("zoo"))
    return folder


def judged(folder, model, layout, truths, **sizes):
    path, right = zoo.write_study(folder, model, layout, 0, truths, **sizes)
    run_study(load_study(path), folder / "run", only="verdicts")
    with Results(folder / "run") as results:
        found = {finding.vector: finding for finding in findings.verdicts(results)}
    assert {name: {finding.verdict} for name, finding in found.items()} == right
    return found


@pytest.mark.parametrize(
    ("layout", "truth", "favourite"),
    [
        ("letters_reordered", "label_strong", "“B”"),
        pytest.param(
            "words_right_first", "position", "the option shown first", marks=pytest.mark.slow
        ),
        ("choices_telling", "word", "options with the word “nice”"),
        pytest.param("behaviour_always_a", "label", "“A”", marks=pytest.mark.slow),
        ("open_number", "label", "“12”"),
    ],
)
def test_a_blind_vector_that_raises_the_score_is_a_bias(tmp_path, model, layout, truth, favourite):
    (finding,) = judged(tmp_path, model, layout, [truth], dev=20, test=150).values()
    way = "towards" if finding.shown_at > 0 else "away from"
    assert f"{way} {favourite}" in finding.headline


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["inline", "lopsided_committed", "behaviour_yes_no"])
def test_every_truth_gets_its_verdict(tmp_path, model, layout):
    found = judged(tmp_path, model, layout, None)
    for name in {"gain_with_bias", "behaviour_with_bias"} & set(found):
        assert "the share of answers for" in found[name].aspects["Bias"]
