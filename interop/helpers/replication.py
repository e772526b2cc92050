"""Two clusters, east and west, that replicate the namespace `default`."""

import json

from temporalio.client import Client

from helpers import servers
from helpers.support import eventually


class Pair:
    def __init__(self, east, west):
        self.east, self.west = east, west

    async def introduce(self):
        for one, other in ((self.east, self.west), (self.west, self.east)):
            await one.cli(f"operator cluster upsert --enable-connection --frontend-address {other.address}")

    async def join(self):
        await self.introduce()
        await self.east.cli("operator namespace update --promote-global")
        await self.east.cli("operator namespace update --cluster east --cluster west")
        await self.caught_up()
        return [await Client.connect(it.address) for it in (self.east, self.west)]

    async def caught_up(self):
        async def banner():
            return (await self.east.fetch("/ui/default/overview"))[1]

        await eventually(banner, lambda page: "Replication lag" in page and "held up:" not in page)

    async def active(self, server):
        described = json.loads(await server.cli("operator namespace describe -o json"))
        return described["replicationConfig"]["activeClusterName"]

    async def force(self, namespace="default"):
        """Makes the standby, west, take over."""
        flags = f"--force --active-cluster west --namespace {namespace} --address {self.west.address}"
        await servers.run_outlast("failover", *flags.split())

    async def link(self, is_up):
        """Cuts replication and forwarding both ways, and leaves clients alone."""
        for one, other in ((self.east, self.west), (self.west, self.east)):
            flags = f"--enable-connection={is_up} --frontend-address {other.address}"
            await one.cli(f"operator cluster upsert {flags}")


async def count(client, query, expected):
    await eventually(lambda: client.count_workflows(query), lambda found: found.count == expected)
