"""What a release stored opens whole, and its work runs to its end. `upgrade/` says how fixtures are made."""

import asyncio
import subprocess

import pytest

from helpers.by_hand import Hand
from helpers.servers import ROOT
from upgrade.cases import CASES, LATER, Keys
from upgrade.expected import Expected
from upgrade.sites import Sites
from upgrade.survey import compare, survey

pytestmark = pytest.mark.outlast_only("these are Outlast's stores")

FIXTURES = sorted((ROOT / "interop/fixtures").glob("format-*/*"))


async def together(steps):
    async with asyncio.TaskGroup() as tasks:
        for step in steps:
            tasks.create_task(step)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
async def test_a_store_of_a_release_opens_whole_and_its_work_ends(fixture, request, tmp_path):
    database = None if fixture.name == "sqlite" else request.getfixturevalue(fixture.name)
    expected = Expected.load(fixture)
    with Sites(database, tmp_path) as sites:
        cases = {it: it(sites, expected.held[it.__name__]) for it in CASES if it.__name__ in expected.held}
        keys = cases.pop(Keys)
        for site in sites.both:
            site.data.load(fixture / site.name)

        sites.set_clock(expected.stopped_at)
        await sites.open()
        for site in sites.both:
            compare(expected.surveys[site.name], await survey(site.client))
        await together(case.resume() for case in cases.values())
        sites.stop()

        sites.set_clock(expected.stopped_at + LATER.total_seconds())
        await sites.open()
        await together(case.finish() for case in cases.values())
        still_open = await Hand(sites.east.client, "").call(
            "list_workflow_executions", query="CloseTime IS NULL"
        )
        assert [it.execution.workflow_id for it in still_open.executions] == []
        sites.stop()

        await keys.finish()
        for site in sites.both:
            subprocess.run(site.check, check=True)
