"""The GPU that a module is compiled for, as data: the module attribute `mpk.target`."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, fields, replace

from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.ir import Operation

from mpk.common.errors import Error

ATTRIBUTE = "mpk.target"
SHARED_KB = {80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
"""What one block can have, by architecture."""
ORIN = 87
MOST_SMS = 1024


@dataclass(frozen=True)
class Target:
    arch: int
    """The compute capability times ten."""
    sms: int
    shared_bytes: int
    """The most shared memory that one block can have."""
    bandwidth: int = 0
    """The memory's peak rate in GB/s; 0 if it is not known."""

    @property
    def bulk_copy(self) -> bool:
        return self.arch >= 90

    @property
    def wgmma(self) -> bool:
        """Whether tensor cores take factors from shared memory, and compute warps can take others' registers."""
        return self.arch == 90

    @property
    def multicast(self) -> bool:
        """Whether one copy can land in two SMs. Later chips allow it too, but not all do it in hardware."""
        return self.arch == 90

    @property
    def figures(self) -> str:
        """As `named` takes them."""
        return f"sm_{self.arch}:{self.sms}" + f":{self.bandwidth}" * bool(self.bandwidth)

    def has_cubin_for(self, arch: int) -> bool:
        """Machine code runs on later minor versions too, but not between a Jetson and the others."""
        return arch == self.arch or (
            arch // 10 == self.arch // 10 and arch > self.arch and ORIN not in (arch, self.arch)
        )

    def shared_by(self, ranks: int) -> Target:
        """What each of so many ranks has of the GPU."""
        return replace(self, sms=max(1, self.sms // ranks), bandwidth=self.bandwidth // ranks)

    @staticmethod
    def named(name: str) -> Target:
        """A name, or any card's figures: its architecture, its SMs and perhaps its GB/s, as in sm_90:114:2000."""
        if name in TARGETS:
            return TARGETS[name]
        if not (figures := re.fullmatch(r"sm_(\d{1,6}):(\d{1,6})(?::(\d{1,6}))?", name)):
            raise Error(
                f"unknown target '{name}'; choose from {', '.join(TARGETS)}, or give an architecture and its SMs, "
                "such as sm_90:114"
            )
        arch, sms, bandwidth = map(int, figures.groups("0"))
        _expect_tensor_cores(arch)
        if arch not in SHARED_KB:
            known = ", ".join(f"sm_{each}" for each in SHARED_KB)
            raise Error(f"mpk knows {known}, but not sm_{arch}; compile on that GPU, with the target native")
        if not 1 <= sms <= MOST_SMS:
            raise Error(f"a target has from 1 to {MOST_SMS} SMs, not {sms}")
        return Target(arch, sms, SHARED_KB[arch] * 1024, bandwidth)

    @staticmethod
    def of(op: Operation) -> Target:
        """The target of the module that is or holds `op`: a name, or the fields in a dictionary. By default an H100."""
        while not isinstance(op, ModuleOp) and (parent := op.parent_op()):
            op = parent
        attribute = op.attributes.get(ATTRIBUTE, StringAttr("h100"))
        if isinstance(attribute, StringAttr):
            return Target.named(attribute.data)
        names = [field.name for field in fields(Target)]
        entries = attribute.data if isinstance(attribute, DictionaryAttr) else {}
        values = {name: entry.value.data for name, entry in entries.items() if isinstance(entry, IntegerAttr)}
        values.setdefault("bandwidth", 0)
        if sorted(values) != sorted(names) or any(values[name] < (name != "bandwidth") for name in names):
            raise Error(f"{ATTRIBUTE} must be a name or hold positive {', '.join(names)}, but is {attribute}")
        _expect_tensor_cores(values["arch"])
        return Target(**values)

    def attach(self, module: ModuleOp) -> None:
        module.attributes[ATTRIBUTE] = DictionaryAttr({k: IntegerAttr(v, i64) for k, v in asdict(self).items()})


def _expect_tensor_cores(arch: int) -> None:
    if arch < 80:
        raise Error(f"sm_{arch} has no bfloat16 tensor cores; mpk needs sm_80 (Ampere) or newer")


TARGETS = {
    "h100": Target(90, 132, 227 * 1024, 3352),
    "h200": Target(90, 132, 227 * 1024, 4814),
    "a100": Target(80, 108, 163 * 1024, 2039),
    "rtx3090": Target(86, 82, 99 * 1024, 936),
    "rtx4090": Target(89, 128, 99 * 1024, 1008),
    "rtx5090": Target(120, 170, 99 * 1024, 1792),
    "b200": Target(100, 148, 227 * 1024, 7700),
}
