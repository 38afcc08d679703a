"""Replay the faults of a saved table on real gloo processes.

    python scripts/replay.py sweep.parquet [--per-kind N]

A finding is a cause, an op and a rule; `--per-kind` keeps N for each cause and op. Each one's
torchrun repro, not shrunk, runs on ranks that talk over loopback and never import dtensor_explore.
A finding that passes there is our false alarm, and makes this script exit with 1.
"""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from datetime import timedelta
from multiprocessing.connection import wait

PATIENCE_SECONDS = 15


def serve(rank, mesh_shape, pipe):
    """One rank: runs the `check` of each script that it is sent."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # failing ranks are loud
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import debug

    torch.set_num_threads(1)
    pipe.send("ready")
    while job := pipe.recv():
        script, store, dim_names = job
        timeout = timedelta(seconds=PATIENCE_SECONDS)
        dist.init_process_group("gloo", f"file://{store}", timeout, math.prod(mesh_shape), rank)
        mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=dim_names)
        debug._clear_sharding_prop_cache()
        names = {"__name__": "repro"}
        try:
            exec(script, names)
            dist.barrier()
            names["check"](mesh)
            outcome = ""
        except Exception as error:
            outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        # Closing the connections frees any rank that waits for this one.
        mesh._pg_registry.clear()  # torch's caches keep the mesh alive
        dist.destroy_process_group()
        pipe.send(outcome)


class Cluster:
    """Gloo ranks that last from one script to the next, and are replaced after a hang."""

    def __init__(self, mesh_shape):
        self.mesh_shape, self.ranks = mesh_shape, []
        self.folder = tempfile.TemporaryDirectory()
        self.runs = 0

    def start(self):
        context = multiprocessing.get_context("spawn")
        for rank in range(math.prod(self.mesh_shape)):
            ours, theirs = context.Pipe()
            arguments = (rank, self.mesh_shape, theirs)
            process = context.Process(target=serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.ranks.append((process, ours))
        for _, pipe in self.ranks:
            pipe.recv()

    def run(self, script, dim_names=None):
        """For each rank: "" if the check passed, else its error, "hangs" or "crashes"."""
        if not self.ranks:
            self.start()
        self.runs += 1
        outcomes, deadline = {}, time.monotonic() + PATIENCE_SECONDS
        pipes = [pipe for _, pipe in self.ranks]
        for pipe in pipes:
            pipe.send((str(script), os.path.join(self.folder.name, str(self.runs)), dim_names))
        while waiting := [pipe for pipe in pipes if pipe not in outcomes]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                outcomes.update(dict.fromkeys(waiting, "hangs"))
            for pipe in ready:
                try:
                    outcomes[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    outcomes[pipe] = "crashes"
                if outcomes[pipe]:
                    deadline = min(deadline, time.monotonic() + 2)
        if {"hangs", "crashes"} & set(outcomes.values()):
            self.close()
        return [outcomes[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self.ranks:
            process.kill()
            process.join()
        self.ranks = []


def source_results(table, per_op):
    """The smallest cases of each op of each cause, no rule twice."""
    from dtensor_explore.table.faults import causes

    for cause in causes(table):
        found, taken = {}, Counter()
        for case in cause.cases:
            op = case.sample_info.sample.name
            if (op, case.rule) not in found and taken[op] < per_op:
                found[op, case.rule] = case
                taken[op] += 1
        yield from found.values()


def main():
    import dtensor_explore as dx
    from dtensor_explore.calls.kernels import stand_in_for
    from dtensor_explore.repro.write import repro

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--per-kind", type=int, default=math.inf, metavar="N")
    options = parser.parse_args()
    clusters, counts = {}, Counter()
    for case in source_results(dx.load(options.table), options.per_kind):
        if case.sample_info.sample.is_one_aten_call and stand_in_for(
            case.sample_info.sample.op
        ):  # a CPU raises anyway
            print(f"needs a GPU: {case.sample_info.sample.name}: {case.rule}")
            continue
        mesh = case.sample_info.mesh
        cluster = clusters[mesh] = clusters.get(mesh) or Cluster(mesh)
        try:
            script = repro(case, "torchrun", shrunk=False)
        except dx.ExploreError as error:
            counts["no repro"] += 1
            print(f"no repro: {case.sample_info.sample.name}: {case.rule}: {error}")
            continue
        errors = [
            error
            for error in cluster.run(script, case.sample_info.options.topology.names or None)
            if error
        ]
        # Where we saw a wrong result, only the check's own assertion counts as seeing it too.
        asserted = any(error.startswith("AssertionError") for error in errors)
        fault = case.run_fault
        unusable = fault and (fault.kind == "placement" or fault.where == "gathered")
        agrees = asserted or (errors and (case.source_result.dispatch != "wrong" or unusable))
        outcome = "reproduced" if agrees else "FAILS OTHERWISE" if errors else "FALSE ALARM"
        counts[outcome] += 1
        sample = case.sample_info.sample
        print(
            f"{outcome}: {case.sample_info.origin}: {sample.name}: {case.rule}: {errors[:1]}",
            flush=True,
        )
    for cluster in clusters.values():
        cluster.close()
    print(dict(counts))
    return int(set(counts) - {"reproduced"} != set())


if __name__ == "__main__":
    sys.exit(main())
