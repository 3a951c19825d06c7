"""Moving small arrays to a device without waiting for the work queued on it."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The values as a tensor on the device. A copy to a GPU is queued, and not waited for."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:  # only a copy from pinned memory is asynchronous
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
