"""Element types, under their safetensors names."""

import math
from collections.abc import Sequence

# Bits per element, and torch's name where it has one.
DTYPES: dict[str, tuple[int, str | None]] = {
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "U16": (16, "uint16"),
    "I16": (16, "int16"),
    "U32": (32, "uint32"),
    "I32": (32, "int32"),
    "U64": (64, "uint64"),
    "I64": (64, "int64"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "F32": (32, "float32"),
    "F64": (64, "float64"),
    "C64": (64, "complex64"),
    "C128": (128, "complex128"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F6_E2M3": (6, None),
    "F6_E3M2": (6, None),
    "F4": (4, "float4_e2m1fn_x2"),
}


def bit_size(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * DTYPES[dtype][0]


def item_size(dtype: str) -> int:
    """The bytes that one step of a stride covers."""
    return max(DTYPES[dtype][0] // 8, 1)


def stored_shape(dtype: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape that strides count in: two F4 values share each byte along the last dimension."""
    return (*shape[:-1], shape[-1] // 2) if dtype == "F4" and shape else tuple(shape)
