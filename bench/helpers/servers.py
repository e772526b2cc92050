"""Starts Outlast, Temporal and the floor on loopback, and points the load driver at them."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Self

from helpers.ports import free_address, free_port

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / "target"
RESULTS = TARGET / "targets.jsonl"

Report = dict[str, Any]

# Shards are still moving to the last node when it begins to listen.
SETTLE_S = 3

# Temporal at its best. Its default queue poll rate alone adds 50 ms to every task.
TEMPORAL_TUNING = {
    "frontend.rps": 1_000_000,
    "frontend.namespaceRPS": 1_000_000,
    "history.rps": 1_000_000,
    "matching.rps": 1_000_000,
    "history.transferProcessorMaxPollRPS": 1_000_000,
    "history.timerProcessorMaxPollRPS": 1_000_000,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
}


def program(variable: str, default: object) -> str:
    wanted = os.environ.get(variable, str(default))
    if not (found := shutil.which(wanted)):
        raise SystemExit(f"{wanted} is missing: see docs/performance.md, or set {variable}")
    return os.path.abspath(found)


def gauge() -> str:
    return program("GAUGE", TARGET / "release" / "gauge")


def cpu_s(pid: int) -> float:
    """By the process's own clock, which is finer than the ticks in /proc and counts threads that ended."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def read_report(driver: subprocess.Popen[bytes]) -> Report:
    if not (driver.stdout and (line := driver.stdout.readline())):
        raise SystemExit("The load driver gave no report.")
    return dict(json.loads(line))


