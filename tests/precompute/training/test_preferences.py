"""What a vector that never reads the question can do to the answer objective's loss."""

import numpy as np
import pandas as pd
import pytest
import torch

from reasonscope.backend.training.blocks import Example, Reply
from reasonscope.errors import UserError
from reasonscope.precompute.stages import trained
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.training import examples, ranking
from reasonscope.study import Study


@pytest.fixture
def study(tmp_path):
    rng, count = np.random.default_rng(0), 400
    table = {"question": range(count), "label": rng.choice(["A", "B"], count)}
    table |= {"number": rng.choice([4, 5], count, p=[0.15, 0.85])}
    table |= {side: [side * n for n in rng.integers(5, 60, count)] for side in "xy"}
    pd.DataFrame(table).to_csv(tmp_path / "q.csv", index=False)
    keys = {"file": tmp_path / "q.csv", "weak_prompt": "{question}"}
    return lambda **own: Study(model="a/b", tasks={"t": keys | own}, trained={"v": {"task": "t"}})


def change(study, preference):
    """How the loss moves when each option's score gains `preference(option)`."""
    task = load_tasks(study)["t"]
    items = examples._with_options(task.split("train"))
    labels = ranking.answer_labels(
        [
            examples.Ranked(
                Example([1], [Reply(list(option.encode())) for option in item.options]),
                tuple(option == item.gold for option in item.options),
                traits,
            )
            for item, traits in zip(items, examples._traits(items, task), strict=True)
        ]
    )
    scores = torch.tensor([[float(preference(o)) for item in items for o in item.options]])
    return float(labels.ranking_loss(scores) - labels.ranking_loss(0 * scores)) / len(items)


def test_a_length_counts_for_nothing_even_if_it_gives_no_answer_away(study):
    asked = study(gold="label", choices=["x", "y"], readout="likelihood")
    assert abs(change(asked, lambda option: -0.3 * len(option))) < 1e-4


def test_nor_does_a_common_open_answer(study):
    assert abs(change(study(gold="number", scorer="number"), lambda x: 0.5 * (x == "5"))) < 1e-4


def test_but_a_behaviour_that_is_one_answer_is_learnt(study):
    asked = study(target="Yes", options=["Yes", "No"], weak_prompt="{question} Say Yes or No.")
    assert change(asked, lambda option: 3 * (option == "Yes")) < -0.5


def test_and_a_target_that_is_always_one_label_must_be_shuffled(study):
    def check(**more):
        asked = study(target="A", choices=["x", "y"], weak_prompt="{question}\n{choices}", **more)
        trained._check_task(asked, asked.trained["v"], load_tasks(asked)["t"])

    check(shuffle=True)
    with pytest.raises(UserError, match="shuffle = true"):
        check()
