"""Torch's OpInfo database. Call these inside a sandbox: OpInfo reseeds every generator."""

import functools
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..interrupts import importing
from .private import expecting_known_api

OpInfo = Any


@functools.cache
def database() -> list[OpInfo]:
    """Importing it takes seconds, and changes settings that are put back here."""
    flags = torch.backends.disable_global_flags.__globals__
    mutable = flags["__allow_nonbracketed_mutation_flag"]
    environment = dict(os.environ)
    hypothesis = sys.modules.get("hypothesis")
    profile = hypothesis and hypothesis.settings._current_profile
    try:
        with importing(), expecting_known_api():
            from torch.testing._internal.common_methods_invocations import op_db
    finally:
        flags["__allow_nonbracketed_mutation_flag"] = mutable
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        if hypothesis and profile:
            hypothesis.settings.load_profile(profile)
    return list(op_db)


def calls(info: OpInfo, device: str, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """(args, kwargs) of each sample. The values are the same every time."""
    # Torch's own wrapper walks the stack and reseeds every device for each sample.
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    if device != "cpu":
        torch.get_device_module(torch.device(device)).manual_seed(0)
    for sample in info.sample_inputs_func(info, device, dtype, False):
        yield unpack(sample)


def is_sample_input(value: object) -> bool:
    return all(hasattr(value, name) for name in ("input", "args", "kwargs"))


def unpack(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (sample.input, *sample.args), dict(sample.kwargs)


def supports(info: OpInfo, device: str, dtype: torch.dtype) -> bool:
    return dtype in info.supported_dtypes(torch.device(device).type)
