"""Two servers on a clock that the test sets, and their stores as files."""

import asyncio
import hashlib
import lzma
import math
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Self
from urllib.request import ProxyHandler, build_opener

from temporalio.api.operatorservice.v1 import AddOrUpdateRemoteClusterRequest
from temporalio.client import Client

from helpers import servers
from helpers.databases import PASSWORD, USER, Database, MySql, Postgres, find

ADMIN_KEY = "outlast_only-for-these-tests"


class Store:
    """An empty store: a database on `database`, or else a file in `folder`."""

    def __init__(self, database: Database | None, folder: Path) -> None:
        self.database = database
        self.url = database.fresh() if database else str(folder / "outlast.db")

    def save(self, stem: Path) -> None:
        """Uses the database's own tools, since `outlast copy` marks what it copies as restored."""
        if isinstance(self.database, Postgres):
            dump = self.database.run(find("pg_dump"), "--no-owner", self.url)
            # Older versions of psql do not know these commands.
            lines = (it for it in dump.splitlines() if not it.startswith(("\\restrict", "\\unrestrict")))
            files = {".sql": "\n".join(lines).encode()}
        elif isinstance(self.database, MySql):
            options = ["--hex-blob", "--set-gtid-purged=OFF", "--skip-comments"]
            files = {".sql": self.database.run(find("mysqldump"), *self._mysql_login(), *options).encode()}
        else:
            paths = {".db": Path(self.url), ".db-wal": Path(f"{self.url}-wal")}
            files = {suffix: path.read_bytes() for suffix, path in paths.items() if path.exists()}
        for suffix, content in files.items():
            Path(f"{stem}{suffix}.xz").write_bytes(lzma.compress(content))

    def load(self, stem: Path) -> None:
        for packed in stem.parent.glob(f"{stem.name}.*.xz"):
            content = lzma.decompress(packed.read_bytes())
            if isinstance(self.database, Postgres):
                self.database.run(find("psql"), "-Xq1", "-vON_ERROR_STOP=1", self.url, input=content.decode())
            elif isinstance(self.database, MySql):
                self.database.run(self.database.client, *self._mysql_login(), input=content.decode())
            else:
                Path(self.url).with_suffix(Path(packed.stem).suffix).write_bytes(content)

    def sql(self, statement: str) -> str:
        """Gives a line for each row, which must have one column."""
        if self.database:
            return self.database.sql(statement, self.url.rpartition("/")[2])
        # A reader that may write would fold the log into the file as it closes.
        mode = "ro" if statement.startswith("SELECT") else "rw"
        with closing(sqlite3.connect(f"file:{self.url}?mode={mode}", timeout=0, uri=True)) as file, file:
            return "\n".join(str(value) for (value,) in file.execute(statement))

    def _mysql_login(self) -> list[str]:
        name = self.url.rpartition("/")[2]
        return f"--no-defaults -h 127.0.0.1 -P {self.database.port} -u {USER} -p{PASSWORD} {name}".split()


class Site(servers.Server):
    client: Client

    def __init__(self, name: str, database: Database | None, parent: Path) -> None:
        folder = parent / name
        folder.mkdir()
        self.name, self.data = name, Store(database, folder)
        plain = servers.outlast(folder, {"cluster_name": name}, self.data.url)
        super().__init__(plain.argv, plain.address, plain.store, plain.check)

    def _answers(self) -> bool:
        """Needs no key, and no other site."""
        with suppress(OSError):
            build_opener(ProxyHandler({})).open(f"http://{self.http_address}/ready", timeout=5).close()
            return True
        return False

    async def connect(self, key: str | None = None) -> Client:
        return await Client.connect(self.address, api_key=key, tls=False)

    async def open(self, is_secured: bool = False) -> None:
        usual = self.argv
        if is_secured:
            digest = hashlib.sha256(ADMIN_KEY.encode()).hexdigest()
            self.argv = [*usual, "--set", f"auth.admin_sha256={digest}"]
        await asyncio.to_thread(self.start)
        self.argv, self.client = usual, await self.connect(ADMIN_KEY if is_secured else None)

    def stop(self) -> None:
        self.process.terminate()
        assert self.process.wait() == 0, self.log.read_text()

    async def outlast(self, line: str) -> str:
        """Runs a command of `outlast`, by this site's clock."""
        argv = [servers.OUTLAST, *line.split()]
        done = await asyncio.to_thread(subprocess.run, argv, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    async def access(self, line: str) -> str:
        return await self.outlast(f"access {line} --address {self.address} --api-key {ADMIN_KEY} --tls=false")


class Sites:
    """Most cases are on `east`. `west` is its standby, and the source of its imports."""

    def __init__(self, database: Database | None, folder: Path) -> None:
        self.folder = folder
        self.east, self.west = self.both = [Site(name, database, folder) for name in ("east", "west")]

    async def open(self) -> None:
        await asyncio.gather(*(site.open() for site in self.both))

    def stop(self) -> None:
        for site in self.both:
            site.stop()

    def set_clock(self, unix_time: float) -> None:
        """Applies to processes that start afterwards."""
        library, source = self.folder / "shifted_clock.so", Path(__file__).with_name("shifted_clock.c")
        if not library.exists():
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        shift = {"LD_PRELOAD": str(library), "CLOCK_SHIFT_S": str(math.ceil(unix_time - time.time()))}
        for site in self.both:
            site.env = site.env | shift

    async def link(self, is_up: bool) -> None:
        for one, other in (self.both, reversed(self.both)):
            request = AddOrUpdateRemoteClusterRequest(
                frontend_address=other.address, enable_remote_cluster_connection=is_up
            )
            await one.client.operator_service.add_or_update_remote_cluster(request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for site in self.both:
            if hasattr(site, "process"):
                site.kill()
