"""Lints, builds and runs one program on each of the official Go, Java and TypeScript SDKs.

Each program takes a server address, runs the same scenarios with its own worker and client, and replays the
histories that they leave. It exits non-zero on any fault.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers.servers import OUTLAST

# The first run downloads and compiles each SDK.
pytestmark = pytest.mark.timeout(900)


def toolchain(language, *tools):
    """Returns a function that runs a command in the language's folder and gives back what it printed."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"the {language} program needs {', '.join(missing)} on PATH")

    def run(*argv):
        done = subprocess.run(argv, cwd=Path(__file__).parent / language, capture_output=True, text=True)
        if done.returncode != 0:
            output = done.stdout + done.stderr
            pytest.fail(f"`{' '.join(argv)}` exited with {done.returncode}:\n{output}", pytrace=False)
        return done.stdout

    return run


def check(output):
    """The scenarios leave ten runs, so fewer means that the program stopped early or missed one."""
    assert "replayed 10 histories" in output.splitlines()


def test_go(server):
    run = toolchain("go", "go", "gofmt")
    assert run("gofmt", "-l", ".") == ""
    run("go", "vet", ".")
    run("go", "build", "-o", "interop", ".")
    check(run("./interop", server.address))


def test_the_go_driver_of_the_sweep_is_formatted_and_vetted():
    run = toolchain("go", "go", "gofmt")
    driver = str(Path(__file__).parents[2] / "bench/features")
    assert run("gofmt", "-l", driver) == ""
    run("go", "-C", driver, "vet", ".")


def test_java(server):
    run = toolchain("java", "java", "javac", "mvn")
    run("mvn", "--batch-mode", "--quiet", "compile")  # With -Xlint:all -Werror.
    check(run("mvn", "--batch-mode", "--quiet", "exec:exec", f"-Daddress={server.address}"))


def test_typescript(server, pytestconfig):
    run = toolchain("typescript", "node", "npm")
    run("npm", "ci", "--prefer-offline", "--ignore-scripts", "--no-audit")
    run("npm", "run", "lint")
    pages = str(Path(__file__).parents[2] / "crates/outlast-ui")
    run("npm", "exec", "--", "biome", "ci", "--error-on-warnings", f"--config-path={pages}", pages)
    run("npm", "run", "build")
    check(run("node", "build/main.js", server.address))
    if pytestconfig.getoption("server") == "outlast":
        assert "skipped 365 days" in run("node", "build/skipping.js", OUTLAST).splitlines()
