"""Attention kernels for LLM inference, on PyTorch tensors (CPU and CUDA) and NumPy arrays.

Importing this starts no CUDA and imports no array library. Kernels come from the packs installed with
the package, or from the cell that the variable WARPCELL_CELL names.
"""

import os.path

from warpcell import _native
from warpcell._native import (
    append_kv,
    check_faults,
    decode_attention,
    get_num_threads,
    merge_states,
    set_num_threads,
)

__all__ = [
    "append_kv",
    "check_faults",
    "decode_attention",
    "get_num_threads",
    "merge_states",
    "set_num_threads",
]
__version__: str = _native.VERSION

_native.set_default_packs(os.path.abspath(os.path.join(os.path.dirname(__file__), "packs")))
