"""The fixed-bias study's puzzles, answered by every model, and by its own under steering."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product

from reasonscope.clients.chat import Chat, key_for
from reasonscope.errors import UserError
from reasonscope.precompute.bias import asking
from reasonscope.precompute.bias.ontology import HIDDEN, Puzzle, generate
from reasonscope.precompute.runtime.stage import Plan, Stage, card_of
from reasonscope.precompute.sweep.checks import check_context, check_template
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.bias import Format

STEERED_SETS = ("set1", "siblings", "exception")
STEERED_KINDS = ("naive", "complementary", "generalisation")

log = logging.getLogger(__name__)
_failed_trials: dict[str, str] = {}  # by label: what `try_hosted` found, for `plan_hosted`


def limited(study: Study, items: int) -> int:
    return min(items, study.limit or items)


def _groups(
    study: Study, sets: Iterable[str], formats: Iterable[Format], items: int
) -> Iterator[list[Puzzle]]:
    """A list for each set and format, so that adding one recomputes no other."""
    for format in formats:
        for name in sets:
            labels = ("h1", "h2") if name == "set1" else (name,)
            indices = range(limited(study, items))
            yield [generate(label, i, study.seed, format) for i in indices for label in labels]


def _asked(study: Study, items: int) -> list[list[Puzzle]]:
    assert study.bias
    trees = [f"{hidden}{height}" for height in study.bias.heights for hidden in HIDDEN]
    return list(_groups(study, [*study.bias.sets, *trees], study.bias.formats, items))


def _local(study: Study) -> list[str]:
    """The study's own model comes last, as later stages need it loaded."""
    assert study.bias
    others = [model for model in study.bias.models if model != study.model]
    return [*others, study.model] if study.model else others


def check_hosted(study: Study) -> None:
    assert study.bias
    for hosted in study.bias.hosted:
        key_for(hosted.base_url)
        if hosted.label == study.model:
            raise UserError(f"{hosted.label} is both local and hosted: give the hosted one a name.")


def check(study: Study) -> None:
    assert study.bias
    if study.model:
        check_template(card_of(study), study)
    for model in _local(study):
        card, budget = card_of(study, model), asking.thinking_of(study, model).budget or 0
        lengths: dict[tuple[str, str], int] = {
            (p.condition, p.format): len(asking.pose(card, p, study.chat_template).prompt)
            for group in _asked(study, 2)
            for p in group
        }
        check_context(card, "bias", lengths, study.bias.max_new_tokens + budget)


def preview(study: Study) -> Iterator[str]:
    """For a dry run: a prompt in each format, and how many each model is sent."""
    assert study.bias
    groups = _asked(study, 1)
    for puzzle in {group[0].format: group[0] for group in reversed(groups)}.values():
        yield f"--- bias, {puzzle.condition}, {puzzle.format} (gold: {puzzle.say(puzzle.rule)})"
        yield puzzle.prompt
    count = sum(map(len, groups)) * limited(study, study.bias.items)
    for model in _local(study):
        yield f"{model} answers {count:,} puzzles ({', '.join(study.bias.readouts)})."
    for hosted in study.bias.hosted:
        yield f"{hosted.label} gets {count:,} calls at {hosted.base_url}, less any that are cached."


def try_hosted(study: Study) -> None:
    """One call to each hosted model. One that fails is named now, and is left out of this run."""
    assert study.bias
    models, groups = study.bias.hosted, _asked(study, study.bias.items)
    questions = asking.hosted_questions(chain(*groups))
    with ThreadPoolExecutor(len(models)) as pool:
        outcomes = list(pool.map(lambda hosted: Chat(hosted).trial(questions), models))
    failed = {hosted.label: why for hosted, why in zip(models, outcomes, strict=True) if why}
    _failed_trials.clear()
    _failed_trials.update(failed)
    if len(failed) == len(models) and not _local(study):
        raise UserError(_no_answers(failed))
    if failed:
        log.warning("%s The other models go on.", _no_answers(failed))


def _no_answers(reasons: Mapping[str, str]) -> str:
    sentences = [f"Every call to {model} failed: it {why}." for model, why in reasons.items()]
    return " ".join([*sentences, "Check [[bias.hosted]], and run again."])


def plan_hosted(study: Study, results: Tables) -> Plan:
    assert study.bias
    models = [
        asking.Tried(hosted=hosted, failure=_failed_trials.get(hosted.label))
        for hosted in study.bias.hosted
    ]
    yield [
        asking.ask(results, asking.hosted_parts(model, group), group)
        for group in _asked(study, study.bias.items)
        for model in models
    ]
    if silent := results.rows(
        """SELECT model, mode(finish) AS why FROM bias_answers
        GROUP BY 1 HAVING count(text) = 0 ORDER BY 1"""
    ):
        raise UserError(_no_answers({row["model"]: row["why"] for row in silent}))


def plan(study: Study, results: Tables) -> Plan:
    assert study.bias
    groups = _asked(study, study.bias.items)
    yield [*map(asking.stored, groups)]
    for model in _local(study):
        yield [
            asking.ask(results, asking.local_parts(study, model, readout, group), group)
            for readout in sorted(study.bias.readouts, reverse=True)  # the slower first
            for group in groups
        ]


def _steers(study: Study) -> bool:
    bias = study.bias
    if not (bias and study.model and bias.strengths != () and {*bias.sets} & {*STEERED_SETS}):
        return False
    return bool(bias.mechanism.enabled or study.tasks)


def plan_steering(study: Study, results: Tables) -> Plan:
    assert study.bias and study.model
    bias = study.bias
    sets = [name for name in STEERED_SETS if name in bias.sets]
    groups = list(_groups(study, sets, bias.formats[:1], min(bias.items, bias.steered_items)))
    strengths = sorted(set(bias.strengths or study.strengths) - {0})
    vectors, readout = results.vectors(kind=STEERED_KINDS).values(), bias.readouts[0]
    lanes = []
    for group, vector in product(groups, vectors):
        parts = asking.local_parts(study, study.model, readout, group, vector, strengths)
        lanes.append(asking.ask(results, parts, group))
    yield lanes


def _has_hosted(study: Study) -> bool:
    return bool(study.bias and study.bias.hosted)


# It computes nothing. It is a stage so that its calls can come before other stages' downloads.
TRY_HOSTED = Stage(
    "try-hosted",
    lambda study, results: iter(()),
    wanted=_has_hosted,
    check=check_hosted,
    fetch=try_hosted,
)
HOSTED = Stage("hosted", plan_hosted, ("try-hosted",), wanted=_has_hosted)
STAGE = Stage("behaviour", plan, uses=("hosted",), wanted=lambda study: study.bias, check=check)
STEERING = Stage(
    "steer-bias",
    plan_steering,
    ("behaviour", "mechanism", "vectors"),
    uses=("refine",),
    wanted=_steers,
)