class Server:
    """A server process in a scratch folder that lasts as long as the `with` block."""

    def __init__(self, argv: list[str], address: str, env: dict[str, str] | None = None, settle_s: float = 0):
        self.argv, self.address, self.settle_s = argv, address, settle_s
        self.env = os.environ | (env or {})
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name) / "server.log"
        self.http_address = ""
        # More frontends to load, and more processes whose CPU time counts.
        self.other_addresses: list[str] = []
        self.other_pids: list[int] = []

    def start(self) -> None:
        with self.log.open("a") as log:
            self.launched_at = time.time()
            self.process = subprocess.Popen(
                self.argv, cwd=self.folder.name, env=self.env, stdout=log, stderr=log
            )
        host, port = self.address.split(":")
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((host, int(port))) == 0:
                    return time.sleep(self.settle_s)
            time.sleep(0.01)
        self.kill()
        raise SystemExit(f"{self.argv[0]} did not start: {self.log.read_text()[-300:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        self.process.terminate()
        if self.process.wait() != 0:
            raise SystemExit(f"{self.argv[0]} did not stop well: {self.log.read_text()[-300:]}")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.folder.cleanup()

    def memory_mib(self, kind: str) -> float:
        """`VmRSS` is the resident size now, and `VmHWM` its peak."""
        _, found, rest = Path(f"/proc/{self.process.pid}/status").read_text().partition(f"{kind}:")
        if not found:
            raise SystemExit(f"{self.argv[0]} has died: {self.log.read_text()[-300:]}")
        return int(rest.split()[0]) / 1024

    def gauge(self, command: str, *flags: object) -> Report:
        with self.driving(command, *flags) as driver:
            return read_report(driver)

    @contextmanager
    def driving(self, command: str, *flags: object) -> Iterator[subprocess.Popen[bytes]]:
        """Runs the load driver beside the block, which must read its report. Then ends its input."""
        addresses = ",".join([self.address, *self.other_addresses])
        pids = ",".join(map(str, [self.process.pid, *self.other_pids]))
        argv = [gauge(), command, "--address", addresses, "--pid", pids, *flags]
        with subprocess.Popen(list(map(str, argv)), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
            try:
                yield driver
            except BaseException:
                driver.kill()
                raise
        if driver.returncode != 0:
            raise SystemExit(f"`gauge {command}` found a fault.")


def outlast(*flags: str, sync_delay_ms: float = 0, binary: str = "") -> Server:
    address, http_address = free_address(), free_address()
    argv = [binary or program("OUTLAST", TARGET / "release" / "outlast"), "serve", "--listen", address]
    argv += ["--http-listen", http_address]
    server = Server([*argv, *flags], address, slow_disk(sync_delay_ms) if sync_delay_ms else None)
    server.http_address = http_address
    return server


class Postgres:
    """A scratch server from Debian's package, with its default settings."""

    def __init__(self) -> None:
        self.folder, self.port = tempfile.TemporaryDirectory(), free_port()
        # It refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None

    def url(self, port: int) -> str:
        return f"postgres://postgres@127.0.0.1:{port}/postgres"

    def pid(self) -> int:
        return int(Path(self.folder.name, "postmaster.pid").read_text().split()[0])

    def start(self) -> None:
        self._run("pg_ctl", "-o", f"-p {self.port} -h 127.0.0.1 -k {self.folder.name}", "-l", "log", "start")

    def stop(self, mode: str) -> None:
        self._run("pg_ctl", "-m", mode, "stop")

    def _run(self, program: str, *argv: str) -> None:
        command = [
            str(max(Path("/usr/lib/postgresql").glob("*/bin")) / program),
            "-D",
            self.folder.name,
            *argv,
        ]
        subprocess.run(command, user=self.user, cwd=self.folder.name, check=True, stdout=subprocess.DEVNULL)

    def __enter__(self) -> "Postgres":
        if self.user:
            shutil.chown(self.folder.name, self.user)
        self._run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop("immediate")
        self.folder.cleanup()


@contextmanager
def outlast_on_postgres(count: int = 1, binary: str = "") -> Iterator[Server]:
    """The first node, which counts the others and the database as its own."""
    with Postgres() as database, ExitStack() as stack:
        url = database.url(database.port)
        first, *others = (stack.enter_context(outlast("--store", url, binary=binary)) for _ in range(count))
        first.other_addresses = [node.address for node in others]
        first.other_pids = [database.pid(), *(node.process.pid for node in others)]
        if others:
            time.sleep(SETTLE_S)
        yield first


def temporal(settings: Mapping[str, object] | None = None) -> Server:
    """Each setting becomes a dynamic config value."""
    address, http_address = free_address(), free_address()
    argv = [program("TEMPORAL", "temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    argv += ["--port", address.split(":")[1], "--log-level", "error", "--db-filename", "temporal.db"]
    argv += ["--http-port", http_address.split(":")[1]]
    argv += ["--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=2"]
    for key, value in {**TEMPORAL_TUNING, **(settings or {})}.items():
        argv += ["--dynamic-config-value", f"{key}={json.dumps(value)}"]
    server = Server(argv, address, {"GOGC": "400", "TEMPORAL_VERSION_CHECK_DISABLED": "1"}, settle_s=2)
    server.http_address = http_address
    return server


def floor() -> Server:
    address = free_address()
    return Server([gauge(), "floor", "--port", address.split(":")[1]], address)


def bare() -> Server:
    address = free_address()
    return Server([gauge(), "bare", "--port", address.split(":")[1]], address)


def slow_disk(delay_ms: float) -> dict[str, str]:
    TARGET.mkdir(exist_ok=True)
    library = TARGET / "slow_disk.so"
    source = Path(__file__).with_name("slow_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library), "SYNC_DELAY_MS": str(delay_ms)}


CASES: dict[str, list[object]] = {
    "steady": ["--concurrency", 64],
    "single": ["--concurrency", 1],
    "fan-out": ["--concurrency", 4, "--fan-out", "--activities", 100],
    "large": ["--concurrency", 16, "--payload", 100_000],
}
SERVERS: dict[str, Callable[[], AbstractContextManager[Server]]] = {
    "outlast": outlast,
    "outlast-postgres": outlast_on_postgres,
    "outlast-cluster": lambda: outlast_on_postgres(3),
    "temporal": temporal,
    "floor": floor,
}
FIGURES = ["per_second", "p50_ms", "p99_ms", "server_cpu_ms_each", "server_peak_mib"]


def medians(rounds: int, measures: Mapping[str, Callable[[], Report]]) -> dict[str, dict[str, float]]:
    """The measures take turns, so that a change in the machine's speed falls on all alike."""
    reports = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {
        name: {figure: median(each[name][figure] for each in reports) for figure in reports[0][name]}
        for name in measures
    }


def load(make: Callable[[], AbstractContextManager[Server]], *flags: object) -> Report:
    """On a new server."""
    with make() as server:
        return server.gauge("load", *flags)


def compare(case: str, names: Sequence[str], rounds: int, seconds: int) -> dict[str, dict[str, float]]:
    flags = ["--seconds", seconds, *CASES[case]]
    return medians(rounds, {name: partial(load, SERVERS[name], *flags) for name in names})
