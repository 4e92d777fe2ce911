-- The ledger's functions. `_writes.py` and `_reads.py` make their arguments.
-- @SCHEMA@ is the schema, and @SETTINGS@ keeps each statement on its index, whatever size its table had when it was planned.

CREATE FUNCTION _now() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', clock_timestamp()) * 1e6)::bigint
$$;

CREATE FUNCTION _read(asked jsonb) RETURNS TABLE (request integer, number bigint, content bytea)
LANGUAGE plpgsql STABLE @SETTINGS@ AS $$
BEGIN
    IF asked ? 'keys' THEN
        RETURN QUERY SELECT (e->0)::integer, k.version, k.value
        FROM jsonb_array_elements(asked->'keys') e,
            LATERAL (SELECT version, value FROM keys WHERE key = e->>1 LIMIT 1) k;
    END IF;
    IF asked ? 'backward' THEN
        RETURN QUERY SELECT (e->0)::integer, r.position, r.value
        FROM jsonb_array_elements(asked->'backward') e, LATERAL (
            SELECT position, value FROM records WHERE log = e->>1 AND position < (e->2)::bigint
            ORDER BY position DESC LIMIT (e->3)::bigint
        ) r;
    END IF;
    IF asked ? 'forward' THEN
        RETURN QUERY SELECT (e->0)::integer, r.position, r.value
        FROM jsonb_array_elements(asked->'forward') e, LATERAL (
            SELECT position, value,
                sum(octet_length(value)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) - octet_length(value) AS bytes
            FROM records WHERE log = e->>1 AND position > (e->2)::bigint
            ORDER BY position LIMIT (e->3)::bigint
        ) r
        WHERE r.bytes < (e->4)::bigint;
    END IF;
END $$;

-- The functions from here to `_apply` run only under its lock and its settings.

-- Applies the batches whose guards hold, and returns the others. No batch guards what an earlier one writes.
CREATE FUNCTION _commit(asked jsonb, blob bytea, first bigint, now bigint) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    conflicts integer[] := '{}';
    item jsonb;
BEGIN
    IF asked ? 'key_guards' THEN
        conflicts := ARRAY(
            SELECT (e->0)::integer FROM jsonb_array_elements(asked->'key_guards') e
            WHERE (e->2)::bigint <> coalesce((SELECT version FROM keys WHERE key = e->>1), 0)
        );
    END IF;
    IF asked ? 'log_guards' THEN
        conflicts := conflicts || ARRAY(
            SELECT (e->0)::integer FROM jsonb_array_elements(asked->'log_guards') e
            WHERE (e->2)::bigint <> coalesce(
                (SELECT position FROM records WHERE log = e->>1 ORDER BY position DESC LIMIT 1), 0
            )
        );
    END IF;
    IF asked ? 'deletes' THEN
        DELETE FROM keys WHERE key = ANY (ARRAY(
            SELECT e->>1 FROM jsonb_array_elements(asked->'deletes') e WHERE (e->0)::integer <> ALL (conflicts)
        ));
    END IF;
    IF asked ? 'puts' THEN
        INSERT INTO keys SELECT e->>1, first, substr(blob, (e->2)::integer, (e->3)::integer)
        FROM jsonb_array_elements(asked->'puts') e WHERE (e->0)::integer <> ALL (conflicts)
        ON CONFLICT (key) DO UPDATE SET version = excluded.version, value = excluded.value;
    END IF;
    IF asked ? 'trims' THEN
        FOR item IN SELECT e FROM jsonb_array_elements(asked->'trims') e WHERE (e->0)::integer <> ALL (conflicts) LOOP
            DELETE FROM records WHERE log = item->>1 AND position > (item->2)::bigint AND position <= (item->3)::bigint;
        END LOOP;
    END IF;
    IF asked ? 'appends' THEN
        INSERT INTO records SELECT e->>1, first + (e->4)::bigint, substr(blob, (e->2)::integer, (e->3)::integer)
        FROM jsonb_array_elements(asked->'appends') e WHERE (e->0)::integer <> ALL (conflicts);
    END IF;
    IF asked ? 'wakes' THEN
        FOR item IN SELECT e FROM jsonb_array_elements(asked->'wakes') e WHERE (e->0)::integer <> ALL (conflicts) LOOP
            UPDATE wakes SET due = least(due, now), token = first + (item->3)::bigint, idle = false
            WHERE session = item->>1 AND handler = item->>2;
            IF NOT FOUND THEN
                INSERT INTO wakes VALUES (item->>1, item->>2, now, first + (item->3)::bigint, false);
            END IF;
        END LOOP;
    END IF;
    IF asked ? 'lanes' THEN
        FOR item IN SELECT e FROM jsonb_array_elements(asked->'lanes') e WHERE (e->0)::integer <> ALL (conflicts) LOOP
            INSERT INTO lanes VALUES (item->>1, (item->2)::bigint, item->>3) ON CONFLICT (session)
            DO UPDATE SET priority = greatest(lanes.priority, excluded.priority), scope = excluded.scope;
        END LOOP;
    END IF;
    RETURN conflicts;
