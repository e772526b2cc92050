"""A restore that the server can see for itself brings back no revoked key, with no command to mark it."""

import shutil
import subprocess

import pytest

from helpers import servers
from helpers.commands import run
from helpers.databases import find
from helpers.security import refusal, replace_first_key, serve, start
from helpers.support import PATIENCE_S

pytestmark = pytest.mark.outlast_only("it keeps no keys")


async def assert_suspended_once(site, leaked, kept):
    assert ["suspended" in await refusal(site, key) for key in (leaked, kept, site.admin)] == [True] * 3
    replace_first_key(site)
    site.outlast("access resume kept")
    site.server.kill()
    start(site)
    assert [await refusal(site, key) for key in (kept, site.admin)] == ["", ""]


async def test_a_file_is_put_back_with_cp(tmp_path):
    def stop():
        it.server.process.terminate()
        assert it.server.process.wait(PATIENCE_S) == 0

    run(servers.OUTLAST, "secure", tmp_path / "secrets")
    with serve(tmp_path, tmp_path / "secrets") as it:
        leaked, kept = (it.outlast(f"access add {name} default:read") for name in ("leaked", "kept"))
        stop()
        shutil.copy(it.server.store, tmp_path / "backup.db")
        start(it)
        it.outlast("access revoke leaked")
        stop()
        shutil.copy(tmp_path / "backup.db", it.server.store)
        start(it)
        await assert_suspended_once(it, leaked, kept)


async def test_a_dump_is_restored_on_the_same_postgres(tmp_path, postgres):
    url, restored = postgres.fresh(), postgres.fresh()
    run(servers.OUTLAST, "secure", tmp_path / "secrets")
    with serve(tmp_path, tmp_path / "secrets", url, lease_seconds=1) as it:
        leaked, kept = (it.outlast(f"access add {name} default:read") for name in ("leaked", "kept"))
        dump = subprocess.check_output([find("pg_dump"), url])
        it.outlast("access revoke leaked")
    subprocess.run([find("psql"), "-Xq", restored], input=dump, check=True, capture_output=True)
    with serve(tmp_path / "later", tmp_path / "secrets", restored, lease_seconds=1) as it:
        await assert_suspended_once(it, leaked, kept)
