"""Where the choice between child and parent can be read inside a model, and where it is used."""

from reasonscope.precompute.bias import asking
from reasonscope.precompute.bias.decoding import FEWEST
from reasonscope.precompute.bias.mechanism import note, patch_pairs, read_answers, read_structure
from reasonscope.precompute.bias.selection import answered, draw, has_mechanism, limited, settings
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, card_of, ready
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.pairs import steering_layer
from reasonscope.store import Tables
from reasonscope.study import Study


def _too_few(results: Tables, drawn: int, rarer: int) -> Part:
    """The note that too few of the `drawn` puzzles got the rarer answer."""
    count = "SELECT count(*) FROM bias_answers WHERE split = 'train' AND level = ?"
    child, parent = (results.value(count, [level]) for level in ("child", "parent"))
    so = "too few for the answer probe, SAE features and the parent-minus-child direction"
    message = (
        f"Of {drawn} puzzles drawn for the mechanism, {parent} were answered with the parent and "
        f"{child} with the child: {so if rarer < FEWEST else 'so few that results will be rough'}. "
        "Raise bias.mechanism.max_items, or try another set."
    )
    if 2 * (child + parent) < drawn:
        message += ' Most replies held no usable rule: put "likelihood" first in bias.readouts.'
    return ready(note(message))


def plan(study: Study, results: Tables) -> Plan:
    """Ask puzzles until both answers are common enough, then probe and patch them."""
    assert study.model
    own, model = settings(study).mechanism, study.model
    step = max(limited(study, own.items), 2 * FEWEST)
    most, drawn = max(limited(study, own.max_items), step), 0
    # A whole rule's likelihood depends on later tokens too, which probes and patches do not see.
    written = settings(study).readouts[0] == "written"
    readout: asking.AnyReadout = "written" if written else "first_token"
    while (sample := answered(study, results)).rarer < own.min_class and drawn < most:
        puzzles = draw(study, range(drawn, drawn := min(drawn + step, most)))
        yield [asking.stored(puzzles), asking.ask(study, results, model, readout, puzzles)]

    parts = [
        Part(read_structure, (probe, draw(study, range(step), tree), study.chat_template), model)
        for probe, tree in (("concept", None), ("subsumption", "property3"))
    ]
    if sample.puzzles:
        layer = steering_layer(study, results)
        parts.append(Part(read_answers, (sample, layer, study.steer_from), model))
        parts.append(Part(patch_pairs, (sample, study.seed, limited(study, own.pairs)), model))
    if sample.rarer < own.min_class:
        parts.append(_too_few(results, drawn, sample.rarer))
    yield parts


def check(study: Study) -> None:
    """Refuse a layer that the model lacks."""
    for layer in study.layers:
        check_layer(card_of(study), layer)


STAGE = Stage("mechanism", plan, ("layers",), wanted=has_mechanism, check=check)
