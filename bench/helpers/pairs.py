"""Two clusters on loopback, of which the second is the standby of the first's default namespace."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from urllib.request import ProxyHandler, build_opener

from helpers import servers
from helpers.servers import Server

CLI_ENV = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}


def cli(server: Server, line: str) -> str:
    argv = [servers.program("TEMPORAL", "temporal"), *line.split(), "--address", server.address]
    return subprocess.check_output([*argv, "--namespace", "default"], env=CLI_ENV, text=True)


@contextmanager
def replicated(
    link: Callable[[str], AbstractContextManager[str]] = nullcontext,
) -> Iterator[tuple[Server, Server]]:
    """`link` turns a server's address into the one that its peer calls. The first counts the CPU of both."""
    with (
        servers.outlast("--set", "cluster_name=east") as east,
        servers.outlast("--set", "cluster_name=west") as west,
        link(east.address) as to_east,
        link(west.address) as to_west,
    ):
        for server, peer_address in ((east, to_west), (west, to_east)):
            cli(server, f"operator cluster upsert --enable-connection --frontend-address {peer_address}")
        cli(east, "operator namespace update --cluster east --cluster west")
        east.other_pids = [west.process.pid]
        yield east, west


def lag_s(server: Server) -> float:
    address = server.argv[server.argv.index("--http-listen") + 1]
    page = build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read().decode()
    return max(map(float, re.findall(r"^outlast_replication_lag_seconds\S* (\S+)", page, re.MULTILINE)))


def watch_lag_s(server: Server, seconds: float) -> list[float]:
    lags, until = [], time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.5)
        lags.append(lag_s(server))
    return lags


def require_same(east: Server, west: Server) -> None:
    counts = [cli(server, "workflow count --query ExecutionStatus='Completed'") for server in (east, west)]
    if counts[0] != counts[1] or any("diverged" in cli(it, "operator namespace list") for it in (east, west)):
        raise SystemExit(f"The clusters differ: {counts}")
    for server in (east, west):
        subprocess.run([server.argv[0], "check"], cwd=server.folder.name, check=True)
