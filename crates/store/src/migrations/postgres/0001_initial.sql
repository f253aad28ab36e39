-- The tables up to `single_use` are those of sqlite/schema.sql, which explains their columns.

CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE identities (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    id BIGINT NOT NULL,
    latest BIGINT NOT NULL,
    PRIMARY KEY (kind, name)
);
CREATE UNIQUE INDEX identities_by_id ON identities (kind, id) WHERE latest = 1;
INSERT INTO identities VALUES ('source', 'ingest', 0, 1), ('sink', 'ingest', 0, 1);

CREATE TABLE pauses (sink_id BIGINT PRIMARY KEY);
CREATE TABLE source_pauses (source_id BIGINT PRIMARY KEY);

CREATE TABLE events (
    id BIGINT PRIMARY KEY,
    nonce BIGINT NOT NULL,
    source_id BIGINT NOT NULL,
    received_at BIGINT NOT NULL,
    occurred_at BIGINT,
    size BIGINT NOT NULL,
    delivery_count BIGINT NOT NULL,
    caught_as TEXT,
    provider TEXT NOT NULL,
    type TEXT NOT NULL,
    title TEXT NOT NULL,
    url TEXT,
    severity TEXT NOT NULL,
    sender_id TEXT,
    sent_by TEXT,
    tag TEXT,
    sealed_address BYTEA,
    sealed_secret BYTEA
);
CREATE INDEX events_by_source ON events (source_id, id);
CREATE INDEX events_by_tag ON events (tag, id) WHERE tag IS NOT NULL;

CREATE TABLE payloads (event_id BIGINT PRIMARY KEY, packed BYTEA NOT NULL);

