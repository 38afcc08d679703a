"""How many `missing` rules, drawn at random from a saved sweep, are worth reading.

    python benchmarks/missing.py sweep.parquet [--count 40] [--seed 0]

Each drawn rule is explored again, and passed over if it is no longer missing. Its condition is then
put to varied calls and trials of another seed. A rule is good if it holds on all of those that meet
the condition, some of them have other shapes, and it saves a collective.
"""

import argparse
import warnings
from collections import Counter

import dtensor_explore as dx
from dtensor_explore.ops.evidence import evidence_for
from dtensor_explore.strategies.conditions import Neighbours, conditions_of, judged

NEW_CALLS, OTHER_SEED = 80, 1000


def grade(row):
    """The outcome, the condition, and how many new calls met it."""
    study, rule = row.case.study, (row.case.finding.source, row.case.row.output)
    with evidence_for(row.case):
        words, met_by = conditions_of(study, [rule])[rule]
        if met_by is None:
            return "false" if words.startswith("it is false") else "no general condition", words, 0
        calls = list(filter(met_by, Neighbours(study, OTHER_SEED).take(NEW_CALLS)))
        held = [judged([rule], call, OTHER_SEED).get(rule) for call in calls]
    shapes = {
        tuple(t.shape for t in c.sample.tensors) for c, h in zip(calls, held, strict=True) if h
    }
    if False in held:
        outcome = "fails under its condition"
    elif not shapes - {tuple(t.shape for t in study.sample.tensors)}:
        outcome = "no other shape met its condition"
    else:
        outcome = "good" if row.saves else "saves nothing"
    return outcome, words, len(calls)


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
        study = old.case.study
        again = dx.explore(
            study.origin, inputs=old.source, mesh=study.mesh, max_samples=study.options.max_samples
        ).dx.rules(recheck=False)
        again = again[(again["op"] == old.op) & (again["rule"] == old.rule)]
        if list(again["verdict"]) != ["missing"]:
            passed_over += 1
            continue
        row = again.iloc[0]
        outcome, words, calls = grade(row)
        print(
            f"| {row.op} | {row.rule} | {words} | {row.saves} | {calls} | {outcome} |", flush=True
        )
        counts[outcome] += 1
        if counts.total() == options.count:
            break
    print(f"\n{dict(counts)}; {passed_over} no longer missing")


if __name__ == "__main__":
    main()
