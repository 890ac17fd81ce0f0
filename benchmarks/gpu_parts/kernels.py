"""Shows where the GPU's time goes in one step."""

import time
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_parts.findings import Findings

_LISTED = 40

# A kernel belongs to the first group that has a word of its name. cuBLAS calls its Hopper kernels `nvjet`.
_GROUPS = {
    "attention": ("flash", "fmha", "sdpa", "flex_attention"),
    "matrix products": ("nvjet", "gemm", "cutlass", "cublas"),
    "the optimizer": ("multi_tensor_apply",),
}


def group_of(kernel: str) -> str:
    return next((group for group, words in _GROUPS.items() if any(word in kernel for word in words)), "other kernels")


def profile_step(step: Callable[[], object], findings: Findings) -> None:
    """Report each group's share of the step's time, and print the slowest kernels."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        microseconds = (time.perf_counter() - started) * 1e6
    kernels = [event for event in profiler.key_averages() if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda kernel: -kernel.device_time_total)
    for kernel in kernels[:_LISTED]:
        print(f"{kernel.device_time_total / microseconds:6.1%} {kernel.count:6} calls  {kernel.key[:200]}")

    shares = dict.fromkeys([*_GROUPS, "other kernels"], 0.0)
    for kernel in kernels:
        shares[group_of(kernel.key)] += kernel.device_time_total / microseconds
    shares["waiting for the host"] = 1 - sum(shares.values())
    listed = ", ".join(f"{share:.0%} to {group}" for group, share in shares.items())
    findings.add("speed", f"Of a profiled step's time, {listed}.", shares=shares)
