"""The figures of docs/findings.md, from a saved sweep of every op.

    python scripts/audit.py sweep.parquet

It counts the ops that got real verdicts, and puts a random hundred of the `missing` rules through
far more trials. It exits with 1 if one of those falls.
"""

import sys

import torch

import dtensor_explore as dx
from dtensor_explore.torchapi import opinfo
from dtensor_explore.torchapi.sandbox import sandbox
from dtensor_explore.truth.judge import GroundTruth
from dtensor_explore.truth.trials import trials

SEEDS, EXTRA_TRIALS = range(1, 5), 73  # over 400 trials in all
NOT_ELIGIBLE = ("random", "uninitialised", "takes no tensor")


def report_coverage(table):
    with sandbox():
        eligible = {
            info.name for info in opinfo.database() if opinfo.supports(info, "cpu", torch.float32)
        }
    origins = table["case"].map(lambda case: case.sample_info.origin)
    tested = set(origins[table["verdict"] != "untested"])
    reasons = table[~origins.isin(tested)].groupby(origins)["reason"].agg(set)
    eligible -= {
        name for name, found in reasons.items() if any(why in str(found) for why in NOT_ELIGIBLE)
    }
    print(
        f"{origins.nunique()} ops, {len(table):,} rows: {table['verdict'].value_counts().to_dict()}"
    )
    print(
        f"{len(tested & eligible)} of {len(eligible)} eligible ops have real verdicts. The others:"
    )
    for name in sorted(eligible - tested):
        print(f"  {name}: {min(reasons[name])[:100]}")
    faults = table[table["verdict"] == "incorrect"]
    print(f"{origins[faults.index].nunique()} ops have an incorrect rule.")


def recheck_missing(table):
    missing = table[table["verdict"] == "missing"].sample(frac=1, random_state=0)
    cases = missing.drop_duplicates(["op", "rule"])["case"].head(100)
    fallen = 0
    for case in cases:
        source, output = case.source_result.source, case.row.output
        with sandbox():
            for seed in SEEDS:
                truth = GroundTruth(
                    case.sample_info.sample, case.sample_info.mesh, seed, trials(EXTRA_TRIALS)
                )
                judged = truth.judge({source: [[layout] for layout in output]})
                if refutation := judged[source].refutation(output):
                    sample = case.sample_info.sample
                    print(
                        f"FALLS: {sample.name}({sample.shapes}; {sample.args}): {case.rule}: {refutation}"
                    )
                    fallen += 1
                    break
    print(f"{fallen} of {len(cases)} missing rules fall to more trials.")
    return fallen


if __name__ == "__main__":
    swept = dx.load(sys.argv[1])
    report_coverage(swept)
    sys.exit(bool(recheck_missing(swept)))
