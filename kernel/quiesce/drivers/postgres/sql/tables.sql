-- Version 1 of the schema. Names sort by their bytes, as Python's do, and times are microseconds of the server's clock.

CREATE TABLE meta (version integer NOT NULL, id text NOT NULL);
INSERT INTO meta VALUES (0, gen_random_uuid());

-- The source of versions, positions and tokens. Only the holder of the write lock moves it.
CREATE SEQUENCE counter;

CREATE TABLE keys (key text COLLATE "C" PRIMARY KEY, version bigint NOT NULL, value bytea NOT NULL);

CREATE TABLE records (log text COLLATE "C", position bigint, value bytea NOT NULL, PRIMARY KEY (log, position));

-- One row for each session and handler. The two names together may be too long for an index.
CREATE TABLE wakes (
    session text COLLATE "C" NOT NULL,
    handler text COLLATE "C" NOT NULL,
    due bigint NOT NULL,
    token bigint NOT NULL,
    idle boolean NOT NULL
);
CREATE INDEX wakes_by_session ON wakes (session);
CREATE INDEX wakes_by_due ON wakes (due);
ALTER TABLE wakes REPLICA IDENTITY FULL;  -- or a publication of all tables would forbid its updates

CREATE TABLE lanes (session text COLLATE "C" PRIMARY KEY, priority bigint NOT NULL, scope text NOT NULL);

CREATE TABLE leases (
    session text COLLATE "C" PRIMARY KEY,
    token bigint NOT NULL,
    until bigint NOT NULL,
    writer bigint NOT NULL,
    request integer NOT NULL,  -- of the group that asked for it
    taken_over boolean NOT NULL
);

-- The last group of each process, so that one which is sent again is not applied again.
CREATE TABLE writers (
    writer bigint,
    serial bigint,
    first bigint NOT NULL,
    conflicts integer[] NOT NULL,
    time bigint NOT NULL,
    PRIMARY KEY (writer, serial)
);

-- The bus. What these hold reaches neither the write-ahead log nor a standby.
CREATE UNLOGGED TABLE peers (peer bigint PRIMARY KEY, until bigint NOT NULL);
CREATE UNLOGGED TABLE notices (time bigint PRIMARY KEY, peer bigint NOT NULL, packed bytea NOT NULL);

DO $$
DECLARE
    name text;
BEGIN
    ALTER TABLE meta REPLICA IDENTITY FULL;
    -- Rows come and go all the time, so these are vacuumed by how many have gone, whatever their size.
    FOREACH name IN ARRAY ARRAY['keys', 'records', 'wakes', 'lanes', 'leases', 'writers', 'notices'] LOOP
        EXECUTE format('ALTER TABLE %I SET (autovacuum_vacuum_scale_factor = 0.02)', name);
    END LOOP;
    IF EXISTS (SELECT FROM pg_settings s WHERE s.name = 'default_toast_compression' AND 'lz4' = ANY (s.enumvals)) THEN
        ALTER TABLE keys ALTER value SET COMPRESSION lz4;
        ALTER TABLE records ALTER value SET COMPRESSION lz4;
        ALTER TABLE notices ALTER packed SET COMPRESSION lz4;
    END IF;
END $$;
