"""Our speed against torch's validator, in one process and on the same calls.

    python benchmarks/speed.py [--repeats 3]

Imports are warm. Every cache of DTensor's is emptied before each timed call, and `explore`
keeps nothing between calls.
"""

import argparse
import gc
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import _redistribute, debug
from torch.distributed.tensor._ops import strategy_validation as validator

import dtensor_explore as dx

aten = torch.ops.aten


def calls():
    generator = torch.Generator().manual_seed(0)

    def r(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "unary": [(aten.abs.default, r(4, 6)), (aten.neg.default, r(4, 6, 2))],
        "binary": [(aten.add.Tensor, r(4, 6), r(4, 6)), (aten.mul.Tensor, r(4, 6), r(6))],
        "ternary": [(aten.addcmul.default, r(4, 6), r(4, 6), r(4, 6))],
        "reduction": [(aten.sum.dim_IntList, r(4, 6), [0]), (aten.amax.default, r(4, 6, 2), [1])],
        "matrix": [(aten.mm.default, r(4, 6), r(6, 8)), (aten.bmm.default, r(2, 4, 6), r(2, 6, 8))],
    }


def validate(op, *args):
    stats = validator.ComparisonStats()
    counts = validator._validate_aten_op_for_sample(
        op, args, {}, op(*args), 2, False, False, 0, "", stats
    )
    return counts[1]


def timed(function, repeats):
    """The best time of several, and the function's result."""
    best = float("inf")
    for _ in range(repeats):
        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
        gc.collect()
        start = time.perf_counter()
        result = function()
        best = min(best, time.perf_counter() - start)
    return best, result


def measure(call, repeats):
    theirs, combinations = timed(lambda: validate(*call), repeats)
    rules, table = timed(lambda: dx.explore(*call, dispatch=False, prove=False), repeats)
    full, _ = timed(lambda: dx.explore(*call, prove=False), repeats)
    return combinations, len(table), theirs, rules, full


def report(kind, measured):
    """Prints one kind's line, and returns its two ratios."""
    combinations, rows, theirs, rules, full = map(sum, zip(*measured, strict=True))
    print(
        f"| {kind} | {combinations} | {rows} | {theirs:.2f} s "
        f"| {theirs / rules:.0f}x | {theirs / full:.0f}x |"
    )
    return theirs / rules, theirs / full


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    dist.init_process_group("fake", rank=0, world_size=2)
    measure((aten.relu.default, torch.ones(2, 2)), 1)
    print(f"torch {torch.__version__}\n")
    print("| ops | its combinations | our rows | validator | dispatch=False | with the real run |")
    print("|---|---|---|---|---|---|")
    ratios = [
        report(kind, [measure(call, repeats) for call in group]) for kind, group in calls().items()
    ]
    means = (f"{statistics.geometric_mean(each):.0f}x" for each in zip(*ratios, strict=True))
    print(f"| geometric mean | | | | {' | '.join(means)} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
