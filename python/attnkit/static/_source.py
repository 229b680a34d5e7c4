"""The ways to name a model."""

import json
import os
from collections.abc import Mapping
from typing import Any

from attnkit import _core
from attnkit.static._arrays import as_native


def checkpoint_of(source: Any, tensors: Mapping[str, Any] | None = None) -> _core.Checkpoint:
    """Of a folder, a config's dict, a transformers config, or a model that has one."""
    if isinstance(source, str | os.PathLike):
        return _core.Checkpoint.open(os.fsencode(os.path.expanduser(source)))
    config = getattr(source, "config", source)
    if isinstance(config, Mapping):
        text = json.dumps(dict(config))
    elif hasattr(config, "to_json_string"):
        text = config.to_json_string(use_diff=False)
    else:
        raise ValueError(f"expected a folder, a config or a model, got {type(source).__name__}")
    views = {name: as_native(name, tensor) for name, tensor in (tensors or {}).items()}
    return _core.Checkpoint.from_memory(text, views)
