from typing import Any, Literal, Protocol, TypedDict, TypeVar, overload, type_check_only

from typing_extensions import Unpack

@type_check_only
class Array(Protocol):
    """A PyTorch tensor or a NumPy array."""

    def __dlpack_device__(self) -> Any: ...

_ArrayT = TypeVar("_ArrayT", bound=Array)

@type_check_only
class CacheOptions(TypedDict, total=False):
    k_scale: float | Array | None
    v_scale: float | Array | None
    heads_first: bool
    k_pages: Array | None
    v_pages: Array | None

@type_check_only
class OutputOptions(TypedDict, total=False):
    out: Array | None
    lse: Array | None

@type_check_only
class AttentionOptions(CacheOptions, OutputOptions, total=False):
    scale: float | None
    window: int | None
    soft_cap: float | None
    alibi: bool | Array | None
    sinks: Array | None
    cu_seq_lens: Array | None
    cu_q_lens: Array | None
    k: Array | None
    v: Array | None
    cos_sin: Array | None
    rope_interleaved: bool
    rope_offset: int
    shared_prefix: int
    batch_invariant: bool
    splits: int | None

VERSION: str

@overload
def decode_attention(
    q: _ArrayT,
    k_cache: Array,
    v_cache: Array,
    page_table: Array | None = None,
    seq_lens: Array | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> _ArrayT: ...
@overload
def decode_attention(
    q: _ArrayT,
    k_cache: Array,
    v_cache: Array,
    page_table: Array | None = None,
    seq_lens: Array | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[_ArrayT, _ArrayT]: ...
def append_kv(
    k: Array, v: Array | None, k_cache: Array, v_cache: Array, slots: Array, **options: Unpack[CacheOptions]
) -> None: ...
@overload
def merge_states(
    values: _ArrayT, lses: Array, *, return_lse: Literal[False] = False, **options: Unpack[OutputOptions]
) -> _ArrayT: ...
@overload
def merge_states(
    values: _ArrayT, lses: Array, *, return_lse: Literal[True], **options: Unpack[OutputOptions]
) -> tuple[_ArrayT, _ArrayT]: ...
def check_faults(device: int | None = None) -> None: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int) -> None: ...
def read_bytes(data: bytes) -> int: ...
def set_default_packs(folder: str) -> None: ...
