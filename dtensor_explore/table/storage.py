"""Tables in Parquet files. docs/command-line.md describes the format."""

import functools
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..engine.records import Row, SampleInfo, SourceResult
from ..errors import ExploreError, describe, public_function
from . import encoding, migrations
from .case import Case, by_origin, cases_of, with_all_columns
from .display import Table
from .encoding import FORMAT

_HEADER_KEY = b"dtensor_explore"
# Each row holds the JSON of its case's three records, so it needs no other row.
_CASE_COLUMNS = ["case.sample", "case.source", "case.rule"]
_OTHER_FORMATS = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".html", ".md", ".xls", ".xlsx"}
_OTHER_FORMATS |= {".pkl", ".pickle", ".pt", ".feather", ".arrow", ".h5", ".py", ".ipynb"}
SWEEP_FILE = "sweep.parquet"  # inside a folder given as `out`


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ExploreError(f"Expected the path of a file, not {path!r}.")
    return Path(path).expanduser()


def check_suffix(path: Path) -> None:
    """Refuse to write Parquet under a name that promises another format."""
    if _OTHER_FORMATS.intersection(suffix.lower() for suffix in path.suffixes[-2:]):
        raise ExploreError(
            f"Tables are saved as Parquet, so name the file {path.stem}.parquet. For "
            f"{path.name}, use pandas' own writer, such as df.to_csv or df.to_pickle."
        )


def _json_column(records: Sequence[Any]) -> Any:
    """A dictionary column, in which each distinct text is stored once."""
    import pyarrow as pa

    codes: dict[str, int] = {}
    code_of = {}
    for key, record in {id(record): record for record in records}.items():
        code_of[key] = codes.setdefault(encoding.encode(record), len(codes))
    indices = pa.array([code_of[id(record)] for record in records], pa.int32())
    return pa.DictionaryArray.from_arrays(indices, pa.array(list(codes), pa.string()))


