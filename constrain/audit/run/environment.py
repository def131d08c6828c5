"""The libraries and the hardware that a report was made with."""

import os
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from constrain.audit.records import Environment

_LIBRARIES = (
    "constrain-lm",
    "torch",
    "transformers",
    "bitsandbytes",
    "triton",
    "tokenizers",
    "numpy",
    "llama-cpp-python",
)


def environment() -> Environment:
    libraries = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu(),
        "cores": str(os.cpu_count()),
    }
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        hardware |= {"cuda": str(torch.version.cuda), "tf32": "on" if has_tf32 else "off"}
    return Environment(libraries=libraries, hardware=hardware)


def _cpu() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return named[1] if named else platform.processor()
