"""Tensors, custom ops and look-ups that several test files share."""

import os
import subprocess
import sys

import torch
import torch.nn.functional as F

import dtensor_explore as dx


def values(*shape, seed=0, dtype=torch.float32):
    """Distinct values of both signs."""
    count = torch.Size(shape).numel()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return ((order - count // 2) / 4).reshape(shape).to(dtype)


def row(table, rule):
    found = table[table["rule"] == rule]
    assert len(found) == 1, f"{len(found)} rows for {rule}"
    return found.iloc[0]


def rules(table, verdict):
    return set(table.loc[table["verdict"] == verdict, "rule"])


def valid_rules(table):
    return set(table.loc[table["valid"].fillna(False), "rule"])


A, B = values(5), values(5, seed=1) / 2  # on two ranks, mse_loss gets the mean of these wrong


def run(function, *args, **options):
    """The row of DTensor's own result, for a call with one source."""
    table = dx.explore(function, *args, **options)
    picked = table[table["output"] == table["result"]]
    return (picked if len(picked) else table).iloc[0]


def on_uneven_shards(function, scale=1.0, dtype=torch.float32):
    return run(function, (A * scale).to(dtype), (B * scale).to(dtype), inputs="S(0), S(0)")


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def loopback_env():
    """For child processes, so that their gloo ranks talk on this host alone."""
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def python(code, *arguments, cwd=None, env=None):
    command = [sys.executable, *(["-c", code] if code else []), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=cwd, env=env)


def custom_op(name, function, fake=True):
    op = torch.library.custom_op(f"dx_tests::{name}", function, mutates_args=())
    if fake:
        op.register_fake(function)
    return op


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def _swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _labelled(x: torch.Tensor, label: str) -> torch.Tensor:
    return x.abs() * len(label)


def _running_sum(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim)


def _rows_or_columns(x: torch.Tensor, rows: bool) -> torch.Tensor:
    return x.cumsum(int(rows))


def _has_nan(x: torch.Tensor) -> torch.Tensor:
    return x.isnan().any()


def _is_seven(x: torch.Tensor) -> torch.Tensor:
    return x == 7.1


has_nan = custom_op("has_nan", _has_nan)
is_seven = custom_op("is_seven", _is_seven)
rms_norm = custom_op("rms_norm", _rms_norm)
swiglu = custom_op("swiglu", _swiglu)
labelled = custom_op("labelled", _labelled)
running_sum = custom_op("running_sum", _running_sum)
rows_or_columns = custom_op("rows_or_columns", _rows_or_columns)
no_fake = custom_op("no_fake", _swiglu, fake=False)
