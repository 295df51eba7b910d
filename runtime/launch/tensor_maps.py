"""Tensor maps: they tell a kernel's copies where a matrix lies, and how many rows a box of it has."""

import ctypes
import struct
from collections.abc import Mapping

import torch
from xdsl.ir import SSAValue

from mpk.common.errors import Error
from mpk.dialects.worker import WIDE_DEPTH
from mpk.lowering.layout import KernelLayout
from mpk.runtime.launch.gpu import driver_on

MAP_BYTES = 128
BFLOAT16, SWIZZLE_128_BYTES, PROMOTE_TO_128_BYTES = 9, 3, 2
"""Values of the driver's enums."""


def tensor_maps(layout: KernelLayout, memory: Mapping[SSAValue, torch.Tensor], device: torch.device) -> bytes:
    """The kernel's maps, end to end. Only the GPU's copy engine needs them in the driver's own form."""
    maps = []
    for buffer, box_rows in layout.tensor_maps:
        matrix, pitch = memory[buffer], layout.buffers[buffer].strides[-2]
        fields = matrix.data_ptr(), matrix.shape[:-1].numel(), pitch * matrix.element_size(), box_rows
        by_driver = device.type == "cuda" and layout.target.bulk_copy
        maps.append(_encoded(device, *fields) if by_driver else struct.pack("4q", *fields).ljust(MAP_BYTES, b"\0"))
    return b"".join(maps)


def _encoded(device: torch.device, address: int, rows: int, pitch_bytes: int, box_rows: int) -> bytes:
    """PyCUDA has no call for this."""
    room = ctypes.create_string_buffer(2 * MAP_BYTES)
    aligned = ctypes.c_void_p(-ctypes.addressof(room) // MAP_BYTES * -MAP_BYTES)
    sizes, pitches = (ctypes.c_uint64 * 2)(pitch_bytes // 2, rows), (ctypes.c_uint64 * 1)(pitch_bytes)
    box, steps = (ctypes.c_uint32 * 2)(WIDE_DEPTH, box_rows), (ctypes.c_uint32 * 2)(1, 1)
    matrix = BFLOAT16, len(sizes), ctypes.c_void_p(address), sizes, pitches
    with driver_on(device):
        encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
        status = encode(aligned, *matrix, box, steps, 0, SWIZZLE_128_BYTES, PROMOTE_TO_128_BYTES, 0)
    if status:
        raise Error(f"cuTensorMapEncodeTiled failed with error {status}; `mpk doctor` checks the driver")
    return ctypes.string_at(aligned, MAP_BYTES)
