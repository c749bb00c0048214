"""Compile the FlashInfer kernels that peers.py times, all at once. This needs nvcc, but no GPU.

Written for flashinfer-python 0.7.8.post1. Each back end enters the kinds of case in which it has been
FlashInfer's fastest on an H100, which saves most of the compiling.
"""

import argparse
import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cases import MLA_LATENT, Case, cuda_cases
from problem import STORAGE, Call, Contender, Problem
from torch import Tensor

Attend = Callable[[Tensor, tuple[Tensor, Tensor]], Tensor]
# Kernels for unpaged caches and custom masks. No case calls them, and symbols are bound on first use.
UNUSED_SOURCES = re.compile(r"ragged_kernel_mask|paged_kernel_mask_[23]")


@functools.cache
def _flashinfer() -> Any:
    import flashinfer

    # FlashInfer prefers what it finds here to compiling. Our trimmed modules stay out of its own cache.
    flashinfer.jit.env.FLASHINFER_AOT_DIR = flashinfer.jit.env.FLASHINFER_WORKSPACE_DIR / "warpcell-bench"
    return flashinfer


def _workspace(p: Problem) -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=p.device)


def _starts(p: Problem, counts: Sequence[int]) -> Tensor:
    return p.ints([0, *itertools.accumulate(counts)])


