"""The fixed-bias study's puzzles, answered by every model, and by its own under steering."""

from collections.abc import Iterator
from itertools import chain, product

from reasonscope.errors import UserError
from reasonscope.precompute.bias import asking, hosted
from reasonscope.precompute.bias.prompts import as_choice
from reasonscope.precompute.bias.selection import asked, groups, limited, local_models, settings
from reasonscope.precompute.runtime.stage import Plan, Stage, card_of
from reasonscope.precompute.sweep.checks import check_context, check_template
from reasonscope.precompute.sweep.replay import task_vectors
from reasonscope.store import Tables
from reasonscope.study import Study

STEERED_SETS = ("set1", "siblings", "exception")


def check(study: Study) -> None:
    """Refuse a local model whose template or context does not suit the puzzles."""
    if study.model:
        check_template(card_of(study), study)
    for model in local_models(study):
        card, budget = card_of(study, model), asking.thinking_of(study, model).budget or 0
        lengths: dict[tuple[str, str], int] = {
            (p.condition, p.format): len(as_choice(card, p, study.chat_template).row.prompt)
            for p in chain(*asked(study, 2))
        }
        check_context(card, "bias", lengths, settings(study).max_new_tokens + budget)


def preview(study: Study) -> Iterator[str]:
    """The lines of a dry run: a prompt in each format, and how many each model is sent."""
    bias, firsts = settings(study), asked(study, 1)
    for puzzle in {group[0].format: group[0] for group in reversed(firsts)}.values():
        yield f"--- bias, {puzzle.condition}, {puzzle.format} (gold: {puzzle.say(puzzle.rule)})"
        yield puzzle.prompt
    count = sum(map(len, firsts)) * limited(study, bias.items)
    for model in local_models(study):
        yield f"{model} answers {count:,} puzzles ({', '.join(bias.readouts)})."
    for each in bias.hosted:
        yield f"{each.label} gets {count:,} calls at {each.base_url}, less any that are cached."


def plan_hosted(study: Study, results: Tables) -> Plan:
    """Ask every hosted model. The stage fails if one of them answered nothing."""
    models = settings(study).hosted
    yield [hosted.ask(results, model, group) for group in asked(study) for model in models]
    if silent := results.rows(
        """SELECT model, mode(finish) AS why FROM bias_answers
        GROUP BY 1 HAVING count(text) = 0 ORDER BY 1"""
    ):
        raise UserError(hosted.no_answers({row["model"]: row["why"] for row in silent}))


def plan(study: Study, results: Tables) -> Plan:
    """Store the puzzles, then ask one local model after another."""
    puzzles = asked(study)
    yield [*map(asking.stored, puzzles)]
    readouts = sorted(settings(study).readouts, reverse=True)  # "written" is slower, so goes first.
    for model in local_models(study):
        yield [asking.ask(study, results, model, *each) for each in product(readouts, puzzles)]


def _steers(study: Study) -> bool:
    bias = study.bias
    if not (bias and study.model and bias.strengths != () and {*bias.sets} & {*STEERED_SETS}):
        return False
    return bool(bias.mechanism.enabled or study.tasks)


def plan_steering(study: Study, results: Tables) -> Plan:
    """Ask the study's own model again, under the tasks' vectors and the mechanism's direction."""
    assert study.model
    bias = settings(study)
    sets = [name for name in STEERED_SETS if name in bias.sets]
    strengths = sorted(set(bias.strengths or study.strengths) - {0})
    vectors = [*results.vectors(role="exploratory").values(), *task_vectors(results)]
    yield [
        asking.ask(study, results, study.model, bias.readouts[0], group, vector, strengths)
        for group in groups(study, sets, bias.formats[:1], min(bias.items, bias.steered_items))
        for vector in vectors
    ]


def _has_hosted(study: Study) -> bool:
    return bool(study.bias and study.bias.hosted)


# This computes nothing. It is a stage so that its calls can come before other stages' downloads.
TRY_HOSTED = Stage(
    "try-hosted",
    lambda study, results: iter(()),
    wanted=_has_hosted,
    check=hosted.check,
    fetch=hosted.try_each,
)
HOSTED = Stage("hosted", plan_hosted, ("try-hosted",), wanted=_has_hosted)
STAGE = Stage("behaviour", plan, uses=("hosted",), wanted=lambda study: study.bias, check=check)
STEERING = Stage(
    "steer-bias", plan_steering, ("behaviour", "mechanism", "vectors"), _steers, uses=("refine",)
)
