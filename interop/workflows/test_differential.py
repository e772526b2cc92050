"""Random call sequences read the same on the server under test and on Temporal."""

import shutil

import pytest

from differential.runner import grouped, play
from differential.transcript import compare
from helpers import servers

SEEDS = range(6)

pytestmark = [
    pytest.mark.timeout(300),
    pytest.mark.skipif(not shutil.which("temporal"), reason="needs the Temporal CLI on PATH"),
]


@pytest.fixture(scope="module")
async def expected(tmp_path_factory):
    with servers.temporal(tmp_path_factory.mktemp("reference")) as reference:
        return await play(reference.address, SEEDS, len(SEEDS), {})


async def differences(server, expected):
    actual = await play(server.address, SEEDS, len(SEEDS), expected)
    return [found for seed in SEEDS if (found := compare(seed, expected[seed], actual[seed]))]


async def test_sequences_match_temporal(server, expected):
    found = await differences(server, expected)
    assert not found, grouped(found)


async def test_a_server_that_behaves_otherwise_is_caught(expected, tmp_path):
    settings = {"history.defaultActivityRetryPolicy": {"BackoffCoefficient": 3}}
    with servers.temporal(tmp_path, settings) as other:
        report = grouped(await differences(other, expected))
    assert "-ActivityTaskScheduled.retry_policy.backoff_coefficient=2.0" in report
    assert "+ActivityTaskScheduled.retry_policy.backoff_coefficient=3.0" in report
