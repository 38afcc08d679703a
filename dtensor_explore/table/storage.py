"""Tables in Parquet files. docs/command-line.md describes the format."""

import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import ExploreError, describe, front
from ..ops.records import Finding, Row, Study
from . import codec
from .case import Case
from .frame import by_origin, cases_of, with_all_columns

FORMAT = 2
_KEY = b"dtensor_explore"
_PARTS: dict[str, Any] = {"study": Study, "finding": Finding, "row": Row}
SWEEP_FILE = "sweep.parquet"  # inside a folder given as `out`


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ExploreError(f"Expected the path of a file, not {path!r}.")
    return Path(path).expanduser()


def _share(items: Sequence[Any], by_value: bool) -> tuple[Any, list[str | None]]:
    """Number the distinct items, and give each one's JSON on the first row that has it."""
    numbers: dict[Any, int] = {}
    codes, payloads = np.empty(len(items), np.int32), []
    for position, item in enumerate(items):
        count = len(numbers)
        codes[position] = numbers.setdefault(item if by_value else id(item), count)
        payloads.append(codec.encode(item) if len(numbers) > count else None)
    return codes, payloads


def to_bytes(frame: pd.DataFrame, extra: dict[str, Any] | None = None) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    cases = cases_of(frame)
    try:
        table = pa.Table.from_pandas(frame.assign(case=False))
    except (pa.ArrowException, ValueError) as error:
        raise ExploreError(f"A column cannot be saved; drop it. {describe(error)}") from error
    for part in _PARTS:
        codes, payloads = _share([getattr(case, part) for case in cases], by_value=part == "row")
        table = table.append_column(f"case.{part}", pa.array(codes))
        table = table.append_column(f"case.{part}.json", pa.array(payloads, pa.large_string()))
    studies = list(dict.fromkeys(case.study for case in cases))
    header = {
        "format": FORMAT,
        "columns": table.column_names,  # Parquet's checksums do not cover their names
        "torch": sorted({study.torch_version for study in studies} or {str(torch.__version__)}),
        "options": [options.as_dict() for options in dict.fromkeys(s.options for s in studies)],
        **(extra or {}),
    }
    table = table.replace_schema_metadata({**table.schema.metadata, _KEY: json.dumps(header)})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return bytes(sink.getvalue().to_pybytes())


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        try:
            with open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ExploreError(f"Cannot write {path}: {error.strerror or error}.") from error


def save(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    if (file := as_path(path)).is_dir():
        raise ExploreError(f"{file} is a folder. Name a file, such as {file / 'table.parquet'}.")
    write_atomically(file, to_bytes(frame))


def from_bytes(data: bytes, name: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table and the file's header."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not data.startswith(b"PAR1"):
        what = "empty" if not data else "not a Parquet file"
        raise ExploreError(f"{name} is {what}. dx.load reads files written by df.dx.save.")
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        metadata = file.schema_arrow.metadata or {}
        if _KEY not in metadata:
            raise ExploreError(f"{name} is a Parquet file, but not one written by df.dx.save.")
        header = json.loads(metadata[_KEY])
        if header["format"] > FORMAT:
            raise ExploreError(
                f"{name} has format version {header['format']}, newer than the {FORMAT} that this "
                "dtensor_explore reads. Upgrade dtensor_explore."
            )
        table = file.read()
        if table.column_names != header["columns"]:
            raise ValueError("its columns are not those that were saved")
        parts = []
        for part, kind in _PARTS.items():
            distinct = list(map(codec.decode, table[f"case.{part}.json"].drop_null().to_pylist()))
            if not all(isinstance(item, kind) for item in distinct):
                raise ValueError(f"a {part} is malformed")
            parts.append([distinct[code] for code in table[f"case.{part}"].to_numpy().tolist()])
            table = table.drop_columns([f"case.{part}", f"case.{part}.json"])
        frame = table.to_pandas()
        frame["case"] = np.fromiter(map(Case, *parts), object, len(frame))
    except ExploreError:
        raise
    except Exception as error:
        raise ExploreError(f"{name} is truncated or damaged: {describe(error, 150)}") from error
    return (with_all_columns(frame) if header["format"] == 1 else frame), header


def read(path: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    try:
        return from_bytes(path.read_bytes(), str(path))
    except OSError as error:
        raise ExploreError(f"Cannot read {path}: {error.strerror or error}.") from error


def sweep_paths(out: Any) -> tuple[Path, Path]:
    """A sweep's finished file, and the folder that holds its ops until then."""
    path = as_path(out)
    path = path / SWEEP_FILE if path.is_dir() or os.fspath(out).endswith(("/", os.sep)) else path
    return path, path.with_name(f"{path.name}.parts")


@front
def load(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A table saved by `df.dx.save` or by a sweep, finished or not. No code in the file runs.

    `df.attrs` gets the file's format version, torch versions and options.
    """
    file, folder = sweep_paths(path)
    parts = sorted(folder.glob("*.parquet"))
    loaded = [read(each) for each in ([file, *parts] if file.exists() or not parts else parts)]
    frame = loaded[0][0]
    if parts:  # they are newer than the file, which may hold the same ops
        ops = {name: rows for table, _ in loaded for name, rows in by_origin(table).items()}
        frame = pd.concat(ops.values(), ignore_index=True)
    frame.attrs.update({key: loaded[0][1].get(key) for key in ("format", "torch", "options")})
    return frame
