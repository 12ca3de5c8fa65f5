"""Reads the manifests in files, folders and standard input."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.core.errors import ConfigError
from headrace.core.text import decode, read_text
from headrace.manifests.check.inventory import Inventory
from headrace.manifests.check.nodes import Node, parse

MAX_FILE_BYTES = 8_000_000
MAX_FILES = 5_000
STDIN = Path("-")
_SUFFIXES = (".yaml", ".yml", ".json")


def load(paths: Iterable[Path]) -> Inventory:
    files: dict[str, Path] = {}
    for path in paths:
        for file in _walk(path) if path.is_dir() else [path]:
            files.setdefault(os.path.realpath(file), file)
            if len(files) > MAX_FILES:
                raise ConfigError(f"{path}: more than {MAX_FILES:,} files. Name the manifests' own folder.")
    documents = [(place, document) for place, file in files.items() for document in _read(file)]
    patches = {patch for _, document in documents for patch in _patch_files(document)}
    return Inventory(
        (document for place, document in documents if place not in patches),
        (document for place, document in documents if place in patches),
    )


def _walk(top: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(top):
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        for file in sorted(files):
            if file.lower().endswith(_SUFFIXES) and not file.startswith("."):
                yield Path(parent, file)


def _read(file: Path) -> list[Node]:
    if file != STDIN:
        return parse(read_text(file, max_bytes=MAX_FILE_BYTES), str(file))
    data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"Standard input is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    return parse(decode(data), "<stdin>")


def _patch_files(document: Node) -> Iterator[str]:
    """Those that a kustomization lists. Its older key also takes a patch's text in place of a path."""
    for entry in (*document["patches"], *document["patchesStrategicMerge"]):
        path = entry["path"].text or entry.text
        if path.isprintable():
            yield os.path.realpath(Path(document.file).parent / path)
