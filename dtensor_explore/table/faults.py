"""From the rows at fault to their causes. A cause is what one change in torch would mend."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd

from ..ops.run import GRADIENT, STALE_KEY, WRITTEN, Fault, pattern_of
from ..placements.notation import R
from .case import Case
from .display import Table
from .frame import cases_of

_COLUMNS = ["op", "kind", "site", "rule", "ops", "rows", "case", "reason", "op_names"]


def fault_of(case: Case) -> Fault | None:
    if fault := case.run_fault:
        return fault
    if case.row.verdict != "incorrect":
        return None
    claim, pattern = case.finding.claim, pattern_of(case.finding.source, case.row.output)
    return Fault(
        "false rule",
        "output",
        claim.site,
        op=case.study.sample.name,
        home=claim.home,
        pattern=pattern,
    )


def _kind(fault: Fault) -> str:
    if fault.pattern == STALE_KEY:
        return STALE_KEY
    return {GRADIENT: "gradient", WRITTEN: "lost write"}.get(fault.where, fault.kind)


def _marks(case: Case, fault: Fault, full_shards: set[str]) -> Iterator[Hashable]:
    """Faults that share a mark have one cause: they are at one site, or one piece of code that
    serves several ops goes wrong for them in the same way."""
    site = fault.site or case.study.sample.name
    if fault.pattern == STALE_KEY:
        yield site, STALE_KEY
        return
    # What only an empty shard brings about is a cause of its own.
    stops = fault.kind in ("raises", "diverges")
    only_empty = fault.empty_shard and stops and (fault.home or site) not in full_shards
    # A factory of rules is the site of many ops, each of which may be wrong for its own reason.
    yield site, only_empty, fault.op if fault.site == fault.home else ""
    if case.finding.claim.path == "handler" and not fault.in_backward:  # one function does it all
        yield case.finding.claim.site, only_empty, ""
    if fault.home and (only_empty or not stops or case.finding.claim.path != "decomposition"):
        way = "values" if fault.kind in ("false rule", "replicas") else fault.kind
        pattern = fault.pattern if way == "values" else ""
        yield fault.home, only_empty, "stops" if stops else way, pattern, fault.where == WRITTEN


def grouped(cases: Sequence[Case]) -> list[list[tuple[Case, Fault]]]:
    """The faulty cases by cause, the smallest of each first."""
    found = [(case, fault) for case in cases if (fault := fault_of(case))]
    full_shards = {
        fault.home or fault.site or case.study.sample.name
        for case, fault in found
        if fault.kind in ("raises", "diverges") and not fault.empty_shard
    }
    leaders: dict[Hashable, Hashable] = {}

    def leader(mark: Hashable) -> Hashable:
        while leaders.setdefault(mark, mark) != mark:
            mark = leaders[mark]
        return mark

    marks = [list(_marks(case, fault, full_shards)) for case, fault in found]
    for first, *others in marks:
        for other in others:
            leaders[leader(other)] = leader(first)
    groups: dict[Hashable, list[tuple[Case, Fault]]] = {}
    for pair, own in zip(found, marks, strict=True):
        groups.setdefault(leader(own[0]), []).append(pair)
    return [sorted(group, key=lambda pair: _size(*pair)) for group in groups.values()]


def _size(case: Case, fault: Fault) -> tuple[int, ...]:
    """Lowest for the case that shows its cause most plainly."""
    sample, finding = case.study.sample, case.finding
    return (
        case.run_fault is None,
        not sample.single or fault.op not in ("", sample.name),
        len(case.study.mesh),
        finding.moved,
        fault.empty_shard,
        finding.dispatch != "wrong",
        math.prod(case.study.mesh),
        sum(tensor.numel() for tensor in sample.tensors),
        sum(p != R for layout in finding.source for p in layout),
        case.row.output != finding.result,
        not case.row.valid,
    )


def at_fault(frame: pd.DataFrame) -> list[Case]:
    cases = cases_of(frame)
    if "verdict" in frame and "dispatch" in frame:  # spares a large table most of the work
        suspect = (frame["verdict"] == "incorrect") | (frame["dispatch"] == "diverges")
        cases = [cases[i] for i in np.flatnonzero(suspect.to_numpy())]
    return cases


def faults(frame: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for group in grouped(at_fault(frame)):
        (case, fault), names = group[0], list(dict.fromkeys(c.study.sample.name for c, _ in group))
        reason = case.finding.reason if case.run_fault else case.row.reason
        row = (case.study.sample.name, _kind(fault), fault.site, case.rule, len(names), len(group))
        rows.append((*row, case, reason, ", ".join(names)))
    return Table(rows, columns=_COLUMNS).astype({"ops": "int64", "rows": "int64"})
