"""What this machine's processor is, and which matrix products suit it."""

import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings

_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's


@functools.cache
def _facts() -> dict[str, str]:
    """Linux's description of the first core. Elsewhere it is empty, and torch's defaults stand."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _flags() -> set[str]:
    return set(_facts().get("flags", _facts().get("Features", "")).split())


def has_bf16() -> bool:
    """Whether it multiplies bfloat16 in hardware."""
    return bool(_flags() & _BF16_FLAGS)


def can_use_bf16(settings: Settings, on_cpu: bool, compiles: bool = True) -> bool:
    """Where --bf16 cannot be had, a new run says so, and a resumed one is refused. An evaluation never uses it."""
    needs = {"is for a CPU": on_cpu, "needs a processor that has it": has_bf16(), "needs compiling": compiles}
    reason = next((need for need, met in needs.items() if not met), None)
    require(not (reason and settings.resume), f"--resume: this run uses --bf16, which {reason}; add --no-bf16 to go on")
    if reason and not settings.evaluate:
        print(f"--bf16 {reason}, so it is off.", file=sys.stderr)
    return not (reason or settings.evaluate)


def prefers_onednn() -> bool:
    """torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's cores. oneDNN uses it.

    That pays from Zen 5 (family 26) on. Zen 4 takes AVX-512 in two halves, so there the libraries are level.
    """
    choice = os.environ.get("CLEANRL_PRODUCTS", "auto")
    require(choice in ("auto", "torch", "onednn"), "CLEANRL_PRODUCTS must be auto, torch or onednn")
    if choice == "auto":
        amd = _facts().get("vendor_id") == "AuthenticAMD"
        return amd and int(_facts()["cpu family"]) >= 26 and "avx512f" in _flags()
    return choice == "onednn"


def prefers_own_kernel() -> bool:
    """For small products. On AMD's cores, MKL is slow at thin ones, and oneDNN takes long to begin one."""
    amd = _facts().get("vendor_id") == "AuthenticAMD"
    return amd and "avx2" in _flags() and os.environ.get("CLEANRL_PRODUCTS") != "torch"


def kind() -> str:
    """A folder's name for code that is built for this processor, since a cluster's nodes share their home."""
    model = [_facts().get(key) for key in ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")]
    return f"{platform.machine()}-{hashlib.sha256(repr([model, sorted(_flags())]).encode()).hexdigest()[:12]}"


def name() -> str:
    """Such as "AMD EPYC (family 25, model 1; AVX2)". A virtual machine often hides the rest of the name."""
    facts = _facts()
    if "cpu family" not in facts:
        return platform.machine() + " (bf16)" * has_bf16()
    units = [unit for flag, unit in (("avx2", "AVX2"), ("avx512f", "AVX-512"), ("amx_tile", "AMX")) if flag in _flags()]
    features = ", ".join(units + ["bf16"] * has_bf16())
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']}; {features})"
