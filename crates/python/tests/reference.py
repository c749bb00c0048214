"""The documented maths in float64, sharing nothing with the library."""

import numpy as np


def attend(q, k, v, *, scale=None, window=None, soft_cap=None, alibi=None, sinks=None):
    """One request: q is [tokens, heads, dim], k and v are [length, kv_heads, dim]. Gives (out, lse)."""
    tokens, heads, dim = q.shape
    k, v = (np.repeat(side, heads // side.shape[1], axis=1) for side in (k, v))
    scores = np.einsum("thd,nhd->thn", q, k) * (dim**-0.5 if scale is None else scale)
    if soft_cap is not None:
        scores = soft_cap * np.tanh(scores / soft_cap)
    distance = np.arange(len(k) - tokens, len(k))[:, None, None] - np.arange(len(k))
    if alibi is not None:
        scores = scores - (standard_slopes(heads) if alibi is True else alibi)[:, None] * distance
    scores = np.where((distance >= 0) & (distance < (window or np.inf)), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, sinks)
    weights = np.exp(scores - np.where(np.isfinite(lse), lse, 0)[..., None])
    return np.einsum("thn,nhd->thd", weights, v), lse


def standard_slopes(heads):
    """A geometric series for the largest power of two, then every other term of the next one's."""
    power = 1 << (heads.bit_length() - 1)
    series, finer = (2.0 ** (-8 * np.arange(1, count + 1) / count) for count in (power, 2 * power))
    return np.concatenate([series, finer[::2]])[:heads]


def rope_table(positions, rotated):
    angles = np.outer(np.arange(positions), 1e4 ** (-np.arange(0, rotated, 2) / rotated))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def rotate(x, table, interleaved, offset):
    """x is [tokens, heads, dim], and `table` has a row for each token."""
    pairs = table.shape[1] // 2
    first = offset + np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * (table[:, None, :pairs] + 1j * table[:, None, pairs:])
    x = x.copy()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def quantise(x, dtype):
    """Layout version 1, which is defined in float32. Gives the stored bytes and (zero, scale) pairs."""
    low, high = {"int8": (-128, 127), "uint8": (0, 15)}[dtype]
    x = x.astype(np.float32)
    least, greatest = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    floor = np.maximum(np.abs(x).max(-1, keepdims=True) * 2.0**-16, 2.0**-60)
    scale = np.maximum((greatest - least) / (high - low), floor)
    zero = low - np.rint(least / scale)
    codes = np.clip(np.rint(x / scale) + zero, low, high).astype(dtype)
    if dtype == "uint8":
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return codes, np.concatenate([zero, scale], axis=-1)


def dequantise(stored, pairs, dtype):
    codes = stored.astype(np.int64)
    if dtype == "uint8":
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    return (codes - pairs[..., :1].astype(np.float64)) * pairs[..., 1:]
