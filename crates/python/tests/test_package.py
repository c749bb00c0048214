"""The package as a guest in someone's process."""

import ast
import inspect
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import warpcell
from harness import Batch, NumPy, Torch, assert_close

ATTEND_TO_ONES = """
def attend_to_ones(ones, lengths):
    cache = ones((1, 8192, 2, 64))
    assert abs(warpcell.decode_attention(ones((1, 4, 64)), cache, cache, None, lengths) - 1).max() < 1e-4

def on_numpy():
    import numpy as np
    attend_to_ones(lambda shape: np.ones(shape, np.float32), np.array([8192], np.int32))

def in_a_fork(work):
    child = os.fork()
    if child == 0:
        signal.alarm(50)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_fresh(script):
    source = "import os, signal, sys, warpcell\n" + ATTEND_TO_ONES + textwrap.dedent(script)
    result = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == 0, result.stderr


def test_import_and_cpu_work_load_no_cuda_and_no_torch():
    run_fresh("""
        assert "numpy" not in sys.modules
        on_numpy()
        warpcell.check_faults()
        loaded = open("/proc/self/maps").read()
        assert "torch" not in sys.modules and "libtorch" not in loaded and "libcuda" not in loaded
    """)


def test_a_fork_can_use_the_cpu_after_its_parent_has():
    run_fresh("on_numpy(); in_a_fork(on_numpy)")


def test_a_fork_can_choose_and_use_a_gpu_after_import(gpu):
    run_fresh("""
        def on_gpu():
            import torch
            lengths = torch.tensor([8192], dtype=torch.int32, device="cuda")
            attend_to_ones(lambda shape: torch.ones(shape, device="cuda"), lengths)

        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
        in_a_fork(on_gpu)
    """)


def test_other_threads_run_during_a_call(rng):
    batch, go, ran = Batch(NumPy(), rng, [4000]), threading.Event(), []
    arguments = batch.arguments(out=batch.put(batch.q))
    warpcell.decode_attention(**arguments)
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    # With no timed switches, the other thread runs only if a call lets go of the GIL.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(warpcell.decode_attention(**arguments) is not None and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_threads_get_their_own_results(backend, rng):
    calls = [Batch(backend, rng, [2000, 50]).arguments() for _ in range(4)]
    serial = [backend.get(warpcell.decode_attention(**arguments)) for arguments in calls]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda arguments: warpcell.decode_attention(**arguments), calls * 25))
    for out, expected in zip(outs, serial * 25, strict=True):
        np.testing.assert_array_equal(backend.get(out), expected)


def test_the_thread_count_can_be_set(rng):
    batch, before = Batch(NumPy(), rng, [2000, 50]), warpcell.get_num_threads()
    try:
        for threads in 1, 3:
            warpcell.set_num_threads(threads)
            assert warpcell.get_num_threads() == threads
            batch.check(batch.arguments())
        with pytest.raises(ValueError, match="threads: "):
            warpcell.set_num_threads(0)
    finally:
        warpcell.set_num_threads(before)


def test_calls_keep_no_references(backend, rng):
    arguments = Batch(backend, rng, [5]).arguments()
    before = [sys.getrefcount(array) for array in arguments.values()]
    out, control = warpcell.decode_attention(**arguments), object()
    with pytest.raises(ValueError, match="window"):
        warpcell.decode_attention(**arguments, window=0)
    assert [sys.getrefcount(array) for array in arguments.values()] == before
    assert sys.getrefcount(out) == sys.getrefcount(control)


def test_results_are_ordinary_tensors(pytorch, rng):
    batch = Batch(pytorch, rng, [5, 9])
    q = batch.put(batch.q.swapaxes(0, 2)).swapaxes(0, 2)
    out = warpcell.decode_attention(**batch.arguments(q=pytorch.torch.nn.Parameter(q)))
    assert_close(pytorch, out, batch.expected()[0], batch.dtype)
    assert out.is_contiguous() and out.untyped_storage().resizable() and not out.requires_grad


def test_a_pytorch_with_no_exchange_table(pytorch, rng, monkeypatch):
    torch = pytorch.torch
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    unseen = type("Unseen", (torch.Tensor,), {})
    batch = Batch(pytorch, rng, [5, 90])
    arguments = {name: tensor.as_subclass(unseen) for name, tensor in batch.arguments().items()}
    batch.check(arguments)
    if pytorch.device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = warpcell.decode_attention(**arguments)
        out.fill_(torch.nan)
        graph.replay()
        assert_close(pytorch, out, batch.expected()[0], batch.dtype)


def test_libraries_mix_on_the_cpu(need, rng):
    batch = Batch(Torch(need("torch"), "cpu"), rng, [5, 90])
    batch.check(batch.arguments(seq_lens=np.array(batch.lengths, np.int32)))


@pytest.mark.parametrize("name", warpcell.__all__)
def test_stubs_and_docstrings_have_every_argument(name):
    stub = ast.parse(Path(warpcell.__file__).with_name("_native.pyi").read_text())
    nodes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}

    def keys(options):
        inherited = {key for base in options.bases if base.id in nodes for key in keys(nodes[base.id])}
        return inherited | {field.target.id for field in options.body}

    declared, function = nodes[name].args, getattr(warpcell, name)
    names = {argument.arg for argument in declared.args + declared.kwonlyargs}
    if declared.kwarg:
        names |= keys(nodes[declared.kwarg.annotation.slice.id])
    assert names == set(inspect.signature(function).parameters)
    assert names <= {word.strip(",:") for word in function.__doc__.split()}
