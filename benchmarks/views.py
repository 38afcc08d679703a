"""`dx.views` with its defaults, against one `explore` for each case: python benchmarks/views.py

Times are CPU seconds on one thread. The second figure is estimated from 100 random cases.
"""

import ast
import random
import time

import torch

import dtensor_explore as dx


def explore_one(op, member):
    given, source = member.split(" = ")[0].split(" from ")
    shape, *args = ast.literal_eval(f"[{given}]")
    dx.explore(op, torch.randn(shape), *args, inputs=source)


def main():
    torch.set_num_threads(1)
    dx.views("squeeze", max_dims=1, max_size=1)  # the imports
    print(f"torch {torch.__version__}")
    print(f"{'op':<10}{'cases':>8}{'ran':>8}{'classes':>9}{'views, s':>10}{'explore, s':>12}")
    for name in ("squeeze", "reshape"):
        start = time.process_time()
        classes = dx.views(name)
        taken = time.process_time() - start
        cases = [(row.op, case) for row in classes.itertuples() for case in row.members.split("\n")]
        start = time.process_time()
        for op, member in random.Random(0).sample(cases, 100):
            explore_one(op, member)
        one_by_one = (time.process_time() - start) / 100 * len(cases)
        counts = f"{len(cases):>8,}{classes['ran'].sum():>8,}{len(classes):>9}"
        print(f"{name:<10}{counts}{taken:>10.1f}{one_by_one:>12.0f}")


if __name__ == "__main__":
    main()
