-- Format 1. The tables are PostgreSQL's. MySQL commits each by itself, so the row that says all are there comes last.
CREATE TABLE IF NOT EXISTS outlast_leases (
    node bigint PRIMARY KEY, expires_at_us bigint NOT NULL, format int NOT NULL
);
CREATE TABLE IF NOT EXISTS outlast_fences (node bigint PRIMARY KEY, serial bigint NOT NULL);
CREATE TABLE IF NOT EXISTS outlast_machines (
    machine bigint PRIMARY KEY, namespace bigint NOT NULL, kind smallint NOT NULL, name varbinary(2700) NOT NULL,
    slot smallint NOT NULL, version bigint NOT NULL, wake_at_us bigint, state varbinary(3000) NOT NULL,
    INDEX alarms (wake_at_us, slot)
);
CREATE TABLE IF NOT EXISTS outlast_aliases (
    id varbinary(2700) PRIMARY KEY, alias blob NOT NULL, machine bigint NOT NULL
);
CREATE TABLE IF NOT EXISTS outlast_patches (
    machine bigint, number bigint, bytes longblob NOT NULL, PRIMARY KEY (machine, number)
);
CREATE TABLE IF NOT EXISTS outlast_history (
    machine bigint, last_event bigint, first_event bigint NOT NULL, size int NOT NULL, events longblob NOT NULL,
    PRIMARY KEY (machine, last_event)
);
CREATE TABLE IF NOT EXISTS outlast_remains (machine bigint PRIMARY KEY);
CREATE TABLE IF NOT EXISTS outlast_listings (
    machine bigint PRIMARY KEY, attributes longblob NOT NULL, summary longblob NOT NULL
);
CREATE TABLE IF NOT EXISTS outlast_terms (id varbinary(2700) PRIMARY KEY);
CREATE TABLE IF NOT EXISTS outlast_backlog (
    id varbinary(2700) PRIMARY KEY, task_rank int NOT NULL, ready_at_us bigint NOT NULL,
    owner_name blob NOT NULL, priority blob NOT NULL
);
CREATE TABLE IF NOT EXISTS outlast_seats (
    id varbinary(2700), node bigint, taken bigint NOT NULL, PRIMARY KEY (id, node)
);
CREATE TABLE IF NOT EXISTS outlast_unsent (id varbinary(2700) PRIMARY KEY, entry blob NOT NULL);
CREATE TABLE IF NOT EXISTS outlast_store (
    one int PRIMARY KEY, format int NOT NULL, last_key bigint NOT NULL,
    roster_version bigint NOT NULL, roster longblob NOT NULL
);
INSERT INTO outlast_store VALUES (1, 0, 0, 0, '') ON DUPLICATE KEY UPDATE one = 1;
