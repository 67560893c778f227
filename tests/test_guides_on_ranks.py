"""The guides that open with a script for torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import free_port
from tests.versions import needs

DOCS = Path(__file__).parents[1] / "docs"
FSDP_PAGE = pytest.param("fsdp.md", marks=needs("torch", "2.7", "FSDP2 on CPU ranks"))


@pytest.mark.parametrize("page", ["sharding.md", FSDP_PAGE])
def test_the_first_example_runs_on_two_ranks(page, tmp_path):
    script = re.search(r"^```py(?:thon)?\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)[1]
    (tmp_path / "train.py").write_text(script)
    loopback = "--master-addr", "127.0.0.1", "--master-port", str(free_port())
    command = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *loopback
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([*command, "train.py"], cwd=tmp_path, env=environment)
    shares = list(map(int, re.findall(rb"holds (\d+) of the 100", printed)))
    assert (len(shares), sum(shares)) == (2, 100)
    assert (tmp_path / "checkpoint" / "manifest.json").exists()
