"""The method, in order. Each stage says what it needs and when a study wants it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from reasonscope.errors import UserError
from reasonscope.precompute.runtime.loaded import Loaded, lending
from reasonscope.precompute.runtime.runner import run_stages
from reasonscope.precompute.runtime.stage import Stage, card_of
from reasonscope.precompute.stages import (
    ablations,
    behaviour,
    bias_features,
    circuits,
    contrasts,
    controls,
    evaluate,
    features,
    generate,
    imports,
    items,
    judges,
    layers,
    mechanism,
    ranking,
    reach,
    refine,
    saes,
    subspace,
    trained,
    vectors,
    verdicts,
)
from reasonscope.precompute.sweep.checks import default_layer
from reasonscope.study import Study

STAGES = (
    behaviour.TRY_HOSTED,  # before any download or long wait
    # Extract each task's vector and sweep its strength.
    items.STAGE,
    contrasts.STAGE,  # early, so that Live has a vector while the rest is computed
    imports.STAGE,
    generate.STAGE,
    layers.STAGE,
    vectors.STAGE,
    trained.STAGE,
    evaluate.STAGE,
    # Refine the vectors together, inside their SAE subspaces.
    saes.STAGE,
    subspace.STAGE,
    refine.STAGE,
    ablations.ABLATIONS,
    ablations.TRANSFER,
    # Is a gain reasoning, bias, format or noise?
    controls.STAGE,
    verdicts.STAGE,
    judges.STAGE,
    reach.STAGE,  # Where does a claim hold?
    # Which vector does best, and on which items?
    ranking.STAGE,
    ranking.CATEGORIES,
    # What do they change inside the model?
    features.STAGE,
    circuits.HEADS,
    circuits.SPANS,
    # Does the model follow the evidence, or always generalise the same way?
    behaviour.HOSTED,
    behaviour.STAGE,
    mechanism.STAGE,
    bias_features.STAGE,
    behaviour.STEERING,
)


def resolve(study: Study) -> Study:
    """The study, with the settings that depend on its model filled in."""
    if study.model is None or study.layer is not None:
        return study
    return study.model_copy(update={"layer": default_layer(card_of(study))})


def run_study(
    study: Study,
    out: Path,
    only: str | None = None,
    stages: Sequence[Stage] = STAGES,
    loaded: Loaded | None = None,
    **options: Any,
) -> None:
    """Compute or resume a study, on a model that is `loaded` or else on its own.

    The other `options` are those of `run_stages`.
    """
    if loaded and options.get("ray"):
        raise UserError("Ray's workers load their own model. Leave out `model` or `ray`.")
    with lending(loaded) if loaded else nullcontext():
        study = resolve(study)
        with items.reading_once(study):
            run_stages(study, out, stages, only, **options)
