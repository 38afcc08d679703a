"""New calls for a guard to face: varied at random, or made for the purpose of refuting it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from ..calls.call import Call
from ..calls.sample import Sample
from ..placements.notation import Mesh
from ..samples import guesses
from ..samples.edits import call_of, is_resizable, python_call_of, resized, with_shapes
from ..samples.guesses import LONG
from ..samples.vary import SmallCalls, in_turn
from ..torchapi import schemas
from .probe import Probe

# Sizes for a sharded dim, each with its numbers of ranks. Shards then end inside a window or a
# stride, are uneven, are empty or are long, with all else as it was, which chance seldom does.
_LADDER = {2: [2], 3: [2, 3], 4: [2, 4], 5: [2, 4], 6: [2, 3, 4], 7: [3], 8: [2], 9: [3, 4]}
_LADDER |= {10: [2], 12: [2, 4], LONG: [2], LONG + 1: [2]}
_FULLY_TRIED, _SHARES = 70, 7  # after so many calls, each faces one of so many shares of the trials
_LARGE = 4000  # elements; such a call is there for its sizes, and faces only the first trials
_MOST_OF_A_KIND = 24  # calls with other arguments around one call
_Probe = TypeVar("_Probe", bound=Probe)


class Neighbours(Generic[_Probe]):
    """Makes probes near some calls of one op. It gives no call twice on one mesh."""

    def __init__(
        self,
        seeds: Sequence[_Probe],
        seed: int,
        admits: Callable[[Probe], bool] = lambda _: True,
    ) -> None:
        """Only a 1-D mesh is varied. `admits` says which probes are of interest."""
        calls, mesh = [probe.call for probe in seeds], seeds[0].mesh
        self._kind_of_probe = type(seeds[0])
        self._mesh, self._seed, self._admits = mesh, seed, admits
        self._meshes = itertools.cycle([mesh, mesh, (3,), mesh, (4,)] if len(mesh) == 1 else [mesh])
        self._small_calls = SmallCalls(calls, seed, long_dims=True, random_too=True)
        self._is_aten = calls[0].callee is None or schemas.is_overload(calls[0].callee)
        self._numbers = itertools.count()
        self._streams = [
            in_turn(list(map(self._small_calls.one_change, calls))),
            self._small_calls.some(0),
        ]
        self._done: set[tuple[Probe, int | str]] = set()  # what has been made of which probe

    def varied(self, count: int) -> list[_Probe]:
        """Calls that are one change away and several, in turn. The op may take fewer."""
        samples = itertools.islice(in_turn(self._streams), 10 * count)
        probes = filter(self._admits, map(self._probe, samples, self._meshes))
        return list(itertools.islice(probes, count))

    def small_calls(self) -> list[_Probe]:
        """The rest of the list of small calls like the first seed."""
        samples = self._small_calls.every(seeds=1)
        return list(filter(self._admits, map(self._probe, samples, self._meshes)))

    def accepted(self, calls: Iterable[Call], mesh: Mesh, most: int | None = None) -> list[_Probe]:
        """The guesses that are valid calls, and new."""
        samples = filter(None, map(self._small_calls.accept, calls))
        probes = filter(self._admits, (self._probe(sample, mesh) for sample in samples))
        return list(itertools.islice(probes, most))

    def other_kinds(self, probe: Probe) -> list[_Probe]:
        """The call with its defaults, and with other flags, modes, dims and optional tensors."""
        kinds = guesses.other_kinds(probe.call, self._small_calls.rng)
        return self.accepted(kinds, probe.mesh, _MOST_OF_A_KIND)

    def other_ranks(self, probe: Probe) -> list[_Probe]:
        """The call with dims or tensors more or fewer, and with single dims that broadcast."""
        if not self._is_first(probe, "ranks"):
            return []
        if not is_resizable(probe.call):
            return self.accepted([guesses.batched(probe.call)], probe.mesh)
        return self._one_change(probe, ["rank", "shape"], 3 * _MOST_OF_A_KIND)

    def _one_change(self, probe: Probe, kinds: Sequence[str], most: int) -> list[_Probe]:
        samples = self._small_calls.one_change(probe.call, kinds)
        probes = filter(self._admits, (self._probe(sample, probe.mesh) for sample in samples))
        return list(itertools.islice(probes, most))

    def around(self, probe: Probe) -> list[_Probe]:
        """The call with one thing changed: a rank, an argument, its strides or a dtype."""
        call, mesh = probe.call, probe.mesh
        found = self.other_ranks(probe)
        if self._is_first(probe, "arguments"):
            found += self.accepted(guesses.edge_arguments(call), mesh, 2 * _MOST_OF_A_KIND)
            found += self._one_change(probe, ["argument"], _MOST_OF_A_KIND)
            found += self._one_change(probe, ["memory", "dtype"], _MOST_OF_A_KIND)
        return found

    def other_sizes(self, probe: Probe, sizes: Iterable[int]) -> list[_Probe]:
        """The call with each of these sizes in turn at each step of the ladder, and changed in
        one tensor alone."""
        found: list[_Probe] = []
        for size in sorted(sizes):
            if is_resizable(probe.call) and self._is_first(probe, size):
                found += self._ladder(probe.call, size)
        return found

    def between(self, passing: Probe, failing: Probe) -> list[_Probe]:
        """Calls that have some of each of two. They show which difference makes a rule fail, so
        that no guard shuts the failure out by chance."""
        good, bad = passing.call, failing.call
        found = self._on_meshes(failing.sample, {passing.mesh} - {failing.mesh})
        if not (is_resizable(good) and is_resizable(bad)):
            return found
        shared = [p.name for p in good.plain_parameters if p in bad.plain_parameters]
        differing = [name for name in shared if good.arguments[name] != bad.arguments[name]]
        mixed = [good.with_arguments({name: bad.arguments[name] for name in differing})]
        for name in differing:
            mixed.append(good.with_arguments({name: bad.arguments[name]}))
            mixed.append(bad.with_arguments({name: good.arguments[name]}))
        ranks, rng = math.prod(failing.mesh), self._small_calls.rng
        sizes = {n for shape in failing.shapes for n in shape}
        even = resized(bad, {n: n * ranks for n in sizes if n > 1}, rng, follow=True)
        no_ones = resized(bad, {1: 2 * ranks}, rng, follow=True)
        found += self.accepted([even, no_ones], failing.mesh)
        return found + self.accepted(mixed, passing.mesh)

    def _is_first(self, probe: Probe, change: int | str) -> bool:
        is_first = (probe, change) not in self._done
        self._done.add((probe, change))
        return is_first

    def _ladder(self, call: Call, size: int) -> Iterator[_Probe]:
        for i, new in itertools.product(range(len(call.tensors)), (size - 2, size + 2)):
            shapes = call.shapes
            shapes[i] = [max(2, new) if n == size else n for n in shapes[i]]
            yield from self.accepted([with_shapes(call, shapes, self._small_calls.rng)], self._mesh)
        for new, ranks in {size + 1: [2], size + 2: [2], **_LADDER}.items():
            sample = call.parent if new == size else self._resized(call, {size: new})
            if sample:
                meshes = [(n,) for n in ranks] if len(self._mesh) == 1 else [self._mesh]
                yield from self._on_meshes(sample, meshes)

    def _resized(self, call: Call, sizes: dict[int, int]) -> Sample | None:
        """Arguments that say one of the sizes change with it, if the op needs that."""
        accept, rng = self._small_calls.accept, self._small_calls.rng
        return accept(resized(call, sizes, rng, False)) or accept(resized(call, sizes, rng, True))

    def _on_meshes(self, sample: Sample, meshes: Iterable[Mesh]) -> list[_Probe]:
        return list(filter(self._admits, (self._probe(sample, mesh) for mesh in meshes)))

    def _probe(self, sample: Sample, mesh: Mesh) -> _Probe:
        if self._is_aten or not isinstance(sample.function, Call):
            call = call_of(sample)
        else:
            call = python_call_of(
                sample, dataclasses.replace(sample.function, tensors=sample.tensors)
            )
        number = next(self._numbers)
        step = 1 if number < _FULLY_TRIED else _SHARES
        elements = sum(t.numel() for t in sample.tensors)
        elements += sum(math.prod(meta.shape) for meta in sample.traits.outputs)
        share = slice(number % step, None, step) if elements < _LARGE else slice(0)
        return self._kind_of_probe(call, sample, mesh, self._seed, share)
