"""What is timed. These come from the cases of `warpcell bench`."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

CASES_FILE = Path(__file__).resolve().parents[2] / "cli" / "cases.csv"
MLA_LATENT = 512


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    q_heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    kv_dtype: str = "bf16"
    mla: bool = False
    q_tokens: int = 1
    shared_prefix: int = 0
    fused: bool = False
    """Rotates q and a new key, and stores the new token, before attending."""
    control: bool = False
    """Is there only to compare another case with."""

    @property
    def page_size(self) -> int:
        return 64 if self.mla else 16

    @property
    def is_prompt(self) -> bool:
        return self.lengths == (self.q_tokens,)

    @property
    def kind(self) -> str:
        """The geometric mean is over "decode": plain calls, on the caches that the peers have too."""
        extra = self.fused or self.shared_prefix or self.q_tokens > 1 or self.kv_dtype in ("int8", "int4")
        return "prompt" if self.is_prompt else "feature" if extra or self.control else "decode"


def _case(row: dict[str, str]) -> Case:
    groups = (map(int, group.split("x")) for group in row["lengths"].split("+"))
    return Case(
        name=row["name"],
        lengths=tuple(length for count, length in groups for _ in range(count)),
        q_heads=int(row["q_heads"]),
        kv_heads=int(row["kv_heads"]),
        dim=int(row["head_dim"]),
        kv_dtype=row["kv_dtype"],
        mla=row["kind"] == "mla",
        q_tokens=int(row["q_tokens"] or 1),
        shared_prefix=int(row["shared_prefix"] or 0),
        fused=row["fused"] == "true",
    )


def _listed() -> list[Case]:
    with CASES_FILE.open(newline="") as file:
        return [_case(row) for row in csv.DictReader(file)]


def cuda_cases() -> list[Case]:
    """Each case with a shared prefix comes again, with every request in pages of its own."""
    cases = _listed()
    shared = [case for case in cases if case.shared_prefix]
    return cases + [
        replace(case, name=f"{case.name}-unshared", shared_prefix=0, control=True) for case in shared
    ]


def cpu_cases() -> list[Case]:
    """The plain GQA cases in both 16-bit types, and two of them with each other cache."""
    plain = [case for case in _listed() if case.kind == "decode" and case.kv_dtype == "bf16" and not case.mla]
    few = [case for case in plain if case.name in ("llama8b-8x2k", "mha-1x1k")]
    chosen = dict.fromkeys(("bf16", "f16"), plain) | dict.fromkeys(("f32", "fp8", "int8", "int4"), few)
    return [
        replace(case, name=f"{kv_dtype}-{case.name}", kv_dtype=kv_dtype)
        for kv_dtype, cases in chosen.items()
        for case in cases
    ]
