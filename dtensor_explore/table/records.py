"""What the rows of a table share: a study for each sample, a finding for each source."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import torch

from ..internals.registry import Override
from ..placements.notation import Layouts, Mesh
from ..placements.pieces import to_array
from ..samples.program import Program
from ..samples.sample import Sample
from ..truth.draw import Witness
from .options import Options


@dataclass(frozen=True, eq=False)
class Study:
    sample: Sample
    origin: str  # what the user asked for, such as an OpInfo name
    sample_id: int
    options: Options
    samples: tuple[int, int] = (1, 1)  # how many of the origin's were explored, and how many exist
    sources: tuple[int, int] = (0, 0)  # the same for this sample's sources
    torch_version: str = str(torch.__version__)
    own_rule: bool = False  # whether a rule of the user's took part
    overrides: tuple[Override, ...] = ()  # the rules that were on trial; they are not saved

    @property
    def mesh(self) -> Mesh:
        return self.options.mesh

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for the same call explored again, in any process."""
        sample, digest = self.sample, hashlib.sha1(usedforsecurity=False)
        refused = sample.known_traits is not None and sample.known_traits.untestable
        for tensor in () if refused else sample.tensors:
            digest.update(to_array(tensor).tobytes())
        calls = tuple(call.name for call in sample.program.calls)
        described = (self.origin, self.sample_id, sample.shapes, sample.args, calls)
        return (*described, self.mesh, digest.hexdigest())

    def __reduce__(self) -> tuple[Any, ...]:
        from .codec import decode, encode  # a lambda cannot be pickled, but its calls can

        return decode, (encode(self),)


@dataclass(frozen=True, eq=False, slots=True)
class Finding:
    source: Layouts
    path: str
    target: Layouts | None = None
    result: Layouts | None = None
    dispatch: str = "skipped"
    strides: str = "skipped"
    reason: str = ""
    fault: str = ""  # the kind of failure in the real run
    moved: bool = False  # whether DTensor redistributes anything, inputs or intermediates
    collectives: tuple[str, ...] = ()
    stride_note: str = ""
    witness: Witness | None = None  # the data on which the real run failed
    gradients: tuple[int, ...] = ()  # the inputs whose gradients were compared
    earlier: Program | None = None  # the call that leaves a stale rule in DTensor's cache

    def __reduce__(self) -> tuple[Any, ...]:
        from .codec import decode, encode

        return decode, (encode(self),)
