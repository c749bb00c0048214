"""Each keyword of decode_attention, against the reference."""

import numpy as np
import pytest
import reference
import warpcell
from harness import Batch, assert_close

LENGTHS = [5, 0, 17, 300]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("heads", "dims", "page"),
    [((32, 8), (128, 128), 16), ((4, 4), (64, 64), 1), ((7, 1), (256, 256), 19), ((6, 2), (192, 128), 3)],
)
def test_shapes(backend, rng, dtype, heads, dims, page):
    batch = Batch(backend, rng, LENGTHS, dtype=dtype, heads=heads, dims=dims, page=page)
    batch.check(batch.arguments())


def test_positional_call_with_one_query_token(backend, rng):
    batch = Batch(backend, rng, LENGTHS)
    q, *rest = batch.arguments().values()
    assert_close(backend, warpcell.decode_attention(q[:, 0], *rest), batch.expected()[0][:, 0], batch.dtype)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.05},
        {"window": 4},
        {"soft_cap": 1.5},
        {"alibi": True},
        {"alibi": np.linspace(0.5, 0.0, 6)},
        {"sinks": np.linspace(-2.0, 5.0, 6)},
        {"scale": 0.2, "window": 40, "soft_cap": 3, "alibi": True, "sinks": np.linspace(1.0, 2.0, 6)},
    ],
    ids="-".join,
)
def test_scoring(backend, rng, options, tokens):
    batch = Batch(backend, rng, LENGTHS, tokens=tokens, heads=(6, 2))
    arrays = {name: backend.put(x, "float32") for name, x in options.items() if isinstance(x, np.ndarray)}
    batch.check(batch.arguments(**options | arrays), **options)


def test_false_and_none_are_the_defaults(backend, rng):
    batch = Batch(backend, rng, LENGTHS)
    batch.check(batch.arguments(alibi=False, heads_first=False, window=None, out=None, k_scale=None))


@pytest.mark.parametrize("splits", [1, 5])
def test_forced_splits(backend, rng, splits):
    batch = Batch(backend, rng, LENGTHS)
    batch.check(batch.arguments(splits=splits))


def test_heads_first(backend, rng):
    batch = Batch(backend, rng, LENGTHS)
    k, v = (batch.put(batch.paged(rows).swapaxes(1, 2)) for rows in (batch.keys, batch.values))
    batch.check(batch.arguments(k_cache=k, v_cache=v, heads_first=True))


def test_dense(backend, rng):
    batch = Batch(backend, rng, LENGTHS, page=320)
    k, v = (batch.put(batch.paged(rows)[batch.table[:, 0]]) for rows in (batch.keys, batch.values))
    batch.check(batch.arguments(k_cache=k, v_cache=v, page_table=None))


def test_packed(backend, rng):
    batch = Batch(backend, rng, LENGTHS)
    k, v = (batch.put(np.concatenate(rows)) for rows in (batch.keys, batch.values))
    starts = backend.put(np.cumsum([0, *LENGTHS]), "int32")
    batch.check({"q": batch.put(batch.q), "k_cache": k, "v_cache": v, "cu_seq_lens": starts})


def test_page_pointers(backend, rng):
    batch = Batch(backend, rng, LENGTHS)
    arguments, alive = batch.arguments(page_table=None), []
    for side, rows in ("k", batch.keys), ("v", batch.values):
        pages = [batch.put(page[None]) for page in batch.paged(rows)]
        addresses = np.array([backend.address(page) for page in pages] + [0])
        arguments |= {
            f"{side}_cache": pages[0],
            f"{side}_pages": backend.put(addresses[batch.table], "int64"),
        }
        alive.append(pages)
    batch.check(arguments)


def test_slices_of_fused_buffers(backend, rng):
    batch = Batch(backend, rng, LENGTHS)
    qkv = batch.put(np.concatenate([np.full_like(batch.q, np.nan), batch.q], axis=2))
    kv = batch.put(np.stack([batch.paged(batch.keys), batch.paged(batch.values)], axis=1))
    batch.check(batch.arguments(q=qkv[:, :, 8:], k_cache=kv[:, 0], v_cache=kv[:, 1]))


def test_given_outputs_are_filled_in_place_and_returned(backend, rng):
    batch = Batch(backend, rng, LENGTHS)
    wide, lse = batch.put(np.full((4, 1, 8, 192), 7.0)), backend.put(np.full((4, 1, 8), np.nan), "float32")
    out = wide[..., 64:128]
    assert warpcell.decode_attention(**batch.arguments(out=out, lse=lse)) is out
    for got, expected in zip((out, lse), batch.expected(), strict=True):
        assert_close(backend, got, expected, batch.dtype)
    assert (np.delete(backend.get(wide), np.s_[64:128], axis=-1) == 7).all()
    assert warpcell.decode_attention(**batch.arguments(lse=lse), return_lse=True)[1] is lse


