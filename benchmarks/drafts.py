"""Drafts of ops drawn at random from those that have samples and no rule, and of three custom ops.

    python benchmarks/drafts.py --seed N [--count 30] [--gloo] [--show] [NAME ...]

Each op is explored by name and drafted, and the draft is registered. It is sound if `explore` then
finds none of its rules false, on the samples and on varied calls of another seed. It keeps torch's
rules if it claims every true one that DTensor claimed on the samples, through a decomposition.
`--gloo` replays one sharded rule of every fourth draft on two real processes.

Only the public interface is used, so the script also times an older checkout.
"""

import argparse
import functools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor, debug

import dtensor_explore as dx

MOST_LINES = 45
CUSTOM_OPS = """
import torch
import torch.nn.functional as F


def rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def swiglu(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(x @ gate) * (x @ up)


for kernel in (rotary, rms_norm, swiglu):
    torch.library.custom_op(f"bench::{kernel.__name__}", kernel, mutates_args=()).register_fake(kernel)
"""
CUSTOM_SHAPES = {
    "bench.rotary.default": [(2, 4, 6, 8), (6, 8), (6, 8)],
    "bench.rms_norm.default": [(2, 4, 6), (6,)],
    "bench.swiglu.default": [(2, 4, 6), (6, 8), (6, 8)],
}


def arguments(name):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in CUSTOM_SHAPES.get(name, ())]


def overload(name):
    return functools.reduce(getattr, name.split("."), torch.ops)


def drawn(seed):
    """The overloads that OpInfo reaches and that have no rule of their own, in a random order."""
    table = dx.coverage()
    wanted = table["opinfo"] & ~table["composite"] & table["path"].isin(["none", "decomposition"])
    names = sorted(table.loc[wanted, "op"])
    return random.Random(seed).sample(names, len(names))


def false_rules(table):
    """Those that the draft claims, and those that its runs go wrong with."""
    claimed = table["claimed"].fillna(False) & (table["source"].str.strip("R, ") != "")
    failing = ~table["valid"].fillna(True) | (table["verdict"] == "incorrect")
    return set(table.loc[claimed & failing, "rule"])


def true_claims(table):
    rows = table[table["claimed"].fillna(False) & table["valid"].fillna(False)]
    rows = rows[(rows["made_by"] != "vary") & (rows["source"].str.strip("R, ") != "")]
    return set(zip(rows["sample_id"], rows["rule"], strict=True))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def passes_on_gloo(code, table):
    """Whether a varied call of a rule with shards is right on two processes; None without one."""
    rows = table[(table["verdict"] == "correct") & (table["mesh"] == "2")]
    rows = rows[rows["source"].str.contains("S") & (rows["output"] == rows["result"])]
    rows = rows[rows["strides"] != "mismatch"]  # the repro of such a row checks only its strides
    if rows.empty:
        return None
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "replay.py")
        script.write_text(f"{CUSTOM_OPS}\n{code}\n{rows.iloc[-1].case.repro('torchrun')}")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", script]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return (
            subprocess.run(
                command, env=os.environ | loopback, capture_output=True, timeout=300
            ).returncode
            == 0
        )


def measure(name, options, replay):
    """None for an op with nothing to draft: it takes no tensor, or its result cannot be compared."""
    if not any("Tensor" in str(each.type) for each in overload(name)._schema.arguments):
        return None
    before = dx.explore(name, *arguments(name), max_samples=options.max_samples, dispatch=False)
    if (before["verdict"] == "untested").all():
        return None
    start = time.process_time()
    try:
        code = before.dx.draft()
    except dx.ExploreError as error:
        return {"refused": str(error)[:150], "seconds": time.process_time() - start}
    found = {"seconds": time.process_time() - start, "lines": len(code.splitlines())}
    if options.show:
        print(code)
    if options.times_only:
        return found
    propagator = DTensor._op_dispatcher.sharding_propagator
    tables = [table for table in vars(propagator).values() if isinstance(table, dict)]
    saved = [dict(table) for table in tables]
    exec(code, {})
    after = dx.explore(name, *arguments(name), max_samples=options.max_samples, vary=60, seed=1)
    found["false"] = false_rules(after)
    found["lost"] = {rule for _, rule in true_claims(before) - true_claims(after)}
    if replay:
        found["gloo"] = passes_on_gloo(code, after)
    for table, entries in zip(tables, saved, strict=True):
        table.clear()
        table.update(entries)
    debug._clear_sharding_prop_cache()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="these overloads, and not drawn ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--max-samples", type=int)
    parser.add_argument("--gloo", action="store_true")
    parser.add_argument("--times-only", action="store_true")
    parser.add_argument("--show", action="store_true", help="print each draft")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    exec(CUSTOM_OPS, {"__name__": "custom_ops"})
    results = {}
    wanted = len(options.names) or options.count + len(CUSTOM_SHAPES)
    for name in options.names or [*CUSTOM_SHAPES, *drawn(options.seed)]:
        found = measure(name, options, replay=options.gloo and len(results) % 4 == 0)
        print(
            name,
            {**found, "seconds": round(found["seconds"], 1)} if found else "is untestable",
            flush=True,
        )
        results |= {name: found} if found else {}
        if len(results) == wanted:
            break
    drafts = [found for found in results.values() if "lines" in found]
    seconds = [found["seconds"] for found in drafts]
    print(f"\n{len(drafts)} of {len(results)} ops got a draft.")
    print(f"CPU seconds: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}.")
    print(
        f"{sum(found['lines'] <= MOST_LINES for found in drafts)} have at most {MOST_LINES} lines."
    )
    if not options.times_only:
        print(f"{sum(not found['false'] for found in drafts)} are sound.")
        print(f"{sum(not found['lost'] for found in drafts)} keep every true rule of torch's.")
    if options.gloo:
        replays = [found["gloo"] for found in drafts if found.get("gloo") is not None]
        print(f"{sum(replays)} of {len(replays)} replays pass on gloo.")


if __name__ == "__main__":
    main()
