"""A model's files on the Hugging Face Hub, fetched into its usual cache as they are needed."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from moebit._errors import FileError, UnsupportedError

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def is_repository_id(name: str | os.PathLike[str]) -> bool:
    """A path object is always a path, and so is a string that names something here."""
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return bool(shaped) and not os.path.lexists(name)


class Repository:
    """One commit of a model, so that every file belongs to the same weights."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self.folder = self._download(["config.json", "hf_quant_config.json", INDEX, SINGLE])
        self.revision = self.folder.name
        if not any((self.folder / listing).exists() for listing in (INDEX, SINGLE)):
            self._download(["*.safetensors"], ignored=["*/*"])

    def _download(self, patterns: list[str], ignored: list[str] | None = None) -> Path:
        try:
            import huggingface_hub
        except ImportError as error:
            raise UnsupportedError(
                f"{self.name} is no folder, and the Hugging Face Hub needs huggingface_hub: "
                "pip install 'moebit[hub]'"
            ) from error
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        except OSError as error:
            raise FileError(f"{self.name} is no folder, and the Hub gives: {error}") from error
        return Path(folder)

    def fetch(self, shard: str) -> None:
        self._download([shard])
        if not (self.folder / shard).exists():
            raise FileError(
                f"{self.name}: the index names the shard {shard!r}, which the Hub lacks"
            )

    def fetch_all(self) -> None:
        if not (self.folder / SINGLE).exists() and (self.folder / INDEX).exists():
            places = json.loads((self.folder / INDEX).read_bytes())["weight_map"]
            self._download(sorted(set(places.values())))
