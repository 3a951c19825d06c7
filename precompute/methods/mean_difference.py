"""The difference of the two sides' means, as in contrastive activation addition."""

from reasonscope.precompute.methods import Model, Pairs, method
from reasonscope.vectors import Vector


@method("mean_difference")
def mean_difference(pairs: Pairs, model: Model) -> Vector:
    """The mean positive activation minus the mean negative one."""
    return Vector({pairs.layer: pairs.positive.mean(0) - pairs.negative.mean(0)})
