"""Drafts of twenty ops against torch's own rules, which a draft never sees.

    python benchmarks/drafts.py [--show] [NAME ...]

Each draft is put in place of torch's rule and explored on calls that it was not made from. It is
sound if none of its rules is false there, and complete if it claims every valid rule that torch's
own claims on the call that it was drafted from.
"""

import argparse
import time
import warnings

import torch
from torch.distributed.tensor import DTensor

import dtensor_explore as dx

aten = torch.ops.aten
GENERATOR = torch.Generator().manual_seed(0)


def r(*shape):
    return torch.randn(shape, generator=GENERATOR)


def ix(high, *shape):
    return torch.randint(high, shape, generator=GENERATOR)


CALLS = [
    (aten.neg.default, r(4, 6)),
    (aten.exp.default, r(4, 6)),
    (aten.add.Tensor, r(4, 6), r(4, 6)),
    (aten.mul.Tensor, r(4, 6), r(6)),
    (aten.where.self, r(4, 6) > 0, r(4, 6), r(4, 6)),
    (aten.sum.dim_IntList, r(4, 6, 2), [1]),
    (aten.amax.default, r(4, 6, 2), [1]),
    (aten.logsumexp.default, r(4, 6, 2), [1], False),
    (aten.cumsum.default, r(4, 6, 2), 1),
    (aten._softmax.default, r(4, 6, 2), 1, False),
    (aten.topk.default, r(4, 6), 2),
    (aten.mm.default, r(4, 6), r(6, 8)),
    (aten.bmm.default, r(2, 4, 6), r(2, 6, 8)),
    (aten.transpose.int, r(4, 6, 2), 0, 2),
    (aten.unsqueeze.default, r(4, 6), 1),
    (aten.flip.default, r(4, 6, 2), [1]),
    (aten.cat.default, [r(4, 6), r(2, 6)]),
    (aten.unbind.int, r(2, 4, 6), 0),
    (aten.index_select.default, r(4, 6), 1, ix(6, 8)),
    (aten.tril.default, r(2, 4, 6)),
]


def compare(op, *args, show):
    theirs = dx.explore(op, *args, dispatch=False)
    code = theirs.dx.draft()
    if show:
        print(code)
    tables = [
        t for t in vars(DTensor._op_dispatcher.sharding_propagator).values() if isinstance(t, dict)
    ]
    before = [dict(table) for table in tables]
    try:
        exec(code, {})
        ours = dx.explore(op, *args, vary=60, seed=1)
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)
    false = set(ours.loc[ours["claimed"] & ~ours["valid"], "rule"])
    own = ours[(ours["made_by"] == "") & ours["claimed"]]
    lacking = set(theirs.loc[theirs["claimed"] & theirs["valid"], "rule"]) - set(own["rule"])
    return false, lacking


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--show", action="store_true", help="print each draft")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "| op | CPU time | false rules | valid rules of torch's that it lacks |\n|---|---|---|---|"
    )
    results = []
    for call in CALLS:
        if not options.names or str(call[0]).split(".")[1] in options.names:
            start = time.process_time()
            results.append(compare(*call, show=options.show))
            cells = " | ".join("; ".join(sorted(rules)) for rules in results[-1])
            print(f"| {call[0]} | {time.process_time() - start:.0f} s | {cells} |", flush=True)
    sound, complete = (sum(not rules for rules in column) for column in zip(*results, strict=True))
    print(f"\nOf {len(results)} drafts, {sound} are sound and {complete} complete.")


if __name__ == "__main__":
    main()
