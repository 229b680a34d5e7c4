"""What the adapters for other libraries share."""

import torch

MOST_HEAD_DIM = 512
MOST_CONV_WIDTH = 16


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


def size_obstacle(head_dim: int, conv_width: int) -> str | None:
    if head_dim > MOST_HEAD_DIM:
        return f"its heads have {head_dim} channels, and attnkit takes {MOST_HEAD_DIM}"
    if conv_width > MOST_CONV_WIDTH:
        return f"its convolution has {conv_width} taps, and attnkit takes {MOST_CONV_WIDTH}"
    return None


def interleaved_gdn_rows(
    qkvz: torch.Tensor, ba: torch.Tensor, key_heads: int, key_dim: int, value_dim: int
) -> dict[str, torch.Tensor]:
    """Views of Qwen3-Next's projections, which give all that belongs to one key head together."""
    heads = (qkvz.shape[0], key_heads)
    group = ba.shape[1] // (2 * key_heads)
    sizes = (key_dim, key_dim, group * value_dim, group * value_dim)
    q, k, v, gate = qkvz.view(*heads, sum(sizes)).split_with_sizes(sizes, 2)
    beta, decay = ba.view(*heads, 2, group).unbind(2)
    return {
        "q": q,
        "k": k,
        "v": v.view(*heads, group, value_dim),
        "gate": gate.view(*heads, group, value_dim),
        "beta": beta,
        "head_decay": decay,
    }
