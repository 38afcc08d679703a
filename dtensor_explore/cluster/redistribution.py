"""One redistribution by itself, as DTensor makes it on the ranks."""

from collections.abc import Sequence

import torch

from ..compare.agree import Expected
from ..compare.held import compare_held
from ..errors import ExploreError
from ..placements.notation import Layout, Mesh, R, Topology, show_layout
from ..torchapi import hooks
from ..torchapi.sandbox import sandbox
from .observer import Move, Observed, Stage, Watch, how_it_ended, observe
from .world import open_world


def redistributed(
    whole: torch.Tensor, pieces: Sequence[torch.Tensor], layout: Layout, target: Layout, mesh: Mesh
) -> tuple[list[Move], str]:
    """Each rank's part in it, and a remark if it is out of the ordinary."""

    def through(*stops: Layout) -> Observed:
        def job(stage: Stage) -> None:
            tensor = stage.wrap(pieces[stage.rank], layout, whole.detach().contiguous())
            for stop in stops:
                tensor = hooks.redistribute(tensor, stop)
            stage.deliver("after", [tensor])

        return observe(world, job, whole.device.type, Watch())

    move, remarks = f"{show_layout(layout)} to {show_layout(target)}", []
    with sandbox(), open_world(Topology(mesh)) as world:
        seen = through(target)
        if seen.unfinished:
            stop = tuple(
                R if new.is_partial and new != old else new
                for old, new in zip(layout, target, strict=True)
            )
            remarks.append(
                f"DTensor has no direct way from {move}; this goes through {show_layout(stop)}."
            )
            seen = through(stop, target)
        if seen.unfinished:
            raise ExploreError(f"DTensor cannot redistribute {move}: {how_it_ended(seen)[1]}")
        moves = [
            Move(held, r.collectives) for r in seen.reports for held in r.groups["after"] if held
        ]
        relative = 0.05 if whole.itemsize < 4 else 1e-4
        if failure := compare_held(
            [m.after for m in moves], Expected(whole.detach()), mesh, relative
        ):
            remarks.append(f"DTensor gets this move wrong: {failure.text}.")
    return moves, "\n".join(remarks)
