"""The command line: a thin front on `sweep` and `coverage`."""

import argparse
import math
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd

from .errors import ExploreError
from .ops.records import VARIED, VERDICTS
from .placements.notation import show
from .sweeps.coverage import REGISTRATIONS, registrations
from .sweeps.sweep import sweep
from .table.case import Case
from .table.faults import at_fault, fault_of, faults, grouped
from .table.frame import by_origin, cases_of
from .table.storage import load
from .table.summary import left_out
from .table.tested import why_unchecked

CLEAN, FAULTS, BAD_USAGE, UNCHECKED, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 3, 130, 141


def _mesh(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.strip("()[] ").replace("x", ",").split(",") if size)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh shape such as 2,2") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dtensor-explore",
        description="Check DTensor's sharding rules on torch's OpInfo samples.",
        epilog="Exit status: 0 when clean, 1 for a fault, 2 for bad usage, 3 if nothing was checked.",
    )
    add = parser.add_argument
    ops = parser.add_mutually_exclusive_group()
    ops.add_argument(
        "--op", help="names and globs, joined by commas; '*' is every op (default: add)"
    )
    ops.add_argument(
        "--all-registered", action="store_true", help="every op that has a DTensor rule"
    )
    add("--incorrect-only", action="store_true", help="skip the search for missing rules")
    add(
        "--allow-composite",
        action="store_true",
        help="also check calls of several aten ops, and each of those ops",
    )
    add("--device", default="cpu")
    add("--dtype", help="of the samples (default: float32)")
    ranks = parser.add_mutually_exclusive_group()
    ranks.add_argument("--world-size", type=int, default=2, metavar="N")
    ranks.add_argument("--mesh", type=_mesh, help="a mesh shape, such as 2,2")
    add("--max-samples", type=int, metavar="N", help="for each op (default: 32); 0 for all")
    add(
        "--vary",
        type=int,
        default=0,
        metavar="N",
        help="also search this many generated calls of each op",
    )
    add("--run-all", action="store_true", help="infer no real run from others")
    add("--devices-per-host", type=int, metavar="N", help="price redistributions as on such hosts")
    add("--backward", action="store_true", help="also compare gradients")
    add(
        "--show-repro",
        nargs="?",
        const=1,
        type=int,
        default=0,
        metavar="N",
        help="print N repros for each rule; -1 for all",
    )
    add("--report", action="store_true", help="count the ops by how they are registered")
    add("--report-full", action="store_true", help="list those ops too")
    add("--verbose", action="store_true", help="show every sample of a rule, and the correct rules")
    add(
        "--workers",
        type=int,
        metavar="N",
        help="how many processes (default: one for each core, up to 8)",
    )
    add("--out", metavar="FILE", help="save the table as Parquet; the same command resumes")
    add(
        "--baseline",
        metavar="FILE",
        help="a saved table; fail only on faults that it does not have",
    )
    return parser


def _report(full: bool) -> None:
    table = registrations()
    print("How ops are registered with DTensor")
    for kind in REGISTRATIONS:
        print(f"  {f'{kind} only' if kind == 'decomposition' else kind:<20}{table[kind].sum():>6}")
    direct = table[["prop_rule", "op_strategy", "single_dim"]].any(axis=1)
    print(
        f"  {'with a rule':<20}{direct.sum():>6}\n  {'none':<20}{(table['path'] == 'none').sum():>6}"
    )
    for kind in REGISTRATIONS if full else ():
        print(f"\n{kind}:", *(f"  {op}" for op in table.loc[table[kind], "op"]), sep="\n")


def _faults(table: pd.DataFrame) -> set[tuple[str, str]]:
    return {_key(case) for case in at_fault(table) if fault_of(case)}


def _key(case: Case) -> tuple[str, str]:
    """Ranks diverge on a source, whatever the output."""
    return case.study.sample.name, case.rule if case.row.verdict == "incorrect" else show(
        case.source
    )


def _print_faults(table: pd.DataFrame, known: set[tuple[str, str]]) -> int:
    """Returns how many are new. More varied calls that meet a known fault do not make it new."""
    new = 0
    for each, group in zip(faults(table).itertuples(), grouped(at_fault(table)), strict=True):
        unknown = [case for case, _ in group if _key(case) not in known]
        is_new = len(unknown) == len(group) or any(case.study.made_by != VARIED for case in unknown)
        new += is_new
        sample = each.case.study.sample
        print(
            f"FAULT{'' if is_new else ' (in the baseline)'}: {each.kind} at {each.site or 'an unknown site'}"
        )
        print(f"  {each.op}({sample.given}): {each.rule}")
        print(f"  {each.reason}\n  {each.rows} row(s) of {each.op_names}")
    return new


