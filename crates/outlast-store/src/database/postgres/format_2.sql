-- From format 1 to format 2, in one transaction. A node may repeat it until the format has been raised.
SET LOCAL lock_timeout = 0;
PERFORM pg_advisory_xact_lock(hashtext('outlast_store'));
IF (SELECT format FROM outlast_store) NOT IN (0, 1) THEN
    RETURN;
END IF;

-- The last serial of each lease that was revoked lately.
CREATE TABLE IF NOT EXISTS outlast_revoked (node bigint PRIMARY KEY, serial bigint NOT NULL, at_us bigint NOT NULL);

