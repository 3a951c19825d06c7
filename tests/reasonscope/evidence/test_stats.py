import numpy as np
import pytest
from scipy import stats as reference
from sklearn.metrics import roc_auc_score

from reasonscope.evidence import stats
from reasonscope.evidence.stats import SHARE


def covers(estimate, truth):
    return np.mean((estimate.low <= truth) & (truth <= estimate.high))


@pytest.mark.parametrize("n", [5, 12, 24, 200])
@pytest.mark.parametrize("truth", [0.02, 0.1, 0.4, 0.9])
def test_shares_are_covered_at_any_size(n, truth):
    studies = np.random.default_rng(0).random((n, 4000)) < truth
    assert covers(stats.mean(studies, bounds=SHARE), truth) >= 0.93


def test_samples_of_an_item_are_not_counted_as_independent():
    rng = np.random.default_rng(0)
    skill = rng.beta(0.3, 0.3, (40, 2000)).repeat(5, axis=0)
    correct = rng.random(skill.shape) < skill
    assert 0.94 <= covers(stats.mean(correct, np.arange(40).repeat(5), SHARE), 0.5) <= 0.975
    assert covers(stats.mean(correct, bounds=SHARE), 0.5) < 0.8


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_the_paired_test_holds_its_level(rate):
    a, b = np.random.default_rng(0).random((2, 60, 5000)) < rate
    assert np.mean(stats.difference(a, b, bounds=SHARE).p() < 0.05) <= 0.055


def test_equal_data_keep_their_uncertainty():
    none = stats.mean(np.zeros(24), bounds=SHARE)
    assert (none.value, none.low) == (0, 0) and 0.1 < none.high < 0.15
    same = stats.difference(np.ones(24), np.ones(24), bounds=SHARE)
    assert same.p() == 1 and same.low == -same.high < -0.1
    assert stats.mean(np.zeros(24)).p() == 1


def test_one_group_or_none_says_nothing():
    one = stats.mean([1, 1, 0], ["a", "a", "a"], SHARE)
    assert (one.low, one.high, one.p()) == (0, 1, 1)
    assert np.isnan(stats.mean([]).value) and stats.mean([]).p() == 1
    assert stats.interval(lambda w: stats.average(w, []), []).p() == 1


def test_the_closed_form_is_the_bootstrap():
    rng = np.random.default_rng(0)
    groups = rng.integers(300, size=900)
    values = rng.normal(size=(300, 2))[groups] + rng.normal(size=(900, 2))
    values[rng.random(values.shape) < 0.1] = np.nan
    exact = stats.mean(values, groups)
    drawn = stats.interval(lambda w: stats.average(w, values), groups)
    np.testing.assert_allclose(exact.value, np.nanmean(values, axis=0))
    np.testing.assert_allclose(drawn.value, exact.value)
    np.testing.assert_allclose(drawn.se, exact.se, rtol=0.1)


def test_auc_equals_scikit_learn_with_ties_and_weights():
    rng = np.random.default_rng(0)
    scores, positive = rng.integers(6, size=80), rng.random(80) < 0.3
    assert stats.auc(scores, positive) == pytest.approx(roc_auc_score(positive, scores))
    weights = np.where(positive, 1, rng.integers(4, size=80))
    wins = stats.beaten(scores[positive], scores[~positive], weights[~positive])
    assert wins.mean() == pytest.approx(roc_auc_score(positive, scores, sample_weight=weights))


def test_false_discovery_treats_a_missing_test_as_failed():
    expected = reference.false_discovery_control([0.01, 0.04, 1.0])
    np.testing.assert_allclose(stats.false_discovery([0.01, 0.04, np.nan]), expected)


def test_false_discovery_equals_scipys():
    p = np.random.default_rng(0).random(300).round(2) ** 3  # with ties
    np.testing.assert_allclose(stats.false_discovery(p), reference.false_discovery_control(p))
