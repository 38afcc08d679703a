"""How much `explore` does unasked. It counts work, not time, so that two calls give equal tables.

A unit of work is one source of a small aten call on two ranks.
"""

import math

from ..calls.known_kernels import demand_of
from ..calls.sample import Sample
from ..torchapi import registry
from .options import Options

DEFAULT_SAMPLES = 32
WORK_PER_CALL = 8000
WORK_PER_OPINFO_SAMPLE = 750
ELEMENTS_PER_OPINFO_SAMPLE = 2**20


def work_per_opinfo_sample(count: int) -> float:
    return min(WORK_PER_OPINFO_SAMPLE, WORK_PER_CALL / min(count, DEFAULT_SAMPLES))


def work_per_own_sample(count: int) -> float:
    return max(WORK_PER_OPINFO_SAMPLE, WORK_PER_CALL / count)


def _cost(sample: Sample, options: Options) -> float:
    """The work for one source of this sample."""
    traits, tensors, mesh = sample.traits, sample.tensors, options.mesh
    calls = 1 if sample.single else 1 + len(traits.ops)
    calls *= max(1, min(sample.placed, 9) ** 2 // 9)
    if any(registry.path_of(op) == "decomposition" for op in traits.ops):
        # DTensor traces a decomposition for every combination of the inputs' placements.
        calls += 2 + math.prod(t.ndim + 2 for t in tensors[:6]) // 12
    calls *= (3 if options.backward else 1) * (4 if any(map(demand_of, traits.ops)) else 1)
    calls *= 400 if traits.compiles else 1  # each rank compiles anew for each source
    elements = sum(t.numel() for t in tensors) + sum(math.prod(m.shape) for m in traits.outputs)
    return calls * max(1, math.prod(mesh) / 2) * 10 ** (len(mesh) - 1) + elements / 2**15


def source_limit(sample: Sample, options: Options, work: float) -> float:
    cost = _cost(sample, options)
    fewest = 8
    if cost <= 21:
        fewest = 64
    elif cost <= 100:
        fewest = 24
    return max(fewest, work / cost / (8 if sample.traits.untestable else 1))


def expected_work(sample: Sample, options: Options, work: float) -> float:
    sources = math.prod((t.ndim + 5) ** len(options.mesh) for t in sample.tensors)
    if sample.traits.untestable and not sample.single:
        return 0
    return min(sources, source_limit(sample, options, work)) * _cost(sample, options)
