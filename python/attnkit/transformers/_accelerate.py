"""Choosing the modules, changing their classes, and changing them back."""

import types
from collections import defaultdict

import torch

import attnkit
from attnkit.transformers import _classes
from attnkit.transformers._module import Accelerated
from attnkit.transformers._sparse_mla import SparseMla

_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_ATTENTION_SUFFIXES = ("Attention", "DeltaNet")


class Report:
    """What `accelerate` did.

    Attributes:
        replaced: the names of the modules that run on attnkit.
        skipped: for each attention module that was left alone, the reason.
    """

    def __init__(self, modules: dict[str, torch.nn.Module], skipped: dict[str, str]) -> None:
        self._modules = modules
        self.replaced = list(modules)
        self.skipped = skipped

    def undo(self) -> None:
        """Gives the replaced modules their own code back, and empties `replaced`."""
        for module in self._modules.values():
            if isinstance(module, Accelerated):
                module._forget()
                _set_class(module, module._stock)
        self._modules = {}
        self.replaced = []

    def __repr__(self) -> str:
        names_by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            names_by_reason[reason].append(name)
        lines = [f"attnkit runs {_some(self.replaced)}"]
        lines += [f"left {_some(names)}: {reason}" for reason, names in names_by_reason.items()]
        return "\n".join(lines)


def _some(names: list[str]) -> str:
    if len(names) > 1:
        return f"{len(names)} modules, from {names[0]} to {names[-1]}"
    return names[0] if names else "no module"


def accelerate(model: torch.nn.Module) -> Report:
    """Makes the model's KDA, GDN, Inkling and sparse MLA layers run on attnkit, for inference.

    The modules keep their parameters, names and hooks, and torch still runs their projections.
    Calling it again is harmless, and reports the same modules.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a torch module, got {type(model).__name__}")
    devices = attnkit.devices()
    chosen: dict[str, type[Accelerated]] = {}
    skipped: dict[str, str] = {}
    for name, module in model.named_modules():
        if any(name.startswith(f"{outer}.") or not outer for outer in (*chosen, *skipped)):
            continue
        kind = type(module) if isinstance(module, Accelerated) else _classes.find(type(module))
        if kind is None:
            if type(module).__name__.endswith(_ATTENTION_SUFFIXES):
                skipped[name] = f"attnkit has no code for {type(module).__name__}"
        elif reason := _obstacle(module, devices) or kind._obstacle(module, _outer(model, name)):
            skipped[name] = reason
        else:
            chosen[name] = kind
    _keep_sparse_layers_together(model, chosen, skipped)

    modules = {name: model.get_submodule(name) for name in chosen}
    for name, module in modules.items():
        _set_class(module, chosen[name])
        chosen[name]._attach(module, _outer(model, name))
    return Report(modules, skipped)


def _outer(model: torch.nn.Module, name: str) -> list[torch.nn.Module]:
    """The modules that hold this one, innermost first."""
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[:end])) for end in reversed(range(len(parts)))]


def _is_hooked(module: torch.nn.Module) -> bool:
    """With a device_map, the accelerate package wraps `forward`, and keeps the old one aside."""
    inner = getattr(vars(module).get("_old_forward"), "__func__", None)
    return "_hf_hook" in vars(module) and inner is type(module).forward


def _obstacle(module: torch.nn.Module, devices: list[str]) -> str | None:
    if "forward" in vars(module) and not _is_hooked(module):
        return "other code has already replaced its forward"
    for weight in module.parameters():
        if weight.is_meta:
            return "its weights are offloaded or not loaded"
        if hasattr(weight, "device_mesh"):
            return "its weights are sharded over ranks"
        if str(weight.device) not in devices:
            return f"attnkit cannot use {weight.device} here"
        if weight.is_floating_point() and weight.itemsize > 1 and weight.dtype not in _TYPES:
            return f"attnkit does not compute in {weight.dtype}"
    return None


def _keep_sparse_layers_together(
    model: torch.nn.Module, chosen: dict[str, type[Accelerated]], skipped: dict[str, str]
) -> None:
    """A selection that passes between layers counts padding in transformers, and not here."""
    sparse = [name for name, kind in chosen.items() if issubclass(kind, SparseMla)]
    left = [name for name in skipped if hasattr(model.get_submodule(name), "indexer")]
    if left and any(model.get_submodule(name).indexer is None for name in sparse + left):
        for name in sparse:
            del chosen[name]
            skipped[name] = f"layers share selections, and {left[0]} is left alone"


def _set_class(module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    if _is_hooked(module):
        vars(module)["_old_forward"] = types.MethodType(kind.forward, module)
    module.__class__ = kind
