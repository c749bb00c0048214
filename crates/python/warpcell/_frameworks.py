"""What DLPack leaves to each array library. The extension asks once for each type that it meets."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Functions(NamedTuple):
    """`export` and `current_stream` serve only types that lack DLPack's C exchange table."""

    export: Callable[[Any], object]
    """An array's DLPack capsule, made with no copy and no wait."""
    empty: Callable[..., Any]
    """`empty(array, *shape)`: a new row-major array with its dtype and device."""
    empty_like: Callable[[Any], Any]
    """The same with a row-major array's own shape, which is quicker to ask for."""
    empty_f32: Callable[..., Any]
    """`empty` in float32."""
    current_stream: Callable[[Any], int]
    """The driver's handle for the current stream of an array's GPU."""


def _torch_functions(torch: Any) -> Functions:
    return Functions(
        # Unlike `__dlpack__`, this takes a tensor that requires a gradient or is not on the current GPU.
        export=torch.utils.dlpack.to_dlpack,
        empty=torch.Tensor.new_empty,
        empty_like=torch.empty_like,
        empty_f32=lambda like, *shape: like.new_empty(shape, dtype=torch.float32),
        current_stream=lambda tensor: torch.cuda.current_stream(tensor.device).cuda_stream,
    )


def _numpy_functions(numpy: Any) -> Functions:
    # Only a versioned capsule can mark an array as read-only.
    options = {"max_version": (1, 0)} if numpy.lib.NumpyVersion(numpy.__version__) >= "2.1.0" else {}
    return Functions(
        export=lambda array: array.__dlpack__(**options),
        empty=lambda like, *shape: numpy.empty(shape, like.dtype),
        empty_like=lambda like: numpy.empty(like.shape, like.dtype),
        empty_f32=lambda _, *shape: numpy.empty(shape, numpy.float32),
        current_stream=lambda _: 0,
    )


_LIBRARIES = [("torch", "Tensor", _torch_functions), ("numpy", "ndarray", _numpy_functions)]


def functions_for(kind: type) -> Functions | None:
    """None if `kind` is no array type. An array's library is already imported, so this imports none."""
    for name, array_class, functions in _LIBRARIES:
        library = sys.modules.get(name)
        if library is not None and issubclass(kind, getattr(library, array_class)):
            return functions(library)
    return None
