"""What is said about a training before any weights load."""

import pytest
import tiny

from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import resolve
from reasonscope.precompute.stages import judges, trained
from reasonscope.study import Study


@pytest.fixture
def study():
    return lambda **keys: resolve(Study(model=str(tiny.folder()), **keys))


def test_a_judge_that_only_gives_the_reward_is_tried_and_named(study):
    judge = {"rubric": "Is it kind?", "model": "m", "base_url": "http://judge.invalid/v1"}
    asked = study(
        tasks={"sums": {"puzzles": "arithmetic", "train": 8, "dev": 4, "test": 4}},
        scorers={"kind": judge},
        trained={"v": {"task": "sums", "objective": "reward", "scorer": "kind"}},
    )
    assert list(judges.used(asked)) == ["kind"]
    assert "judge.invalid" in next(trained.preview(asked))


@pytest.mark.parametrize(
    ("contrast", "part", "message"),
    [
        ({"positive_prompt": ["Be kind."], "negative_prompt": ["Be rude."]}, "both", "pairs of"),
        ({"positive": ["Thanks."], "negative": ["Go away."]}, "answer", "thinking.steer"),
    ],
)
def test_a_contrast_that_cannot_be_trained_on_is_refused(study, contrast, part, message):
    keys = {"contrasts": {"c": contrast}, "trained": {"v": {"contrast": "c"}}}
    with pytest.raises(UserError, match=message):
        trained.check(study(**keys, thinking={"steer": part}))