def to_bytes(frame: pd.DataFrame, extra_header: dict[str, Any] | None = None) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    cases = cases_of(frame)
    try:
        table = pa.Table.from_pandas(frame.assign(case=False))
    except (pa.ArrowException, ValueError) as error:
        raise ExploreError(f"A column cannot be saved; drop it. {describe(error)}") from error
    records = [(case.sample_info, case.source_result, case.row) for case in cases]
    for k, name in enumerate(_CASE_COLUMNS):
        table = table.append_column(name, _json_column([own[k] for own in records]))
    sample_infos = list(dict.fromkeys(case.sample_info for case in cases))
    header = {
        "format": FORMAT,
        "columns": table.column_names,  # Parquet's checksums do not cover their names
        "torch": sorted(
            {sample_info.torch_version for sample_info in sample_infos} or {str(torch.__version__)}
        ),
        "options": [
            options.as_dict()
            for options in dict.fromkeys(sample_info.options for sample_info in sample_infos)
        ],
        **(extra_header or {}),
    }
    metadata = {**table.schema.metadata, _HEADER_KEY: encoding.encode_settings(header)}
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.replace_schema_metadata(metadata),
        sink,
        row_group_size=max(1, len(frame)),  # each group would repeat the dictionaries
        compression="zstd",
        write_page_checksum=True,
    )
    return bytes(sink.getvalue().to_pybytes())


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file in one step. A link still leads to it, and it keeps its permissions."""
    file = Path(os.path.realpath(path))
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if os.path.lexists(file) and not file.is_file():
            raise ExploreError(f"Cannot write {path}: it is not a regular file.")
        try:
            with open(draft, "xb") as opened:
                if file.exists():
                    shutil.copymode(file, draft)
                opened.write(data)
                opened.flush()
                os.fsync(opened.fileno())
            os.replace(draft, file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ExploreError(f"Cannot write {path}: {error.strerror or error}.") from error


def save(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    file = as_path(path)
    if file.is_dir():
        raise ExploreError(f"{file} is a folder. Name a file, such as {file / 'table.parquet'}.")
    check_suffix(file)
    write_atomically(file, to_bytes(frame))


def _texts(column: Any) -> list[str]:
    """The values of a dictionary column. Rows with equal text share one string."""
    texts: list[str] = []
    for chunk in column.chunks:
        distinct = chunk.dictionary.to_pylist()
        texts += [distinct[index] for index in chunk.indices.to_pylist()]
    return texts


def _cases(texts: Sequence[list[str]], decode: Callable[[str], Any]) -> list[Case]:
    """The case of each row, from its three texts. Rows share records as those of `explore` do."""

    @functools.cache
    def record(kind: type, text: str, owner: object = None) -> Any:
        found = decode(text)
        if not isinstance(found, kind):
            raise ValueError("a case is malformed")
        return found

    cases = []
    for sample_text, source_text, rule_text in zip(*texts, strict=True):
        sample_info = record(SampleInfo, sample_text)
        cases.append(
            Case(
                sample_info, record(SourceResult, source_text, sample_info), record(Row, rule_text)
            )
        )
    return cases


def _header(schema: Any, name: str) -> dict[str, Any]:
    metadata = schema.metadata or {}
    if _HEADER_KEY in metadata:
        header: dict[str, Any] = encoding.decode_settings(metadata[_HEADER_KEY])
    elif set(_CASE_COLUMNS) <= set(schema.names):  # another tool has dropped the metadata
        return {"format": 3}
    elif set(migrations.CASE_COLUMNS) <= set(schema.names):
        return {"format": 2}
    else:
        raise ExploreError(f"{name} is a Parquet file, but not one written by df.dx.save.")
    if header["format"] > FORMAT:
        raise ExploreError(
            f"{name} has format version {header['format']}, newer than the {FORMAT} that this "
            "dtensor_explore reads. Upgrade dtensor_explore."
        )
    if len(schema.names) == len(header["columns"]) and set(schema.names) != set(header["columns"]):
        raise ValueError("its columns are not those that were saved")
    return header


def _parse(data: bytes, name: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pq.read_schema(pa.BufferReader(data))
    header = _header(schema, name)
    has_a_case_per_row = header["format"] >= 3  # older formats share them by number
    case_columns = _CASE_COLUMNS if has_a_case_per_row else migrations.CASE_COLUMNS
    if not set(case_columns) <= set(schema.names):
        raise ExploreError(
            f"{name} has lost its cases. Keep the columns {', '.join(case_columns)}."
        )
    table = pq.ParquetFile(
        pa.BufferReader(data),
        read_dictionary=_CASE_COLUMNS if has_a_case_per_row else None,
        page_checksum_verification=True,
    ).read()
    if has_a_case_per_row:
        cases = _cases([_texts(table[column]) for column in _CASE_COLUMNS], encoding.decode)
    else:
        cases = _cases(migrations.case_texts(table, name), migrations.decode)
    frame = Table(table.drop_columns(case_columns).to_pandas())
    frame["case"] = np.fromiter(cases, object, len(frame))
    if header["format"] == 1:
        frame = migrations.with_later_columns(frame)
    if header["format"] < FORMAT and "made_by" in frame and "valid" in frame:
        frame = with_all_columns(frame)  # a table of rows gains the columns that came later
    return frame, header


def from_bytes(data: bytes, name: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table and the file's header."""
    if not data.startswith(b"PAR1"):
        what = "not a Parquet file" if data else "empty"
        raise ExploreError(f"{name} is {what}. dx.load reads files written by df.dx.save.")
    try:
        return _parse(data, name)
    except ExploreError:
        raise
    except Exception as error:  # damaged bytes can make any step fail in any way
        raise ExploreError(f"{name} is truncated or damaged: {describe(error, 150)}") from error


def read(path: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    try:
        return from_bytes(path.read_bytes(), str(path))
    except OSError as error:
        raise ExploreError(f"Cannot read {path}: {error.strerror or error}.") from error


def sweep_paths(out: Any) -> tuple[Path, Path]:
    """A sweep's finished file, and the folder that holds its ops until then."""
    path = as_path(out)
    if path.is_dir() or os.fspath(out).endswith(("/", os.sep)):
        path /= SWEEP_FILE
    return path, path.with_name(f"{path.name}.parts")


@public_function
def load(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A table saved by `df.dx.save` or by a sweep, finished or not. No code in the file runs.

    `df.attrs` gets the file's format version, torch versions and options.
    """
    file, folder = sweep_paths(path)
    parts = sorted(folder.glob("*.parquet"))
    if parts and not file.exists():
        frame, header = read(parts[0])
    else:
        frame, header = read(file)
        if "sweep" not in header:  # a sweep never adds to a saved table, so the parts are older
            parts = []
    if parts:
        ops = by_origin(frame)
        for part in parts:
            ops.update(by_origin(read(part)[0]))
        frame = pd.concat(ops.values(), ignore_index=True)
    frame.attrs.update({key: header.get(key) for key in ("format", "torch", "options")})
    return frame
