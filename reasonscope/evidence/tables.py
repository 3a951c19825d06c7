"""A judgement as rows of the results file, without the task and arm that they all share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reasonscope.evidence import claims
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.rounds import Judgement, Question
from reasonscope.evidence.stats import Comparison
from reasonscope.evidence.stored import Row

ASPECTS = ("bias", "format", "harm", "fluency")


class Control(NamedTuple):
    """A control's name, kind and strength, and how it compares with the baseline."""

    name: str
    kind: str
    strength: float
    measures: Measures


def describe(
    question: Question,
    judgement: Judgement,
    controls: Sequence[Control],
) -> dict[str, list[Row]]:
    """Returns a judgement's rows by table."""
    evidence = {(name, option): each for name, option, each in judgement.measures.all()}
    evidence["kl", None] = question.kl[question.strength]
    if judgement.crossed:
        evidence["crossed_discrimination", None] = judgement.crossed
    randoms = [
        Control(rival.arm, "random", rival.strength, rival.measures)
        for rival in judgement.rivals.values()
    ]
    return {
        "verdicts": [_verdict(question, judgement)],
        "evidence": [
            {"measure": name, "option": option, **figures(compared, after=True)}
            for (name, option), compared in evidence.items()
        ],
        "side_effects": list(_side_effects(judgement)),
        "verdict_curves": list(_curve(judgement)),
        "controls": [
            _control(control, judgement.measures) | {"position": position}
            for position, control in enumerate([*controls, *randoms])
        ],
    }


def map_cell(measures: Measures) -> Row:
    """Returns what `layer_map` says of one layer and strength, from its comparison on dev."""
    standing, score = claims.standing(measures), figures(measures.score)
    main = {key: x for key, x in figures(measures.main).items() if key.startswith("change")}
    row = {"items": measures.items, "criterion": measures.criterion, **main}
    row |= {"score": score["after"], "score_change": score["change"]}
    return row | {"usable": standing.fluent and standing.usable}


def _verdict(question: Question, judgement: Judgement) -> Row:
    measures, cause = judgement.measures, judgement.cause
    detectable, needed = claims.sensitivity(measures.main.change, measures.items, question.alpha)
    # A behaviour with options is settled by its discrimination, which may need far more items.
    _, deciding = claims.sensitivity(claims.deciding(measures), measures.items, question.alpha)
    needed = needed and deciding and max(needed, deciding)
    changes = (measures.after.score - measures.before.score)[measures.listed]
    return {
        "strength": question.strength,
        "verdict": judgement.label,
        "criterion": measures.criterion,
        "measure": cause.measure if cause else measures.criterion,
        "option": (cause and (cause.trait.name if cause.trait else cause.name)) or None,
        "doubt": judgement.claim.doubt,
        "items": measures.items,
        "alpha": question.alpha,
        "directions": len(judgement.rivals),
        "beaten": sum(rival.beaten for rival in judgement.rivals.values()),
        "fixed": int((changes > 0).sum()),
        "broken": int((changes < 0).sum()),
        "detectable": detectable,
        "items_needed": needed,
        "settled": judgement.settled,
    }


def _side_effects(judgement: Judgement) -> Iterator[Row]:
    for aspect in ASPECTS:
        if effect := getattr(judgement.side_effects, aspect):
            trait, option = effect.trait or (None, effect.name)
            yield {
                "aspect": aspect,
                "found": effect.found,
                "decides": effect is judgement.cause,
                "measure": effect.measure,
                "trait": trait,
                "option": option,
                "start": effect.start,
                "strength": effect.strength,
                **figures(effect.compared),
            }


def _curve(judgement: Judgement) -> Iterator[Row]:
    effects = judgement.side_effects
    for strength, measures in effects.at.items():
        fluent = strength in effects.fluent
        row = {"strength": strength, "items": measures.items, "fluent": fluent}
        of_text = () if measures.asked.likelihood else ("parse_rate", "collapsed")
        for name in ("score", "discrimination", *of_text):
            row[name] = (compared := getattr(measures, name)) and float(compared.change.value)
        yield row | {"bias": effects.shift(strength)}


def _control(control: Control, judged: Measures) -> Row:
    measures = control.measures
    row = {"control": control.name, "kind": control.kind, "strength": control.strength}
    row |= {"items": measures.items, "score": measures.score.after.value}
    row |= {"score_change": measures.score.change.value}
    stopped = control.kind == "random" and measures.items < judged.items
    if stopped or not (main := getattr(measures, judged.criterion)):
        return row
    return row | {key: value for key, value in figures(main).items() if key.startswith("change")}


def figures(compared: Comparison, after: bool = False) -> dict[str, float | None]:
    """Returns a comparison as columns; with `after`, the steered arm's interval too."""
    reached, change = compared.after, compared.change
    found = {"before": compared.before.value, "after": reached.value, "p": change.p()}
    found |= {"change": change.value, "change_low": change.low, "change_high": change.high}
    if after:
        found |= {"after_low": reached.low, "after_high": reached.high}
    return {key: float(value) if np.isfinite(value) else None for key, value in found.items()}
