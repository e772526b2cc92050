-- Format 1. Stored names cannot change, so some differ from the words of the code. PostgreSQL and MySQL have
-- the same tables, with the prefix `outlast_`.
--
--   In SQL                                   In the code
--   machines                                 entities
--   key, machine, last_key                   row id
--   alarms                                   due timers
--   remains                                  garbage
--   rank, task_rank                          priority level
--   seats, takes_seat                        concurrency permits
--   listings                                 visibility records
--   terms                                    index entries
--   unsent                                   replication queues
--   slot, roster (PostgreSQL and MySQL)      shard, shard map

CREATE TABLE machines (
    key        INTEGER PRIMARY KEY,
    namespace  INTEGER NOT NULL,
    kind       INTEGER NOT NULL,
    name       TEXT NOT NULL,
    version    INTEGER NOT NULL,
    wake_at_us INTEGER,
    -- Empty if it is large: SQLite copies a whole row to change any of it.
    state      BLOB NOT NULL
) STRICT;

CREATE INDEX alarms ON machines (wake_at_us) WHERE wake_at_us IS NOT NULL;

-- The empty alias names the current entity, so the primary key allows a workflow id only one.
CREATE TABLE aliases (
    namespace INTEGER NOT NULL,
    kind      INTEGER NOT NULL,
    name      TEXT NOT NULL,
    alias     TEXT NOT NULL,
    key       INTEGER NOT NULL,
    PRIMARY KEY (namespace, kind, name, alias)
) STRICT, WITHOUT ROWID;

-- In the next two tables, the low 24 bits of `id` are a number within an entity, and the rest is its row id.

-- Number 0 is a large whole state. Patches follow from 1.
CREATE TABLE patches (
    id    INTEGER PRIMARY KEY,
    bytes BLOB NOT NULL
) STRICT;

-- The number is the id of the batch's last event. Rows lie in the order of their commits, so that a
-- commit writes a few pages, and not one for each of its runs.
CREATE TABLE history (
    id             INTEGER NOT NULL UNIQUE,
    first_event_id INTEGER NOT NULL,
    events         BLOB NOT NULL
) STRICT;

-- Entities that have gone, and whose history is being deleted a little at a time.
CREATE TABLE remains (
    key INTEGER PRIMARY KEY
) STRICT;

-- Each fairness queue's rows lie together, so a long one is passed over in one seek.
CREATE TABLE backlog (
    namespace    INTEGER NOT NULL,
    kind         INTEGER NOT NULL,
    queue        TEXT NOT NULL,
    rank         INTEGER NOT NULL,
    fairness_key TEXT NOT NULL,
    takes_seat   INTEGER NOT NULL,
    ready_at_us  INTEGER NOT NULL,
    owner        INTEGER NOT NULL,
    task         INTEGER NOT NULL,
    owner_name   TEXT NOT NULL,
    priority     BLOB NOT NULL,
    PRIMARY KEY (namespace, kind, queue, rank, fairness_key, takes_seat, ready_at_us, owner, task)
) STRICT, WITHOUT ROWID;

-- The scope is a fairness key, or empty for the whole queue. A row goes when its count is zero.
CREATE TABLE seats (
    namespace INTEGER NOT NULL,
    kind      INTEGER NOT NULL,
    queue     TEXT NOT NULL,
    scope     TEXT NOT NULL,
    taken     INTEGER NOT NULL,
    PRIMARY KEY (namespace, kind, queue, scope)
) STRICT, WITHOUT ROWID;

-- What lists know of an entity. The summary comes last, so that a filter need not read it.
CREATE TABLE listings (
    key        INTEGER PRIMARY KEY,
    attributes BLOB NOT NULL,
    summary    BLOB NOT NULL
) STRICT;

-- The one index of all attributes. `plan.rs` says what goes in.
CREATE TABLE terms (
    namespace  INTEGER NOT NULL,
    kind       INTEGER NOT NULL,
    name       BLOB NOT NULL,
    value      BLOB NOT NULL,
    closed_us  INTEGER NOT NULL,
    started_us INTEGER NOT NULL,
    key        INTEGER NOT NULL,
    PRIMARY KEY (namespace, kind, name, value, closed_us, started_us, key)
) STRICT, WITHOUT ROWID;

-- The replication queues of the namespaces that have a standby.
CREATE TABLE unsent (
    namespace INTEGER NOT NULL,
    at_us     INTEGER NOT NULL,
    key       INTEGER NOT NULL,
    version   INTEGER NOT NULL,
    entry     BLOB NOT NULL,
    PRIMARY KEY (namespace, at_us, key, version)
) STRICT, WITHOUT ROWID;
