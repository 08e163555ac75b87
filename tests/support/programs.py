"""Outside programs: on PATH, or put in .tools/ by `make test` and .ci/run."""

import os
import random
import re
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
EXAMPLES = ROOT / "plugins" / "examples"
#: Stands in for a machine that has no outside program.
NO_PROGRAMS = bool(os.environ.get("TEST_WITHOUT_PROGRAMS"))
#: Gets the name of each test that needs one.
NEEDS_FILE = os.environ.get("TEST_NEEDS_FILE")
_handed_out = set()


def need(program, folder=TOOLS / "bin", only_there=False):
    """The program's path, or a skip that names it."""
    if NEEDS_FILE:
        test = os.environ["PYTEST_CURRENT_TEST"].rpartition(" (")[0]
        with open(NEEDS_FILE, "a") as file:
            print(re.sub(r"@\w+$", "", test), file=file)
    elsewhere = () if only_there else (os.environ["PATH"], "/usr/sbin")
    path = "" if NO_PROGRAMS else os.pathsep.join([str(folder), *elsewhere])
    return shutil.which(program, path=path) or pytest.skip(f"{program} is not installed")


def free_port():
    """For a server that must come back at the same address. Others listen on port 0.

    Below the kernel's ephemeral range, and in a band for each worker, so nothing else takes it.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8
    while True:
        port = 12000 + worker * 2500 + random.SystemRandom().randrange(2500)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _handed_out:
            _handed_out.add(port)
            return port
