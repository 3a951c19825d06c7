import json

import pytest

from reasonscope.backend.model import ModelCard, read_card
from reasonscope.errors import UserError
from reasonscope.precompute.stages import contrasts, items
from reasonscope.study import Study

LONG = "so very long " * 70_000


@pytest.fixture(autouse=True)
def little_is_tokenised(monkeypatch):
    sizes, tokenise = [], ModelCard._tokenise
    monkeypatch.setattr(
        ModelCard, "_tokenise", lambda card, text: sizes.append(len(text)) or tokenise(card, text)
    )
    yield
    assert 0 < sum(sizes) < len(LONG) / 10


def test_an_over_long_prompt_is_refused_by_item(talker, tmp_path):
    rows = [{"q": "Hi", "name": "short"}, {"q": LONG, "name": "essay"}]
    (path := tmp_path / "asks.json").write_text(json.dumps(rows))
    task = {"file": path, "id": "name", "weak_prompt": "{q}", "pattern": "sad"}
    study = Study(model=str(talker), layer=1, tasks={"mood": task})
    with pytest.raises(UserError, match=r"^Task mood, item essay of asks\.json, weak .* not fit"):
        items.prompt_lengths(read_card(talker), items.load_tasks(study)["mood"], {})


@pytest.mark.parametrize(
    ("changes", "where"),
    [
        ({"negative": ["Sunny.", LONG]}, "Negative text 2 in contrasts.tone"),
        ({"prompt": LONG}, "contrasts.tone.prompt"),
    ],
)
def test_an_over_long_contrast_is_refused_by_text(talker, changes, where):
    tone = {"positive": ["Gloomy."], "negative": ["Sunny."], **changes}
    with pytest.raises(UserError, match=f"^{where}: .* not fit"):
        contrasts.check(Study(model=str(talker), layer=1, contrasts={"tone": tone}))
