"""What a runner reports of its machine, and the compiler flags for that CPU."""

import contextlib
import ctypes
import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lockstep.backends.cache import host_cpu

_AT_HWCAP, _AT_HWCAP2 = 16, 26

# LLVM's name for each bit of Linux's arch/arm64/include/uapi/asm/hwcap.h. The bits are read, and
# not /proc/cpuinfo, because QEMU before 8.1 shows its host's file.
_ARM_FEATURES = {
    _AT_HWCAP: {
        1: "neon",
        7: "crc",
        8: "lse",
        10: "fullfp16",
        12: "rdm",
        20: "dotprod",
        22: "sve",
        23: "fp16fml",
    },
    _AT_HWCAP2: {1: "sve2", 13: "i8mm", 14: "bf16"},
}

# LLVM's name for each flag of /proc/cpuinfo.
_X86_FEATURES = {
    **{name: name for name in "ssse3 popcnt avx avx2 fma f16c bmi2 movbe".split()},
    **{f"avx512{name}": f"avx512{name}" for name in "f cd vl dq bw vbmi ifma".split()},
    **{f"avx512_{name}": f"avx512{name}" for name in "vnni bf16 fp16 vbmi2".split()},
    "avx_vnni": "avxvnni",
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "bmi1": "bmi",
    "abm": "lzcnt",
}

_ARM_PARTS = {
    "0xd03": "Cortex-A53",
    "0xd05": "Cortex-A55",
    "0xd07": "Cortex-A57",
    "0xd08": "Cortex-A72",
    "0xd09": "Cortex-A73",
    "0xd0b": "Cortex-A76",
    "0xd0c": "Neoverse-N1",
    "0xd40": "Neoverse-V1",
    "0xd41": "Cortex-A78",
    "0xd42": "Cortex-A78AE",
    "0xd49": "Neoverse-N2",
    "0xd4f": "Neoverse-V2",
}

_TRIPLES = {"aarch64": "aarch64-linux-gnu", "x86_64": "x86_64-linux-gnu"}
_KNOWN_FEATURES = {
    *_X86_FEATURES.values(),
    *(n for t in _ARM_FEATURES.values() for n in t.values()),
}


@dataclass(frozen=True)
class Machine:
    host: str
    architecture: str
    cpu: str
    features: list[str]
    """By LLVM's names."""
    cpuinfo: str
    """Equal for two machines that have the same CPU."""
    emulator: str
    memory_bytes: int
    has_ml_dtypes: bool

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Machine":
        """The features go into a compiler's flags, so only known ones are kept."""
        return cls(**{**data, "features": [n for n in data["features"] if n in _KNOWN_FEATURES]})

    @property
    def is_like_this_one(self) -> bool:
        return (self.architecture, self.cpuinfo) == (os.uname().machine, host_cpu())

    def llvm_flags(self) -> list[str] | None:
        """`None` for a kind of CPU that only the user can describe.

        The features are listed, and the model is not named. A name implies features that a kernel
        or a hypervisor may have switched off, and one chip may hold two models.
        """
        if self.is_like_this_one:
            return ["--iree-llvmcpu-target-cpu=host"]
        if self.architecture not in _TRIPLES:
            return None
        features = ",".join(f"+{name}" for name in self.features)
        return [
            f"--iree-llvmcpu-target-triple={_TRIPLES[self.architecture]}",
            "--iree-llvmcpu-target-cpu=generic",
            *[f"--iree-llvmcpu-target-cpu-features={features}"] * bool(features),
        ]


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _emulator() -> str:
    """QEMU changes what /proc/self/exe shows, and leaves the thread's own link as it is."""
    with contextlib.suppress(OSError):
        name = os.path.basename(os.readlink(f"/proc/self/task/{os.getpid()}/exe")).lower()
        for mark, emulator in {"qemu": "QEMU", "rosetta": "Rosetta", "box64": "Box64"}.items():
            if mark in name:
                return emulator
    return "QEMU" * ("QEMU TCG" in _read("/proc/cpuinfo"))


def describe() -> dict[str, Any]:
    """This machine, as the fields of `Machine`."""
    system, text = os.uname(), _read("/proc/cpuinfo")
    architecture = "aarch64" if system.machine == "arm64" else system.machine
    names, features = re.findall(r"^model name\s*: (.+)", text, re.MULTILINE), list[str]()
    if architecture == "aarch64":
        parts = re.findall(r"^CPU implementer\s*: 0x41\n(?:.+\n)*?CPU part\s*: (\w+)", text, re.M)
        names = [_ARM_PARTS.get(part, f"part {part}") for part in parts]
        with contextlib.suppress(AttributeError):
            read = ctypes.CDLL(None).getauxval
            read.restype = ctypes.c_ulong
            for word, bits in _ARM_FEATURES.items():
                features += [name for bit, name in bits.items() if read(word) >> bit & 1]
    elif flags := re.search(r"^flags\s*: (.+)", text, re.MULTILINE):
        features = [name for flag, name in _X86_FEATURES.items() if flag in flags[1].split()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cpu = " and ".join(dict.fromkeys(names))
    rest = host_cpu(), _emulator(), memory, bool(importlib.util.find_spec("ml_dtypes"))
    return asdict(Machine(system.nodename, architecture, cpu, features, *rest))