END $$;

CREATE FUNCTION _release(releases jsonb, me bigint, first bigint, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item jsonb;  -- the session and the token; then any wake's handler, delay, idleness and number
BEGIN
    FOR item IN SELECT jsonb_array_elements(releases) LOOP
        DELETE FROM leases WHERE session = item->>0 AND token = (item->1)::bigint AND writer = me;
        CONTINUE WHEN NOT FOUND;
        DELETE FROM wakes WHERE session = item->>0 AND token < (item->1)::bigint;
        IF item->2 IS NULL THEN
            DELETE FROM lanes WHERE session = item->>0 AND NOT EXISTS (SELECT FROM wakes WHERE session = item->>0);
            CONTINUE;
        END IF;
        UPDATE wakes SET due = now, token = first + (item->5)::bigint, idle = false
        WHERE session = item->>0 AND handler = item->>2;
        IF NOT FOUND THEN
            INSERT INTO wakes
            VALUES (item->>0, item->>2, now + (item->3)::bigint, first + (item->5)::bigint, (item->4)::boolean);
        END IF;
    END LOOP;
END $$;

-- The lease, or null if the session is held.
CREATE FUNCTION _lease(name text, number bigint, ttl bigint, me bigint, asker integer, now bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    granted jsonb;
BEGIN
    INSERT INTO leases VALUES (name, number, now + ttl, me, asker, false) ON CONFLICT (session)
    DO UPDATE SET token = number, until = now + ttl, writer = me, request = asker, taken_over = true
    WHERE leases.until <= now
    RETURNING jsonb_build_array(request, session, token, taken_over) INTO granted;
    RETURN granted;
END $$;

-- Grants the claims, and then the takes. Their tokens follow `last`, one for each lease.
CREATE FUNCTION _grant(asked jsonb, conflicts integer[], has_lanes boolean, me bigint, last bigint, now bigint)
RETURNS jsonb[] LANGUAGE plpgsql AS $$
DECLARE
    granted jsonb[] := '{}';
    item jsonb;
    lease jsonb;
    name text;
    wanted bigint;
BEGIN
    -- The request, the session and the ttl; then, if it must still be waiting, when its wake was due.
    FOR item IN SELECT jsonb_array_elements(asked->'claims') LOOP
        CONTINUE WHEN (item->0)::integer = ANY (conflicts);
        IF item->3 IS NOT NULL THEN
            CONTINUE WHEN NOT EXISTS (SELECT FROM wakes WHERE session = item->>1 AND due + 0 = (item->3)::bigint);
        END IF;
        lease := _lease(item->>1, last + cardinality(granted) + 1, (item->2)::bigint, me, (item->0)::integer, now);
        IF lease IS NOT NULL THEN
            granted := granted || lease;
        END IF;
    END LOOP;
    IF has_lanes THEN  -- the worker picks for itself
        RETURN granted;
    END IF;
    -- The request, the handlers, the ttl and the limit.
    FOR item IN SELECT jsonb_array_elements(asked->'takes') LOOP
        wanted := (item->3)::bigint;
        FOR name IN SELECT session FROM wakes WHERE due <= now AND item->1 ? handler
            AND coalesce((SELECT until FROM leases WHERE leases.session = wakes.session), 0) <= now
            ORDER BY due, token
        LOOP
            EXIT WHEN wanted <= 0;
            lease := _lease(name, last + cardinality(granted) + 1, (item->2)::bigint, me, (item->0)::integer, now);
            IF lease IS NOT NULL THEN
                granted := granted || lease;
                wanted := wanted - 1;
            END IF;
        END LOOP;
    END LOOP;
    RETURN granted;
END $$;

-- The free sessions whose wakes have come due since a time, and those of some sessions whenever they did.
CREATE FUNCTION _due(since bigint, also jsonb, now bigint) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_agg(jsonb_build_array(
            w.session, w.handler, w.due, w.token, coalesce(l.priority, 0), coalesce(l.scope, '')
        )), '[]')
        FROM (
            SELECT * FROM wakes WHERE due BETWEEN since AND now
            UNION ALL
            SELECT * FROM wakes WHERE session = ANY (ARRAY(SELECT jsonb_array_elements_text(also))) AND due + 0 < since
        ) w
        LEFT JOIN LATERAL (SELECT priority, scope FROM lanes WHERE lanes.session = w.session LIMIT 1) l ON true
        WHERE coalesce((SELECT until FROM leases WHERE leases.session = w.session), 0) <= now
    );
