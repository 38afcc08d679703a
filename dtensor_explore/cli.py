"""The command line: a thin front on `sweep`, `coverage` and `run`."""

import argparse
import math
import os
import sys
import textwrap
import warnings
from collections.abc import Sequence

import pandas as pd

from .checks.checker import run_command
from .engine.records import VARIED
from .errors import ExploreError
from .placements.notation import show
from .sweeps import REGISTRATIONS, registrations, sweep
from .table.case import Case, by_origin, cases_of, table_of
from .table.diff import diff, diff_summary
from .table.faults import Cause, causes
from .table.query import why_unchecked
from .table.storage import load
from .table.summary import budget_notes

CLEAN, FAULTS, BAD_USAGE, UNCHECKED, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 3, 130, 141
FaultKey = tuple[str, str]


def _mesh(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.strip("()[] ").replace("x", ",").split(",") if size)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh shape such as 2,2") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dtensor-explore",
        description="Check DTensor's sharding rules on torch's OpInfo samples. "
        "To check a torchrun script, see: dtensor-explore run --help",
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
    add("--device", default="cpu", help="where to compute (default: cpu)")
    add("--dtype", help="of the samples (default: float32)")
    ranks = parser.add_mutually_exclusive_group()
    ranks.add_argument("--world-size", type=int, default=2, metavar="N", help="default: 2")
    ranks.add_argument("--mesh", type=_mesh, help="a mesh shape, such as 2,2")
    add("--max-samples", type=int, metavar="N", help="for each op (default: 32); 0 for all")
    add(
        "--vary",
        type=lambda text: text if text == "all" else int(text),
        default=0,
        metavar="N",
        help="also search this many small calls of each op, or all",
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


def _print_registrations(list_ops: bool) -> None:
    table = registrations()
    counts = {kind: table[kind].sum() for kind in REGISTRATIONS}
    counts["decomposition only"] = counts.pop("decomposition")
    counts["with a rule"] = table[["prop_rule", "op_strategy", "single_dim"]].any(axis=1).sum()
    counts["none"] = (table["path"] == "none").sum()
    print("How ops are registered with DTensor")
    for name, count in counts.items():
        print(f"  {name:<20}{count:>6}")
    if list_ops:
        for kind in REGISTRATIONS:
            print(f"\n{kind}:", *(f"  {op}" for op in table.loc[table[kind], "op"]), sep="\n")


def _fault_key(case: Case) -> FaultKey:
    """An op and its incorrect rule, or the source on which its ranks diverge."""
    what = case.rule if case.row.verdict == "incorrect" else show(case.source)
    return case.sample_info.sample.name, what


def _is_new(cause: Cause, known: set[FaultKey]) -> bool:
    """More varied calls that meet a known fault do not make it new."""
    unknown = [case for case in cause.cases if _fault_key(case) not in known]
    return len(unknown) == len(cause.cases) or any(
        case.sample_info.made_by != VARIED for case in unknown
    )


def _print_fault(cause: Cause, is_new: bool) -> None:
    case, label = cause.cases[0], "FAULT" if is_new else "FAULT (in the baseline)"
    print(f"{label}: {cause.kind} at {cause.fault.site or 'an unknown site'}")
    print(
        f"  {case.sample_info.sample.name}({case.sample_info.sample.arguments_text}): {case.rule}"
    )
    print(f"  {cause.reason}\n  {len(cause.cases)} row(s) of {', '.join(cause.op_names)}")


def _print_rules(
    rows: pd.DataFrame, verdict: str, known: set[FaultKey], flags: argparse.Namespace
) -> None:
    """The rules of one op that have this verdict."""
    found = rows[rows["verdict"] == verdict]
    if len(found):
        print(f"  {verdict}:")
    for (op, rule), samples in found.groupby(["op", "rule"], sort=False):
        old = " (in the baseline)" if verdict == "incorrect" and (op, rule) in known else ""
        print(f"    {op}: {rule}  [{len(samples)} sample(s)]{old}")
        listed = samples if flags.verbose else samples.head(int(verdict == "incorrect"))
        for row in listed.itertuples():
            call = f"{row.shapes} {row.args}".rstrip()
            print(f"        {call}: {row.reason}" if row.reason else f"        {call}")
        if verdict == "correct":
            continue
        for case in samples["case"].head(None if flags.show_repro < 0 else flags.show_repro):
            try:
                print(f"\n{case.repro()}")
            except ExploreError as error:
                print(f"        no repro: {error}")


def _print_skipped(by_op: dict[str, pd.DataFrame], flags: argparse.Namespace) -> None:
    lines, composites = [], False
    for name, rows in by_op.items():
        untested = rows[rows["verdict"] == "untested"]
        composites |= ((untested["path"] == "composite") & (untested["source"] == "")).any()
        for reason, own in untested.groupby("reason", sort=False):
            part = f" ({own['sample_id'].nunique()} sample(s))" if len(untested) < len(rows) else ""
            lines.append(f"  {name}{part}: {reason}")
    if composites and not flags.allow_composite:
        lines.append("  Pass --allow-composite to check the composite calls.")
    if lines:
        print("\nSkipped", *lines, sep="\n")


def _print_totals(by_op: dict[str, pd.DataFrame]) -> None:
    counts = {}
    for name, rows in by_op.items():
        rules = rows.drop_duplicates(["op", "rule", "verdict"])["verdict"].value_counts()
        counts[name] = {"samples": rows["sample_id"].nunique()}
        for verdict in ("incorrect", "missing", "correct", "untested"):
            counts[name][verdict] = rules.get(verdict, 0)
    totals = pd.DataFrame.from_dict(counts, orient="index")
    totals.loc["total"] = totals.sum()
    print("\nSummary, in distinct rules", totals.to_string(), sep="\n")


def _print_table(table: pd.DataFrame, known: set[FaultKey], flags: argparse.Namespace) -> None:
    by_op = by_origin(table)
    verdicts = ["incorrect", "missing", "correct"] if flags.verbose else ["incorrect", "missing"]
    for name, rows in by_op.items():
        if rows["verdict"].isin(verdicts).any():
            print(f"\n{name}")
        for verdict in verdicts:
            _print_rules(rows, verdict, known, flags)
    _print_skipped(by_op, flags)
    notes = budget_notes(
        (case.sample_info for case in cases_of(table)), skip_users_limits=not flags.verbose
    )
    if notes:
        print("\nLeft out", *(f"  {note}" for note in notes), sep="\n")
    _print_totals(by_op)


def _sweep(flags: argparse.Namespace) -> pd.DataFrame:
    names = ("add" if flags.op is None else flags.op).split(",")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # they are printed later
        return sweep(
            "registered" if flags.all_registered else names,
            workers=flags.workers,
            out=flags.out,
            mesh=flags.world_size if flags.mesh is None else flags.mesh,
            dtype=flags.dtype,
            device=flags.device,
            max_samples=math.inf if flags.max_samples == 0 else flags.max_samples,
            vary=flags.vary,
            dispatch="all" if flags.run_all else True,
            devices_per_host=flags.devices_per_host,
            backward=flags.backward,
            incorrect_only=flags.incorrect_only,
            composites="split" if flags.allow_composite else "skip",
        )


def _unchecked(table: pd.DataFrame) -> dict[str, bool]:
    """For each op that was asked for, whether the table says nothing of it."""
    return {name: bool(why_unchecked(rows)) for name, rows in by_origin(table).items()}


def _sweep_command(flags: argparse.Namespace) -> int:
    if flags.report or flags.report_full:
        _print_registrations(flags.report_full)
        if flags.op is None and not flags.all_registered:
            return CLEAN
    baseline = load(flags.baseline) if flags.baseline else table_of([])
    known = {_fault_key(case) for cause in causes(baseline) for case in cause.cases}
    table = _sweep(flags)

    found = causes(table)
    for cause in found:
        _print_fault(cause, _is_new(cause, known))
    _print_table(table, known, flags)
    unchecked, unchecked_before = _unchecked(table), _unchecked(baseline)
    blind = [name for name in unchecked if unchecked[name]]
    newly_blind = [name for name in blind if unchecked_before.get(name) is False]
    if blind:
        print(f"\nNothing was checked of {len(blind)} op(s), whose runs raise or are skipped:")
        print(textwrap.fill(", ".join(blind), 100, initial_indent="  ", subsequent_indent="  "))
    if newly_blind:
        print(f"The baseline has checked {', '.join(newly_blind)}.")
    if flags.baseline:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the summary says it
            print(f"\nAgainst the baseline\n{diff_summary(diff(baseline, table))}")

    new = sum(_is_new(cause, known) for cause in found)
    incorrect = [case for cause in found for case in cause.cases if case.row.verdict == "incorrect"]
    rules = set(map(_fault_key, incorrect)) - known
    which = "new " if flags.baseline else ""
    caveat = f" {len(blind)} of {len(unchecked)} op(s) unchecked." if blind else ""
    print(f"\n{new} {which}fault(s), {len(rules)} {which}incorrect rule(s).{caveat}")
    if new:
        return FAULTS
    return UNCHECKED if newly_blind or len(blind) == len(unchecked) else CLEAN


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    flags = None if words[:1] == ["run"] else _parser().parse_args(words)
    try:
        status = run_command(words[1:]) if flags is None else _sweep_command(flags)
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
        advice = " The same command resumes." if flags and flags.out else ""
        print(f"Interrupted.{advice}", file=sys.stderr)
        return INTERRUPTED
