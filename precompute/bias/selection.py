"""Which puzzles a study asks, of which models, and which of them the mechanism looks into."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from reasonscope.precompute.bias.ontology import HIDDEN, Puzzle, generate
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.bias import Bias, Format


def settings(study: Study) -> Bias:
    """The study's [bias] section, for stages that run only if it has one."""
    assert study.bias
    return study.bias


def has_mechanism(study: Study) -> bool:
    """Whether the study looks inside its own model."""
    return bool(study.model and study.bias and study.bias.mechanism.enabled)


def limited(study: Study, items: int) -> int:
    """A number of items, lowered to the run's limit if it has one."""
    return min(items, study.limit or items)


def local_models(study: Study) -> list[str]:
    """The models that run here. The study's own comes last, as later stages need it loaded."""
    others = [model for model in settings(study).models if model != study.model]
    return [*others, study.model] if study.model else others


def groups(
    study: Study, sets: Iterable[str], formats: Iterable[Format], items: int
) -> Iterator[list[Puzzle]]:
    """Test puzzles, in a list for each set and format, so that adding one recomputes no other."""
    for format, name in product(formats, sets):
        labels = ("h1", "h2") if name == "set1" else (name,)
        indices = range(limited(study, items))
        yield [generate(label, i, study.seed, format) for i in indices for label in labels]


def asked(study: Study, items: int | None = None) -> list[list[Puzzle]]:
    """The `groups` that every model is asked, with the study's number of items or the given one."""
    bias = settings(study)
    trees = [f"{hidden}{height}" for height in bias.heights for hidden in HIDDEN]
    return list(groups(study, [*bias.sets, *trees], bias.formats, items or bias.items))


def draw(study: Study, indices: Iterable[int], condition: str | None = None) -> list[Puzzle]:
    """Train puzzles for the mechanism, from its set unless another `condition` is given."""
    bias = settings(study)
    condition = condition or bias.mechanism.set.replace("set1", "h2")
    return [generate(condition, i, study.seed, bias.formats[0], "train") for i in indices]


@dataclass(frozen=True)
class Sample:
    """Puzzles, with whether the model answered each with the parent."""

    puzzles: list[Puzzle]
    parent: list[bool]
    template: dict[str, Any]

    @property
    def rarer(self) -> int:
        """How many puzzles got the less common answer."""
        return min(sum(self.parent), len(self.parent) - sum(self.parent))


def answered(study: Study, results: Tables) -> Sample:
    """The train puzzles that were answered with the child or the parent, up to `items` of each."""
    mechanism = settings(study).mechanism
    rows = results.rows(
        """SELECT item, level = 'parent' AS parent FROM bias_answers
        WHERE split = 'train' AND level IN ('child', 'parent')
        QUALIFY row_number() OVER (PARTITION BY level ORDER BY item) <= ? ORDER BY item""",
        [max(mechanism.items, mechanism.min_class)],
    )
    puzzles = draw(study, [row["item"] for row in rows])
    return Sample(puzzles, [row["parent"] for row in rows], study.chat_template)