def test_an_empty_batch(backend, rng):
    arguments = Batch(backend, rng, LENGTHS).arguments()
    arguments |= {name: arguments[name][:0] for name in ("q", "page_table", "seq_lens")}
    assert warpcell.decode_attention(**arguments).shape == (0, 1, 8, 64)


@pytest.mark.parametrize("heads", [4, 128])
def test_mla(backend, rng, heads):
    batch = Batch(backend, rng, LENGTHS, heads=(heads, 1), dims=(576, 512), page=64)
    batch.values = [keys[..., :512] for keys in batch.keys]
    arguments = batch.arguments(scale=192**-0.5)
    batch.check(arguments | {"v_cache": arguments["k_cache"][..., :512]}, scale=192**-0.5)


def test_ragged_queries(backend, rng):
    counts, batch = [3, 0, 1, 40], Batch(backend, rng, LENGTHS, tokens=40)
    queries = [q[:count] for q, count in zip(batch.q, counts, strict=True)]
    starts = backend.put(np.cumsum([0, *counts]), "int32")
    out = warpcell.decode_attention(**batch.arguments(q=batch.put(np.concatenate(queries)), cu_q_lens=starts))
    requests = zip(queries, batch.keys, batch.values, strict=True)
    assert_close(backend, out, np.concatenate([reference.attend(*each)[0] for each in requests]), batch.dtype)


def test_shared_prefix(backend, rng):
    batch = Batch(backend, rng, [130, 97, 200])
    batch.table[:, :6] = batch.table[0, :6]
    for rows in batch.keys, batch.values:
        for request in rows:
            request[:96] = rows[0][:96]
    batch.check(batch.arguments(shared_prefix=96))


def test_batch_invariance(backend, rng):
    batch = Batch(backend, rng, [3000, 20000, *[40] * 31], heads=(4, 1))
    together = batch.arguments(batch_invariant=True)
    alone = together | {name: together[name][:1] for name in ("q", "page_table", "seq_lens")}
    results = (warpcell.decode_attention(**arguments, return_lse=True) for arguments in (together, alone))
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(backend.get(first[:1]), backend.get(second))
    batch.check(together)


@pytest.mark.parametrize(
    ("rotated", "interleaved", "offset"), [(64, False, 0), (32, True, 16), (0, False, 0)]
)
def test_fused_step(backend, rng, rotated, interleaved, offset):
    batch = Batch(backend, rng, [5, 2, 17, 300], tokens=2)
    arguments = batch.arguments()
    for side, rows in ("k", batch.keys), ("v", batch.values):
        arguments[side] = batch.put([tokens[-2:] for tokens in rows])
        arguments[f"{side}_cache"] = batch.put(batch.paged([tokens[:-2] for tokens in rows]))
    if rotated:
        table = reference.rope_table(300, rotated)
        arguments |= {"cos_sin": backend.put(table, "float32"), "rope_interleaved": interleaved}
        arguments["rope_offset"] = offset
        for q, keys in zip(batch.q, batch.keys, strict=True):
            for rows in q, keys[-2:]:
                rows[:] = batch.rounded(reference.rotate(rows, table[: len(keys)][-2:], interleaved, offset))
    batch.check(arguments)
    np.testing.assert_allclose(
        backend.get(arguments["k_cache"]), batch.paged(batch.keys), rtol=2**-7, atol=1e-6
    )
    np.testing.assert_array_equal(backend.get(arguments["v_cache"]), batch.paged(batch.values))


def test_merged_halves_equal_the_whole(backend, rng):
    batch = Batch(backend, rng, [20, 0, 64, 300])
    arguments, cut = batch.arguments(), 32
    first = arguments | {"seq_lens": backend.put(np.minimum(batch.lengths, cut), "int32")}
    second = arguments | {"seq_lens": backend.put(np.maximum(batch.lengths, cut) - cut, "int32")}
    second["page_table"] = arguments["page_table"][:, cut // batch.page :]
    values, lses = batch.put(np.zeros((4, 2, 8, 64))), backend.put(np.zeros((4, 2, 8)), "float32")
    for part, half in enumerate((first, second)):
        warpcell.decode_attention(**half, out=values[:, part : part + 1], lse=lses[:, part : part + 1])
    for got, expected in zip(
        warpcell.merge_states(values, lses, return_lse=True), batch.expected(), strict=True
    ):
        assert_close(backend, got, expected[:, 0], batch.dtype)
    out = batch.put(np.full((4, 8, 64), np.nan))
    assert warpcell.merge_states(values, lses, out=out) is out
    assert_close(backend, out, batch.expected()[0][:, 0], batch.dtype)
