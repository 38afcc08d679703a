"""Running code that is written for GPUs on the CPU of a rank process. The patches last for the process.

The user's code is told that there are GPUs, and whatever it puts there stays on the CPU. Torch's
own code is told that there are none.
"""

import collections
import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from ..errors import ExploreError
from .convert import has_dtensor, is_dtensor, spec_of
from .modes import ModeBesideCompiler, is_symbolic
from .private import private
from .schemas import Overload
from .sites import OUR_FOLDER, TORCH_FOLDER
from .trees import Args, Kwargs

asked = SimpleNamespace(for_a_gpu=False)  # whether the program has put anything on a GPU

_MEMORY = 80 * 2**30
_NO_EFFECT = """synchronize empty_cache init ipc_collect reset_peak_memory_stats
reset_max_memory_allocated reset_accumulated_memory_stats set_per_process_memory_fraction"""
_NO_MEMORY = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


def hide_gpus() -> None:
    """Code that asks whether there is a GPU takes the CPU, and code that needs one is refused."""

    def refuse() -> Any:
        raise ExploreError(
            "This code needs a real GPU, but the ranks run on the CPU. Leave that part out where "
            'the tensors\' device.type is "cpu".'
        )

    # Dynamo needs a function of its own behind each name, so none is used twice.
    stand_ins = {
        (torch.cuda, "_lazy_init"): lambda: refuse(),
        (torch.cuda, "set_device"): lambda device: refuse(),
        (torch.accelerator, "set_device_index"): lambda device: refuse(),
        (torch.cuda, "is_available"): lambda: False,
        (torch.accelerator, "is_available"): lambda: False,
        (torch.cuda, "device_count"): lambda: 0,
    }
    for (module, name), stand_in in stand_ins.items():
        setattr(module, name, stand_in)
    for name in ("CUDAGraph", "graph", "make_graphed_callables", "MemPool"):
        _for_the_user(torch.cuda, name, lambda *args, **kwargs: refuse())


def cpu_for(device: object) -> Any:
    """The CPU in place of a GPU, however that is named. Anything else stays as it is."""
    is_gpu = type(device) is int or (
        isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    )
    if not is_gpu:
        return device
    asked.for_a_gpu = True
    return "cpu"


class OnCpu(TorchFunctionMode):
    """Makes each tensor on the CPU that the calling thread asks for on a GPU."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "cuda":
            return args[0].to(cpu_for("cuda"))
        if name == "pin_memory":
            return args[0]
        if name == "device" and args and type(args[0]) is int:
            args = ("cuda", *args)
        elif name == "_parse_to" and args:  # the arguments of Module.to
            args = (cpu_for(args[0]), *args[1:])
        elif name == "to" and len(args) > 1:
            args = (args[0], cpu_for(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = cpu_for(kwargs["device"])
        kwargs.pop("pin_memory", None)
        if name in ("backward", "grad"):  # hooks and recomputed layers may name a GPU too
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)


class RandomAsOnGpus(ModeBesideCompiler):
    """On GPUs, DTensor's random ops give replicas the same numbers, and each shard its own."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        is_random = asked.for_a_gpu and has_dtensor(types) and op in private.random_ops
        if not is_random or not is_dtensor(args[0]) or is_symbolic(args[0]._local_tensor):
            return op(*args, **(kwargs or {}))
        spec = spec_of(args[0])
        at = zip(spec.placements, spec.mesh.get_coordinate() or (), strict=False)
        self._draws += 1
        with torch.random.fork_rng(devices=[]):
            shard = [n for placement, n in at if hasattr(placement, "dim")]
            torch.default_generator.manual_seed(hash((self._draws, *shard)) % 2**32)
            return op(*args, **(kwargs or {}))


class _Event(torch.cpu.Event):
    """An event that tells the time, as the CPU's own does not."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, later: "_Event") -> float:
        return (later._time - self._time) * 1000


class _Stream(torch.cpu.Stream):
    """A stream on which everything is done at once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


