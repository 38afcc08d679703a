"""`place`: one tensor as each rank holds it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..errors import ExploreError
from ..placements.notation import Layout, Mesh, fit_layout, parse_mesh, parse_pattern, show_layout
from ..placements.options import allows
from ..placements.partials import Divider, Style, grid_of
from ..placements.pieces import Array, coordinates, split, to_array, to_tensor
from ..samples.sample import is_dense, show_tensor
from ..samples.user import MAX_ELEMENTS
from ..table.explain import meaning

if TYPE_CHECKING:
    from .canvas import Picture

_TINTS = ("#cfe3f7", "#fde0c2", "#d3ecd0", "#e6d8f2", "#f9d4d9", "#f3eebc", "#cdeeed", "#e3ddd3")
_MOST_RANKS = 16


def place(tensor: torch.Tensor, placement: Any, mesh: Any = 2, *, seed: int = 0) -> "Picture":
    """A Figure of the tensor beside what each rank holds; its `.locals` lists those tensors.

    `placement` is one for each mesh dim, such as "S(0)", "S(0)P(sum)" or `[Shard(0), Replicate()]`.
    The pieces of a partial are one of many ways to divide it, chosen by `seed`.
    """
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise ExploreError(f"place takes a plain tensor, not {type(tensor).__name__}.")
    if tensor.is_meta or not is_dense(tensor):
        kind = "a meta" if tensor.is_meta else "a sparse, nested or quantized"
        raise ExploreError(f"place takes a dense tensor with values, not {kind} one.")
    if tensor.numel() > MAX_ELEMENTS:
        raise ExploreError(f"The tensor is past the size limit of {MAX_ELEMENTS:,} elements.")
    shape, what = parse_mesh(mesh), show_tensor(tensor.dtype, tensor.shape)
    asked = tuple(p for layout in parse_pattern(placement) for p in layout or ())
    layout = fit_layout(asked, tensor.ndim, shape, what)
    whole = to_array(tensor)
    for each in layout:
        if not allows(tensor.dtype, each) or (each.kind == "_NormP" and (whole < 0).any()):
            raise ExploreError(
                f"{each} cannot hold the dtype or values of this {what}: pick another."
            )
    steps = whole.dtype.kind == "f" and (whole == np.round(whole)).all()
    grid, style = (1, Style(spread=1 / 8)) if steps else (grid_of(whole), Style(spread=1 / 2))
    with np.errstate(all="ignore"):
        pieces = split(
            whole, layout, shape, Divider(style, tensor.dtype, grid, np.random.default_rng(seed))
        )
    held = [to_tensor(piece, tensor) for piece in pieces]
    figure = _draw(tensor, held, layout, shape)
    figure.locals = held
    return figure


def _owners(whole: Array, layout: Layout, mesh: Mesh) -> Array:
    """For each element, the first rank that holds it."""
    owners = np.zeros(whole.size, dtype=int)
    positions = split(
        np.arange(whole.size).reshape(whole.shape), layout, mesh, lambda x, _, n: [x] * n
    )
    for rank, held in reversed(list(enumerate(positions))):
        owners[held] = rank
    return owners.reshape(whole.shape)


def _draw(tensor: torch.Tensor, held: list[torch.Tensor], layout: Layout, mesh: Mesh) -> "Picture":
    from .canvas import MUTED, Grid, Words, column, heading, sheet
    from .tensor import TensorPanel

    def panel(title: str, values: torch.Tensor, colour: Any) -> TensorPanel:
        detail = f"shape {list(values.shape)}\nstrides {values.stride()}"
        return TensorPanel(title, to_array(values), detail, colour)

    def tint(rank: int) -> Any:
        return lambda _: _TINTS[twins[rank] % len(_TINTS)]

    # Ranks that hold the same part of the tensor share a colour.
    parts = [
        tuple(at for at, p in zip(c, layout, strict=True) if p.kind != "R")
        for c in coordinates(mesh)
    ]
    twins = [sorted(set(parts)).index(part) for part in parts]
    owners = _owners(to_array(tensor), layout, mesh)
    mixed = any(p.is_partial for p in layout)
    whole = panel(
        "global tensor", tensor, lambda at: "white" if mixed else tint(int(owners[at]))(at)
    )
    ranks = [
        panel(f"rank {rank}" + f" at {at}" * (len(mesh) > 1), held[rank], tint(rank))
        for rank, at in enumerate(coordinates(mesh)[:_MOST_RANKS])
    ]
    across = min(mesh[-1], 4)
    grid = Grid([ranks[i : i + across] for i in range(0, len(ranks), across)])
    more = len(held) - len(ranks)
    meanings = [
        (f"mesh dim {k}, " if len(mesh) > 1 else "") + f"{p}: {meaning(p)}"
        for k, p in enumerate(layout)
    ]
    title = heading(f"{show_layout(layout)} on a mesh of {'×'.join(map(str, mesh))}")
    return sheet(
        column(
            column(title, Words("\n".join(meanings), color=MUTED), gap=0.15),
            Grid([[whole, Words("\n→", fontsize=18, color=MUTED), grid]]),
            Words(f"… and {more} more ranks", color=MUTED) if more else None,
        )
    )