def _pages(p: Problem, lists: Sequence[Tensor], lengths: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's page table: where each request's pages start, the pages, and the last one's tokens."""
    last = p.ints([(length - 1) % p.case.page_size + 1 for length in lengths])
    return _starts(p, [len(pages) for pages in lists]), torch.cat(list(lists)), last


def _shape(p: Problem) -> tuple[int, int, int, int]:
    return p.case.q_heads, p.case.kv_heads, p.case.dim, p.case.page_size


def _step(p: Problem, attend: Attend) -> Call:
    """Attention, after RoPE and appending if the case has them."""
    q, caches = p.q, p.caches
    if not p.case.fused:
        return lambda i: attend(q, caches[i])
    flashinfer, (starts, pages, last) = _flashinfer(), _pages(p, p.page_lists, p.case.lengths)
    requests, positions, flat = p.ints(range(p.batch)), p.seq_lens - 1, (q.flatten(1), p.new_k.flatten(1))

    def call(i: int) -> Tensor:
        queries, keys = flashinfer.rope.apply_rope_with_cos_sin_cache(positions, *flat, p.case.dim, p.cos_sin)
        new = keys.view_as(p.new_k), p.new_v
        flashinfer.append_paged_kv_cache(*new, requests, positions, caches[i], pages, starts, last)
        return attend(queries.view_as(q), caches[i])

    return call


def _decode(p: Problem, **choice: object) -> Call:
    wrapper = _flashinfer().BatchDecodeWithPagedKVCacheWrapper(_workspace(p), "NHD", **choice)
    options = {"q_data_type": p.dtype, "kv_data_type": p.kv_dtype, "sm_scale": p.scale}
    wrapper.plan(*_pages(p, p.page_lists, p.case.lengths), *_shape(p), **options)
    return _step(p, wrapper.run)


def _fa2(p: Problem) -> Call:
    if p.case.q_tokens == 1:
        return _decode(p, use_tensor_cores=True, backend="fa2")
    wrapper = _flashinfer().BatchPrefillWithPagedKVCacheWrapper(_workspace(p), "NHD", backend="fa2")
    queries, pages = _starts(p, [p.case.q_tokens] * p.batch), _pages(p, p.page_lists, p.case.lengths)
    wrapper.plan(queries, *pages, *_shape(p), causal=True, sm_scale=p.scale, q_data_type=p.dtype)
    return _step(p, wrapper.run)


def _xqa(p: Problem) -> Call:
    decode, tokens = _flashinfer().decode, p.case.q_tokens
    xqa, rest = (
        decode.xqa_batch_decode_with_kv_cache,
        (_workspace(p), p.table, p.seq_lens, max(p.case.lengths)),
    )
    mask = decode._make_xqa_mtp_causal_mask(p.batch, tokens, p.q.device) if tokens > 1 else None
    return _step(
        p, lambda q, cache: xqa(q, cache, *rest, bmm1_scale=p.scale, q_len_per_req=tokens, mask=mask)
    )


def _mla(p: Problem) -> Call:
    wrapper = _flashinfer().mla.BatchMLAPagedAttentionWrapper(_workspace(p), backend="fa3")
    parts, (starts, pages, _) = [MLA_LATENT, p.case.dim - MLA_LATENT], _pages(p, p.page_lists, p.case.lengths)
    tables = _starts(p, [1] * p.batch), starts, pages, p.seq_lens
    wrapper.plan(*tables, p.case.q_heads, *parts, p.case.page_size, False, p.scale, p.dtype, p.kv_dtype)
    queries = p.q.split_with_sizes(parts, -1)
    caches = [k[:, :, 0].split_with_sizes(parts, -1) for k, _ in p.caches]
    return lambda i: wrapper.run(*queries, *caches[i])


def _cascade(p: Problem) -> Call:
    tokens = p.case.shared_prefix
    count = tokens // p.case.page_size
    shared = _pages(p, [p.page_lists[0][:count]], [tokens])
    own = _pages(p, [pages[count:] for pages in p.page_lists], [length - tokens for length in p.case.lengths])
    wrapper = _flashinfer().MultiLevelCascadeAttentionWrapper(2, _workspace(p), "NHD")
    queries, levels = (
        [_starts(p, [p.batch]), _starts(p, [1] * p.batch)],
        map(list, zip(shared, own, strict=True)),
    )
    wrapper.plan(queries, *levels, *_shape(p), sm_scale=p.scale, q_data_type=p.dtype)
    return _step(p, wrapper.run)


def _suits_simt(case: Case) -> bool:
    compiled_in = case.q_heads // case.kv_heads in (1, 2, 3, 4, 8)
    return case.kv_dtype == "bf16" and case.dim in (128, 256) and case.q_tokens == 1 and compiled_in


def _suits_xqa(case: Case) -> bool:
    grouped = case.q_heads >= 4 * case.kv_heads
    return case.kv_dtype in ("bf16", "fp8") and grouped and not (case.mla or case.is_prompt)


CONTENDERS = {
    "fi-simt": Contender(_suits_simt, _decode),
    "fi-fa2": Contender(lambda case: case.kv_dtype == "bf16" and case.dim == 128, _fa2),
    "fi-xqa": Contender(_suits_xqa, _xqa),
    "fi-mla-fa3": Contender(lambda case: case.mla, _mla),
    "fi-cascade": Contender(lambda case: case.shared_prefix > 0, _cascade),
}


def modules(cases: list[Case]) -> list[Any]:
    """What the contenders load for these cases, as FlashInfer's build specifications."""
    jit, bf16, specs = _flashinfer().jit, torch.bfloat16, []
    for case in cases:
        kv, group = STORAGE[case.kv_dtype], case.q_heads // case.kv_heads
        types = (bf16, kv, bf16, torch.int32)
        plain = (*types, case.dim, case.dim, 0, False, False)
        entered = {name for name, contender in CONTENDERS.items() if contender.enters(case)}
        if "fi-simt" in entered:
            specs.append(jit.gen_batch_decode_module(*plain))
        if "fi-fa2" in entered:
            specs.append(jit.attention.modules._gen_batch_prefill_primary_module("fa2", *plain, False))
        if "fi-xqa" in entered:
            specs.append(
                jit.xqa.gen_xqa_module(bf16, kv, case.page_size, case.dim, group, False, bf16, case.q_tokens)
            )
        if "fi-mla-fa3" in entered:
            specs.append(jit.gen_batch_mla_module("fa3", *types, MLA_LATENT, case.dim - MLA_LATENT, False))
        if "fi-cascade" in entered:
            specs.append(jit.cascade.gen_cascade_module())
        if case.fused:
            specs += [jit.rope.gen_rope_module(), jit.page.gen_page_module()]
    return list({spec.name: spec for spec in specs}.values())


def _build(spec: Any) -> bool:
    start = time.perf_counter()
    spec.sources = [source for source in spec.sources if not UNUSED_SOURCES.search(source.name)]
    spec.extra_ldflags = [*(spec.extra_ldflags or []), "-Wl,-z,lazy"]
    try:
        if not spec.is_aot:
            spec.build(need_lock=True)
            spec.aot_path.parent.mkdir(parents=True, exist_ok=True)
            spec.jit_library_path.replace(spec.aot_path)
        spec.load(spec.aot_path)
    except (RuntimeError, OSError) as error:  # The other modules are still worth having.
        print(f"{spec.name} failed: {str(error)[-2000:]}", flush=True)
        return False
    print(f"{time.perf_counter() - start:4.0f} s  {spec.name}", flush=True)
    return True


def forbid_compiling() -> None:
    """Makes a module that was not compiled beforehand a quick failure, not minutes of silence."""
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    specs = modules(cuda_cases())
    with ThreadPoolExecutor(len(specs)) as pool:
        sys.exit(0 if all(list(pool.map(_build, specs))) else 1)


if __name__ == "__main__":
    main()
