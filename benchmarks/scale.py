"""Time and memory against the number of rows, and the browser's speed on a large table.

python benchmarks/scale.py
"""

import gc
import json
import math
import time

import psutil
import torch

import dtensor_explore as dx


def table_of(samples):
    calls = [(torch.randn(4, 6 + 2 * i), torch.randn(4, 6 + 2 * i)) for i in range(samples)]
    start = time.perf_counter()
    table = dx.explore(torch.add, samples=calls, max_sources=math.inf)
    return table, time.perf_counter() - start


def resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def main():
    table_of(1)
    before = resident_megabytes()
    print("| rows | time | time for each row | memory beyond the imports |\n|---|---|---|---|")
    for samples in (30, 300):
        table, seconds = table_of(samples)
        memory = resident_megabytes() - before
        each = seconds / len(table) * 1000
        print(f"| {len(table):,} | {seconds:.1f} s | {each:.2f} ms | {memory:.0f} MB |")

    browser = table.dx.browse()
    changes = [
        ("invalid", True),
        ("source", "partial"),
        ("output", "P(max)"),
        ("redistributes", True),
        ("text", "rank 1"),
        ("mode", "rows"),
        ("text", ""),
        ("source", None),
        ("output", None),
        ("mode", "rules"),
    ]
    slowest = 0
    for name, value in changes:
        start = time.perf_counter()
        browser.controls[name].value = value
        slowest = max(slowest, time.perf_counter() - start)
    size = len(json.dumps(browser.table.page)) / 1000
    print(
        f"\nBrowser: slowest of {len(changes)} filters {slowest * 1000:.0f} ms; a page is {size:.1f} kB."
    )


if __name__ == "__main__":
    main()
