-- Format 1. The tables are SQLite's, but that a key of several columns is packed into one `id`, as `ids.rs` says.
-- `sqlite/schema.sql` gives the code's word for each name that differs from it.
SET LOCAL lock_timeout = 0;
PERFORM pg_advisory_xact_lock(hashtext('outlast_store'));
IF EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = (current_schema(), 'outlast_store')) THEN
    RETURN;
END IF;

CREATE TABLE outlast_store (
    one int PRIMARY KEY, format int NOT NULL, last_key bigint NOT NULL,
    roster_version bigint NOT NULL, roster bytea NOT NULL
);
INSERT INTO outlast_store VALUES (1, 0, 0, 0, '');

-- The format is the newest that the node's binary understands.
CREATE TABLE outlast_leases (node bigint PRIMARY KEY, expires_at_us bigint NOT NULL, format int NOT NULL);
CREATE TABLE outlast_fences (node bigint PRIMARY KEY, serial bigint NOT NULL);

-- Room in the page lets a step's update touch no index.
CREATE TABLE outlast_machines (
    machine bigint PRIMARY KEY, namespace bigint NOT NULL, version bigint NOT NULL, wake_at_us bigint,
    kind smallint NOT NULL, slot smallint NOT NULL, name bytea NOT NULL, state bytea NOT NULL
) WITH (fillfactor = 60, toast_tuple_target = 4400, autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX outlast_alarms ON outlast_machines (wake_at_us) WHERE wake_at_us IS NOT NULL;

CREATE TABLE outlast_aliases (machine bigint NOT NULL, id bytea PRIMARY KEY, alias bytea NOT NULL);
CREATE TABLE outlast_patches (machine bigint, number bigint, bytes bytea NOT NULL, PRIMARY KEY (machine, number));
CREATE TABLE outlast_history (
    machine bigint, last_event bigint, first_event bigint NOT NULL, size int NOT NULL, events bytea NOT NULL,
    PRIMARY KEY (machine, last_event)
) WITH (toast_tuple_target = 8160);
CREATE TABLE outlast_remains (machine bigint PRIMARY KEY);
CREATE TABLE outlast_listings (machine bigint PRIMARY KEY, attributes bytea NOT NULL, summary bytea NOT NULL);
CREATE TABLE outlast_terms (id bytea PRIMARY KEY) WITH (autovacuum_vacuum_scale_factor = 0.02);

-- Readers start at the head, where the dead rows are. Cutting the file short would lock commits out.
CREATE TABLE outlast_backlog (
    ready_at_us bigint NOT NULL, task_rank int NOT NULL, id bytea PRIMARY KEY,
    owner_name bytea NOT NULL, priority bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.01, vacuum_truncate = off);

-- Each node counts in rows of its own, so commits never wait for one another. Only their sum means anything.
CREATE TABLE outlast_seats (node bigint, taken bigint NOT NULL, id bytea, PRIMARY KEY (id, node))
WITH (vacuum_truncate = off);

CREATE TABLE outlast_unsent (id bytea PRIMARY KEY, entry bytea NOT NULL)
    WITH (autovacuum_vacuum_scale_factor = 0.01, vacuum_truncate = off);
-- Compression would cost more than all else that a large step does.
ALTER TABLE outlast_history ALTER events SET STORAGE EXTERNAL;
ALTER TABLE outlast_patches ALTER bytes SET STORAGE EXTERNAL;
