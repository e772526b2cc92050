"""Drives one worker deployment with raw gRPC calls, in place of its workers and its operator."""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio.api.enums.v1 import WorkerDeploymentVersionStatus
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from helpers.by_hand import Hand
from helpers.support import eventually

POLLS = {kind: f"poll_{kind}_task_queue" for kind in ["workflow", "activity", "nexus"]}


class Build(Hand):
    """A workflow id as the workers of one version see it."""

    def __init__(self, hand: Hand, deployment: str, build_id: str, behavior: str) -> None:
        super().__init__(hand.client, hand.id, hand.namespace, hand.queue["name"])
        self.version = {"deployment_name": deployment, "build_id": build_id}
        self.options = self.version | {"worker_versioning_mode": "WORKER_VERSIONING_MODE_VERSIONED"}
        self.behavior = f"VERSIONING_BEHAVIOR_{behavior}"

    async def call(self, method: str, **fields: Any) -> Any:
        if method in POLLS.values():
            fields["deployment_options"] = self.options
        elif method == "respond_workflow_task_completed":
            fields |= {"deployment_options": self.options, "versioning_behavior": self.behavior}
        return await super().call(method, **fields)


class Deployment:
    """Its task queue has its name."""

    def __init__(self, client: Client, name: str) -> None:
        self.name, self.hand = name, Hand(client, name)

    def workflow(self, suffix: object, queue: str = "") -> Hand:
        return Hand(self.hand.client, f"{self.name}-{suffix}", queue=queue or self.name)

    def build(self, build_id: str, hand: Hand | None = None, behavior: str = "PINNED") -> Build:
        return Build(hand or self.hand, self.name, build_id, behavior)

    def pin(self, build_id: str) -> dict[str, Any]:
        """A versioning override."""
        version = self.build(build_id).version
        return {"pinned": {"behavior": "PINNED_OVERRIDE_BEHAVIOR_PINNED", "version": version}}

    async def call(self, method: str, **fields: Any) -> Any:
        return await self.hand.call(method, deployment_name=self.name, **fields)

    async def describe(self) -> Any:
        return (await self.call("describe_worker_deployment")).worker_deployment_info

    async def version(self, build_id: str, **fields: Any) -> Any:
        fields["deployment_version"] = self.build(build_id).version
        return await self.hand.call("describe_worker_deployment_version", **fields)

    async def status(self, build_id: str) -> str:
        status = (await self.version(build_id)).worker_deployment_version_info.status
        return WorkerDeploymentVersionStatus.Name(status).rpartition("_")[2]

    async def reaches(self, build_id: str, status: str) -> None:
        await eventually(lambda: self.status(build_id), status.__eq__)

    async def queues(self, build_id: str) -> int:
        try:
            return len((await self.version(build_id)).version_task_queues)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return 0
            raise

    async def enrol(
        self, *build_ids: str, kinds: str = "workflow activity", hand: Hand | None = None
    ) -> None:
        """Has each version poll, and go away again."""
        for build_id in build_ids:
            build, wanted = self.build(build_id, hand), await self.queues(build_id) + len(kinds.split())
            polls = asyncio.gather(*(build.poll(POLLS[kind]) for kind in kinds.split()))
            await eventually(lambda: self.queues(build_id), wanted.__eq__)  # noqa: B023
            polls.cancel()
            with suppress(asyncio.CancelledError):
                await polls

    async def make_current(self, build_id: str, **fields: Any) -> Any:
        return await self._route("set_worker_deployment_current_version", build_id=build_id, **fields)

    async def ramp(self, build_id: str, percentage: float, **fields: Any) -> Any:
        fields |= {"build_id": build_id, "percentage": percentage}
        return await self._route("set_worker_deployment_ramping_version", **fields)

    async def _route(self, method: str, **fields: Any) -> Any:
        response = await self.call(method, **fields)
        # Temporal tells its queues afterwards.
        await eventually(self.describe, lambda info: info.routing_config_update_state == 2)
        return response
