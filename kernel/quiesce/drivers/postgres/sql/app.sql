-- What runs in an app's own transactions. It only inserts keys that are new, so it takes no lock that the ledger needs.
-- A role needs nothing but USAGE on the schema to call these.

CREATE SEQUENCE outbox_order;

CREATE FUNCTION _check_ledger(ledger text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF ledger <> (SELECT id FROM meta) THEN
        RAISE 'this connection is to another database than the url of quiesce names' USING ERRCODE = 'invalid_catalog_name';
    END IF;
END $$;

-- `_storage/_outbox.py` says what is posted. A worker moves it to its log, once the transaction has committed.
CREATE FUNCTION _post(ledger text, posted text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER @SETTINGS@ AS $$
BEGIN
    PERFORM _check_ledger(ledger);
    INSERT INTO keys VALUES (
        format('outbox/%s-%s', lpad(nextval('outbox_order')::text, 19, '0'), gen_random_uuid()), 1, convert_to(posted, 'UTF8')
    );
    PERFORM pg_notify(current_schema(), '');
END $$;

CREATE FUNCTION _check_name(name text, what text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF name IS NULL OR length(name) NOT BETWEEN 1 AND 512 OR name ~ '[\x01-\x1f\x7f]' THEN
        RAISE '% must be text of 1 to 512 characters, none a control code', what USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $$;

CREATE FUNCTION _event(subject text, data jsonb, id text) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _check_name(id, 'an id');
    IF octet_length(data::text) > 8 << 20 THEN
        RAISE 'the event''s data is past the limit of 8 MiB' USING ERRCODE = 'invalid_parameter_value';
    ELSIF data @? 'strict $.**{64} ? (@.type() == "object" || @.type() == "array")' THEN
        RAISE 'the event''s data is nested more than 64 levels deep' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    RETURN jsonb_build_object('subject', subject, 'data', data, 'id', id, 'time', round(_now() / 1e6, 6));
END $$;

CREATE FUNCTION _new_id() RETURNS text LANGUAGE sql AS $$
    SELECT left(encode(sha256(uuid_send(gen_random_uuid())), 'hex'), 20)
$$;

-- Returns the event's id.
CREATE FUNCTION emit(subject text, data jsonb DEFAULT NULL, id text DEFAULT NULL, headers jsonb DEFAULT '{}')
RETURNS text LANGUAGE plpgsql SECURITY DEFINER @SETTINGS@ AS $$
DECLARE
    event jsonb := _event(subject, data, coalesce(id, _new_id())) || jsonb_build_object('headers', coalesce(headers, '{}'));
BEGIN
    PERFORM _check_name(subject, 'a subject');
    IF subject !~ '^[^[:space:].*>]+([.][^[:space:].*>]+)*$' THEN
        RAISE '"%" is not a subject: use tokens joined by dots, with no spaces, and no "*" or ">"', subject
        USING ERRCODE = 'invalid_parameter_value';
    ELSIF jsonb_typeof(headers) <> 'object' OR headers @? 'strict $.* ? (@.type() != "string")' THEN
        RAISE 'headers must be an object of strings' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    PERFORM _post(NULL, concat(jsonb_build_array(NULL, id), E'\n', event));
    RETURN event->>'id';
END $$;

-- Returns the turn's id.
CREATE FUNCTION send(handler text, data jsonb, session text, scope text DEFAULT NULL, id text DEFAULT NULL)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER @SETTINGS@ AS $$
DECLARE
    turn text := _new_id();
    event jsonb := _event('message', data, coalesce(id, turn)) || jsonb_build_object('scope', scope);
BEGIN
    PERFORM _check_name(handler, 'a handler'), _check_name(session, 'a session'), _check_name(coalesce(scope, '-'), 'a scope');
    PERFORM _post(NULL, concat(
        jsonb_build_array(session, id), E'\n',
        jsonb_build_object('id', turn, 'event', event, 'handler', handler, 'scope', scope)
    ));
    RETURN turn;
END $$;

CREATE FUNCTION _refuse_commit() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'a transactional tool must run in one transaction, which it does not commit itself'
    USING ERRCODE = 'invalid_transaction_termination';
END $$;

-- Waits for any other transaction of the same call. If that one's worker has frozen, the server ends it after `patience`.
-- The server runs a held cursor's query as it commits, so nothing can commit until `_keep_receipt` has closed this one.
-- A deferred trigger would do the same, but would also fire at a tool's SET CONSTRAINTS ALL IMMEDIATE.
CREATE FUNCTION _lock_call(ledger text, receipt text, patience text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER @SETTINGS@ AS $$
BEGIN
    PERFORM _check_ledger(ledger);
    PERFORM set_config('idle_in_transaction_session_timeout', patience, true);
    PERFORM pg_advisory_xact_lock(hashtextextended(receipt, 'meta'::regclass::bigint));
    PERFORM set_config('statement_timeout', patience, true), set_config('quiesce.call', receipt, true);
    EXECUTE 'DECLARE quiesce_call NO SCROLL CURSOR WITH HOLD FOR SELECT _refuse_commit()';
END $$;

-- Fails unless this is still the transaction that took the call's lock. Then it stores any result, and lets it commit.
CREATE FUNCTION _keep_receipt(receipt text, result text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER @SETTINGS@ AS $$
BEGIN
    IF receipt IS DISTINCT FROM current_setting('quiesce.call', true) OR receipt NOT LIKE 'receipt/%' THEN
        RAISE 'a transactional tool must run in one transaction, which it does not end itself' USING ERRCODE = 'QU001';
    END IF;
    EXECUTE 'CLOSE quiesce_call';
    IF result IS NOT NULL THEN
        INSERT INTO keys VALUES (receipt, 1, convert_to(result, 'UTF8'));
    END IF;
END $$;