END $$;

-- One group of a process's writes. The lock lasts until the commit is visible, so positions appear in order.
CREATE FUNCTION _apply(me bigint, number bigint, asked jsonb, blob bytea) RETURNS jsonb
LANGUAGE plpgsql @SETTINGS@ AS $$
DECLARE
    now bigint;
    before writers;
    start bigint;
    last bigint;
    failed integer[];
    has_lanes boolean := false;
    granted jsonb[] := '{}';
    lost bigint[] := '{}';
    due jsonb := '[]';
    item jsonb;
BEGIN
    PERFORM pg_advisory_xact_lock('meta'::regclass::integer, 1);
    now := _now();
    IF asked ? 'takes' THEN
        has_lanes := EXISTS (SELECT FROM lanes);
    END IF;
    SELECT * INTO before FROM writers WHERE writer = me ORDER BY serial DESC LIMIT 1;
    IF before.serial > number THEN
        RAISE 'this group was given up, and a later one has been applied';
    ELSIF before.serial = number THEN
        -- Its answer was lost. This write makes the new answer wait for the disk and the standbys, as that one did.
        UPDATE writers SET time = now WHERE writer = me AND serial = number;
        start := before.first;
        failed := before.conflicts;
        granted := ARRAY(
            SELECT jsonb_build_array(request, session, token, taken_over) FROM leases
            WHERE writer = me AND token >= start ORDER BY token
        );
    ELSE
        SELECT last_value + 1 INTO start FROM counter;
        last := start + (asked->'numbers')::bigint - 1;
        failed := _commit(asked, blob, start, now);
        IF asked ? 'releases' THEN
            PERFORM _release(asked->'releases', me, start, now);
        END IF;
        IF asked ?| '{claims,takes}' THEN
            granted := _grant(asked, failed, has_lanes, me, last, now);
            last := last + cardinality(granted);
        END IF;
        IF last >= start THEN  -- so an idle worker's look writes nothing
            PERFORM setval('counter', last);
            INSERT INTO writers VALUES (me, number, start, failed, now);
            IF before.serial IS NULL THEN
                DELETE FROM writers WHERE time < now - 86400e6;
            ELSE
                DELETE FROM writers WHERE writer = me AND serial = before.serial;
            END IF;
        END IF;
    END IF;
    IF asked ? 'renewals' THEN
        FOR item IN SELECT jsonb_array_elements(asked->'renewals') LOOP
            UPDATE leases SET until = now + (item->2)::bigint
            WHERE session = item->>0 AND token = (item->1)::bigint AND writer = me;
            IF NOT FOUND THEN
                lost := lost || (item->1)::bigint;
            END IF;
        END LOOP;
    END IF;
    IF has_lanes THEN
        due := _due((asked->'since')::bigint, asked->'released', now);
    END IF;
    RETURN jsonb_build_array(start, failed, granted, lost, has_lanes, due, now);
END $$;

-- Ends the transaction that a CALL began, if it is of a kind that would not see what was committed before a lock.
CREATE PROCEDURE _read_committed() LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
END $$;

-- It commits before it answers, so a process that has frozen cannot keep the lock.
CREATE PROCEDURE _write(me bigint, number bigint, asked jsonb, blob bytea, INOUT answer text) LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        CALL @SCHEMA@._read_committed();
    END IF;
    IF NOT (asked->'durable')::boolean THEN
        SET LOCAL synchronous_commit = off;
    ELSIF current_setting('synchronous_commit') = 'off' THEN  -- an effect must not begin before its journal is safe
        SET LOCAL synchronous_commit = on;
    END IF;
    answer := @SCHEMA@._apply(me, number, asked, blob);
    COMMIT;
END $$;
