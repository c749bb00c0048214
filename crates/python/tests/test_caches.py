"""append_kv, and the quantised layouts as the manual gives them."""

import numpy as np
import pytest
import reference
import warpcell
from harness import Batch

LENGTHS = [5, 0, 17, 300]


def new_tokens(batch, slot_dtype="int64"):
    """Every token of the batch, then one of padding."""
    k, v = (np.concatenate([*rows, np.ones_like(rows[0][:1])]) for rows in (batch.keys, batch.values))
    slots = np.concatenate([*map(batch.slots, range(len(batch.lengths))), [-1]])
    return {"k": batch.put(k), "v": batch.put(v), "slots": batch.backend.put(slots, slot_dtype)}


@pytest.mark.parametrize(("slot_dtype", "heads_first"), [("int64", False), ("int32", True)])
def test_append_writes_its_slots_and_nothing_else(backend, rng, slot_dtype, heads_first):
    batch = Batch(backend, rng, LENGTHS)
    k, v = (batch.paged(rows).swapaxes(1, 1 + heads_first) for rows in (batch.keys, batch.values))
    caches = {"k_cache": batch.put(k * np.nan), "v_cache": batch.put(v * np.nan)}
    assert warpcell.append_kv(**new_tokens(batch, slot_dtype), **caches, heads_first=heads_first) is None
    np.testing.assert_array_equal(backend.get(caches["k_cache"]), k)
    np.testing.assert_array_equal(backend.get(caches["v_cache"]), v)


def test_append_to_a_latent_cache(backend, rng):
    batch = Batch(backend, rng, LENGTHS, heads=(4, 1), dims=(576, 512))
    cache = batch.put(batch.paged(batch.keys) * np.nan)
    warpcell.append_kv(**new_tokens(batch) | {"v": None}, k_cache=cache, v_cache=cache[..., :512])
    np.testing.assert_array_equal(backend.get(cache), batch.paged(batch.keys))


def test_append_through_page_pointers(backend, rng):
    batch, arguments, pools = Batch(backend, rng, LENGTHS), {}, []
    for side in "kv":
        pools.append(batch.put(batch.paged(batch.keys) * np.nan))
        addresses = backend.put([[backend.address(page) for page in pools[-1]]], "int64")
        arguments |= {f"{side}_cache": pools[-1][:1], f"{side}_pages": addresses}
    warpcell.append_kv(**new_tokens(batch), **arguments)
    for pool, rows in zip(pools, (batch.keys, batch.values), strict=True):
        np.testing.assert_array_equal(backend.get(pool), batch.paged(rows))


@pytest.mark.parametrize("scales", [None, (0.25, 0.5), ([0.25], [2.0]), ([0.25, 4.0], [0.5, 0.125])])
def test_fp8(pytorch, rng, scales):
    batch, fp8 = Batch(pytorch, rng, LENGTHS), "float8_e4m3fn"
    new, cache, stored = new_tokens(batch), {}, {}
    for side, rows, scale in zip("kv", (batch.keys, batch.values), scales or (None, None), strict=True):
        factor = np.reshape(scale or 1.0, (-1, 1))
        stored[side] = batch.rounded(batch.paged(rows) / factor, fp8)
        rows[:] = [batch.rounded(tokens / factor, fp8) * factor for tokens in rows]
        cache[f"{side}_cache"] = pytorch.put(stored[side] * np.nan, fp8)
        cache[f"{side}_scale"] = pytorch.put(scale, "float32") if isinstance(scale, list) else scale
    warpcell.append_kv(**new, **cache)
    for side, codes in stored.items():
        np.testing.assert_array_equal(pytorch.get(cache[f"{side}_cache"]), codes)
    batch.check(batch.arguments(**cache))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("fused", [False, True])
def test_integer_caches_have_the_documented_bytes(backend, rng, dtype, fused):
    batch = Batch(backend, rng, [20, 20], tokens=20 if fused else 1, dims=(128, 128))
    batch.keys[0][1], batch.keys[0][2], batch.values[1][3] = 0.0, 0.375, np.abs(batch.values[1][3])
    new, cache, stored = new_tokens(batch), {}, {}
    for side, rows in ("k", batch.keys), ("v", batch.values):
        codes, pairs = zip(*(reference.quantise(tokens, dtype) for tokens in rows), strict=True)
        stored |= {f"{side}_cache": batch.paged(codes, poison=99), f"{side}_scale": batch.paged(pairs)}
        cache[f"{side}_cache"] = backend.put(np.full_like(stored[f"{side}_cache"], 99), dtype)
        cache[f"{side}_scale"] = backend.put(stored[f"{side}_scale"] * np.nan, "float32")
        if fused:
            cache[side] = batch.put(rows)
        rows[:] = [reference.dequantise(*request, dtype) for request in zip(codes, pairs, strict=True)]
    if not fused:
        warpcell.append_kv(**new, **cache)
    batch.check(batch.arguments(**cache))
    for name, expected in stored.items():
        np.testing.assert_array_equal(backend.get(cache[name]), expected, err_msg=name)


def test_fp8_saturates(pytorch):
    k = pytorch.put([[[1e4, -1e4, 449, 1, 0, 0, 0, 0]]], "float32")
    cache = pytorch.put(np.zeros((1, 1, 1, 8)), "float8_e4m3fn")
    warpcell.append_kv(k, None, cache, cache, pytorch.put([0], "int32"))
    assert pytorch.get(cache).flatten()[:4].tolist() == [448, -448, 448, 1]
