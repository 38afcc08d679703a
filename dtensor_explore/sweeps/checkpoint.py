"""Keeping a sweep's finished ops on disk, so that a killed sweep can resume."""

import hashlib
import inspect
import shutil
from collections.abc import Sequence
from types import CodeType
from typing import Any
from urllib.parse import quote

import pandas as pd
import torch

from ..engine.options import Options
from ..errors import ExploreError
from ..table import storage
from ..table.encoding import decode_settings, encode_settings
from ..table.frame import by_origin


def _outline(value: Any, seen: set[Any]) -> Any:
    """What a function does and names, without the file names that differ between notebook runs."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_outline(each, seen) for each in value.co_consts]
    is_users = inspect.isfunction(value) and not str(value.__module__).startswith("torch")
    if is_users and value not in seen:
        seen.add(value)
        named = inspect.getclosurevars(value)
        used = [value.__code__, *named.nonlocals.values(), *named.globals.values()]
        return [_outline(each, seen) for each in used]
    return value if isinstance(value, (str, int, float)) else type(value).__name__


def _fingerprint(setup: Any) -> str | None:
    """Tells whether the function that prepares each worker is still the same."""
    if setup is None:
        return None
    return hashlib.sha256(repr(_outline(setup, set())).encode()).hexdigest()[:8]


def _as_saved(settings: dict[str, Any]) -> Any:
    """As they come back from a file, with lists for tuples, so that the two can be compared."""
    return decode_settings(encode_settings(settings))


class Checkpoint:
    """The finished ops of a sweep. With `out`, each also goes to a file of its own in
    `<out>.parts`, and the whole table replaces those at the end. Making one opens that folder."""

    def __init__(self, out: Any, options: Options, setup: Any) -> None:
        self._tables: dict[str, pd.DataFrame] = {}  # by the op's name
        self._limits: dict[str, Any] = {}  # by op, the timeout and max_memory that it ran under
        self._is_on_disk = out is not None
        if self._is_on_disk:
            self._file, self._folder = storage.sweep_paths(out)
            if not self._file.exists():
                storage.check_suffix(self._file)
            given = {"torch": str(torch.__version__), "setup": _fingerprint(setup)}
            self._settings = _as_saved({**given, **options.as_dict()})
            self._resume()

    def _resume(self) -> None:
        if self._file.exists():
            frame, header = storage.read(self._file)
            self._check(header.get("sweep"))
            self._keep(frame, header)
        manifest = self._folder / "settings.json"
        try:
            if manifest.exists():
                self._check(decode_settings(manifest.read_bytes()))
            self._folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise ExploreError(f"Cannot keep a sweep in {self._folder}: {error}") from error
        storage.write_atomically(manifest, encode_settings(self._settings).encode())
        for part in sorted(self._folder.glob("*.parquet")):
            self._keep(*storage.read(part))

    def _keep(self, frame: pd.DataFrame, header: dict[str, Any]) -> None:
        self._tables.update(by_origin(frame))
        self._limits.update(header.get("limits", {}))

    def _check(self, saved: Any) -> None:
        if not isinstance(saved, dict):
            raise ExploreError(
                f"{self._file} holds something other than a sweep: choose another out."
            )
        saved = {**_as_saved(Options().as_dict()), **saved}  # earlier formats have fewer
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

    def lacks(self, name: str, limits: Sequence[float]) -> bool:
        """Whether the op is still to do. One that got no sample is tried again under new limits."""
        if name not in self._tables:
            return True
        has_sample = any(
            case.sample_info.sample.program.calls for case in self._tables[name]["case"]
        )
        return not has_sample and self._limits.get(name) != list(limits)

    def add(self, name: str, data: bytes) -> None:
        self._keep(*storage.from_bytes(data, name))
        if self._is_on_disk:
            # Capitals are escaped too, since "T" and "t" are both ops and some disks mix them up.
            letters = (f"%{ord(c):02x}" if c.isupper() else quote(c, safe="").lower() for c in name)
            storage.write_atomically(self._folder / f"{''.join(letters)}.parquet", data)

    def finish(self, names: Sequence[str]) -> pd.DataFrame:
        """The table of these ops. The file also keeps any others that it had."""
        table = pd.concat([self._tables[name] for name in names], ignore_index=True)
        if self._is_on_disk:
            others = [frame for name, frame in self._tables.items() if name not in names]
            everything = pd.concat([table, *others], ignore_index=True)
            header = {"sweep": self._settings, "limits": self._limits}
            storage.write_atomically(self._file, storage.to_bytes(everything, header))
            shutil.rmtree(self._folder)
        return table
