-- The bus. Notices pass through a table for a few seconds, and NOTIFY only says when to look.

-- Stores a process's notices, and returns those of the others since `heard`, each led by its length.
CREATE FUNCTION _pass_notices(me bigint, stay bigint, sent bytea, INOUT heard bigint, OUT has_peers boolean, OUT received bytea)
LANGUAGE plpgsql @SETTINGS@ AS $$
DECLARE
    now bigint := _now();
    is_new boolean := heard IS NULL;
BEGIN
    IF stay IS NOT NULL THEN
        DELETE FROM peers WHERE peer = ANY (ARRAY(SELECT peer FROM peers WHERE until < now FOR UPDATE SKIP LOCKED));
        INSERT INTO peers VALUES (me, now + stay) ON CONFLICT (peer) DO UPDATE SET until = excluded.until;
    END IF;
    has_peers := EXISTS (SELECT FROM peers WHERE peer <> me AND until > now);
    IF stay IS NOT NULL OR (has_peers AND sent IS NOT NULL) THEN
        PERFORM pg_advisory_xact_lock('meta'::regclass::integer, 2);  -- so that notices appear in the order of their times
    END IF;
    IF stay IS NOT NULL THEN
        DELETE FROM notices WHERE time < now - 5e6::bigint OR (stay = 0 AND NOT has_peers);
    END IF;
    IF is_new THEN
        heard := coalesce((SELECT max(time) FROM notices), 0);
    END IF;
    IF has_peers AND sent IS NOT NULL THEN
        INSERT INTO notices VALUES (greatest(_now(), (SELECT max(time) + 1 FROM notices)), me, sent);
    END IF;
    IF has_peers AND (is_new OR sent IS NOT NULL) THEN
        PERFORM pg_notify(current_schema(), '');
    END IF;
    SELECT coalesce(max(time), heard), string_agg(int4send(octet_length(packed)) || packed, '' ORDER BY time) FILTER (WHERE peer <> me)
    INTO heard, received FROM notices WHERE time > heard;
END $$;

CREATE PROCEDURE _exchange(me bigint, stay bigint, sent bytea, INOUT heard bigint, INOUT has_peers boolean, INOUT received bytea, INOUT has_posted boolean)
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        CALL @SCHEMA@._read_committed();
    END IF;
    SET LOCAL synchronous_commit = off;
    SELECT * INTO heard, has_peers, received FROM @SCHEMA@._pass_notices(me, stay, sent, heard);
    has_posted := @SCHEMA@._has_posted();
    COMMIT;
END $$;

CREATE FUNCTION _has_posted() RETURNS boolean LANGUAGE plpgsql STABLE @SETTINGS@ AS $$
BEGIN
    RETURN EXISTS (SELECT FROM keys WHERE key > 'outbox/' AND key < 'outbox0');
END $$;

-- TRUNCATE drops the table's file, where DELETE would leave its bytes.
CREATE FUNCTION _drop_notices() RETURNS void LANGUAGE sql SECURITY DEFINER SET lock_timeout = '2s' @SETTINGS@ AS $$
    TRUNCATE notices
$$;
