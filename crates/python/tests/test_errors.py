"""Bad input is refused by name, with the output untouched."""

import numpy as np
import pytest
import warpcell
from harness import Batch, NumPy

REFUSALS = [
    (TypeError, "q: must be a PyTorch tensor or a NumPy array, not list", lambda b: {"q": [1.0]}),
    (TypeError, "k_cache: must be", lambda b: {"k_cache": None}),
    (TypeError, "sinks: must be", lambda b: {"sinks": 1.0}),
    (TypeError, "window: must be an int, not float", lambda b: {"window": 2.5}),
    (TypeError, "scale: must be a float", lambda b: {"scale": b.backend.put(0.5, "float32")}),
    (TypeError, "k_scale: must be a float", lambda b: {"k_scale": "1"}),
    (TypeError, "alibi: must be a bool", lambda b: {"alibi": 0.5}),
    (TypeError, "windows", lambda b: {"windows": 1}),
    (ValueError, "window: is -1", lambda b: {"window": -1}),
    (ValueError, "window: is 0", lambda b: {"window": 0}),
    (ValueError, "splits: .* too large", lambda b: {"splits": 1 << 70}),
    (ValueError, "splits: is 1000", lambda b: {"splits": 1000}),
    (ValueError, "scale: is NaN", lambda b: {"scale": float("nan")}),
    (ValueError, "shared_prefix: is 1000", lambda b: {"shared_prefix": 1000}),
    (ValueError, "seq_lens: is int64, .*int32", lambda b: {"seq_lens": b.backend.put(b.lengths, "int64")}),
    (ValueError, "page_table: is int64, .*int32", lambda b: {"page_table": b.backend.put(b.table, "int64")}),
    (ValueError, "k_cache: is b?f16, but must be f32", lambda b: {"q": b.backend.put(b.q, "float32")}),
    (ValueError, "q: is float64", lambda b: {"q": b.backend.put(b.q, "float64")}),
    (ValueError, "q: has shape", lambda b: {"q": b.put(b.q[0, 0])}),
    (ValueError, "q: has 7 axes", lambda b: {"q": b.put(b.q[None, None, None])}),
    (ValueError, "q: has 7 heads", lambda b: {"q": b.put(b.q[:, :, :7])}),
    (ValueError, "q: has a last stride of 2", lambda b: {"q": b.put(b.q.repeat(2, -1))[..., ::2]}),
    (ValueError, "v_cache: has shape", lambda b: {"v_cache": b.put(1.0)}),
    (ValueError, "lse: has shape", lambda b: {"lse": b.backend.put([0.0], "float32")}),
    (ValueError, "seq_lens: is missing", lambda b: {"seq_lens": None}),
    (ValueError, "cu_seq_lens: replaces", lambda b: {"cu_seq_lens": b.backend.put([0, 3, 8], "int32")}),
    (ValueError, "v_pages: is missing", lambda b: {"k_pages": b.backend.put(b.table, "int64")}),
    (ValueError, "k: is missing", lambda b: {"v": b.put(b.q[:, :, :2])}),
    (ValueError, "v: is missing", lambda b: {"k": b.put(b.q[:, :, :2])}),
    (ValueError, "cos_sin: is missing", lambda b: {"rope_interleaved": True}),
]


@pytest.mark.parametrize(("error", "message", "changes"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_refusal(backend, rng, error, message, changes):
    batch = Batch(backend, rng, [3, 5])
    out = batch.put(np.full_like(batch.q, 7))
    with pytest.raises(error, match=message):
        warpcell.decode_attention(**batch.arguments(out=out, **changes(batch)))
    assert (backend.get(out) == 7).all()


def test_an_output_may_not_be_an_input(backend, rng):
    arguments = Batch(backend, rng, [3, 5]).arguments()
    with pytest.raises(ValueError, match="out: overlaps q"):
        warpcell.decode_attention(**arguments, out=arguments["q"])


@pytest.mark.parametrize(("name", "bad"), [("seq_lens", 33), ("seq_lens", -1), ("page_table", 1 << 20)])
def test_bad_contents_are_reported_once(backend, rng, name, bad):
    arguments = Batch(backend, rng, [3, 5]).arguments()
    arguments[name][1] = bad
    with pytest.raises(ValueError, match=name):
        backend.get(warpcell.decode_attention(**arguments))
        warpcell.check_faults()
    warpcell.check_faults(0)


def test_other_operators_name_their_arguments(backend, rng):
    batch = Batch(backend, rng, [3, 5])
    q, k_cache, v_cache, *_ = batch.arguments().values()
    with pytest.raises(ValueError, match="values: has shape"):
        warpcell.merge_states(q[0], q[0])
    with pytest.raises(ValueError, match="lses: is b?f16"):
        warpcell.merge_states(q, q[..., 0])
    with pytest.raises(TypeError, match="slots: must be"):
        warpcell.append_kv(q[:, 0, :2], q[:, 0, :2], k_cache, v_cache, [0, 1])
    with pytest.raises(TypeError, match="device: must be an int"):
        warpcell.check_faults("cuda")


def test_read_only_arrays_are_read_but_not_written(rng):
    batch = Batch(NumPy(), rng, [3, 5])
    arguments, out = batch.arguments(), batch.put(batch.q)
    for array in (*arguments.values(), out):
        array.flags.writeable = False
    batch.check(arguments)
    with pytest.raises(ValueError, match="out: is read-only"):
        warpcell.decode_attention(**arguments, out=out)
    with pytest.raises(ValueError, match="k_cache: is read-only"):
        warpcell.decode_attention(**arguments, k=out[:, :, :2], v=out[:, :, 2:4])


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("has a negative stride", lambda q: q[::-1]),
        ("cannot be read through DLPack", lambda q: q.astype(">f2")),
        ("cannot be read through DLPack", lambda q: q.astype(object)),
        (".*not aligned", lambda q: np.frombuffer(b"." + q.tobytes(), q.dtype, offset=1).reshape(q.shape)),
    ],
)
def test_odd_numpy_arrays(rng, message, spoil):
    arguments = Batch(NumPy(), rng, [3, 5]).arguments()
    with pytest.raises(ValueError, match=f"q: {message}"):
        warpcell.decode_attention(**arguments | {"q": spoil(arguments["q"])})


@pytest.mark.parametrize("spoil", [lambda q: q.to("meta"), lambda q: q.to_sparse()], ids=["meta", "sparse"])
def test_tensors_with_no_plain_memory(pytorch, rng, spoil):
    arguments = Batch(pytorch, rng, [3, 5]).arguments()
    with pytest.raises(ValueError, match="q: cannot be read through DLPack"):
        warpcell.decode_attention(**arguments | {"q": spoil(arguments["q"].cpu())})
