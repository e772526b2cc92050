"""A server that may archive, and a namespace that does."""

import os

from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand

PLAIN_ENV = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
PLAIN_ENV |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | servers.NO_METADATA_ENV


def archiving_server(folder, root, **env):
    server = servers.outlast(folder, {"archive_roots": root, "limits.retention_seconds_min": 1})
    server.env = PLAIN_ENV | env
    return server


async def archived_hand(server, workflow_id="order", namespace="brief"):
    """A hand in a new namespace that archives, and keeps runs for a second."""
    states = "--history-archival-state enabled --visibility-archival-state enabled"
    await server.cli(f"operator namespace create --retention 1s {states}", namespace=namespace)
    return Hand(await Client.connect(server.address), workflow_id, namespace, queue="orders")
