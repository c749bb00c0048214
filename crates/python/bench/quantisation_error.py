"""Print each quantised cache's error on SmolLM2-135M-Instruct's real keys and values, as Markdown."""

import statistics
from typing import Any

import smollm
import torch
import warpcell
from torch import Tensor

FP8_MAX = 448
CACHES = ["bf16", "fp8, scale 1", "fp8, a scale per tensor", "fp8, a scale per head", "int8", "4-bit"]


def empty_cache(kind: str, rows: Tensor) -> tuple[Tensor, Any]:
    """One page for `rows`, and its scale. fp8's scales are fitted to the rows, which is their best case."""
    tokens, heads, dim = rows.shape
    if kind == "bf16":
        return torch.empty_like(rows)[None], None
    if kind.startswith("fp8"):
        peaks = rows.float().abs().amax(dim=(0, 2)) / FP8_MAX
        scale = {"1": None, "tensor": float(peaks.max()), "head": peaks}[kind.split()[-1]]
        return torch.empty_like(rows, dtype=torch.float8_e4m3fn)[None], scale
    columns, dtype = (dim, torch.int8) if kind == "int8" else (dim // 2, torch.uint8)
    return torch.empty(1, tokens, heads, columns, dtype=dtype), torch.empty(1, tokens, heads, 2)


def stored_values(cache: Tensor, scale: Any) -> Tensor:
    if cache.is_floating_point():
        return cache.double() * torch.as_tensor(1.0 if scale is None else scale).reshape(-1, 1)
    if cache.dtype == torch.uint8:
        cache = torch.stack([cache & 15, cache >> 4], dim=-1).flatten(-2)
    values: Tensor = (cache.double() - scale[..., :1]) * scale[..., 1:]
    return values


def errors(kind: str, layer: smollm.Layer) -> list[float]:
    """Of K, V and the attention output: relative, in the Frobenius norm, against float64."""
    (k_cache, k_scale), (v_cache, v_scale) = empty_cache(kind, layer.k), empty_cache(kind, layer.v)
    tokens, scales = len(layer.k), {"k_scale": k_scale, "v_scale": v_scale}
    warpcell.append_kv(layer.k, layer.v, k_cache, v_cache, torch.arange(tokens), **scales)
    seq_lens = torch.tensor([tokens], dtype=torch.int32)
    out = warpcell.decode_attention(layer.q[None], k_cache, v_cache, None, seq_lens, **scales)
    q, k, v = (tensor.double().transpose(0, 1) for tensor in layer[:3])
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    got = stored_values(k_cache, k_scale), stored_values(v_cache, v_scale), out
    pairs = zip(got, (k, v, exact), strict=True)
    return [float((ours[0].transpose(0, 1) - true).norm() / true.norm()) for ours, true in pairs]


def main() -> None:
    layers = smollm.capture(torch.bfloat16)
    print(f"{len(layers)} layers, {len(layers[0].k)} tokens; means over layers.\n")
    print("| Cache | K | V | Output | Output, worst layer | Output, Gaussian data |\n|---|" + "---:|" * 5)
    torch.manual_seed(0)
    gaussian = smollm.Layer(*map(torch.randn_like, layers[0]))
    for kind in CACHES:
        k, v, out = zip(*(errors(kind, layer) for layer in layers), strict=True)
        figures = [*map(statistics.fmean, (k, v, out)), max(out), errors(kind, gaussian)[2]]
        print(f"| {kind} | {' | '.join(f'{figure:.2%}' for figure in figures)} |")


if __name__ == "__main__":
    main()
