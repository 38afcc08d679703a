"""How many `missing` rules, drawn at random from a saved sweep, are worth reading.

    python benchmarks/missing.py sweep.parquet [--count 40] [--seed 0]

Each drawn rule is explored again, and passed over if it is no longer missing. Its condition is then
put to varied calls and trials of another seed. A rule is good if it holds on all of those that meet
the condition, and some of them have other shapes.
"""

import argparse
import warnings
from collections import Counter

import dtensor_explore as dx
from dtensor_explore.engine.case_replay import replay_of
from dtensor_explore.strategies.conditions import call_to_vary, conditions_of
from dtensor_explore.strategies.probe import NearbyCalls, Probe, Rule

NEW_CALLS, OTHER_SEED = 70, 1000


def grade(case):
    """The outcome, the condition, and how many new calls met it."""
    sample_info, rule = case.sample_info, Rule(case.source_result.source, case.row.output)
    with replay_of(case):
        words, met_by = conditions_of(sample_info, [rule])[rule]
        if met_by is None:
            return "false" if words.startswith("it is false") else "no general condition", words, 0
        own = Probe(call_to_vary(sample_info), sample_info.sample, sample_info.mesh)
        new = NearbyCalls([own], OTHER_SEED).varied(NEW_CALLS)
        probes = list(filter(met_by, new))
        for probe in probes:
            probe.judge([rule])
    if any(probe.holds(rule) is False for probe in probes):
        return "fails under its condition", words, len(probes)
    if all(
        probe.sample.shapes == sample_info.sample.shapes for probe in probes if probe.holds(rule)
    ):
        return "no other shape met its condition", words, len(probes)
    return "good", words, len(probes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    saved = dx.load(options.table).dx.rules(recheck=False).query("verdict == 'missing'")
    counts, passed_over = Counter(), 0
    print("| op | rule | condition | saves | new calls | outcome |\n|---|---|---|---|---|---|")
    for old in saved.sample(frac=1, random_state=options.seed).itertuples():
        sample_info = old.case.sample_info
        again = dx.explore(
            sample_info.origin,
            inputs=old.source,
            mesh=sample_info.mesh,
            max_samples=sample_info.options.max_samples,
        ).dx.rules(recheck=False)
        again = again[(again["op"] == old.op) & (again["rule"] == old.rule)]
        if list(again["verdict"]) != ["missing"]:
            passed_over += 1
            continue
        row = again.iloc[0]
        outcome, words, calls = grade(row.case)
        print(
            f"| {row.op} | {row.rule} | {words} | {row.saves} | {calls} | {outcome} |", flush=True
        )
        counts[outcome] += 1
        if counts.total() == options.count:
            break
    print(f"\n{dict(counts)}; {passed_over} no longer missing")


if __name__ == "__main__":
    main()
