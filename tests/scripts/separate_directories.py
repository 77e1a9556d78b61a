"""Audit and then prune under `torchrun`. Only the main process sees the run directory, as on separate nodes."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

from hf_coreset import cli

model = sys.argv[1]
arguments = [str(Path("data").absolute()), "--output-dir", "run", "--cache-dir", str(Path("cache").absolute())]
arguments += ["--use-cpu", "--feature-model", model]
Path(f"rank-{os.environ['RANK']}").mkdir()
os.chdir(f"rank-{os.environ['RANK']}")
with patch.object(cli, "leave_process_group"):  # The second command needs the same group.
    assert cli.main(["audit", *arguments]) == 0
assert cli.main(["prune", *arguments, "--keep", "0.5", "--model", model, "--image-size", "16", "--epochs", "3"]) == 0
