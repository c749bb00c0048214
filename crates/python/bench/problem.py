"""A case as random tensors, with its float32 reference."""

from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from cases import MLA_LATENT, Case
from torch import Tensor

# The copies of a cache together exceed every level of the memory hierarchy, as a model's layers do.
ROTATION_BYTES = 400 << 20
DRAWN_ROWS = 1024
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
STORAGE = FLOATS | {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.uint8}

Call = Callable[[int], Tensor]
"""Attends to the copy of the cache with this index."""


class Contender(NamedTuple):
    enters: Callable[[Case], bool]
    prepare: Callable[["Problem"], Call]
    """Does whatever need not be repeated for each layer; that is not timed."""


class Problem:
    """`caches[i]` is (k, v), each [pages, page_size, kv_heads, dim], with pages in shuffled order."""

    def __init__(self, case: Case, device: str) -> None:
        torch.manual_seed(0)
        self.case, self.device, self.batch = case, device, len(case.lengths)
        self.dtype, self.kv_dtype = FLOATS.get(case.kv_dtype, torch.bfloat16), STORAGE[case.kv_dtype]
        self.scale = float((192 if case.mla else case.dim) ** -0.5)
        shared = case.shared_prefix // case.page_size
        own = [-(-length // case.page_size) - shared for length in case.lengths]
        self.pages = shared + sum(own)
        prefix, *rest = torch.randperm(self.pages, device=device).int().split_with_sizes([shared, *own])
        self.page_lists = [torch.cat([prefix, pages]) for pages in rest]
        self.table = torch.nn.utils.rnn.pad_sequence(self.page_lists, batch_first=True)
        self.seq_lens = self.ints(case.lengths)

        self.columns = case.dim // 2 if case.kv_dtype == "int4" else case.dim
        row_bytes = self.columns * self.kv_dtype.itemsize + (0 if self.kv_dtype.is_floating_point else 8)
        tokens = sum(case.lengths) - (self.batch - 1) * case.shared_prefix
        self.bytes = tokens * case.kv_heads * row_bytes * (1 if case.mla else 2)
        self.copies = min(200, max(4 if device == "cuda" else 1, ROTATION_BYTES // self.bytes))
        self.caches = [self._cache() for _ in range(self.copies)]
        self.scales = [] if self.kv_dtype.is_floating_point else [self._scales() for _ in self.caches]

        self.q = self._draw(self.batch * case.q_tokens, case.q_heads, case.dim).to(self.dtype)
        if case.fused:
            self.new_k, self.new_v = self._draw(2, self.batch, case.kv_heads, case.dim).to(self.dtype)
            frequencies = torch.logspace(0, -4, case.dim // 2, device=device)
            angles = torch.arange(max(case.lengths), device=device)[:, None] * frequencies
            self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

    def ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def _cache(self) -> tuple[Tensor, Tensor]:
        shape = (self.pages, self.case.page_size, self.case.kv_heads, self.columns)

        def side() -> Tensor:
            if self.kv_dtype.is_floating_point and self.device == "cuda":
                return self._draw(*shape).to(self.kv_dtype)
            if self.kv_dtype.is_floating_point:
                # Drawing every number would take a CPU longer than the timing does.
                rows = self._draw(DRAWN_ROWS, self.columns).to(self.kv_dtype).view(torch.uint8)
                return torch.embedding(rows, torch.randint(DRAWN_ROWS, shape[:-1])).view(self.kv_dtype)
            return torch.randint(256, shape, dtype=torch.uint8, device=self.device).view(self.kv_dtype)

        k = side()
        return k, k[..., :MLA_LATENT] if self.case.mla else side()

    def _scales(self) -> Tensor:
        """For keys, then values: (zero, scale) pairs that give uniform codes about unit variance."""
        low, levels = (-128, 256) if self.kv_dtype == torch.int8 else (0, 16)
        noise = torch.rand(2, 2, self.pages, self.case.page_size, self.case.kv_heads, device=self.device)
        return torch.stack([low + levels // 2 - noise[0].round(), (3 + noise[1]) / levels], dim=-1)

    def _rows(self, side: int, request: int) -> Tensor:
        """A request's keys or values in the first copy, as float32."""
        pages = self.page_lists[request].long()
        rows = self.caches[0][side].view(torch.uint8).index_select(0, pages).view(self.kv_dtype)
        if self.case.kv_dtype == "int4":
            rows = torch.stack([rows & 15, rows >> 4], dim=-1).flatten(-2)
        rows = rows.float()
        if self.scales:
            pairs = self.scales[0][side][pages]
            rows = (rows - pairs[..., :1]) * pairs[..., 1:]
        return rows.flatten(0, 1)[: self.case.lengths[request]]

    @cached_property
    def contiguous(self) -> list[list[tuple[Tensor, Tensor]]]:
        """For each copy and each run of requests of one length, (k, v) as [requests, kv_heads, length, dim]."""
        runs = [(length, len(list(run))) for length, run in groupby(self.case.lengths)]
        tables = self.table.split_with_sizes([count for _, count in runs])

        def gather(cache: Tensor, table: Tensor, length: int) -> Tensor:
            rows = cache.new_empty(len(table), self.case.kv_heads, length, self.columns)
            for target, pages in zip(rows, table[:, : -(-length // self.case.page_size)], strict=True):
                target.copy_(cache.index_select(0, pages).flatten(0, 1)[:length].transpose(0, 1))
            return rows

        parts = [(table, length) for table, (length, _) in zip(tables, runs, strict=True)]
        return [[(gather(k, *part), gather(v, *part)) for part in parts] for k, v in self.caches]

    def _rotated(self, rows: Tensor, position: int) -> Tensor:
        (cos, sin), (first, second) = self.cos_sin[position].chunk(2), rows.float().chunk(2, dim=-1)
        return (
            torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(self.dtype).float()
        )

    @cached_property
    def reference(self) -> Tensor:
        outs, case = [], self.case
        for request, q in enumerate(torch.unflatten(self.q.float(), 0, (self.batch, case.q_tokens))):
            k, v, length = self._rows(0, request), self._rows(1, request), case.lengths[request]
            if case.fused:
                q = self._rotated(q, length - 1)
                k[-1], v[-1] = self._rotated(self.new_k[request], length - 1), self.new_v[request]
            scores = (
                torch.einsum("thgd,nhd->hgtn", torch.unflatten(q, 1, (case.kv_heads, -1)), k) * self.scale
            )
            future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(length - case.q_tokens + 1)
            weights = scores.masked_fill(future, -torch.inf).softmax(-1)
            outs.append(torch.einsum("hgtn,nhd->thgd", weights, v).flatten(1, 2))
        return torch.cat(outs)

    def error(self, out: Tensor) -> float:
        """Relative, in the Frobenius norm, for a call on the first copy."""
        return float(
            (out.reshape(self.reference.shape).float() - self.reference).norm() / self.reference.norm()
        )
