"""Telling the user's own files from those of Python, torch, this package and other libraries."""

import functools
import os
import sys
from pathlib import Path

import torch

OUR_FOLDER = str(Path(__file__).parent.parent) + os.sep
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.cache
def is_installed_package(filename: str) -> bool:
    """Also where pip put it with --user or --target."""
    if "site-packages" in filename or "dist-packages" in filename:
        return True
    roots = (Path(root) for root in sys.path if root and filename.startswith(str(root)))
    return any(root != Path(filename).parent and any(root.glob("*.dist-info")) for root in roots)


def is_users_file(filename: str | None) -> bool:
    if not filename or filename.startswith(
        (OUR_FOLDER, TORCH_FOLDER, _STANDARD_LIBRARY, "<frozen")
    ):
        return False
    return not is_installed_package(filename)
