"""Compares the CPU that a Rust and a Python worker spend on a workflow of three activities.

    cargo build --release --workspace --bins --examples
    python3 bench/sdk_cpu.py

Needs Linux and the `temporalio` package. It starts an Outlast server of its own.
Both workers keep their default settings.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import uuid
from collections.abc import Sequence
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import servers

IN_FLIGHT = 32
WARM_UP_WORKFLOWS = 32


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


def cpu_s(pid: int) -> float:
    with open(f"/proc/{pid}/stat") as stat:
        user, system = stat.read().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def run_workflows(client: Client, queue: str, count: int) -> None:
    numbers = iter(range(count))

    async def lane() -> None:
        for number in numbers:
            result = await client.execute_workflow(
                ThreeSteps.run, number, id=uuid.uuid4().hex, task_queue=queue
            )
            assert result == number + 3

    await asyncio.gather(*(lane() for _ in range(IN_FLIGHT)))


async def cpu_ms_per_workflow(client: Client, worker: Sequence[str], count: int) -> float:
    queue = uuid.uuid4().hex
    with subprocess.Popen([*worker, queue]) as process:
        try:
            await run_workflows(client, queue, WARM_UP_WORKFLOWS)
            before_s = cpu_s(process.pid)
            await run_workflows(client, queue, count)
            return (cpu_s(process.pid) - before_s) * 1000 / count
        finally:
            process.kill()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workflows", type=int, default=2000)
    parser.add_argument("--work", nargs=2, metavar=("ADDRESS", "QUEUE"), help="be the Python worker")
    args = parser.parse_args()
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
