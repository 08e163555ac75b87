"""What a node says of the machine that it runs on."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ce_gateway import ConfigError
from ce_gateway.settings import read_text
from ce_gateway_node.ledger.records import Capability
from ce_gateway_node.settings import NodeSettings

MAX_EXTRA_TAGS = 200
_CE_NAMES = {"darwin": "macos", "amd64": "x86_64", "arm64": "aarch64"}
_GPU_FILES = ("/dev/nvidia0", "/proc/driver/nvidia/version")


def read_lines(path: Path) -> list[str]:
    """The lines of an optional file, without `#` comments. Raises ValueError."""
    lines = read_text(path).splitlines() if path.exists() else []
    return [text for line in lines if (text := line.partition("#")[0].strip())]


@dataclass
class Machine:
    """The cores, memory and tags that a node offers."""

    cpu_cores: int
    mem_mb: int
    extra_tags: list[str]
    has_engine: bool = False

    @classmethod
    def measure(cls, settings: NodeSettings, data_dir: Path) -> Self:
        path = data_dir / "extra-capabilities"
        try:
            extra = read_lines(path)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        if len(extra) > MAX_EXTRA_TAGS or any(len(tag) > 128 for tag in extra):
            raise ConfigError(f"{path}: at most {MAX_EXTRA_TAGS} tags of 128 characters each")
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        return cls(settings.cpu_cores or os.cpu_count() or 1, settings.mem_mb or memory, extra)

    @property
    def tags(self) -> list[str]:
        system = (platform.system().lower(), platform.machine().lower())
        earned = {
            "docker": self.has_engine,
            "gpu": any(map(os.path.exists, _GPU_FILES)),
            "manycore": self.cpu_cores >= 16,
            "highmem": self.mem_mb >= 32768,
        }
        named = [_CE_NAMES.get(name, name) for name in system]
        return [*named, *(tag for tag, holds in earned.items() if holds), *self.extra_tags]

    def capabilities(self, running_jobs: int) -> list[Capability]:
        sizes = {"cpu": self.cpu_cores, "mem_mb": self.mem_mb, "jobs": running_jobs}
        tags = {f"tag:{tag}": 1 for tag in self.tags}
        return [Capability(name, version) for name, version in (sizes | tags).items()]
