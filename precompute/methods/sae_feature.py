"""One feature of a sparse autoencoder (SAE), steered along its decoder row."""

import torch

from reasonscope.backend.sae import Sae
from reasonscope.precompute.methods import Model, Pairs, method
from reasonscope.vectors import Vector


@method("sae_feature")
def sae_feature(pairs: Pairs, model: Model, sae: Sae, feature: int | None = None) -> Vector:
    """The decoder row of `feature`, or else of the one that best separates the two sides.

    That is the feature whose activation on the pooled residuals is most correlated with the side.
    If it marks the negative side, its row is negated.
    """
    sign = 1.0
    if feature is None:
        with torch.no_grad():
            active = sae.encode(torch.from_numpy(pairs.x).to(sae.module.W_dec)).float()
        positive, negative = active.split([len(pairs.positive), len(pairs.negative)])
        separation = ((positive.mean(0) - negative.mean(0)) / active.std(0)).nan_to_num(0, 0, 0)
        feature = int(separation.abs().argmax())
        sign = float(separation[feature].sign())
    details = f"feature {feature} of layer {pairs.layer}{', negated' * (sign < 0)}"
    direction = sae.directions([feature])[0].cpu().numpy()
    return Vector({pairs.layer: sign * direction}, details=details)
