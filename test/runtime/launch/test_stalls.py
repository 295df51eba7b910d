import struct

import pytest

from mpk.runtime.distributed import nvshmem
from mpk.runtime.launch import nvcc
from mpk.runtime.launch.stalls import with_safe_stalls

NULL_CHECK = [
    (0x00000000001A7805, 0x004FE2000001FF00),  # CS2R R26, SRZ
    (0x0000013000007945, 0x000FE20003800000),  # BSSY B0
    (0x00001000211A0825, 0x002FE200078E0218),  # @P0 IMAD.WIDE R26, R33, 0x1000, R24
    (0x0000000000187805, 0x000FE4000001FF00),  # CS2R R24, SRZ
    (0x000000FF1A00720C, 0x000FC80003F05070),  # ISETP.NE.U32.AND P0, PT, R26, RZ, PT
]
"""From one of our kernels, in which a null pointer passed this check."""
SOURCE = 'extern "C" __global__ void kernel(int* x) { x[threadIdx.x] = 1; }'


def code(instructions):
    return b"".join(struct.pack("<QQ", *words) for words in instructions)


def elf(instructions, flags=6):
    section = struct.pack("<8xQ8xQQ24x", flags, 128, 16 * len(instructions))
    return struct.pack("<40xQ10xHH2x", 64, 64, 1) + section + code(instructions)


def test_zeros_are_written_before_a_predicated_write_can_hide_them():
    (low, high), *rest = NULL_CHECK
    assert high >> 41 & 15 == 1
    mended = elf([(low, high + (4 << 41)), *rest])
    assert with_safe_stalls(elf(NULL_CHECK)) == mended == with_safe_stalls(mended)


def test_all_else_is_left_alone():
    unpredicated = [(low | 7 << 12, high) for low, high in NULL_CHECK]
    for binary in (elf(unpredicated), elf(NULL_CHECK[1:]), elf(NULL_CHECK, flags=2)):
        assert with_safe_stalls(binary) == binary


@pytest.mark.skipif(bool(nvcc.obstacle()), reason="needs nvcc")
def test_a_cubin_is_mended_as_it_leaves_the_cache(monkeypatch, tmp_path):
    cubin, nop = nvcc.compile_without_driver(SOURCE, 90), code([(0x7918, 0x000FC00000000000)])
    assert 5 * nop in cubin
    faulty = cubin.replace(5 * nop, code(NULL_CHECK), 1)
    monkeypatch.setattr(nvcc.compile_cache, "contents_of", lambda _: faulty)
    assert with_safe_stalls(elf(NULL_CHECK))[128:] in nvcc.compile_without_driver(SOURCE, 90)

    (tmp_path / "include/non_abi").mkdir(parents=True)
    (tmp_path / "include/non_abi/nvshmem_version.h").touch()
    monkeypatch.setattr(nvshmem, "package_folder", lambda: tmp_path)
    monkeypatch.setattr(nvcc.compile_cache, "cached", lambda *_: None)
    assert with_safe_stalls(elf(NULL_CHECK))[128:] in nvshmem.compile_and_link(SOURCE, 90)