def _for_the_user(owner: object, name: str, stand_in: Callable[..., Any]) -> None:
    """Torch's own calls of that name stay as they are."""
    original = getattr(owner, name, None)

    def is_torchs() -> bool:
        return sys._getframe(2).f_code.co_filename.startswith((TORCH_FOLDER, OUR_FOLDER))

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (original if original and is_torchs() else stand_in)(*args, **kwargs)

    class Chosen(type):
        """For a class, which must go on serving in annotations and in `isinstance`."""

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (original if original and is_torchs() else stand_in)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(original, type) and isinstance(value, original)

    setattr(owner, name, Chosen(name, (), {}) if isinstance(original, type) else chosen)


def _changing_arguments(owner: object, name: str, change: Callable[[dict[str, Any]], Any]) -> None:
    """`change` gets each call's arguments by name, before the function does."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def changed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        change(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    setattr(owner, name, changed)


def _autocast_on_cpu(given: dict[str, Any]) -> None:
    """Torch's own code also turns autocast off for GPUs, which must not turn it off for the CPU."""
    caller = sys._getframe(2).f_code.co_filename
    is_torchs = caller.startswith(TORCH_FOLDER) and "amp" not in Path(caller).parts
    if given["device_type"] == "cuda" and not is_torchs:
        given.update(device_type=cpu_for("cuda"), dtype=given["dtype"] or torch.float16)


def pretend_there_are_gpus(rank: int, count: int) -> None:
    """Call it after `hide_gpus`, and enter `OnCpu` and `RandomAsOnGpus` on each thread."""
    properties = SimpleNamespace(
        name="CPU", total_memory=_MEMORY, major=8, minor=0, multi_processor_count=1
    )
    answers = {
        **dict.fromkeys(_NO_EFFECT.split()),
        **dict.fromkeys(_NO_MEMORY.split(), 0),
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), rank),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx", "set_stream")),
        **dict.fromkeys(("device", "device_index", "stream"), contextlib.nullcontext()),
        **dict.fromkeys(("current_stream", "default_stream"), _Stream()),
        "device_count": count,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "",
    }
    stand_ins: dict[str, Callable[..., Any]] = {
        **{name: lambda *a, answer=answer, **k: answer for name, answer in answers.items()},
        **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.default_generator.manual_seed),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "Stream": _Stream,
        "Event": _Event,
    }
    for module in (torch.cuda, torch.accelerator):
        for name in stand_ins.keys() & vars(module).keys():
            _for_the_user(module, name, stand_ins[name])
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *args: None)
    generator = torch.Generator
    _for_the_user(torch, "Generator", lambda device="cpu": generator(cpu_for(device)))
    _for_the_user(dist, "is_nccl_available", lambda: True)
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, where: storage if where.startswith("cuda") else None
    )

    def to_cpu(name: str) -> Callable[[dict[str, Any]], None]:
        return lambda given: given.update({name: cpu_for(given[name])})

    def without(*names: str) -> Callable[[dict[str, Any]], None]:
        return lambda given: given.update(dict.fromkeys(names))

    _changing_arguments(private.DeviceMesh, "__init__", to_cpu("device_type"))
    _changing_arguments(private.DeviceContext, "__init__", to_cpu("device"))
    _changing_arguments(torch.amp.GradScaler, "__init__", to_cpu("device"))
    _changing_arguments(torch.autocast, "__init__", _autocast_on_cpu)
    _changing_arguments(
        torch.utils.data.DataLoader, "__init__", lambda given: given.update(pin_memory=False)
    )
    _changing_arguments(
        torch.nn.parallel.DistributedDataParallel,
        "__init__",
        without("device_ids", "output_device"),
    )
    _changing_arguments(dist, "init_process_group", without("device_id"))
    _changing_arguments(dist, "new_group", without("device_id"))
    _changing_arguments(dist, "barrier", without("device_ids"))
