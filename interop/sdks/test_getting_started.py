"""Keeps docs/getting-started.md true, by running its commands.

Under each heading of the page, the `sh` blocks are commands, the `text` blocks are lines that those must
print, and any other block is an excerpt of an example. The commands run as they are written, except that
the server has ports of its own, and that Cargo's work is taken from the build under test.
"""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import pytest

from helpers import servers
from helpers.ports import free_address
from helpers.servers import OUTLAST, ROOT, Server

pytestmark = [
    pytest.mark.outlast_only("the page is about Outlast"),
    # The first run downloads and compiles each SDK.
    pytest.mark.timeout(900),
]

ADDRESS, HTTP_ADDRESS = "127.0.0.1:7233", "127.0.0.1:8233"
BUILT_EXAMPLES = Path(OUTLAST).parent / "examples"


def read_page() -> dict[str, list[tuple[str, str]]]:
    """Gives the language and the text of each code block, by the heading that it is under."""
    page = (ROOT / "docs/getting-started.md").read_text()
    sections, heading = defaultdict(list), ""
    for found in re.finditer(
        r"^#+ (?P<heading>.+?)$|^```(?P<language>\w+)\n(?P<text>.*?)^```", page, re.M | re.S
    ):
        if found["heading"]:
            heading = found["heading"]
        else:
            sections[heading].append((found["language"], found["text"]))
    return dict(sections)


SECTIONS = read_page()


def blocks(heading: str, language: str) -> str:
    return "".join(text for its_language, text in SECTIONS[heading] if its_language == language)


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs {', '.join(missing)}")


def lines_in_order(wanted: str, printed: str) -> bool:
    """Build tools print lines of their own in between, and Maven puts colour codes around them."""
    rest = iter(printed.splitlines())
    return all(any(line in candidate for candidate in rest) for line in wanted.splitlines())


class Terminal:
    """A reader's shell, in a scratch copy of the examples, with `outlast` on its PATH."""

    def __init__(self, folder: Path, address: str) -> None:
        self.folder, self.address = folder, address
        built = shutil.ignore_patterns("build", "node_modules", "target")
        shutil.copytree(ROOT / "examples", folder / "examples", ignore=built)
        (folder / "bin").mkdir()
        (folder / "bin/outlast").symlink_to(Path(OUTLAST).resolve())
        path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.env = servers.CLI_ENV | {"PATH": path, "TEMPORAL_ADDRESS": address}

    def run(self, script: str) -> str:
        argv = ["bash", "-euc", script]
        done = subprocess.run(argv, cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def follow(self, heading: str) -> None:
        """Runs the commands under a heading, and checks what they print."""
        script = blocks(heading, "sh").replace(ADDRESS, self.address)
        assert script, f"there are no commands under {heading}"
        printed = self.run(without_cargo(script))
        assert lines_in_order(blocks(heading, "text"), printed), printed


def without_cargo(script: str) -> str:
    """Runs an example that is built already, and checks only that what is to be installed is a program."""
    examples, root = shlex.quote(str(BUILT_EXAMPLES.resolve())), shlex.quote(str(ROOT))
    script = re.sub(r"cargo run .*--example (\w+)", rf"{examples}/\1", script)
    script = re.sub(r"cargo install --locked --path (\S+)", rf"test -f {root}/\1/src/main.rs", script)
    assert not re.search(r"^cargo ", script, re.M), script
    return script


@pytest.fixture
def terminal(own_server: Server, tmp_path_factory: pytest.TempPathFactory) -> Terminal:
    return Terminal(tmp_path_factory.mktemp("clone"), own_server.address)


def test_every_section_with_commands_is_tested() -> None:
    tested = ["Install", "Start a server", "Python", "Go", "TypeScript", "Java", "Rust", "See what happened"]
    assert [heading for heading in SECTIONS if blocks(heading, "sh")] == tested


@pytest.mark.parametrize(
    ("heading", "language", "source"),
    [
        ("Python", "python", "examples/python/order.py"),
        ("Go", "go", "examples/go/main.go"),
        ("TypeScript", "ts", "examples/typescript/src/workflows.ts"),
        ("Java", "java", "examples/java/src/order/Order.java"),
        ("Rust", "rust", "crates/outlast/examples/order.rs"),
    ],
)
def test_the_excerpt_is_in_its_example(heading: str, language: str, source: str) -> None:
    excerpt = " ".join(blocks(heading, language).split())
    assert excerpt and excerpt in " ".join((ROOT / source).read_text().split())


def test_install(terminal: Terminal) -> None:
    terminal.follow("Install")


def test_start_a_server(tmp_path: Path) -> None:
    program, *arguments = shlex.split(blocks("Start a server", "sh"))
    assert program == "outlast"
    address, http_address, store = free_address(), free_address(), tmp_path / "outlast.db"
    server = Server([OUTLAST, *arguments], address, store)
    ports = {"OUTLAST_LISTEN": address, "OUTLAST_HTTP_LISTEN": http_address}
    server.env = server.env | ports | {"OUTLAST_STORE": str(store)}
    wanted = blocks("Start a server", "text").replace(ADDRESS, address).replace(HTTP_ADDRESS, http_address)
    with server:
        # The server may answer its first call just before it prints.
        deadline = time.monotonic() + 10
        while not lines_in_order(wanted, server.log.read_text()):
            assert time.monotonic() < deadline, server.log.read_text()
            time.sleep(0.05)


def test_python_and_what_happened(terminal: Terminal) -> None:
    require("python3", "temporal")
    terminal.follow("Python")
    terminal.follow("See what happened")


def check_that_it_resumes(terminal: Terminal, heading: str, command: str) -> None:
    """A second run finds the order that the first one placed."""
    printed = terminal.run(command)
    assert blocks(heading, "text").splitlines()[-1] in printed and "Charged" not in printed, printed


def test_go(terminal: Terminal) -> None:
    require("go", "gofmt")
    terminal.follow("Go")
    check_that_it_resumes(terminal, "Go", "cd examples/go && go run . order-go")
    assert terminal.run("cd examples/go && go vet . && gofmt -l .") == ""


def test_typescript(terminal: Terminal) -> None:
    require("node", "npm")
    terminal.follow("TypeScript")
    check_that_it_resumes(terminal, "TypeScript", "cd examples/typescript && npm start order-typescript")
    terminal.run("cd examples/typescript && npm run lint")


def test_java(terminal: Terminal) -> None:
    require("java", "javac", "mvn")
    terminal.follow("Java")  # It compiles with -Xlint:all -Werror.
    check_that_it_resumes(terminal, "Java", "cd examples/java && mvn --quiet exec:exec -Dorder=order-java")


def test_rust(terminal: Terminal) -> None:
    require(str(BUILT_EXAMPLES / "order"), str(BUILT_EXAMPLES / "approval"))
    terminal.follow("Rust")
