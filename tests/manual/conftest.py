import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, Path(__file__).with_name("fork_server.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


@pytest.fixture
def run_script(fork_server, tmp_path):
    """Run a script in a process of its own, in `tmp_path`. It must succeed, and what it printed is returned."""

    def run(script, **environment):
        log = tmp_path / "printed.txt"
        print(json.dumps([str(script), str(tmp_path), environment, str(log)]), file=fork_server.stdin, flush=True)
        code, printed = int(fork_server.stdout.readline()), log.read_text("utf-8", "replace")
        assert code == 0, printed[-3000:]
        return printed

    return run
