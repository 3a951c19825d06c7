"""The first principal component of the pairs' differences, as in representation engineering."""

import numpy as np
from scipy.linalg import eigh

from reasonscope.errors import UserError
from reasonscope.precompute.methods import Model, Pairs, method
from reasonscope.vectors import Vector


@method("pca")
def pca(pairs: Pairs, model: Model) -> Vector:
    """The unit direction along which the two sides of a pair differ most, towards the positive.

    The differences are not centred, since that would remove what the pairs have in common.
    """
    if len(pairs.positive) != len(pairs.negative):
        raise UserError("The method pca needs pairs: give as many negative texts as positive ones.")
    differences = pairs.positive - pairs.negative  # [pair, d_model]
    # The smaller of the two Gram matrices gives the same component, far sooner than an SVD.
    few = len(differences) < differences.shape[1]
    gram = differences @ differences.T if few else differences.T @ differences
    top = eigh(gram, subset_by_index=[len(gram) - 1] * 2)[1][:, 0]
    direction = top @ differences if few else top
    sign = np.copysign(1, differences.mean(0) @ direction)
    return Vector({pairs.layer: sign * direction / (np.linalg.norm(direction) or 1)})
