"""Keeping a sweep's finished ops on disk, so that a killed sweep can resume."""

import hashlib
import inspect
import json
import shutil
from types import CodeType
from typing import Any
from urllib.parse import quote, unquote

import pandas as pd
import torch

from ..errors import ExploreError
from ..ops.options import Options
from ..table import storage
from ..table.frame import by_origin


def _outline(value: Any, seen: set[Any]) -> Any:
    """What a function does and names, without the file names that differ from kernel to kernel."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_outline(each, seen) for each in value.co_consts]
    if (
        inspect.isfunction(value)
        and value not in seen
        and not str(value.__module__).startswith("torch")
    ):
        seen.add(value)
        named = inspect.getclosurevars(value)
        used = [value.__code__, *named.nonlocals.values(), *named.globals.values()]
        return [_outline(each, seen) for each in used]
    return value if isinstance(value, (str, int, float)) else type(value).__name__


def _fingerprint(setup: Any) -> str | None:
    return setup and hashlib.sha256(repr(_outline(setup, set())).encode()).hexdigest()[:8]


class Checkpoint:
    """Each op goes to a file of its own in `<out>.parts`; the whole table then replaces those."""

    def __init__(self, out: Any, options: Options, setup: Any) -> None:
        self._file, self._folder = storage.sweep_paths(out)
        given = {"torch": str(torch.__version__), "setup": _fingerprint(setup)}
        self._settings = json.loads(json.dumps({**given, **options.as_dict()}))
        self.done: dict[str, pd.DataFrame] = {}
        if self._file.exists():
            frame, header = storage.read(self._file)
            self._check(header.get("sweep"))
            self.done = by_origin(frame)
        manifest = self._folder / "settings.json"
        try:
            if manifest.exists():
                self._check(json.loads(manifest.read_bytes()))
            self._folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise ExploreError(f"Cannot keep a sweep in {self._folder}: {error}") from error
        storage.write_atomically(manifest, json.dumps(self._settings).encode())
        for part in sorted(self._folder.glob("*.parquet")):
            self.done[unquote(part.stem)] = storage.read(part)[0]

    def _check(self, saved: Any) -> None:
        if not isinstance(saved, dict):
            raise ExploreError(
                f"{self._file} holds something other than a sweep: choose another out."
            )
        saved = {**json.loads(json.dumps(Options().as_dict())), **saved}  # format 1 has fewer
        changes = [
            f"{name} was {saved.get(name)!r} and is now {value!r}"
            for name, value in self._settings.items()
            if saved.get(name) != value
        ]
        if changes:
            raise ExploreError(
                f"Cannot resume the sweep in {self._file}: {'; '.join(changes)}. "
                "Use the same torch and options, or another out."
            )

    def add(self, name: str, data: bytes) -> None:
        # Capitals are escaped too, since "T" and "t" are both ops and some disks mix them up.
        stem = "".join(f"%{ord(c):02x}" if c.isupper() else quote(c, safe="").lower() for c in name)
        storage.write_atomically(self._folder / f"{stem}.parquet", data)

    def finish(self, everything: pd.DataFrame) -> None:
        storage.write_atomically(
            self._file, storage.to_bytes(everything, {"sweep": self._settings})
        )
        shutil.rmtree(self._folder)
