"""An order that survives interruption: charge the card, wait, then confirm.

With a server running (`outlast serve`):

    pip install temporalio
    python examples/python/order.py

While it waits, stop this program or the server, with Ctrl-C or `kill -9`. Start them again: the order
resumes its wait, and the card is not charged again. Pass `--order` to place another.
"""

import argparse
import asyncio
import os
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError
from temporalio.worker import Worker

TASK_QUEUE = "orders"
# An attempt that has not reported back in this time is presumed dead, and is tried again.
STEP_TIMEOUT = timedelta(seconds=5)


@activity.defn
async def charge(order_id: str) -> None:
    # A crash between charging and reporting it repeats this step. Give a real payment provider the
    # order id as its idempotency key.
    print(f"Charged the card for {order_id}.", flush=True)


@activity.defn
async def confirm(order_id: str) -> None:
    print(f"Sent the confirmation for {order_id}.", flush=True)


@workflow.defn
class Order:
    @workflow.run
    async def run(self, sleep_s: float) -> str:
        order_id = workflow.info().workflow_id
        await workflow.execute_activity(charge, order_id, start_to_close_timeout=STEP_TIMEOUT)
        await workflow.sleep(sleep_s)
        await workflow.execute_activity(confirm, order_id, start_to_close_timeout=STEP_TIMEOUT)
        return f"{order_id} is complete."


async def place_or_resume(client: Client, order_id: str, sleep_s: float) -> None:
    try:
        once = WorkflowIDReusePolicy.REJECT_DUPLICATE
        await client.start_workflow(
            Order.run, sleep_s, id=order_id, task_queue=TASK_QUEUE, id_reuse_policy=once
        )
        print(f"Placed {order_id}. It waits {sleep_s:g} s after the charge: interrupt it then.", flush=True)
    except WorkflowAlreadyStartedError:
        print(f"Found {order_id}, placed earlier.", flush=True)

    # With no cache, the server never holds a task for a worker that has been killed.
    worker = Worker(
        client, task_queue=TASK_QUEUE, workflows=[Order], activities=[charge, confirm], max_cached_workflows=0
    )
    async with worker:
        print(await client.get_workflow_handle_for(Order.run, order_id).result(), flush=True)


async def main() -> str | None:
    """Returns what went wrong, if anything."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    address = os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233")
    parser.add_argument("--address", default=address, help="the server (default: %(default)s)")
    parser.add_argument(
        "--order", default="order-1", help="the order to place or resume (default: %(default)s)"
    )
    parser.add_argument("--sleep", type=float, default=20, help="seconds to wait (default: %(default)s)")
    options = parser.parse_args()
    if not 0 <= options.sleep <= 1e9:
        parser.error("--sleep must be between 0 and 1e9 seconds")

    try:
        client = await Client.connect(options.address)
    except RuntimeError as error:
        return f"Cannot reach {options.address}. Is `outlast serve` running?\n{error}"
    try:
        await place_or_resume(client, options.order, options.sleep)
    except RPCError as error:
        return f"A call to {options.address} failed: {error}\nRun this again to resume."
    return None


if __name__ == "__main__":
    try:
        problem = asyncio.run(main())
    except KeyboardInterrupt:
        problem = "\nInterrupted. Run this again to resume."
    if problem:
        print(problem, file=sys.stderr, flush=True)
    # A normal exit can abort while the SDK's threads are busy (temporalio/sdk-python#300).
    os._exit(1 if problem else 0)
