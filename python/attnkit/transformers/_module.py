"""What all replaced modules share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch

Constants = dict[str, torch.Tensor]


@dataclass
class Declined:
    """In place of a result: the call is left to the code of transformers."""

    reason: str


class _NoGradient(torch.autograd.Function):
    """Without it, gradients would silently leave out the paths through attention."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "attnkit is for inference only and computes no gradients; to train, first call undo() "
            "on the report that attnkit.transformers.accelerate returned"
        )


class Accelerated(torch.nn.Module):
    """Stands before a class of transformers among the bases of a replaced module."""

    _stock: ClassVar[Any]

    @staticmethod
    def _obstacle(module: Any, outer: list[torch.nn.Module]) -> str | None:
        """Why this module of the stock class, inside the `outer` ones, cannot be replaced."""
        raise NotImplementedError

    @staticmethod
    def _attach(module: Any, outer: list[torch.nn.Module]) -> None:
        """Notes what the module needs from those around it, under names with _attnkit_."""

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.startswith("_attnkit_")]:
            del vars(self)[name]

    _run: Callable[..., Any]  # takes the stock arguments; gives the stock result, or Declined

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            with torch.no_grad():
                result = Accelerated.forward(self, hidden_states, *args, **kwargs)
            output, *rest = result if isinstance(result, tuple) else (result,)
            output = _NoGradient.apply(output, hidden_states, *self.parameters())
            return (output, *rest) if rest else output
        result = self._run(hidden_states, *args, **kwargs)
        if not isinstance(result, Declined):
            return result
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"attnkit leaves this call to transformers: {result.reason}", stacklevel=1
            )
        return self._stock.forward(self, hidden_states, *args, **kwargs)

    def _constants(self, convert: Callable[..., Constants], *sources: torch.Tensor) -> Constants:
        """Small weights in the form that the kernels take, kept until one of them changes."""
        if torch.compiler.is_compiling() or any(map(torch.Tensor.is_inference, sources)):
            return convert(*sources)  # an inference tensor does not count its changes
        stamp = [(source.data_ptr(), source._version) for source in sources]
        kept = vars(self).get("_attnkit_constants")
        if kept is None or kept[0] != stamp:
            # Holding the sources keeps other tensors from taking their addresses.
            held = [source.detach() for source in sources]
            kept = (stamp, convert(*held), held)
            if not (sources[0].is_cuda and torch.cuda.is_current_stream_capturing()):
                vars(self)["_attnkit_constants"] = kept
        constants: Constants = kept[1]
        return constants


def fp32(weight: torch.Tensor, *shape: int) -> torch.Tensor:
    return weight.reshape(shape or (-1,)).float().contiguous()


def filter_of(weight: torch.Tensor) -> torch.Tensor:
    """From the weight of a depthwise Conv1d."""
    return fp32(weight, -1, weight.shape[-1])
