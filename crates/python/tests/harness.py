"""Array libraries behind one face, and random batches with poison wherever nothing may be read."""

import numpy as np
import pytest
import reference
import warpcell

# A few roundings of an output, and of the weights, which tensor cores take in q's dtype.
TOLERANCE = {"float32": 3e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


class NumPy:
    device, half = "cpu", "float16"

    def put(self, values, dtype):
        if dtype in ("bfloat16", "float8_e4m3fn"):
            pytest.skip(f"NumPy has no {dtype}")
        return np.array(values, dtype=dtype, order="C")

    def get(self, array):
        return array.astype(np.float64)

    def address(self, array):
        return array.ctypes.data


class Torch:
    half = "bfloat16"

    def __init__(self, torch, device):
        self.torch, self.device = torch, device

    def put(self, values, dtype):
        return (
            self.torch.from_numpy(np.array(values, order="C")).to(getattr(self.torch, dtype)).to(self.device)
        )

    def get(self, array):
        return array.cpu().double().numpy()

    def address(self, array):
        return array.data_ptr()


def assert_close(backend, got, expected, dtype):
    got = backend.get(got)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype], equal_nan=False)


class Batch:
    """`q` is [batch, tokens, heads, dim]; `keys` and `values` hold each request's exact float64 rows."""

    def __init__(self, backend, rng, lengths, *, dtype=None, tokens=1, heads=(8, 2), dims=(64, 64), page=16):
        self.backend, self.rng, self.dtype = backend, rng, dtype or backend.half
        self.lengths, self.page = lengths, page
        self.q = self.draw(len(lengths), tokens, heads[0], dims[0]) * 2
        self.keys, self.values = ([self.draw(length, heads[1], dim) for length in lengths] for dim in dims)
        counts = [-(-length // page) for length in lengths]
        self.pages = sum(counts) + 1
        shuffled = iter(rng.permutation(self.pages))
        self.table = np.full((len(lengths), max(counts) + 1), -1)
        for row, count in zip(self.table, counts, strict=True):
            row[:count] = [next(shuffled) for _ in range(count)]

    def rounded(self, values, dtype=None):
        return self.backend.get(self.backend.put(values, dtype or self.dtype))

    def draw(self, *shape):
        return self.rounded(self.rng.standard_normal(shape))

    def put(self, values):
        return self.backend.put(values, self.dtype)

    def slots(self, request):
        tokens = np.arange(self.lengths[request])
        return self.table[request, tokens // self.page] * self.page + tokens % self.page

    def paged(self, rows, poison=np.nan):
        """Each request's rows in its pages."""
        flat = np.full((self.pages * self.page, *rows[0].shape[1:]), poison, dtype=np.float64)
        for request, tokens in enumerate(rows):
            flat[self.slots(request)[: len(tokens)]] = tokens
        return flat.reshape(self.pages, self.page, *flat.shape[1:])

    def arguments(self, **changes):
        return {
            "q": self.put(self.q),
            "k_cache": self.put(self.paged(self.keys)),
            "v_cache": self.put(self.paged(self.values)),
            "page_table": self.backend.put(self.table, "int32"),
            "seq_lens": self.backend.put(self.lengths, "int32"),
            **changes,
        }

    def expected(self, **options):
        requests = zip(self.q, self.keys, self.values, strict=True)
        outs, lses = zip(*(reference.attend(*request, **options) for request in requests), strict=True)
        return np.stack(outs), np.stack(lses)

    def check(self, arguments, **options):
        """Compares a call's output and log-sum-exp with the reference under `options`."""
        got = warpcell.decode_attention(**arguments, return_lse=True)
        for array, expected in zip(got, self.expected(**options), strict=True):
            assert type(array) is type(arguments["q"]) and array.device == arguments["q"].device
            assert_close(self.backend, array, expected, self.dtype)
        assert got[0].dtype == arguments["q"].dtype
