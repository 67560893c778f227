"""What a user's type checker makes of keyrow."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# With warn_unused_ignores, each ignore asserts that its line is an error.
PROGRAM = """
from typing import assert_type

import torch

import keyrow as kr

table = kr.Table(8, capacity=100, evict="lfu")
emb = kr.Embeddings({"a": kr.Feature(table, pool="tile", length=2, keep="last")})
assert_type(kr.shard(emb), kr.Embeddings)
assert_type(emb({"a": torch.tensor([1])}).concat(), torch.Tensor)
assert_type(table(torch.tensor([1])), torch.Tensor)
assert_type(table(kr.Ragged.from_lists([[1]])), kr.Ragged)
kr.Join(table, on="a", name="b", missing="drop")

kr.Table(8, evict="oldest")  # type: ignore[arg-type]
kr.Feature(table, pool="average")  # type: ignore[arg-type]
kr.Feature(table, keep="newest")  # type: ignore[arg-type]
kr.Join(table, on="a", name="b", missing="skip")  # type: ignore[arg-type]
kr.JoinFile("a.csv", on="a", columns={}, missing="skip")  # type: ignore[arg-type]
"""


def test_the_examples_pass_mypy_and_wrong_choices_do_not(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "examples", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
