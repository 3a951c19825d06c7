"""The method, in order. Each stage says what it needs and when a study wants it."""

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
    layers,
    mechanism,
    refine,
    saes,
    subspace,
    vectors,
    verdicts,
)

STAGES = (
    behaviour.TRY_HOSTED,  # before any download or long wait
    # Extract each task's vector and sweep its strength.
    items.STAGE,
    contrasts.STAGE,  # early, so that Live has a vector while the rest is computed
    imports.STAGE,
    generate.STAGE,
    layers.STAGE,
    vectors.STAGE,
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
