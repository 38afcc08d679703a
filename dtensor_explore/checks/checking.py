"""One whole check, from the plan to its record."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ..errors import ExploreError
from ..placements.notation import R
from .comparing import with_status
from .on_ranks import (
    RankLog,
    half_precision_on_ranks,
    parallelize_indices,
    shards_with_one_mask,
    train_on_ranks,
)
from .plan import Plan, PlanChanges, varied_inputs
from .processes import Launcher, ProcessRun
from .records import OK, UNCHECKED, WRONG, Compared, Record, find_blame, outcome_of
from .training import GRADIENT, OUTPUT, START
from .whole import WholeComparison, compare_with_whole, first_pass, replicas_with_randomness

_WHOLE = "the whole module"
_FLOAT32 = "a copy in float32"
_OTHER_VALUES = "a run with other values for the weights that start at zero"
_OTHER_SHARDS = "a run with different values in the shards that start out equal"
_OTHER_INPUTS = "a run with varied inputs, as the given ones repeat themselves"


def check_plan(plan: Plan, launcher: Launcher) -> Record:
    """Compare the plan as it is, and in further runs that settle what that leaves open."""
    changes = launcher.run_alone(lambda: first_pass(plan), _WHOLE)
    run = train_on_ranks(launcher, dataclasses.replace(plan, **changes))
    logs: list[RankLog] = run.values
    if run.outcome != "ok":
        return dataclasses.replace(record_of(run), changes=changes)

    # A fault shows sooner and more sharply in float32, so that copy comes first.
    in_float32 = None
    if half_precision_on_ranks(logs):
        in_float32 = _further_run(launcher, plan, {**changes, "in_float32": True})
    if in_float32 and in_float32.blame:
        record = _with_values_of(record_of(run), in_float32, _FLOAT32)
        return _with_dtensors_calls_checked(launcher, plan, record)

    record, whole = _compare_run(launcher, plan, changes, run)
    too_coarse = any(compared.difference.kind == "half precision" for compared in record.uncompared)
    if too_coarse and not in_float32 and not record.blame:  # it is used inside a module
        in_float32 = _further_run(launcher, plan, {**changes, "in_float32": True})
    if in_float32:
        record = _merged_with_further_run(
            record, in_float32, _FLOAT32, lambda compared: compared.error > 0
        )
    if in_float32 and in_float32.compared:  # the next run is then in float32 too
        changes = dict(in_float32.changes)
    if not record.blame and _zeros_may_hide_a_fault(record, whole.zero_parameters):
        filled = _further_run(launcher, plan, {**changes, "fills_zeros": True})
        record = _merged_with_further_run(record, filled, _OTHER_VALUES, _is_zero_gradient)
    if not record.blame and whole.equal_shards:
        varied = _further_run(launcher, plan, {**changes, "varies_shards": True})
        if not all(whole.equal_shards.values()) and not varied.blame:
            varied = Record(
                "raises", (), (), reason="some of them are cut by hand. Seed each shard differently"
            )
        record = _merged_with_further_run(record, varied, _OTHER_SHARDS, lambda each: True)
    inputs = None if record.blame else varied_inputs(plan)
    if inputs is not None:
        varied = _further_run(launcher, plan, {**changes, "inputs": inputs})
        record = _merged_with_further_run(record, varied, _OTHER_INPUTS, lambda each: True)
    if changes["without_randomness"] and not record.blame:
        record = _with_randomness_kept(launcher, plan, record, whole)
    if record.outcome in ("raises", "diverges"):
        return record

    if record.blame and logs[0].compiled and not record.changes.get("in_float32"):
        record = _blame_without_compiler(launcher, plan, record)
    if record.blame and not record.keeps_randomness:
        record = _with_dtensors_calls_checked(launcher, plan, record)
    return _with_notes(record, *_unused_mesh_dims(plan, record))


def _with_notes(record: Record, *notes: str) -> Record:
    return dataclasses.replace(record, notes=[*record.notes, *notes])


def record_of(run: ProcessRun) -> Record:
    """What is known without any comparison."""
    record = Record(
        run.outcome,
        collectives=[state.collectives for state in run.ranks],
        output=[state.output for state in run.ranks],
        notes=run.notes,
        uses_gpu_attention=any(state.used_gpu_attention for state in run.ranks),
    )
    if run.outcome == "ok":
        return record
    stops = [None if state.has_finished else state.position for state in run.ranks]
    return dataclasses.replace(record, reason=run.reason, stops=stops)


def _compare_run(
    launcher: Launcher, plan: Plan, changes: PlanChanges, run: ProcessRun
) -> tuple[Record, WholeComparison]:
    """Compare a finished run of the ranks with the whole module."""
    plan = dataclasses.replace(plan, **changes)
    record, logs = dataclasses.replace(record_of(run), changes=changes), run.values
    whole = launcher.run_alone(lambda: compare_with_whole(plan, logs, None, may_ask=True), _WHOLE)
    if whole is None:  # some parameters cannot be matched by name, so trace their elements
        traced = parallelize_indices(launcher, plan)
        indices = traced.values if traced.outcome == "ok" else None
        whole = launcher.run_alone(
            lambda: compare_with_whole(plan, logs, indices, may_ask=False), _WHOLE
        )
        assert whole is not None
        if indices is None:
            note = f"Parameters could not be traced by their elements, as {traced.reason}."
            record = _with_notes(record, note)
    blame = find_blame(whole.compared, whole.callers)
    compared = whole.compared
    if blame is None:
        why = "the ranks cut or order it in a way of their own"
        compared = [
            with_status(item, UNCHECKED, why) if item.status == WRONG else item for item in compared
        ]
    if blame and any(log.swapped_parameters for log in logs):
        note = (
            "The optimizer was made from parameters that the module no longer holds, as after a "
            "forward pass under fully_shard. Make it before the first forward pass."
        )
        record = _with_notes(record, note)
    shared_names = set(logs[0].parameter_names)
    record = dataclasses.replace(
        record,
        outcome=outcome_of(compared),
        compared=compared,
        blame=blame,
        parameters=whole.parameters,
        taken_from=whole.taken_from,
        ties=sorted(whole.ties),
        untied=sorted(pair for pair in whole.ties - logs[0].ties if shared_names >= set(pair)),
    )
    return record, whole


def _zeros_may_hide_a_fault(record: Record, zero_parameters: Sequence[str]) -> bool:
    """A weight of zeros hides a missing reduction of the gradients before it. A bias of zeros hides
    being added on each rank before a sum; elsewhere its right gradient vouches for its use."""
    if zero_parameters and any(map(_is_zero_gradient, record.compared)):
        return True
    whole_on_ranks = {
        compared.key.name
        for compared in record.compared
        if (compared.key.kind, compared.status) == (OUTPUT, OK)
        and not any(placement.is_partial for placement in compared.free_placements.values())
    }
    for announced in record.collectives[0]:
        if "reduce" in announced.call.name and announced.position.phase == "forward":
            whole_on_ranks.discard(announced.position.module)
    return any(name.rpartition(".")[0] not in whole_on_ranks for name in zero_parameters)


def _is_zero_gradient(compared: Compared) -> bool:
    return (compared.key.kind, compared.status) == (GRADIENT, OK) and not compared.largest


def _further_run(launcher: Launcher, plan: Plan, changes: PlanChanges) -> Record:
    """Run and compare a changed plan. The user's code need not take the change."""
    try:
        run = train_on_ranks(launcher, dataclasses.replace(plan, **changes))
        if run.outcome != "ok":
            return dataclasses.replace(record_of(run), changes=changes)
        return _compare_run(launcher, plan, changes, run)[0]
    except ExploreError as error:
        return Record("raises", (), (), reason=str(error), changes=changes)


