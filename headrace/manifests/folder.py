"""Writes generated files, and never over anyone else's."""

import re
from pathlib import Path

from headrace.core.errors import ConfigError
from headrace.manifests.hpa import ADAPTER_FILE
from headrace.manifests.render import MARK

INDEX = "kustomization.yaml"


def write_files(folder: Path, files: dict[str, str]) -> list[str]:
    """Write `files`. Remove those that an earlier kustomization had and this one has not, and name them."""
    try:
        for name in files:
            if (folder / name).exists() and not _is_ours(folder / name):
                raise ConfigError(
                    f"{folder / name} exists and is not Headrace's. Move it, or choose another --output."
                )
        stale = [name for name in _earlier(folder) if name not in files] if INDEX in files else []
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())
        for name in stale:
            (folder / name).unlink()
    except OSError as error:
        raise ConfigError(f"{error.filename or folder}: cannot write there: {error.strerror}.") from None
    return stale


def _is_ours(path: Path) -> bool:
    return path.is_file() and MARK.encode() in path.read_bytes()


def _earlier(folder: Path) -> list[str]:
    index = (folder / INDEX).read_text(errors="replace") if (folder / INDEX).exists() else ""
    listed = {*re.findall(r"^  - ([a-z0-9-]+\.yaml)$", index, re.MULTILINE), ADAPTER_FILE}
    return sorted(name for name in listed if _is_ours(folder / name))
