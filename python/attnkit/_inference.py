"""Checks shared by the functions that stand in for other libraries'."""

import torch


def refuse(**arguments: object) -> None:
    """Raises for the first of these unsupported arguments that is in use."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"attnkit does not support {name}")


def refuse_gradients(*tensors: torch.Tensor | None) -> None:
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        raise RuntimeError(
            "attnkit is for inference only, but an input requires a gradient; "
            "make the call under torch.no_grad()"
        )


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """With a contiguous last axis, which is all that the operations ask."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