CREATE TABLE queue (
    id BIGINT PRIMARY KEY,
    event_id BIGINT NOT NULL,
    sink_id BIGINT NOT NULL,
    lane BIGINT NOT NULL,
    order_key BIGINT,
    position BIGINT,
    flags BIGINT NOT NULL,
    attempts BIGINT NOT NULL,
    generation BIGINT NOT NULL,
    folded_into BIGINT,
    due_at BIGINT,
    tried_at BIGINT,
    spent_attempts BIGINT NOT NULL,
    spent_ms BIGINT NOT NULL,
    digest_of BIGINT,
    died_of TEXT,
    detail TEXT
);
CREATE INDEX queue_due ON queue (lane, due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX queue_order ON queue (lane, order_key, position) WHERE order_key IS NOT NULL;
CREATE INDEX queue_digests ON queue (lane, digest_of) WHERE digest_of IS NOT NULL;
CREATE INDEX queue_folds ON queue (folded_into, id) WHERE folded_into IS NOT NULL;

CREATE TABLE settled (
    id BIGINT PRIMARY KEY,
    event_id BIGINT NOT NULL,
    sink_id BIGINT NOT NULL,
    lane BIGINT NOT NULL,
    order_key BIGINT,
    position BIGINT,
    flags BIGINT NOT NULL,
    attempts BIGINT NOT NULL,
    generation BIGINT NOT NULL,
    folded_into BIGINT,
    status BIGINT NOT NULL,
    settled_at BIGINT NOT NULL,
    reason TEXT,
    detail TEXT,
    started_at BIGINT,
    duration_us BIGINT,
    status_code BIGINT,
    reply TEXT
);
CREATE INDEX settled_by_sink ON settled (sink_id, id);
CREATE INDEX settled_undelivered ON settled (status, id) WHERE status > 1;
CREATE INDEX settled_unattended ON settled (reason, sink_id, settled_at, id)
    WHERE status = 2 AND reason <> 'cancelled' AND flags & 8 = 0;

CREATE TABLE attempts (
    delivery_id BIGINT NOT NULL,
    number BIGINT NOT NULL,
    started_at BIGINT NOT NULL,
    duration_us BIGINT NOT NULL,
    status_code BIGINT,
    error_kind TEXT,
    error TEXT,
    reply TEXT,
    PRIMARY KEY (delivery_id, number)
);

CREATE TABLE totals (
    node BIGINT PRIMARY KEY,
    pending BIGINT NOT NULL,
    delivered BIGINT NOT NULL,
    dead BIGINT NOT NULL,
    filtered BIGINT NOT NULL
);
INSERT INTO totals VALUES (0, 0, 0, 0, 0);

CREATE TABLE receipts (
    id BIGINT PRIMARY KEY,
    applied_at BIGINT NOT NULL,
    affected BIGINT NOT NULL,
    caller TEXT NOT NULL,
    change TEXT NOT NULL,
    effects TEXT NOT NULL,
    plan TEXT UNIQUE
);

CREATE TABLE records (
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    revision BIGINT NOT NULL,
    sealed BYTEA,
    PRIMARY KEY (kind, key)
);
CREATE INDEX records_by_revision ON records (revision);
INSERT INTO meta VALUES ('revision', '0');

CREATE TABLE plans (
    id TEXT PRIMARY KEY,
    caller TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    sealed BYTEA NOT NULL
);
CREATE INDEX plans_expiry ON plans (expires_at);

CREATE TABLE sessions (hash TEXT PRIMARY KEY, expires_at BIGINT NOT NULL, sealed BYTEA NOT NULL);

CREATE TABLE traffic (
    minutes BIGINT NOT NULL,
    slot BIGINT NOT NULL,
    measure BIGINT NOT NULL,
    count BIGINT NOT NULL,
    PRIMARY KEY (minutes, slot, measure)
);

CREATE TABLE signals (
    code TEXT NOT NULL,
    source TEXT NOT NULL,
    sink TEXT NOT NULL,
    first_seen BIGINT NOT NULL,
    last_seen BIGINT NOT NULL,
    count BIGINT NOT NULL,
    resolved_at BIGINT,
    ack_at BIGINT,
    ack_by TEXT,
    ack_reason TEXT,
    ack_note TEXT,
    PRIMARY KEY (code, source, sink)
);

CREATE TABLE alerts (
    topic TEXT PRIMARY KEY,
    told_at BIGINT NOT NULL,
    is_open BIGINT NOT NULL,
    error TEXT
);

CREATE TABLE acknowledgements (
    delivery_id BIGINT PRIMARY KEY,
    ack_at BIGINT NOT NULL,
    ack_by TEXT NOT NULL,
    ack_reason TEXT NOT NULL,
    ack_note TEXT
);

CREATE TABLE marks (
    kind BIGINT NOT NULL,
    id BIGINT NOT NULL,
    value BIGINT NOT NULL,
    PRIMARY KEY (kind, id)
);

CREATE TABLE rejected (
    id BIGINT PRIMARY KEY,
    source_id BIGINT NOT NULL,
    received_at BIGINT NOT NULL,
    size BIGINT NOT NULL,
    address TEXT NOT NULL,
    reason TEXT NOT NULL,
    sealed BYTEA NOT NULL
);
CREATE INDEX rejected_by_source ON rejected (source_id, id);

-- The bodies of large payloads and rejected requests, in parts. `total` is the whole length.
CREATE TABLE large_bodies (
    owner BIGINT NOT NULL,
    start BIGINT NOT NULL,
    total BIGINT NOT NULL,
    packed BYTEA NOT NULL,
    PRIMARY KEY (owner, start)
);
ALTER TABLE large_bodies ALTER packed SET STORAGE EXTERNAL;

CREATE TABLE erasures (event_id BIGINT PRIMARY KEY);

CREATE TABLE picked (event_id BIGINT PRIMARY KEY);

CREATE TABLE single_use (
    token BYTEA PRIMARY KEY,
    body_hash BYTEA NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX single_use_expiry ON single_use (expires_at);

-- Payloads are compressed already: keep them in the row up to a page, and never try again.
ALTER TABLE payloads ALTER packed SET STORAGE EXTERNAL, SET (toast_tuple_target = 8160);
-- Giving pages back would lock the queue.
ALTER TABLE queue SET (vacuum_truncate = false);

CREATE TABLE dedupe_keys (
    event_id BIGINT NOT NULL,
    nonce BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    previous_only BIGINT NOT NULL,
    hash BYTEA PRIMARY KEY
);
CREATE INDEX dedupe_keys_expiry ON dedupe_keys (expires_at);

CREATE TABLE nodes (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    number BIGINT NOT NULL UNIQUE CHECK (number < 256), -- goes into the keys that it makes
    expires_at TIMESTAMPTZ NOT NULL,
    shards BIGINT[] NOT NULL, -- those that it is able and willing to own
    addresses TEXT[] NOT NULL, -- the sources that it serves
    obeyed BIGINT NOT NULL DEFAULT 0 -- the version up to which its lanes know pauses and changes
);

CREATE TABLE leases (
    shard BIGINT PRIMARY KEY,
    node BIGINT NOT NULL REFERENCES nodes ON DELETE CASCADE,
    epoch BIGINT GENERATED ALWAYS AS IDENTITY
);

-- Lanes whose deliveries a node has just replayed or cancelled, for their owners' heartbeats.
CREATE TABLE changed_lanes (
    lane BIGINT NOT NULL,
    node BIGINT NOT NULL,
    version BIGINT NOT NULL,
    changed_at TIMESTAMPTZ NOT NULL
);

-- It grows whenever a lease could change hands, or a lane has been changed.
CREATE TABLE cluster (version BIGINT NOT NULL);
INSERT INTO cluster VALUES (1);

CREATE TYPE outcome AS (
    id BIGINT, lane BIGINT, shard BIGINT, epoch BIGINT, generation BIGINT, order_key BIGINT,
    leads_fold BIGINT, attempts BIGINT, at BIGINT, status BIGINT, due_at BIGINT,
    spent_attempts BIGINT, spent_ms BIGINT, reason TEXT, detail TEXT,
    started_at BIGINT, duration_us BIGINT, status_code BIGINT, reply TEXT
);
-- A batch is one call: one round trip, no prepared statement for a pooler to lose, and no lock
-- held while a stalled client thinks. The functions fix their plans, because the queue goes from
-- empty to huge and back faster than its statistics do. For a table that it believes empty, the
-- planner will scan all of an index: so each join is a hash join of rows picked by `= ANY`, and
-- `ORDER BY … LIMIT 1` stands in for min and max.

-- Whoever changes which delivery leads an order key, or moves one out of the queue, holds its
-- shard's lock. Shards share 1024 locks, which are taken in order.
CREATE FUNCTION begin_change(shards BIGINT[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Its client gives up too, and each abandoned wait would hold one of the server's connections.
    PERFORM set_config('lock_timeout', '5s', true);
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    PERFORM pg_advisory_xact_lock(1752134263, stripe::int)
    FROM (SELECT DISTINCT (shard + (shard >> 56)) % 1024 AS stripe FROM unnest(shards) shard
          ORDER BY 1) stripes;
END $$;

CREATE FUNCTION add_to_totals(node_number BIGINT, statuses BIGINT[], left_queue BIGINT)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO totals AS t
    SELECT node_number, count(*) FILTER (WHERE s = 0) - left_queue, count(*) FILTER (WHERE s = 1),
        count(*) FILTER (WHERE s = 2), count(*) FILTER (WHERE s = 3)
    FROM unnest(statuses) s
    ON CONFLICT (node) DO UPDATE SET
        pending = t.pending + excluded.pending, delivered = t.delivered + excluded.delivered,
        dead = t.dead + excluded.dead, filtered = t.filtered + excluded.filtered;
END $$;

-- Gives the deliveries of paused sources their held lanes; see queries/pauses.rs. The row lock
-- keeps a pause from ending before they are committed.
CREATE FUNCTION set_aside(new_queue queue[], new_events events[]) RETURNS queue[]
LANGUAGE plpgsql AS $$
DECLARE
    paused BIGINT[] := ARRAY(
        SELECT source_id FROM source_pauses
        WHERE source_id = ANY (ARRAY(SELECT DISTINCT source_id FROM unnest(new_events))) FOR SHARE);
BEGIN
    RETURN CASE WHEN cardinality(paused) = 0 THEN new_queue ELSE ARRAY(
        SELECT CASE WHEN e.id IS NULL THEN n ELSE jsonb_populate_record(n, jsonb_build_object(
            'lane', n.sink_id - (e.source_id << 32),
            'due_at', CASE WHEN n.order_key IS NULL THEN n.due_at END)) END
        FROM unnest(new_queue) n
        LEFT JOIN unnest(new_events) e ON e.id = n.event_id AND e.source_id = ANY (paused)) END;
END $$;

-- Gives (1, event, original's key, original's nonce) for each repeat, (2, delivery) for each new
-- delivery that is held or waits behind another, and (3, lane) where a waiting one became due.
-- `new_keys` has each hash once. `renewed_keys` are those of events that cannot be repeats, since
-- they count only against the previous event and the batch itself has another before them.
CREATE FUNCTION commit_batch(
    node_number BIGINT, now_ms BIGINT, attempts_kept BIGINT, shards BIGINT[],
    new_keys dedupe_keys[], renewed_keys dedupe_keys[], new_events events[],
    new_payloads payloads[], new_queue queue[], new_settled settled[],
    new_attempts attempts[], outcomes outcome[]
) RETURNS TABLE (what BIGINT, subject BIGINT, original BIGINT, original_nonce BIGINT)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off
SET enable_nestloop = off SET enable_mergejoin = off SET enable_bitmapscan = off
AS $$
DECLARE
    fenced BIGINT[];
    ids BIGINT[];
    settled_ids BIGINT[];
    repeats BIGINT[] := '{}';
    statuses BIGINT[] := '{}';
    left_queue BIGINT := 0;
    corrected BIGINT := 0;
    changed BIGINT;
BEGIN
    PERFORM begin_change(shards);

    IF cardinality(outcomes) > 0 THEN
        fenced := ARRAY(
            SELECT h.epoch FROM (SELECT DISTINCT shard, epoch FROM unnest(outcomes)) h
            WHERE h.epoch IS DISTINCT FROM (SELECT epoch FROM leases WHERE shard = h.shard));
        IF cardinality(fenced) > 0 THEN
            outcomes := ARRAY(SELECT o FROM unnest(outcomes) o WHERE o.epoch <> ALL (fenced));
            new_attempts := ARRAY(SELECT a FROM unnest(new_attempts) a
                                  WHERE a.delivery_id IN (SELECT id FROM unnest(outcomes)));
        END IF;

        ids := ARRAY(SELECT id FROM unnest(outcomes));
        IF cardinality(new_attempts) > 0 THEN
            INSERT INTO attempts SELECT * FROM unnest(new_attempts) ON CONFLICT DO NOTHING;
        END IF;

        WITH moved AS (
            DELETE FROM queue q USING unnest(outcomes) o
            WHERE q.id = ANY (ids) AND o.status > 0 AND q.id = o.id AND q.generation = o.generation
            RETURNING q.id, q.event_id, q.sink_id, q.lane, q.order_key, q.position, q.flags,
                o.attempts, q.generation, q.folded_into, o.status, o.at, o.reason, o.detail,
                o.started_at, o.duration_us, o.status_code, o.reply
        ), kept AS (INSERT INTO settled SELECT * FROM moved RETURNING id, status)
        SELECT coalesce(array_agg(id), '{}'), coalesce(array_agg(status), '{}')
        INTO settled_ids, statuses FROM kept;

        -- All of this is off the fast path, on which every outcome is an unordered success.
        IF cardinality(statuses) < cardinality(outcomes) OR EXISTS (
            SELECT FROM unnest(outcomes) o
            WHERE o.leads_fold = 1 OR o.order_key IS NOT NULL OR o.attempts > attempts_kept
        ) THEN
            -- Successes that settled nothing.
            INSERT INTO attempts
            SELECT id, o.attempts, started_at, duration_us, status_code, NULL, NULL, reply
            FROM unnest(outcomes) o
            WHERE started_at IS NOT NULL AND id NOT IN (SELECT unnest(settled_ids))
            ON CONFLICT DO NOTHING;

            DELETE FROM attempts a USING unnest(outcomes) o
            WHERE a.delivery_id = ANY (ids) AND o.attempts > attempts_kept
                AND a.delivery_id = o.id AND a.number <= o.attempts - attempts_kept;

            UPDATE queue q SET attempts = o.attempts, tried_at = o.at, detail = o.detail,
                spent_attempts = o.spent_attempts, spent_ms = o.spent_ms,
                due_at = CASE WHEN q.due_at IS NOT NULL THEN greatest(o.due_at, 1) END
            FROM unnest(outcomes) o
            WHERE q.id = ANY (ids) AND o.status = 0 AND q.id = o.id
                AND q.generation = o.generation AND q.attempts <= o.attempts;

            WITH moved AS (
                DELETE FROM queue q USING unnest(outcomes) o
                WHERE q.folded_into = ANY (ids) AND o.status > 0 AND o.leads_fold = 1
                    AND q.folded_into = o.id AND (SELECT id FROM queue WHERE id = o.id) IS NULL
                RETURNING q.id, q.event_id, q.sink_id, q.lane, q.order_key, q.position, q.flags,
                    o.attempts, q.generation, q.folded_into, o.status, o.at, o.reason, o.detail
            ), kept AS (INSERT INTO settled SELECT * FROM moved RETURNING status)
            SELECT statuses || ARRAY(SELECT status FROM kept) INTO statuses;

            -- An attempt that was under way when its delivery was cancelled may have arrived.
            UPDATE settled s SET status = 1, reason = NULL, detail = NULL, attempts = o.attempts
            FROM unnest(outcomes) o
            WHERE s.id = ANY (ids) AND o.status = 1 AND s.id = o.id
                AND s.generation = o.generation AND s.status + 0 = 2;
            GET DIAGNOSTICS corrected = ROW_COUNT;

            RETURN QUERY
            UPDATE queue q SET due_at = CASE WHEN q.tried_at IS NULL THEN 0 ELSE 1 END
            WHERE q.due_at IS NULL AND q.id = ANY (ARRAY(
                SELECT (SELECT id FROM queue WHERE lane = o.lane AND order_key = o.order_key
                        ORDER BY position LIMIT 1)
                FROM unnest(outcomes) o WHERE o.status > 0 AND o.order_key IS NOT NULL))
            RETURNING 3::BIGINT, q.lane, NULL::BIGINT, NULL::BIGINT;
        END IF;
        left_queue := cardinality(statuses);
    END IF;

    IF cardinality(new_keys) > 0 THEN
        -- In the order of the hashes, so that two nodes cannot deadlock.
        INSERT INTO dedupe_keys AS d SELECT * FROM unnest(new_keys) ORDER BY hash
        ON CONFLICT (hash) DO UPDATE
        SET event_id = excluded.event_id, nonce = excluded.nonce, expires_at = excluded.expires_at
        WHERE d.expires_at <= now_ms OR excluded.previous_only = 1 AND (
            SELECT EXISTS (SELECT FROM events WHERE source_id = earlier.source_id AND id > earlier.id
                               AND caught_as IS NOT DISTINCT FROM earlier.caught_as)
            FROM events earlier WHERE earlier.id = d.event_id);
        GET DIAGNOSTICS changed = ROW_COUNT;

        IF changed < cardinality(new_keys) THEN
            FOR what, subject, original, original_nonce IN
                SELECT 1, k.event_id, d.event_id, d.nonce
                FROM unnest(new_keys) k JOIN dedupe_keys d USING (hash)
                WHERE d.hash = ANY (ARRAY(SELECT hash FROM unnest(new_keys)))
                    AND d.event_id <> k.event_id
                    AND k.event_id NOT IN (SELECT event_id FROM unnest(renewed_keys))
            LOOP
                repeats := repeats || subject;
                RETURN NEXT;
            END LOOP;
            new_events := ARRAY(SELECT n FROM unnest(new_events) n WHERE n.id <> ALL (repeats));
            new_payloads := ARRAY(SELECT n FROM unnest(new_payloads) n WHERE n.event_id <> ALL (repeats));
            new_queue := ARRAY(SELECT n FROM unnest(new_queue) n WHERE n.event_id <> ALL (repeats));
            new_settled := ARRAY(SELECT n FROM unnest(new_settled) n WHERE n.event_id <> ALL (repeats));
        END IF;

        IF cardinality(renewed_keys) > 0 THEN
            UPDATE dedupe_keys d
            SET event_id = k.event_id, nonce = k.nonce, expires_at = k.expires_at
            FROM (SELECT DISTINCT ON (hash) * FROM unnest(renewed_keys) WITH ORDINALITY
                  ORDER BY hash, ordinality DESC) k
            WHERE d.hash = ANY (ARRAY(SELECT hash FROM unnest(renewed_keys))) AND d.hash = k.hash;
        END IF;
    END IF;

    IF cardinality(new_events) > 0 THEN
        IF EXISTS (SELECT FROM source_pauses) THEN
            new_queue := set_aside(new_queue, new_events);
            RETURN QUERY SELECT 2::BIGINT, id, NULL::BIGINT, NULL::BIGINT FROM unnest(new_queue)
            WHERE lane < 0 AND order_key IS NULL;
        END IF;
        INSERT INTO events SELECT * FROM unnest(new_events);
        INSERT INTO payloads SELECT * FROM unnest(new_payloads);
        INSERT INTO queue SELECT * FROM unnest(new_queue) WHERE order_key IS NULL;
        GET DIAGNOSTICS changed = ROW_COUNT;

        -- Positions follow the commits, not the ids, which come from each node's clock.
        IF changed < cardinality(new_queue) THEN
            RETURN QUERY WITH added AS (
                INSERT INTO queue
                SELECT id, event_id, sink_id, lane, order_key, greatest(id, last + place), flags,
                    attempts, generation, folded_into,
                    CASE WHEN last IS NULL AND place = 1 THEN due_at END,
                    tried_at, spent_attempts, spent_ms, digest_of, died_of, detail
                FROM (
                    SELECT n.*, row_number() OVER (PARTITION BY lane, order_key ORDER BY id) AS place,
                        (SELECT position FROM queue WHERE lane = n.lane AND order_key = n.order_key
                         ORDER BY position DESC LIMIT 1) AS last
                    FROM unnest(new_queue) n WHERE order_key IS NOT NULL
                ) placed
                RETURNING id, due_at
            ) SELECT 2::BIGINT, id, NULL::BIGINT, NULL::BIGINT FROM added WHERE due_at IS NULL;
        END IF;
        statuses := statuses || array_fill(0::BIGINT, ARRAY[cardinality(new_queue)]);

        IF cardinality(new_settled) > 0 THEN
            INSERT INTO settled SELECT * FROM unnest(new_settled);
            statuses := statuses || ARRAY(SELECT status FROM unnest(new_settled));
        END IF;
    END IF;

    PERFORM add_to_totals(node_number, statuses, left_queue);
    IF corrected > 0 THEN
        UPDATE totals SET dead = dead - corrected, delivered = delivered + corrected
        WHERE node = node_number;
    END IF;
END $$;
-- Membership and leases, on the database's clock. One lock puts all of it in sequence.

CREATE FUNCTION lock_cluster(changing BOOLEAN) RETURNS void LANGUAGE sql AS $$
    SELECT begin_change('{}');
    SELECT pg_advisory_xact_lock(1752134263, -2);
    UPDATE cluster SET version = version + 1 WHERE changing;
    SELECT pg_notify('hookrelay', 'cluster') WHERE changing;
$$;

CREATE FUNCTION join_cluster(lease_ms BIGINT) RETURNS TABLE (id BIGINT, number BIGINT)
LANGUAGE sql AS $$
    SELECT lock_cluster(true);
    DELETE FROM nodes WHERE expires_at < clock_timestamp();
    INSERT INTO nodes (number, expires_at, shards, addresses)
    SELECT min(free), clock_timestamp() + lease_ms * interval '1 ms', '{}', '{}'
    FROM generate_series(1, 256) free WHERE free NOT IN (SELECT number FROM nodes)
    RETURNING id, number;
$$;

-- NULL leaves a list as it is.
CREATE FUNCTION make_offer(
    me BIGINT, able BIGINT[], served TEXT[], given_up BIGINT[], changed BIGINT[]
) RETURNS BIGINT LANGUAGE sql AS $$
    SELECT lock_cluster(true);
    UPDATE nodes SET shards = coalesce(able, shards), addresses = coalesce(served, addresses)
    WHERE id = me;
    DELETE FROM leases WHERE node = me AND epoch = ANY (given_up);
    -- An owner that has not heard within a lease has none.
    DELETE FROM changed_lanes WHERE changed_at < now() - interval '1 min';
    INSERT INTO changed_lanes SELECT unnest(changed), me, version, now() FROM cluster;
    SELECT me;
$$;

CREATE FUNCTION leave_cluster(me BIGINT) RETURNS BIGINT LANGUAGE sql AS $$
    SELECT lock_cluster(true);
    DELETE FROM nodes WHERE id = me;
    SELECT me;
$$;

-- Renews the node. Gives nothing if it has been evicted; else (0, version, time in microseconds),
-- and, unless that version is `seen`, (shard, epoch, whether to keep it) for each of its leases
-- and (lane, 0, 2) for each lane that another node has changed since.
CREATE FUNCTION heartbeat(me BIGINT, lease_ms BIGINT, seen BIGINT, acted_on BIGINT)
RETURNS TABLE (a BIGINT, b BIGINT, c BIGINT) LANGUAGE plpgsql AS $$
DECLARE
    latest BIGINT;
    wanted BIGINT[];
BEGIN
    PERFORM lock_cluster(false);
    UPDATE nodes SET expires_at = clock_timestamp() + lease_ms * interval '1 ms', obeyed = acted_on
    WHERE id = me;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM nodes WHERE expires_at < clock_timestamp();
    IF FOUND THEN
        PERFORM lock_cluster(true);
    END IF;

    SELECT version INTO latest FROM cluster;
    RETURN QUERY SELECT 0::BIGINT, latest, (extract(epoch FROM clock_timestamp()) * 1e6)::BIGINT;
    IF latest <> seen THEN
        -- Rendezvous hashing: a node that joins or leaves moves only its own share.
        wanted := ARRAY(
            SELECT shard FROM (
                SELECT DISTINCT ON (shard) shard, id FROM nodes, unnest(shards) shard
                ORDER BY shard, hashint8extended(shard, number)
            ) owners WHERE id = me);
        INSERT INTO leases (shard, node) SELECT unnest(wanted), me ON CONFLICT DO NOTHING;
        RETURN QUERY SELECT shard, epoch, (shard IN (SELECT unnest(wanted)))::int::BIGINT
        FROM leases WHERE node = me;
        RETURN QUERY SELECT DISTINCT lane, 0::BIGINT, 2::BIGINT FROM changed_lanes
        WHERE seen > 0 AND version > seen AND node <> me;
    END IF;
END $$;
