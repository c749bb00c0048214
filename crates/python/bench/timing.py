"""Clocks. Every figure is a median, in microseconds a call, with calls taking the cache's copies in turn."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from warpcell import _native

Work = Callable[[int], object]
# Past this size an eager loop waits for the GPU, not for Python.
EAGER_BYTES = 4 << 20
CPU_SECONDS = 0.2
READ_KERNEL = r"""
extern "C" __global__ void read_all(const uint4* data, long long n, unsigned* sink) {
  long long step = (long long)gridDim.x * blockDim.x;
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  unsigned seen = 0;
  for (; i + 3 * step < n; i += 4 * step) {
    uint4 v[4];
    for (int k = 0; k < 4; ++k) v[k] = __ldcs(data + i + k * step);
    for (int k = 0; k < 4; ++k) seen ^= v[k].x ^ v[k].y ^ v[k].z ^ v[k].w;
  }
  for (; i < n; i += step) { uint4 v = __ldcs(data + i); seen ^= v.x ^ v.y ^ v.z ^ v.w; }
  if (seen == 0x9e3779b9u) *sink = seen;
}
"""


def graph_us(work: Work, copies: int) -> float:
    """Back to back in a CUDA graph, where a dependent launch may start before the last has ended."""
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for i in range(copies):
            work(i)
    for _ in range(15):
        start, end = torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / copies)
    return statistics.median(times)


@functools.cache
def _separator() -> tuple[torch.Tensor, float]:
    word = torch.zeros(1, device="cuda")
    return word, graph_us(lambda _: word.fill_(1), 200)


def apart_us(work: Work, copies: int) -> float:
    """With an ordinary kernel between calls, so that they cannot overlap; its own time is taken off."""
    word, separator_us = _separator()
    return graph_us(lambda i: (work(i), word.fill_(1)), copies) - separator_us


def loop_us(work: Work, copies: int, calls: int, finish: Callable[[], None]) -> float:
    """A plain Python loop, by the wall clock."""
    order, times = [i % copies for i in range(calls)], []
    for _ in range(7):
        finish()
        start = time.perf_counter()
        for i in order:
            work(i)
        finish()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)


def cuda_times(work: Work, size: int, copies: int) -> dict[str, float]:
    times = {"us": graph_us(work, copies), "apart_us": apart_us(work, copies)}
    if size <= EAGER_BYTES:
        times["eager_us"] = loop_us(work, copies, 500, torch.cuda.synchronize)
    return times


def cpu_us(work: Work, copies: int) -> float:
    """Single calls by the wall clock: at least five, unless they are slow. The first copy is warm, so it goes last."""
    time.sleep(0.3)  # OpenMP's threads spin for 0.2 s after PyTorch has used them, and would take a core.
    times: list[float] = []
    total = 0.0
    while total < (CPU_SECONDS if len(times) >= 5 else 3 * CPU_SECONDS):
        start = time.perf_counter()
        work((len(times) + 1) % copies)
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median_low(times) * 1e6


def cuda_read_us(size: int, copies: int) -> float:
    """One ordinary launch that reads `size` contiguous bytes and computes nothing; the best of three grids."""
    import cupy

    kernel: Any = cupy.RawKernel(READ_KERNEL, "read_all")
    data = torch.randint(255, (copies, size // 16, 16), dtype=torch.uint8, device="cuda")
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")

    def read(blocks: int, i: int) -> None:
        arguments = cupy.uint64(data[i].data_ptr()), cupy.int64(size // 16), cupy.uint64(sink.data_ptr())
        stream = cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)
        kernel((blocks,), (512,), arguments, stream=stream)

    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    read(multiprocessors, 0)
    return min(graph_us(functools.partial(read, multiprocessors * each), copies) for each in (1, 2, 4))


def cpu_read_us(size: int, copies: int) -> float:
    """The faster of warpcell's threaded read loop and PyTorch's sum, over `size` contiguous bytes."""
    floats = torch.ones(copies, size // 4).unbind()
    raw = [row.numpy().tobytes() for row in floats]
    readers: list[Work] = [lambda i: _native.read_bytes(raw[i]), lambda i: floats[i].sum()]
    return min(cpu_us(reader, copies) for reader in readers)
