"""warpcell, and PyTorch's own attention, which gets the easier job of a contiguous cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import warpcell
from cases import Case
from problem import FLOATS, Call, Contender, Problem
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def _warpcell(p: Problem, declare_prefix: bool = True) -> Call:
    q, caches, table, seq_lens = p.q, p.caches, p.table, p.seq_lens
    if p.case.q_tokens > 1:
        q = torch.unflatten(q, 0, (p.batch, p.case.q_tokens))
    common: dict[str, Any] = {"scale": p.scale} if p.case.mla else {}
    if p.case.shared_prefix and declare_prefix:
        common["shared_prefix"] = p.case.shared_prefix
    if p.case.fused:
        common |= {"k": p.new_k, "v": p.new_v, "cos_sin": p.cos_sin}
    options = [common | {"k_scale": k, "v_scale": v} for k, v in p.scales] or [common] * p.copies

    def call(i: int) -> Tensor:
        k, v = caches[i]
        out: Tensor = warpcell.decode_attention(q, k, v, table, seq_lens, **options[i])
        return out

    return call


def _suits_pytorch(case: Case) -> bool:
    plain = (case.q_tokens == 1 or case.is_prompt) and not (case.mla or case.fused or case.shared_prefix)
    return plain and case.kv_dtype in FLOATS


def _suits_one_call(case: Case) -> bool:
    return _suits_pytorch(case) and len(set(case.lengths)) == 1


def _unpaged(p: Problem, q: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Call:
    """One call for each run of requests of the same length, so that nothing is padded."""
    copies = p.contiguous
    if len(copies[0]) == 1:
        return lambda i: attend(q, *copies[i][0])
    queries = q.split_with_sizes([len(k) for k, _ in copies[0]])
    return lambda i: torch.cat([attend(part, *run) for part, run in zip(queries, copies[i], strict=True)])


def _sdpa(backend: str, p: Problem) -> Call:
    # Chosen once, because `sdpa_kernel` round each call would be charged to the eager time.
    torch.backends.cuda.enable_flash_sdp(backend == "flash")
    torch.backends.cuda.enable_cudnn_sdp(backend == "cudnn")
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_math_sdp(False)
    q, causal = torch.unflatten(p.q, 0, (p.batch, -1)).transpose(1, 2), p.case.is_prompt
    call = _unpaged(
        p, q, partial(scaled_dot_product_attention, scale=p.scale, is_causal=causal, enable_gqa=True)
    )
    return (lambda i: call(i).transpose(1, 2)) if causal else call


def _folded(p: Problem) -> Tensor:
    """A KV head's query heads pose as its query tokens, so the cache is read once."""
    return torch.unflatten(p.q, 1, (p.case.kv_heads, -1))


def _sdpa_folded(p: Problem) -> Call:
    return _unpaged(p, _folded(p), partial(scaled_dot_product_attention, scale=p.scale))


def _matmul_folded(p: Problem) -> Call:
    return _unpaged(p, _folded(p), lambda q, k, v: (q @ k.mT * p.scale).softmax(-1) @ v)


_WARPCELL = {
    "warpcell": Contender(lambda _: True, _warpcell),
    "warpcell-undeclared": Contender(
        lambda case: case.shared_prefix > 0, partial(_warpcell, declare_prefix=False)
    ),
}
ON_CUDA = _WARPCELL | {
    f"sdpa-{backend}": Contender(_suits_one_call, partial(_sdpa, backend)) for backend in ("flash", "cudnn")
}
ON_CPU = _WARPCELL | {
    "sdpa-gqa": Contender(_suits_pytorch, partial(_sdpa, "flash")),
    "sdpa-folded": Contender(_suits_pytorch, _sdpa_folded),
    "matmul-folded": Contender(_suits_pytorch, _matmul_folded),
}
