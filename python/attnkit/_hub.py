"""Fetches from the Hugging Face hub only the files that one layer needs."""

import os
import re
from pathlib import Path

from attnkit import _core


class MissingCheckpointError(ValueError, FileNotFoundError):
    """Bad input like any other, and also what callers expect of a path that leads nowhere."""


def find_folder(path: str | os.PathLike[str], index: int, revision: str | None) -> str:
    """A local folder always wins over a hub name."""
    folder = os.path.expanduser(path)
    if not isinstance(revision, str | None):
        raise ValueError(f"revision must be a string, got {revision!r}")
    if os.path.exists(folder):
        if revision is not None:
            raise ValueError(f"revision is for a hub name, but {folder!r} is a local path")
        return folder
    missing = f"{folder!r} does not exist; expected a folder with config.json and safetensors files"
    if not (isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)):
        raise MissingCheckpointError(f"{missing}, or a hub name like 'owner/model'")
    try:
        import huggingface_hub  # noqa: F401
    except ModuleNotFoundError:
        raise MissingCheckpointError(
            f"{missing}. Hub names need pip install 'attnkit[hub]'"
        ) from None
    return _download(path, index, revision)


def _download(name: str, index: int, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str) -> Path:
        try:
            return Path(hf_hub_download(name, file, revision=revision, library_name="attnkit"))
        except (
            errors.HfHubHTTPError,
            errors.EntryNotFoundError,
            errors.HFValidationError,
        ) as error:
            raise MissingCheckpointError(
                f"{name!r} is not a local folder, and the hub did not give its {file}: {error}"
            ) from error

    folder = fetch("config.json").parent
    revision = folder.name  # the commit, so that a push cannot mix two versions
    checkpoint = _core.Checkpoint.open(os.fsencode(folder))
    prefixes = checkpoint.tensor_prefixes(index)  # refuses a layer before any weights are fetched
    try:
        fetch("model.safetensors.index.json")
    except MissingCheckpointError as error:
        if not isinstance(error.__cause__, errors.EntryNotFoundError):
            raise
        fetch("model.safetensors")
    else:
        for shard in sorted(set(checkpoint.files_with(prefixes))):
            fetch(Path(os.fsdecode(shard)).relative_to(folder.absolute()).as_posix())
    return str(folder)