def _with_values_of(record: Record, further: Record, what: str) -> Record:
    """The further run's record, with the collectives and prints of the plan as it was given."""
    further = _with_notes(further, f"These values are those of {what}.")
    return dataclasses.replace(further, collectives=record.collectives, output=record.output)


def _merged_with_further_run(
    record: Record, further: Record, what: str, needs_it: Callable[[Compared], bool]
) -> Record:
    """What is wrong in the further run is wrong. What agrees there settles what was undecided.
    `needs_it` tells the results whose agreement in the first run is not enough by itself."""
    if further.blame:
        return _with_values_of(record, further, what)
    if record.blame:
        note = f"In {what} nothing is wrong, so look at what depends on the dtype."
        return _with_notes(record, note) if further.outcome == "ok" else record
    there = {(compared.step, compared.key): compared for compared in further.compared}
    compared = []
    for item in record.compared:
        other = there.get((item.step, item.key))
        if other is None or other.status != OK:
            if item.is_result and item.status == OK and needs_it(item):
                item = with_status(item, UNCHECKED, f"only {what} could tell, and it did not")
        elif item.difference.kind in ("undecided", "half precision"):
            item = with_status(item, OK, f"it agrees in {what}", "settled")
        elif _is_zero_gradient(item) and other.largest:
            item = with_status(item, OK, f"it is zero here, and agrees in {what}", "settled")
        compared.append(item)
    note = f"Also compared: {what}."
    if not further.compared:
        note = f"There could not be {what}: {further.reason.rstrip('.')}."
    record = dataclasses.replace(record, compared=compared, outcome=outcome_of(compared))
    return _with_notes(record, note)