def _print_rules(
    rows: pd.DataFrame, verdict: str, known: set[tuple[str, str]], options: Any
) -> None:
    found = rows[rows["verdict"] == verdict]
    if len(found):
        print(f"  {verdict}:")
    for (op, rule), group in found.groupby(["op", "rule"], sort=False):
        old = " (in the baseline)" if verdict == "incorrect" and (op, rule) in known else ""
        print(f"    {op}: {rule}  [{len(group)} sample(s)]{old}")
        for row in group.head(
            len(group) if options.verbose else int(verdict == "incorrect")
        ).itertuples():
            print(
                f"        {row.shapes} {row.args}".rstrip()
                + (f": {row.reason}" if row.reason else "")
            )
        count = len(group) if options.show_repro < 0 else options.show_repro
        for case in group["case"].head(count if verdict != "correct" else 0):
            try:
                print(f"\n{case.repro()}")
            except ExploreError as error:
                print(f"        no repro: {error}")


def _print_table(table: pd.DataFrame, known: set[tuple[str, str]], options: Any) -> None:
    cases = cases_of(table)
    counts, skipped = {}, []
    for name, rows in by_origin(table).items():
        verdicts = ("incorrect", "missing", "correct")[: 2 + options.verbose]
        if rows["verdict"].isin(verdicts).any():
            print(f"\n{name}")
        for verdict in verdicts:
            _print_rules(rows, verdict, known, options)
        untested = rows[rows["verdict"] == "untested"]
        for reason, group in untested.groupby("reason", sort=False):
            part = (
                f" ({group['sample_id'].nunique()} sample(s))" if len(untested) < len(rows) else ""
            )
            skipped.append(f"  {name}{part}: {reason}")
        rules = rows.drop_duplicates(["op", "rule", "verdict"])["verdict"].value_counts()
        counts[name] = {"samples": rows["sample_id"].nunique()}
        counts[name] |= {
            verdict: rules.get(verdict, 0)
            for verdict in VERDICTS
            if verdict not in ("implied", "invalid")
        }
    if skipped:
        print("\nSkipped", *skipped, sep="\n")
        if any("composites are skipped" in line for line in skipped):
            print("  Pass --allow-composite to check the composite calls.")
    if notes := left_out((case.study for case in cases), only_unasked=not options.verbose):
        print("\nLeft out", *(f"  {note}" for note in notes), sep="\n")
    totals = pd.DataFrame.from_dict(counts, orient="index")
    totals.loc["total"] = totals.sum()
    print("\nSummary, in distinct rules", totals.to_string(), sep="\n")


def _run(options: Any) -> int:
    if options.report or options.report_full:
        _report(options.report_full)
        if options.op is None and not options.all_registered:
            return CLEAN
    baseline = load(options.baseline) if options.baseline else None
    known = set() if baseline is None else _faults(baseline)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # printed below instead
        table = sweep(
            "registered"
            if options.all_registered
            else ("add" if options.op is None else options.op).split(","),
            workers=options.workers,
            out=options.out,
            mesh=options.world_size if options.mesh is None else options.mesh,
            dtype=options.dtype,
            device=options.device,
            max_samples=math.inf if options.max_samples == 0 else options.max_samples,
            vary=options.vary,
            dispatch="all" if options.run_all else True,
            devices_per_host=options.devices_per_host,
            backward=options.backward,
            incorrect_only=options.incorrect_only,
            composites="split" if options.allow_composite else "skip",
        )
    new = _print_faults(table, known)
    _print_table(table, known, options)
    by_op = by_origin(table)
    unchecked = {name: why for name, rows in by_op.items() if (why := why_unchecked(rows))}
    before = {} if baseline is None else by_origin(baseline)
    lost = [name for name in unchecked if name in before and not why_unchecked(before[name])]
    for name, why in unchecked.items():
        print(f"NOT CHECKED{' (it is in the baseline)' if name in lost else ''}: {name}: {why}")
    caveat = f" Nothing was checked of {len(unchecked)} op(s)." if unchecked else ""
    rules = {
        (c.study.sample.name, c.rule) for c in at_fault(table) if c.row.verdict == "incorrect"
    } - known
    which = "new " if options.baseline else ""
    print(f"\n{new} {which}fault(s), {len(rules)} {which}incorrect rule(s).{caveat}")
    if new:
        return FAULTS
    return UNCHECKED if lost or len(unchecked) == len(by_op) else CLEAN


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status = _run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python would try to write what is left at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except ExploreError as error:
        print(f"dtensor-explore: {error}", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        print(
            "Interrupted. The same command resumes." if options.out else "Interrupted.",
            file=sys.stderr,
        )
        return INTERRUPTED
