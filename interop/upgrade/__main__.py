"""Usage: OUTLAST=path/to/the/release python -m upgrade FOLDER [sqlite] [postgres] [mysql]"""

import asyncio
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from helpers.databases import Database, MySql, Postgres

from .cases import CASES, Keys, RunningTask, Standby
from .expected import Expected
from .sites import Sites
from .survey import survey

DATABASES = {"sqlite": nullcontext, "postgres": Postgres, "mysql": MySql}


async def make(database: Database | None, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, Sites(database, Path(scratch)) as sites:
        cases = {case: case(sites, {}) for case in CASES}
        # Keys needs a server to itself. Standby leaves the link cut, and RunningTask has two minutes.
        last = [cases[Standby], cases[RunningTask]]
        await cases[Keys].prepare()
        await sites.open()
        await asyncio.gather(*(it.prepare() for it in cases.values() if it not in [cases[Keys], *last]))
        for case in last:
            await case.prepare()
        surveys = {site.name: await survey(site.client) for site in sites.both}

        sites.west.stop()
        if database:
            sites.east.stop()
        else:
            # The newest commits are then in the log alone.
            sites.east.kill()
        held = {case.__name__: it.held for case, it in cases.items()}
        encoded = {
            site: {name: message.SerializeToString() for name, message in found.items()}
            for site, found in surveys.items()
        }
        folder.mkdir(parents=True)
        Expected(time.time(), held, encoded).save(folder)
        for site in sites.both:
            site.data.save(folder / site.name)


def main(folder: str, *kinds: str) -> None:
    for kind in kinds or DATABASES:
        with DATABASES[kind]() as database:
            asyncio.run(make(database, Path(folder) / kind))


if not sys.argv[1:] or not set(sys.argv[2:]) <= set(DATABASES):
    sys.exit(__doc__)
main(*sys.argv[1:])
