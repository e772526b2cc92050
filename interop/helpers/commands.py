"""Runs commands to their end, and gives what they printed."""

import subprocess

from helpers import servers
from helpers.servers import OUTLAST


def run(*argv, env=None, status=0):
    done = subprocess.run(argv, env=servers.CLI_ENV | (env or {}), capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def queue(server, *words, status=0):
    """Runs the command, and gives the cells of what it printed."""
    argv = [OUTLAST, "queue", *words, "--address", getattr(server, "address", server)]
    done = subprocess.run(argv, capture_output=True, text=True, env={})
    assert done.returncode == status, done.stdout + done.stderr
    cells = ([cell.strip() for cell in line.split("  ") if cell] for line in done.stdout.splitlines())
    return done.stderr if status else {name: rest for name, *rest in cells}
