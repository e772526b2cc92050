"""The ports that the tests give their servers. One that is given twice fails an unrelated test, rarely."""

import subprocess
import sys
from pathlib import Path

from helpers.ports import BLOCK_SIZE, free_port

COUNT = BLOCK_SIZE + 1


def test_no_port_is_given_twice_in_one_process_or_two():
    ours = [free_port() for _ in range(COUNT)]
    program = f"from helpers.ports import free_port; print(*(free_port() for _ in range({COUNT})))"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[1])
    theirs = [int(port) for port in printed.split()]
    assert len({*ours, *theirs}) == 2 * COUNT
