"""Seeing whether ranks that hold different values draw the same dropout mask."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..torchapi.convert import has_dtensor
from ..torchapi.modes import ModeBesideCompiler, is_symbolic
from .endings import listed_ranks
from .rank_process import RankProcess


class DropoutMask(NamedTuple):
    """One dropout mask that a rank drew."""

    module: str
    mask: int  # a checksum of it
    values: int  # a checksum of the values that it was drawn for
    of_dtensor: bool


class MaskRecorder(ModeBesideCompiler):
    """Notes each dropout mask. On the CPU, dropout fills `empty_like(values)` with `bernoulli_`."""

    def __init__(self, process: RankProcess, masks: list[DropoutMask]) -> None:
        super().__init__()
        self._process, self._masks = process, masks
        self._values: Any = None
        self._of_dtensor = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        draws = name in ("bernoulli_", "native_dropout")
        if has_dtensor(types):
            self._of_dtensor = draws
            return NotImplemented  # DTensor then makes the call on its local tensors
        result = op(*args, **(kwargs or {}))
        if name in ("empty_like", "native_dropout"):
            self._values = args[0]
        if draws and self._values is not None and not is_symbolic(args[0]):
            mask = (result[1] if name == "native_dropout" else result).bool()
            # A mask with few zeros or few ones may be equal to another by chance.
            is_telling = min(int(mask.sum()), int((~mask).sum())) >= 4
            sums = (_checksum(mask) if is_telling else self._process.rank, _checksum(self._values))
            self._masks.append(DropoutMask(self._process.position.module, *sums, self._of_dtensor))
        return result


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().to("cpu", torch.float32).contiguous().numpy().tobytes())


def shards_with_one_mask(by_rank: Sequence[Sequence[DropoutMask]]) -> list[str]:
    """Ranks that drop the same positions of different values train with less randomness."""
    modules: dict[str, None] = {}
    ranks, on_dtensors = set(), True
    pairs: list[tuple[int, int]] = []  # of ranks that drew one mask for different values
    seeds = list(range(len(by_rank)))  # equal for ranks that must draw alike, as they hold replicas
    for masks in zip(*by_rank, strict=False):
        first_with: dict[int, int] = {}
        holder_of: dict[int, int] = {}
        for rank, mask in enumerate(masks):
            first = first_with.setdefault(mask.mask, rank)
            twin = holder_of.setdefault(mask.values, rank)
            seeds = [seeds[twin] if seed == seeds[rank] else seed for seed in seeds]
            if masks[first].values != mask.values:
                pairs.append((first, rank))
                modules[f"`{mask.module}`" if mask.module else "the root module"] = None
                ranks |= {first, rank}
                on_dtensors = on_dtensors and mask.of_dtensor
    if not modules:
        return []
    note = (
        f"In {', '.join(list(modules)[:3])}{' and more' if len(modules) > 3 else ''}, "
        f"{listed_ranks(sorted(ranks))} drew the same dropout mask for different shards."
    )
    if on_dtensors:
        return [f"{note} Only a CPU mesh does so: on GPUs, DTensor gives each shard its own."]
    if any(seeds[a] == seeds[b] for a, b in pairs):
        return [
            f"{note} Keep their seeds alike, since they also draw for replicas elsewhere: those "
            "layers would need a generator of their own."
        ]
    groups = [
        [rank for rank, own in enumerate(seeds) if own == seed] for seed in sorted(set(seeds))
    ]
    if len(groups) == len(seeds):
        return [f"{note} Give the ranks seeds of their own."]
    listed = "; ".join(map(listed_ranks, groups[:4])) + ("; and so on" if groups[4:] else "")
    return [f"{note} Give each of these groups, which hold replicas, a seed of its own: {listed}."]
