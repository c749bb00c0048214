"""PyTorch's streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import warpcell
from harness import Batch, assert_close

DELAY_CYCLES = 400_000_000


def test_work_goes_to_the_current_stream(gpu, rng):
    torch, batch = gpu.torch, Batch(gpu, rng, [2000, 30])
    arguments, side = batch.arguments(), gpu.torch.cuda.Stream()
    late, arguments["q"] = arguments["q"], torch.zeros_like(arguments["q"])
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warpcell.decode_attention(**arguments)
        torch.cuda._sleep(DELAY_CYCLES)
        arguments["q"].copy_(late)
        assert_close(gpu, warpcell.decode_attention(**arguments), batch.expected()[0], batch.dtype)


def test_streams_share_no_scratch(gpu, rng):
    torch = gpu.torch
    work = [(torch.cuda.Stream(), Batch(gpu, rng, [4000]).arguments(), []) for _ in range(2)]
    serial = [warpcell.decode_attention(**arguments) for _, arguments, _ in work]
    torch.cuda.synchronize()
    for call in range(100):
        for stream, arguments, outs in work:
            with torch.cuda.stream(stream):
                outs.append(warpcell.decode_attention(**arguments))
                if call == 0:
                    # The rest queue up behind this, and then run side by side.
                    torch.cuda._sleep(DELAY_CYCLES)
    torch.cuda.synchronize()
    for expected, (*_, outs) in zip(serial, work, strict=True):
        assert all(torch.equal(out, expected) for out in outs)


def test_a_graph_outlives_larger_calls_and_an_emptied_allocator(gpu, rng):
    torch, small = gpu.torch, Batch(gpu, rng, [4000])
    arguments, graph = small.arguments(), gpu.torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = warpcell.decode_attention(**arguments)
    large = Batch(gpu, rng, [40] * 256, tokens=4)
    large.check(large.arguments(splits=16))
    torch.cuda.empty_cache()
    canary = torch.full((64 << 20,), 85, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        out.fill_(torch.nan)
        graph.replay()
        assert_close(gpu, out, small.expected()[0], small.dtype)
    assert bool((canary == 85).all())


def test_a_graph_follows_lengths_and_tables(gpu, rng):
    torch, batch = gpu.torch, Batch(gpu, rng, [5000, 700])
    real, graph = batch.arguments(), gpu.torch.cuda.CUDAGraph()
    table, lengths = torch.zeros_like(real["page_table"]), torch.full_like(real["seq_lens"], 16)
    with torch.cuda.graph(graph):
        out = warpcell.decode_attention(**real | {"page_table": table, "seq_lens": lengths})
    graph.replay()
    table.copy_(real["page_table"])
    lengths.copy_(real["seq_lens"])
    graph.replay()
    assert_close(gpu, out, batch.expected()[0], batch.dtype)
    assert torch.equal(out, warpcell.decode_attention(**real))


def test_calls_do_not_wait_for_the_gpu(gpu, rng):
    torch, batches = gpu.torch, [Batch(gpu, rng, lengths) for lengths in ([3000, 9], [70, 1000])]
    calls, delay = [batch.arguments() for batch in batches], gpu.torch.cuda.Event()
    for arguments in calls:
        warpcell.decode_attention(**arguments)
    torch.cuda._sleep(DELAY_CYCLES)
    delay.record()
    outs = [warpcell.decode_attention(**arguments) for arguments in calls]
    warpcell.check_faults()
    assert not delay.query()
    for batch, out in zip(batches, outs, strict=True):
        assert_close(gpu, out, batch.expected()[0], batch.dtype)


def test_a_thread_that_has_not_used_cuda(gpu, rng):
    batch = Batch(gpu, rng, [500])
    arguments = batch.arguments(out=batch.put(batch.q))
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(warpcell.decode_attention, **arguments).result()
    assert_close(gpu, out, batch.expected()[0], batch.dtype)


def test_mixed_devices_are_refused(gpu, rng):
    arguments = Batch(gpu, rng, [5]).arguments()
    with pytest.raises(ValueError, match="seq_lens: is on cpu, but the call runs on cuda:0"):
        warpcell.decode_attention(**arguments | {"seq_lens": arguments["seq_lens"].cpu()})


def test_the_tensors_gpu_is_used_and_the_current_one_kept(gpu, rng):
    if gpu.torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    batch = Batch(gpu, rng, [500])
    batch.check({name: tensor.to("cuda:1") for name, tensor in batch.arguments().items()})
    assert gpu.torch.cuda.current_device() == 0
