"""A digest of everything that could change the result of a start-up check.

It errs towards too much, since a needless change only costs the checks' time. Settings count unless they are listed as
irrelevant here, so a new one needs no change.
"""

import dataclasses
import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from transformers import masking_utils, modeling_rope_utils, modeling_utils

from truetune.data.images.vision_processor import VisionProcessor
from truetune.files.hashing import file_sha256
from truetune.model.loading.remote.files import code_files
from truetune.model.spec import ModelSpec
from truetune.model.structure import Model
from truetune.parallel.mesh import Mesh
from truetune.training.job import Job

_PACKAGE = Path(__file__).parents[1]
# The data reaches a check only through its inputs, which are in the key.
_IRRELEVANT_SECTIONS = {
    *("output", "data", "optimizer", "evaluate", "checkpoint", "export", "report", "trackers", "rehearsal", "slurm")
}
_IRRELEVANT_TRAIN_KEYS = {
    *("epochs", "steps", "step_limit", "batch_size", "batch_tokens", "validate_every", "patience", "peak_tflops")
}
# The beginnings of the environment variables that steer the libraries.
_VARIABLES = (
    *("TORCH", "PYTORCH", "ATEN", "CUDA", "CUBLAS", "CUDNN", "NVIDIA", "NCCL", "TRITON", "FLASH", "LIGER", "BNB"),
    *("MKL", "OMP", "KMP", "ONEDNN", "DNNL", "OPENBLAS", "TRANSFORMERS", "PEFT", "USE_", "DISABLE_", "LD_"),
)
_PER_LAUNCH_VARIABLES = ("TORCHELASTIC", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "TRANSFORMERS_VERBOSITY")
_INSTRUCTION_LIMITS = ("MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
_CPU_FIELDS = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")


def check_key(job: Job, spec: ModelSpec, mesh: Mesh, inputs: object) -> str:
    """Return this rank's digest for a check of the model `spec` on `inputs`."""
    parts = {
        "inputs": inputs,
        "model": _model(job, spec),
        "settings": _settings(spec),
        "layout": mesh.layout,
        "libraries": _libraries(),
        "code": _code(spec.adapted),
        "machine": _machine(mesh.device),
        "flags": _flags(),
    }
    return _digest(parts)


def timing_key(job: Job) -> str:
    """Return the digest under which the timing of bf16 against fp32 on this CPU is kept.

    A timing is noisy, and it decides the precision. So this errs towards too little: runs that differ only in their
    seed, their optimizer, their layout or their memory settings share one timing.
    """
    spec, recipe = job.spec, job.recipe
    parts = {
        "model": [spec.base.config.to_dict(), spec.fp32, spec.four_bit_names],
        "adapters": [spec.trainable.layers, recipe.lora and recipe.lora.rank],
        "step": [sorted(digest for _, digest in job.identity.data), recipe.train.batch_size, recipe.train.batch_tokens],
        "libraries": set(_libraries()),  # The order of `sys.path` depends on the launcher.
        "machine": _machine(torch.device("cpu")) | {"threads": None},
        "instructions": list(map(os.environ.get, _INSTRUCTION_LIMITS)),
    }
    return _digest(parts)


def _digest(parts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(parts, default=_as_json).encode()).hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, VisionProcessor):  # It follows from the model's files and the settings.
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, bytes | memoryview):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Mapping):
        return dict(value)
    return sorted(map(repr, value)) if isinstance(value, Set) else repr(value)


def _model(job: Job, spec: ModelSpec) -> dict[str, Any]:
    """Describe the weights, the config, the remote code and the adapters."""
    source = spec.info.source
    # A commit names the weights of a model on the hub. The sizes and times show a later change to the downloaded files.
    downloads = sorted(source.folder.iterdir()) if source.revision and not source.result else []
    statuses = [path.stat() for path in downloads if path.suffix in (".safetensors", ".bin") and path.exists()]
    remote = code_files(source) if spec.info.code else {}
    return {
        "identity": dataclasses.replace(job.identity, data=[], tokens=""),
        "is_second": spec is job.second_model,
        "downloads": [(status.st_size, status.st_mtime_ns) for status in statuses],
        "config": spec.base.config.to_dict(),
        "remote code": {name: file_sha256(path) for name, path in sorted(remote.items())},
        "tokens": spec.info.tokens,
        "trainable": dataclasses.replace(spec.trainable, start=None),  # `identity` has the digests of `start`
        "fp32": spec.fp32,
        "four bits": spec.four_bit_names,
    }


