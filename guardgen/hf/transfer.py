"""Bringing a tensor to the host, without waiting for the device until it is wanted."""

import numpy as np
import torch


def runs_ahead(device: torch.device) -> bool:
    """Whether the host can go on while `device` works."""
    return device.type == "cuda"


class HostCopy:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def numpy(self) -> np.ndarray:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.numpy()
