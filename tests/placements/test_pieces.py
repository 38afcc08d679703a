import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_explore as dx
from dtensor_explore.placements import notation, pieces
from dtensor_explore.placements.notation import Placement, parse_pattern, placements_for, show
from dtensor_explore.placements.pieces import PartialDivider, PartialStyle, grid_of

from ..helpers import values


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Shard(0)", "S(0)"),
        ("Shard(dim=0)", "S(0)"),
        ("S0", "S(0)"),
        (" s( 1 ) ,replicate() ", "S(1), R"),
        ("P, Partial(), Partial('max'), p(avg)", "P(sum), P(sum), P(max), P(avg)"),
        ("S(0)R, RP(sum)", "S(0)R, RP(sum)"),
        ("S0S1, RR", "S(0)S(1), RR"),
        ("(Shard(dim=0), Replicate()), (Replicate(), Partial(sum))", "S(0)R, RP(sum)"),
        ("_S(0, 2), _StridedShard(dim=1, sf=3), _NormP(2)", "_S(0, 2), _S(1, 3), _NormP(2)"),
        ([Shard(1), Replicate(), Partial("min")], "S(1), R, P(min)"),
    ],
)
def test_reads_what_people_type(typed, meant):
    assert show(parse_pattern(typed)) == meant


@pytest.mark.parametrize("typed", ["", "S", "S(x)", "P(median)", "Q", "S(0", "R,,R", "_S(0, 0)"])
def test_refuses_what_is_no_placement(typed):
    with pytest.raises(dx.ExploreError, match="Cannot read the placement"):
        parse_pattern(typed)


@given(st.integers(1, 13), st.integers(1, 5), st.integers(1, 4))
def test_shards_are_the_ones_that_torch_makes(size, ranks, factor):
    tensor = torch.arange(size)
    for theirs in (Shard(0), _StridedShard(0, split_factor=factor)):
        expected = theirs._split_tensor(tensor, ranks, with_padding=False)[0]
        held = pieces.shard_indices(size, notation.parse_layout(str(theirs))[0], ranks)
        assert [list(x) for x in held] == [x.tolist() for x in expected]


DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.int64, torch.int8]
STYLES = [
    PartialStyle(),
    PartialStyle("equal", "all"),
    PartialStyle("unequal", "first"),
    PartialStyle(spread=64),
]


@given(
    st.lists(st.integers(1, 5), max_size=3),
    st.sampled_from([(1,), (2,), (3,), (4,), (2, 2), (2, 3)]),
    st.sampled_from([*DTYPES, torch.uint8, torch.bool]),
    st.sampled_from(STYLES),
    st.booleans(),
    st.data(),
)
def test_pieces_add_back_up_exactly(shape, mesh, dtype, style, on_grid, data):
    rough = torch.randn(shape, generator=torch.Generator().manual_seed(1)) * 3
    tensor = (values(*shape) if on_grid and shape else rough).abs().to(dtype)
    options = placements_for(len(shape), dtype) + [Placement("_S", 0, factor=2)] * bool(shape)
    layout = tuple(data.draw(st.sampled_from(options)) for _ in mesh)
    whole = pieces.to_array(tensor)
    divider = PartialDivider(whole[None], dtype, [style], [grid_of(whole)])
    stacks = divider.split(layout, mesh, np.random.default_rng(0))
    held = [pieces.to_tensor(stack[0], tensor) for stack in stacks]
    assert tuple(t.shape for t in held) == pieces.local_shapes(tuple(shape), layout, mesh)
    back = pieces.assemble([pieces.to_array(t) for t in held], layout, mesh)
    assert np.array_equal(back, whole)


def test_place_gives_uneven_and_empty_shards():
    held = dx.place(torch.arange(5), "S(-1)", mesh=4).locals
    assert [t.tolist() for t in held] == [[0, 1], [2, 3], [4], []]


def test_place_divides_a_partial_unequally():
    tensor = values(3, 4)
    a, b = dx.place(tensor, Partial()).locals
    assert torch.equal(a + b, tensor)
    assert not torch.equal(a, b)


def test_place_on_a_mesh_with_a_strided_shard():
    held = dx.place(torch.arange(8), [_StridedShard(0, split_factor=2), Shard(0)], (2, 2)).locals
    assert [t.tolist() for t in held] == [[0, 1], [4, 5], [2, 3], [6, 7]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((values(4), "S(1)"), "out of range"),
        ((values(4), "S(0)", (2, 2)), "one per mesh dim"),
        ((torch.arange(4), "P(avg)"), "dtype"),
        (([1, 2], "R"), "tensor"),
    ],
)
def test_place_names_the_cause(arguments, cause):
    with pytest.raises(dx.ExploreError, match=cause):
        dx.place(*arguments)
