"""One redistribution by itself, as DTensor makes it on the ranks."""

from collections.abc import Sequence

import torch

from ..compare.pieces import compare_move
from ..errors import ExploreError
from ..placements.notation import Layout, Mesh, R, Topology, show_layout
from ..torchapi import hooks
from ..torchapi.sandbox import sandbox
from .observer import ObserveOptions, RankObserver, observe
from .rank_report import Move, ObservedRun, how_it_ended
from .world import open_world


def redistributed(
    whole: torch.Tensor, pieces: Sequence[torch.Tensor], layout: Layout, target: Layout, mesh: Mesh
) -> tuple[list[Move], str]:
    """Each rank's part in it, and a remark if it is out of the ordinary."""

    def through(*stops: Layout) -> ObservedRun:
        def job(observer: RankObserver) -> None:
            tensor = observer.wrap(pieces[observer.rank], layout, whole.detach().contiguous())
            observer.begin([tensor], [layout])
            for stop in stops:
                tensor = hooks.redistribute(tensor, stop)
            observer.deliver("after", [tensor])

        return observe(world, job, whole.device.type, ObserveOptions())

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
        before = [report.inputs[0] for report in seen.reports]
        found = compare_move(before, [move.after for move in moves], mesh)
        if found.differs:
            remarks.append(f"DTensor gets this move wrong: {found.text}.")
    return moves, "\n".join(remarks)
