"""What about the way that a model was loaded keeps it from the fast engine."""

from typing import Any

from torch import nn

from reasonscope.backend.model.checksum import foreign_hooks


def is_quantised(network: Any) -> bool:
    """Whether transformers says so, or some weights are not ordinary floating-point ones."""
    return getattr(network, "is_quantized", False) or any(
        type(weight) is not nn.Parameter or not weight.is_floating_point()
        for weight in network.parameters()
    )


def reason_for_hooks(network: Any) -> str | None:
    """Why only its own forward pass can run this model, as a clause. None if nothing says so."""
    weights, modules = list(network.parameters()), list(network.modules())
    if is_quantised(network):
        return "its weights are quantised"
    if len({weight.device for weight in weights}) > 1 or any(weight.is_meta for weight in weights):
        return "its weights are spread over several devices or offloaded"
    if any(type(module).__module__.startswith("peft.") for module in modules):
        return "its adapter is not merged"
    if any(foreign_hooks(module) or "forward" in vars(module) for module in modules):
        return "it already has hooks"
    return None