def _with_randomness_kept(
    launcher: Launcher, plan: Plan, record: Record, whole: WholeComparison
) -> Record:
    changes = {**record.changes, "without_randomness": False}
    plan = dataclasses.replace(plan, **changes)
    run = train_on_ranks(launcher, plan, watch_masks=True)
    if run.outcome != "ok":
        return dataclasses.replace(record_of(run), changes=changes)
    logs, before = run.values, record.compared
    compared = launcher.run_alone(lambda: replicas_with_randomness(plan, before, logs), _WHOLE)
    notes = ["A second run kept the randomness, to see that replicas still agree."]
    notes += shards_with_one_mask([log.masks for log in logs])
    blame = find_blame(compared, whole.callers, by_replicas=True)
    if blame is None:
        return _with_notes(record, *notes)
    if any(mask.of_dtensor and mask.module == blame.module for mask in logs[0].masks):
        notes.append(
            "Only a CPU mesh has this fault: the draw is made on a DTensor, and on GPUs DTensor "
            "keeps the ranks' generators in step."
        )
    record = dataclasses.replace(record, outcome="wrong", compared=compared, blame=blame)
    record = dataclasses.replace(record, changes=changes, keeps_randomness=True)
    return _with_notes(record, *notes)


def _blame_without_compiler(launcher: Launcher, plan: Plan, record: Record) -> Record:
    """No module can be seen inside a compiled graph."""
    eager = _further_run(launcher, plan, {**record.changes, "compiles": False})
    if eager.blame:
        note = "This was located without torch.compile, where the model is wrong too."
        return _with_notes(eager, *record.notes, note)
    return _with_notes(record, f"Without torch.compile the outcome is {eager.outcome}.")


def _with_dtensors_calls_checked(launcher: Launcher, plan: Plan, record: Record) -> Record:
    """Checks the calls that DTensor makes in the module and phase that are blamed."""
    assert record.blame is not None
    module, phase, first, _ = record.blame
    if first.difference.kind in ("shares", "missing") or first.key.kind == START:
        return record
    places = {("", "step")} if phase == "step" else {(module, phase)}
    if (module, phase) == ("", "forward"):
        places.add(("", "loss"))
    changes = {**record.changes, "steps": first.step + 1, "compiles": False}
    # One of these modes would hide the calls, and the other change what they give.
    changes |= {"without_randomness": False, "in_float32": False}
    run = train_on_ranks(launcher, dataclasses.replace(plan, **changes), calls_in=places)
    if run.outcome != "ok":
        return _with_notes(record, f"DTensor's own calls could not be checked, as {run.reason}.")
    return dataclasses.replace(record, calls=[c for log in run.values for c in log.checked_calls])


def _unused_mesh_dims(plan: Plan, record: Record) -> list[str]:
    mesh = plan.topology.mesh
    used: set[int | None] = set(plan.split)
    for announced in record.collectives[0]:
        if announced.position.phase != "parallelize":
            places = np.unravel_index(announced.call.members, mesh)
            used |= {dim for dim in range(len(mesh)) if np.ptp(places[dim])}
    for compared in record.compared:
        if compared.status == OK:
            used |= {dim for dim, placement in compared.free_placements.items() if placement != R}
    return [
        f"The plan never uses {plan.dim_name(dim)}: the passes make no collective at all along it. "
        "Does the plan name modules that exist?"
        for dim, size in enumerate(mesh)
        if size > 1 and dim not in used
    ]
