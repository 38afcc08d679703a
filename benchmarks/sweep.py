"""A sweep's time and memory, with two workers and with one.

python benchmarks/sweep.py [--ops all] [--out sweep.parquet] [--workers 2 1]
"""

import argparse
import contextlib
import threading
import time

import psutil

import dtensor_explore as dx


def watch_memory(peaks, stop):
    while not stop.wait(0.5):
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):  # a worker may end at any moment
                peaks.append(child.memory_info().rss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="all")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--out", help="save the first table here")
    options = parser.parse_args()
    seconds = []
    for workers in options.workers:
        peaks, stop = [0], threading.Event()
        threading.Thread(target=watch_memory, args=(peaks, stop), daemon=True).start()
        start = time.perf_counter()
        table = dx.sweep(options.ops, workers=workers, max_samples=4)
        seconds.append(time.perf_counter() - start)
        stop.set()
        print(
            f"{workers} worker(s): {len(table):,} rows in {seconds[-1]:.0f} s, "
            f"at most {max(peaks) / 2**30:.2f} GB a worker",
            flush=True,
        )
        if options.out and len(seconds) == 1:
            table.dx.save(options.out)
    if len(seconds) > 1:
        print(f"The first is {seconds[-1] / seconds[0]:.2f} times as fast as the last.")


if __name__ == "__main__":
    main()
