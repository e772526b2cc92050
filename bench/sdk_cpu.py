"""Compares the CPU that a Rust and a Python worker spend on a workflow of three activities.

    cargo build --release --workspace --bins --examples
    python3 bench/sdk_cpu.py

Needs Linux and the `temporalio` package. It starts an Outlast server of its own.
Both workers keep their default settings.
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from statistics import median

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from helpers import servers

IN_FLIGHT = 32
WARM_UP_WORKFLOWS = 32
STALL_S = 60


@activity.defn
async def increment(number: int) -> int:
    return number + 1


@workflow.defn(name="three_steps")
class ThreeSteps:
    @workflow.run
    async def run(self, number: int) -> int:
        for _ in range(3):
            number = await workflow.execute_activity(
                increment, number, start_to_close_timeout=timedelta(minutes=1)
            )
        return number


async def run_workflows(client: Client, queue: str, inputs: Iterable[int], in_flight: int) -> list[float]:
    """Gives the seconds that each took."""
    numbers, latencies = iter(inputs), []

    async def run_workflows() -> None:
        for number in numbers:
            began = time.monotonic()
            async with asyncio.timeout(STALL_S):
                result = await client.execute_workflow(
                    ThreeSteps.run, number, id=uuid.uuid4().hex, task_queue=queue
                )
            assert result == number + 3
            latencies.append(time.monotonic() - began)

    await asyncio.gather(*(run_workflows() for _ in range(in_flight)))
    return latencies


@asynccontextmanager
async def warm_worker(client: Client, worker: Sequence[str]) -> AsyncIterator[tuple[int, str]]:
    """Gives its process id and its queue."""
    queue = uuid.uuid4().hex
    with subprocess.Popen([*worker, queue]) as process:
        try:
            await run_workflows(client, queue, range(WARM_UP_WORKFLOWS), IN_FLIGHT)
            yield process.pid, queue
        finally:
            process.kill()


async def cpu_ms_per_workflow(client: Client, worker: Sequence[str], count: int) -> float:
    async with warm_worker(client, worker) as (pid, queue):
        before_s = servers.cpu_s(pid)
        await run_workflows(client, queue, range(count), IN_FLIGHT)
        return (servers.cpu_s(pid) - before_s) * 1000 / count


def numbers_for(seconds: float) -> Iterator[int]:
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())


async def measure_server(address: str, pid: int, seconds: float) -> dict[str, float]:
    client = await Client.connect(address)
    async with warm_worker(client, [sys.executable, __file__, "--work", address]) as (_, queue):
        began, before_s = time.monotonic(), servers.cpu_s(pid)
        count = len(await run_workflows(client, queue, numbers_for(seconds), IN_FLIGHT))
        return {
            "per_second": count / (time.monotonic() - began),
            "server_cpu_ms_each": (servers.cpu_s(pid) - before_s) * 1000 / count,
            "single_p50_ms": median(await run_workflows(client, queue, numbers_for(seconds / 3), 1)) * 1000,
        }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workflows", type=int, default=2000)
    parser.add_argument("--work", nargs=2, metavar=("ADDRESS", "QUEUE"), help="be the Python worker")
    parser.add_argument(
        "--server", nargs=3, metavar=("ADDRESS", "PID", "SECONDS"), help="measure a running server instead"
    )
    args = parser.parse_args()
    if args.server:
        address, pid, seconds = args.server
        return print(json.dumps(await measure_server(address, int(pid), float(seconds))))
    if args.work:
        client, queue = await Client.connect(args.work[0]), args.work[1]
        return await Worker(client, task_queue=queue, workflows=[ThreeSteps], activities=[increment]).run()
    workers = {
        "Rust": [servers.program("RUST_WORKER", servers.TARGET / "release/examples/bench_worker")],
        "Python": [sys.executable, __file__, "--work"],
    }
    with servers.outlast() as server:
        client = await Client.connect(server.address)
        for name, worker in workers.items():
            cpu_ms = await cpu_ms_per_workflow(client, [*worker, server.address], args.workflows)
            print(f"{name}: {cpu_ms:.2f} ms of CPU a workflow")


if __name__ == "__main__":
    asyncio.run(main())
