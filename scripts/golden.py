"""Write what the package answers for many varied calls, as text that a refactoring must not change.

    python scripts/golden.py before/         # on the old commit
    python scripts/golden.py after/ && diff -r before after

Name groups after the folder to write only those: tables, cases, views, reports.
"""

import sys
import warnings
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_explore as dx

NAMES = """abs add mul div maximum where clamp mm bmm addmm sum amax argmax mean var prod cumsum softmax
sort topk cat stack gather index_select scatter_add nonzero unique squeeze reshape expand as_strided
roll tril nn.functional.embedding nn.functional.mse_loss nn.functional.layer_norm nn.functional.linear
nn.functional.group_norm linalg.vector_norm fft.fft masked_fill add_"""


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def own_calls():
    x, w = randn(4, 6), randn(6, 8)
    return {
        "mesh": lambda: dx.explore(torch.mm, x, w, mesh=(2, 2), max_sources=60),
        "three ranks": lambda: dx.explore(torch.sum, randn(5, 7), 0, mesh=3),
        "bfloat16": lambda: dx.explore(F.silu, x.bfloat16()),
        "integers": lambda: dx.explore(torch.add, (x * 4).long(), x.long()),
        "complex": lambda: dx.explore(torch.mul, torch.complex(x, -x), x),
        "backward": lambda: dx.explore(F.mse_loss, randn(5), randn(5) + 1, backward=True),
        "chain": lambda: dx.explore(lambda a, b: (a @ b).relu().sum(0), x, w),
        "write": lambda: dx.explore(lambda a: a[1:3].zero_() + a.sum(), x),
        "module": lambda: dx.explore(nn.LayerNorm(6), x, backward=True),
        "varied": lambda: dx.explore(torch.amax, x, 0, vary=30),
        "stale": lambda: dx.explore(torch.topk, samples=[(x, 2), (x, 3)]),
        "large": lambda: dx.explore(torch.tanh, randn(300, 300)),
        "reference": lambda: dx.explore(lambda a: a.to_local().sum(), x, reference=torch.sum),
    }


def as_csv(table):
    return pd.DataFrame(table).drop(columns="case").to_csv()


def tables():
    for name in NAMES.split():
        yield name, as_csv(dx.explore(name, max_samples=4, max_sources=60))
    for name, explore in own_calls().items():
        yield name, as_csv(explore())


def cases():
    for name in ("mesh", "backward", "write", "varied", "stale", "reference"):
        table = own_calls()[name]()
        texts = [repr(table), table._repr_html_(), table.dx.summary(), repr(table.dx.faults())]
        for case in table.drop_duplicates("verdict")["case"]:
            texts += [case.explain(), repr(case.steps()), case.repro()]
        yield name, "\n\n".join(texts)
    table = dx.explore(torch.flip, randn(4, 6), [0])
    yield "draft", f"{table.dx.rules()}\n\n{table.dx.draft()}"


def views():
    for name in ("squeeze", "reshape", "expand"):
        classes = dx.views(name, max_dims=2, max_size=4)
        yield name, f"{as_csv(classes)}\n{classes}\n{classes.dx.summary()}"


def reports():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.Softmax(-1), nn.Linear(16, 8))

    def tensor_parallel(model, mesh):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    plans = {
        "wrong": (tensor_parallel, None),
        "right": (lambda model, mesh: fully_shard(model, mesh=mesh), 0),
        "unreduced": (lambda model, mesh: model, 0),
    }
    for name, (plan, split) in plans.items():
        report = dx.check(build, plan, randn(4, 8), split=split)
        yield name, f"{report.explain()}\n{report.modules.to_csv()}\n{report.parameters.to_csv()}"


def main(folder, *chosen):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    Path(folder).mkdir(exist_ok=True)
    for group in (reports, tables, cases, views):
        if not chosen or group.__name__ in chosen:
            for name, text in group():
                Path(folder, f"{group.__name__} {name}.txt").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
