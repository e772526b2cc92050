"""A streaming standby of a real PostgreSQL, to cut off, stop and promote.

with Postgres() as primary:
    url = primary.fresh()
    with Standby(primary, synchronous=False) as standby:
        standby.catch_up()
        standby.cut_off()
        standby.take_over()  # `url` now leads to the standby.
"""

import time

from helpers.databases import Postgres, find


def wait_until(database: Postgres, condition: str) -> None:
    deadline = time.monotonic() + 100
    while database.sql(f"SELECT {condition}") != "t":
        if time.monotonic() > deadline:
            raise TimeoutError(f"PostgreSQL never came to {condition}")
        time.sleep(0.05)


def configure(database: Postgres, setting: str, value: str) -> None:
    """Changes a setting of a running server, and returns once new sessions have it."""
    database.sql(f"ALTER SYSTEM SET {setting} = $${value}$$")
    database.sql("SELECT pg_reload_conf()")
    wait_until(database, f"current_setting('{setting}') = $${value}$$")


class Standby(Postgres):
    """Follows a running `primary` within its `with` block. `kill` stops it, and `start` resumes it.

    If it is `synchronous`, the primary's commits wait for it, also while it is cut off or stopped.
    """

    def __init__(self, primary: Postgres, *options: str, synchronous: bool = False) -> None:
        super().__init__(*options)
        self.primary, self.synchronous, self.numbers = primary, synchronous, primary.numbers
        self.source = primary.url("postgres")

    def prepare(self) -> list[str]:
        self.certify()
        backup = "--pgdata data --write-recovery-conf --checkpoint fast --no-sync --no-manifest"
        self.run(find("pg_basebackup"), *backup.split(), "--dbname", self.source)
        return self.command_line()

    def __enter__(self) -> "Standby":
        super().__enter__()
        try:
            if self.synchronous:
                configure(self.primary, "synchronous_standby_names", "*")
                wait_until(self.primary, "bool_or(sync_state = 'sync') FROM pg_stat_replication")
            self.catch_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def catch_up(self) -> None:
        """Returns once it has applied all that the primary had committed."""
        position = self.primary.sql("SELECT pg_current_wal_flush_lsn()")
        wait_until(self, f"pg_last_wal_replay_lsn() >= '{position}'")

    def cut_off(self) -> None:
        """It stays up, and receives nothing more."""
        configure(self, "primary_conninfo", "")
        wait_until(self, "NOT EXISTS (SELECT FROM pg_stat_wal_receiver)")

    def reconnect(self) -> None:
        configure(self, "primary_conninfo", self.source)
        self.catch_up()

    def promote(self) -> None:
        """It becomes a primary on its own port. The old primary is left as it is."""
        assert self.sql("SELECT pg_promote(wait_seconds => 100)") == "t"

    def take_over(self) -> None:
        """Crashes the primary, and is promoted on the primary's port, so that clients keep their URL."""
        self.primary.kill()
        self.promote()
        self.kill()
        self.port = self.primary.port
        self.arguments = self.command_line()
        self.start()