def _settings(spec: ModelSpec) -> dict[str, Any]:
    settings = spec.recipe.model_dump(exclude=_IRRELEVANT_SECTIONS)
    settings["train"] = {key: value for key, value in settings["train"].items() if key not in _IRRELEVANT_TRAIN_KEYS}
    return settings | {"packing": spec.recipe.data.packing, "env": list(map(os.environ.get, spec.recipe.env))}


def _libraries() -> list[str]:
    """Return the versions of Python and of every installed package, as its metadata folder names it.

    Many commits have the same version, so a package from a repository also counts with its commit.
    """
    names = [sys.version, torch.__version__]
    for folder in sys.path:
        with suppress(OSError):
            packages = sorted(path for path in Path(folder).iterdir() if path.suffix in (".dist-info", ".egg-info"))
            names += [path.name + _text(path / "direct_url.json") for path in packages]
    return names


def _code(model: Model) -> dict[str, Any]:
    """Describe truetune's source, and the functions that the model's modules really have.

    The latter shows an edit to an installed library, and a function that the calling program has replaced.
    """
    classes = {base for module_class in set(map(type, model.modules())) for base in module_class.__mro__}
    python_modules = filter(None, map(sys.modules.get, {"torch.nn.functional", *(each.__module__ for each in classes)}))
    functions = [*_functions([*classes, *python_modules, masking_utils]), *_registered_functions()]
    codes = [(name, function.__code__) for name, function in functions]
    files = {*map(str, _PACKAGE.rglob("*.py")), *(code.co_filename for _, code in codes)}
    digests = {name: file_sha256(Path(name)) for name in files if Path(name).is_file()}
    return {
        "files": sorted(digests.values()),
        "functions": sorted({(name, digests.get(code.co_filename, ""), code.co_firstlineno) for name, code in codes}),
        "without a file": sorted({code.co_code.hex() for _, code in codes if code.co_filename not in digests}),
    }


def _functions(owners: Iterable[object]) -> Iterator[tuple[str, FunctionType]]:
    for owner in owners:
        yield from ((name, value) for name, value in list(vars(owner).items()) if type(value) is FunctionType)


def _registered_functions() -> Iterator[tuple[str, FunctionType]]:
    """Yield the functions for attention, masks and rotary tables, which a model looks up by name."""
    found = [
        ("attention", modeling_utils.ALL_ATTENTION_FUNCTIONS.get("sdpa")),
        *((f"{name} mask", masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name)) for name in ("sdpa", "eager")),
        *modeling_rope_utils.ROPE_INIT_FUNCTIONS.items(),
    ]
    return ((name, value) for name, value in found if type(value) is FunctionType)


def _machine(device: torch.device) -> dict[str, Any]:
    cpu_lines = _text("/proc/cpuinfo").partition("\n\n")[0].splitlines()
    machine: dict[str, Any] = {
        "system": [platform.system(), platform.machine(), torch.backends.cpu.get_cpu_capability()],
        "cpu": [line for line in cpu_lines if line.startswith(_CPU_FIELDS)],
        "threads": torch.get_num_threads(),
        "device": device.type,
    }
    if device.type == "cuda":
        machine["gpu"] = [torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)]
        machine["driver"] = _text("/proc/driver/nvidia/version")
    return machine


def _text(path: str | Path) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def _flags() -> dict[str, Any]:
    """Return the environment variables and torch's switches that choose a kernel. The checks set fp32's precision."""
    names = (name for name in sorted(os.environ) if name.startswith(_VARIABLES))
    cuda = torch.backends.cuda
    return {
        "variables": {name: os.environ[name] for name in names if not name.startswith(_PER_LAUNCH_VARIABLES)},
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "autocast": [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")],
        "backends": [torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark],
        "attention": [
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
            cuda.math_sdp_enabled(),
        ],
    }
