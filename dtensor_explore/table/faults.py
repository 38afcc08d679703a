"""From the rows at fault to their causes. A cause is what one change in torch would mend."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..engine.records import GRADIENT, SAME_DRAWS, STALE_KEY, WRITTEN, Fault, pattern_of
from ..placements.notation import Layout, R
from .case import Case, cases_of
from .display import Table

_COLUMNS = ["op", "kind", "site", "rule", "ops", "rows", "case", "reason", "op_names"]
_STOPS = ("raises", "diverges")  # the kinds of fault that give no result


class Cause(NamedTuple):
    """The rows that share one cause."""

    cases: list[Case]  # the one that shows it most plainly comes first
    fault: Fault  # of the first case

    @property
    def kind(self) -> str:
        if self.fault.pattern == STALE_KEY:
            return STALE_KEY
        return {GRADIENT: "gradient", WRITTEN: "lost write"}.get(self.fault.where, self.fault.kind)

    @property
    def reason(self) -> str:
        case = self.cases[0]
        return case.source_result.reason if case.run_fault else case.row.reason

    @property
    def op_names(self) -> list[str]:
        return list(dict.fromkeys(case.sample_info.sample.name for case in self.cases))


def faults(frame: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for cause in causes(frame):
        case, names = cause.cases[0], cause.op_names
        counts = (len(names), len(cause.cases))
        where = (names[0], cause.kind, cause.fault.site, case.rule)
        rows.append((*where, *counts, case, cause.reason, ", ".join(names)))
    return Table(rows, columns=_COLUMNS).astype({"ops": "int64", "rows": "int64"})


def causes(frame: pd.DataFrame) -> list[Cause]:
    cases = cases_of(frame)
    if "verdict" in frame and "dispatch" in frame:  # spares a large table most of the work
        suspect = (frame["verdict"] == "incorrect") | (frame["dispatch"] == "diverges")
        cases = [cases[i] for i in np.flatnonzero(suspect.to_numpy())]
    faulty = []
    for case in cases:
        fault = _fault_of(case)
        if fault:
            faulty.append((case, fault))
    stops_on_full_shards = {
        fault.rule_function or fault.site or case.sample_info.sample.name
        for case, fault in faulty
        if fault.kind in _STOPS and not fault.empty_shard
    }
    # On several mesh dims, a false rule may be used beside true ones.
    false_alone = {rules[0] for case, _ in faulty if len(rules := _used_rules(case)) == 1}
    found = []
    marks = [_cause_keys(case, fault, stops_on_full_shards, false_alone) for case, fault in faulty]
    for group in _groups_sharing_a_key(marks):
        members = sorted((faulty[i] for i in group), key=lambda pair: _plainness_order(*pair))
        found.append(Cause([case for case, _ in members], members[0][1]))
    return found


def _fault_of(case: Case) -> Fault | None:
    """What the real run does wrong, or else the false rule that DTensor offers."""
    if case.run_fault or case.row.verdict != "incorrect":
        return case.run_fault
    claim = case.source_result.claim
    pattern = pattern_of(case.source_result.source, case.row.output)
    op = case.sample_info.sample.name
    return Fault(
        "false rule",
        "output",
        claim.site,
        op=op,
        rule_function=claim.rule_function,
        pattern=pattern,
    )


def _cause_keys(
    case: Case, fault: Fault, stops_on_full_shards: set[str], false_alone: set[Layout]
) -> list[Hashable]:
    """Faults that share a mark have one cause: they are at one site, or one piece of code that
    serves several ops goes wrong for them in the same way."""
    site, claim = fault.site or case.sample_info.sample.name, case.source_result.claim
    if fault.pattern == STALE_KEY:
        return [(site, STALE_KEY)]
    if fault.kind == SAME_DRAWS:  # DTensor has one list of the ops that are random
        return [SAME_DRAWS]
    if (
        case.sample_info.rules_are_listed
        and case.sample_info.sample.is_one_aten_call
        and not fault.in_backward
    ):
        return [(site, min(_used_rules(case), key=lambda layout: layout not in false_alone))]
    # What only an empty shard brings about is a cause of its own.
    stops = fault.kind in _STOPS
    only_empty = (
        stops and fault.empty_shard and (fault.rule_function or site) not in stops_on_full_shards
    )
    # A factory of rules is the site of many ops, each of which may be wrong for its own reason.
    marks: list[Hashable] = [
        (site, only_empty, fault.op if fault.site == fault.rule_function else "")
    ]
    if claim.path == "handler" and not fault.in_backward:  # one function does it all
        marks.append((claim.site, only_empty, ""))
    if fault.rule_function and (only_empty or not stops or claim.path != "decomposition"):
        if stops:
            way = ("stops", "")
        elif fault.kind in ("values", "false rule", "replicas"):
            way = ("values", fault.pattern)
        else:
            way = (fault.kind, "")
        marks.append((fault.rule_function, only_empty, *way, fault.where == WRITTEN))
    return marks


def _used_rules(case: Case) -> list[Layout]:
    """The rule of each mesh dim that splits something, as the placements of inputs and outputs."""
    rules = list(dict.fromkeys(zip(*case.rule_inputs, *case.row.output, strict=True)))
    return [rule for rule in rules if set(rule) != {R}] or rules


def _groups_sharing_a_key(marks: Sequence[list[Hashable]]) -> list[list[int]]:
    """The positions in groups, where two that share a mark are in one group."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(mark: Hashable) -> Hashable:
        while leaders.setdefault(mark, mark) != mark:
            mark = leaders[mark]
        return mark

    for first, *others in marks:
        for other in others:
            leaders[leader(other)] = leader(first)
    groups: dict[Hashable, list[int]] = {}
    for position, own in enumerate(marks):
        groups.setdefault(leader(own[0]), []).append(position)
    return list(groups.values())


def _plainness_order(case: Case, fault: Fault) -> tuple[int, ...]:
    """Lowest for the case that shows its cause most plainly."""
    sample, source_result = case.sample_info.sample, case.source_result
    return (
        case.run_fault is None,
        not sample.is_one_aten_call or fault.op not in ("", sample.name),
        len(case.sample_info.mesh),
        source_result.moved,
        fault.empty_shard,
        source_result.dispatch != "wrong",
        math.prod(case.sample_info.mesh),
        sum(tensor.numel() for tensor in sample.tensors),
        sum(p != R for layout in source_result.source for p in layout),
        case.row.output != source_result.result,
        not case.row.valid,
    )
