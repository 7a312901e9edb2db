"""Measuring: the hardware's limits, a step's peak memory, and what changes how a step runs."""

import ctypes
import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch


def seconds(step: Callable[[], Any], device: str, calls: int = 1) -> float:
    """The time of one call, as the mean of `calls` of them with one wait for the GPU."""
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def multiply_add_peak(device: str) -> float:
    """Float32 multiply-adds a second, with no tensor cores; on a CPU, on torch's thread count."""
    if device == "cuda":
        from .peak_gpu import multiply_add

        return multiply_add(device) / min(
            seconds(lambda: multiply_add(device), device, 5) for _ in range(5)
        )
    threads, steps = torch.get_num_threads(), 5_000_000
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        source, library = Path(__file__).with_name("peak.cpp"), f"{folder}/peak.so"
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(library).multiply_add
        loop.restype = ctypes.c_double
        best = min(
            seconds(lambda: list(pool.map(loop, [steps] * threads)), device) for _ in range(30)
        )
        return threads * loop(1) * steps / best


def copy_bandwidth(device: str) -> float:
    """Bytes read and written a second, in a copy far larger than the caches."""
    source, target = torch.ones(2, 2**28 if device == "cuda" else 2**26, device=device)
    return (
        2 * source.nbytes / min(seconds(lambda: target.copy_(source), device, 2) for _ in range(4))
    )


def peak_memory(step: Callable[[], Any], device: str) -> tuple[int, Any]:
    """The most bytes that `step` holds at once from torch's allocator, and its results."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        results = step()
        return torch.cuda.max_memory_allocated() - before, results
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        results = step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0)), results


def replayed(step: Callable[[], Any]) -> Callable[[], Any]:
    """`step` as the replay of a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # compilation and workspaces must not fall inside the capture
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def keep_pages() -> None:
    """Make glibc's allocator keep freed memory, so that large tensors cause no page faults.

    This is MALLOC_MMAP_MAX_=0 with no trimming. It lasts until the process ends.
    """
    M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, -1)):
        raise OSError("mallopt refused to change the allocator's settings")
