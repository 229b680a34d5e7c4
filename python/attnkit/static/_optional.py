import importlib
from typing import Any


def need(module: str, extra: str) -> Any:
    """Imports a module, or says which of the package's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: pip install 'attnkit[{extra}]'") from None
