-- Functions and their input types have the suffix of the format that defined them. A later format
-- adds its own and keeps these for as long as it lets format-2 nodes write.

-- For each format from 2 on, the oldest format whose nodes may write to it.
CREATE TABLE formats (version BIGINT PRIMARY KEY, min_writer_version BIGINT NOT NULL);
INSERT INTO formats (version, min_writer_version) VALUES (2, 2);

-- Every format-1 write calls one of these, so a format-1 node that was suspended during the
-- upgrade cannot write when it resumes.
DROP FUNCTION heartbeat, leave_cluster, make_offer, join_cluster, lock_cluster, commit_batch,
    set_aside, add_to_totals, begin_change;
DROP TYPE outcome;

-- The sinks in the node's config file, and the shard of each.
ALTER TABLE nodes ADD COLUMN file_sink_ids BIGINT[] NOT NULL DEFAULT '{}',
    ADD COLUMN file_sink_shards BIGINT[] NOT NULL DEFAULT '{}';
-- If set, `lane` is a sink id, and that sink's queues must end their waits.
ALTER TABLE changed_lanes ADD COLUMN ends_waits BOOLEAN NOT NULL DEFAULT false;

-- The inputs of `commit_batch_v2`. Unlike a table's row type, they are unaffected by ADD COLUMN.
CREATE TYPE event_input_v2 AS (
    id BIGINT, nonce BIGINT, source_id BIGINT, received_at BIGINT, occurred_at BIGINT, size BIGINT,
    delivery_count BIGINT, caught_as TEXT, provider TEXT, type TEXT, title TEXT, url TEXT,
    severity TEXT, sender_id TEXT, sent_by TEXT, tag TEXT, sealed_address BYTEA, sealed_secret BYTEA
);
CREATE TYPE payload_input_v2 AS (event_id BIGINT, packed BYTEA);
CREATE TYPE queue_input_v2 AS (
    id BIGINT, event_id BIGINT, sink_id BIGINT, lane BIGINT, order_key BIGINT, position BIGINT,
    flags BIGINT, attempts BIGINT, generation BIGINT, folded_into BIGINT, due_at BIGINT,
    tried_at BIGINT, spent_attempts BIGINT, spent_ms BIGINT, digest_of BIGINT, died_of TEXT,
    detail TEXT
);
CREATE TYPE settled_input_v2 AS (
    id BIGINT, event_id BIGINT, sink_id BIGINT, lane BIGINT, order_key BIGINT, position BIGINT,
    flags BIGINT, attempts BIGINT, generation BIGINT, folded_into BIGINT, status BIGINT,
    settled_at BIGINT, reason TEXT, detail TEXT, started_at BIGINT, duration_us BIGINT,
    status_code BIGINT, reply TEXT
);
CREATE TYPE attempt_input_v2 AS (
    delivery_id BIGINT, number BIGINT, started_at BIGINT, duration_us BIGINT, status_code BIGINT,
    error_kind TEXT, error TEXT, reply TEXT
);
CREATE TYPE dedupe_key_input_v2 AS (
    event_id BIGINT, nonce BIGINT, expires_at BIGINT, content_hash BYTEA, hash BYTEA
);
CREATE TYPE outcome_input_v2 AS (
    id BIGINT, lane BIGINT, shard BIGINT, epoch BIGINT, generation BIGINT, order_key BIGINT,
    is_digest_leader BIGINT, attempts BIGINT, finished_at BIGINT, status BIGINT, due_at BIGINT,
    spent_attempts BIGINT, spent_ms BIGINT, reason TEXT, detail TEXT, started_at BIGINT,
    duration_us BIGINT, status_code BIGINT, reply TEXT
);

-- Every write transaction starts with this. It fails if a node of format `writer_version` may not
-- write, and locks `shards`. A shard's lock is needed to change the first delivery of an order key
-- or to remove a delivery from `queue`. Shards share 1024 locks, which are acquired in order.
CREATE FUNCTION begin_write_v2(writer_version BIGINT, shards BIGINT[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    required_version BIGINT;
BEGIN
    -- The client times out too, and each abandoned wait would occupy a server connection.
    PERFORM set_config('lock_timeout', '5s', true);
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    -- A migration locks `hookrelay_format`, so none can commit between this check and the write.
    SELECT version INTO required_version FROM hookrelay_format;
    IF required_version > writer_version THEN
        required_version := coalesce(
            (SELECT min_writer_version FROM formats WHERE version = required_version),
            required_version);
        IF required_version > writer_version THEN
            RAISE 'writing requires format version % or later, but this node has version %; upgrade hookrelay on this node',
                required_version, writer_version;
        END IF;
    END IF;
    -- Shard 0 is `HISTORY_LOCK`. It has a stripe of its own, so that retention delays no sink.
    PERFORM pg_advisory_xact_lock(1752134263, stripe::int)
    FROM (SELECT DISTINCT CASE shard WHEN 0 THEN 1024 ELSE (shard + (shard >> 56)) % 1024 END
          AS stripe FROM unnest(shards) shard ORDER BY 1) stripes;
END $$;

CREATE FUNCTION add_to_totals_v2(node_number BIGINT, statuses BIGINT[], dequeued_count BIGINT)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO totals AS t (node, pending, delivered, dead, filtered)
    SELECT node_number, count(*) FILTER (WHERE s = 0) - dequeued_count,
        count(*) FILTER (WHERE s = 1), count(*) FILTER (WHERE s = 2), count(*) FILTER (WHERE s = 3)
    FROM unnest(statuses) s
    ON CONFLICT (node) DO UPDATE SET
        pending = t.pending + excluded.pending, delivered = t.delivered + excluded.delivered,
        dead = t.dead + excluded.dead, filtered = t.filtered + excluded.filtered;
END $$;

-- Moves the deliveries of paused sources to their held queues; see `get_held_queue_id`. The row
-- lock prevents a pause from ending before they are committed.
CREATE FUNCTION hold_paused_deliveries_v2(new_queue queue_input_v2[], new_events event_input_v2[])
RETURNS queue_input_v2[] LANGUAGE plpgsql AS $$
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

-- A batch is one call: one round trip, no prepared statement for a pooler to lose, and no lock held
-- while a client is stalled. The plans are forced, because the queue's size changes faster than its
-- statistics. The planner scans a whole index of a table that it estimates to be empty, so each
-- join is a hash join of rows selected by `= ANY`, and `ORDER BY … LIMIT 1` replaces min and max.
--
-- Each result row has one of: a duplicate event with its original; a new delivery that is held or
-- blocked by its order key; a queue in which a blocked delivery became due.
--
-- `new_keys` has each hash once. `renewed_keys` belong to events that cannot be duplicates: an
-- earlier event of this batch has the same `hash` and another `content_hash`. A duplicate is stored
-- only if it is in `retained_ids`; see `to_duplicate_delivery_row`.
CREATE FUNCTION commit_batch_v2(
    writer_version BIGINT, node_number BIGINT, now_ms BIGINT, max_stored_attempts BIGINT,
    shards BIGINT[], new_keys dedupe_key_input_v2[], renewed_keys dedupe_key_input_v2[],
    retained_ids BIGINT[], new_events event_input_v2[], new_payloads payload_input_v2[],
    new_queue queue_input_v2[], new_settled settled_input_v2[], new_attempts attempt_input_v2[],
    outcomes outcome_input_v2[]
) RETURNS TABLE (
    duplicate_id BIGINT, original_id BIGINT, original_nonce BIGINT, blocked_id BIGINT,
    promoted_queue_id BIGINT
)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off
SET enable_nestloop = off SET enable_mergejoin = off SET enable_bitmapscan = off
AS $$
DECLARE
    stale_epochs BIGINT[];
    outcome_ids BIGINT[];
    settled_ids BIGINT[];
    duplicate_ids BIGINT[] := '{}';
    discarded_ids BIGINT[];
    statuses BIGINT[] := '{}';
    dequeued_count BIGINT := 0;
    corrected_count BIGINT := 0;
    changed_count BIGINT;
    success RECORD;
BEGIN
    PERFORM begin_write_v2(writer_version, shards);

    IF cardinality(outcomes) > 0 THEN
        stale_epochs := ARRAY(
            SELECT h.epoch FROM (SELECT DISTINCT shard, epoch FROM unnest(outcomes)) h
            WHERE h.epoch IS DISTINCT FROM (SELECT epoch FROM leases WHERE shard = h.shard));
        IF cardinality(stale_epochs) > 0 THEN
            outcomes := ARRAY(SELECT o FROM unnest(outcomes) o WHERE o.epoch <> ALL (stale_epochs));
            new_attempts := ARRAY(SELECT a FROM unnest(new_attempts) a
                                  WHERE a.delivery_id IN (SELECT id FROM unnest(outcomes)));
        END IF;

        outcome_ids := ARRAY(SELECT id FROM unnest(outcomes));
        IF cardinality(new_attempts) > 0 THEN
            INSERT INTO attempts (
                delivery_id, number, started_at, duration_us, status_code, error_kind, error, reply)
            SELECT
                delivery_id, number, started_at, duration_us, status_code, error_kind, error, reply
            FROM unnest(new_attempts) ON CONFLICT DO NOTHING;
        END IF;

        WITH moved AS (
            DELETE FROM queue q USING unnest(outcomes) o
            WHERE q.id = ANY (outcome_ids) AND o.status > 0 AND q.id = o.id
                AND q.generation = o.generation
            RETURNING q.id, q.event_id, q.sink_id, q.lane, q.order_key, q.position, q.flags,
                o.attempts, q.generation, q.folded_into, o.status, o.finished_at AS settled_at,
                o.reason, o.detail, o.started_at, o.duration_us, o.status_code, o.reply
        ), inserted AS (
            INSERT INTO settled (
                id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
                folded_into, status, settled_at, reason, detail,
                started_at, duration_us, status_code, reply)
            SELECT
                id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
                folded_into, status, settled_at, reason, detail,
                started_at, duration_us, status_code, reply
            FROM moved RETURNING id, status
        )
        SELECT coalesce(array_agg(id), '{}'), coalesce(array_agg(status), '{}')
        INTO settled_ids, statuses FROM inserted;

        -- Skipped in the common case, in which every outcome is a success without an order key.
        IF cardinality(statuses) < cardinality(outcomes) OR EXISTS (
            SELECT FROM unnest(outcomes) o
            WHERE o.is_digest_leader = 1 OR o.order_key IS NOT NULL
                OR o.attempts > max_stored_attempts
        ) THEN
            -- Successes that settled nothing.
            INSERT INTO attempts (delivery_id, number, started_at, duration_us, status_code, reply)
            SELECT id, o.attempts, started_at, duration_us, status_code, reply
            FROM unnest(outcomes) o
            WHERE started_at IS NOT NULL AND id NOT IN (SELECT unnest(settled_ids))
            ON CONFLICT DO NOTHING;

            DELETE FROM attempts a USING unnest(outcomes) o
            WHERE a.delivery_id = ANY (outcome_ids) AND o.attempts > max_stored_attempts
                AND a.delivery_id = o.id AND a.number <= o.attempts - max_stored_attempts;

            UPDATE queue q SET attempts = o.attempts, tried_at = o.finished_at, detail = o.detail,
                spent_attempts = o.spent_attempts, spent_ms = o.spent_ms,
                due_at = CASE WHEN q.due_at IS NOT NULL THEN o.due_at END
            FROM unnest(outcomes) o
            WHERE q.id = ANY (outcome_ids) AND o.status = 0 AND q.id = o.id
                AND q.generation = o.generation AND q.attempts <= o.attempts;

            -- See `mark_superseded` of the SQLite writer. A digest has the position of its last member.
            FOR success IN
                SELECT o.lane, o.order_key, o.id,
                    (SELECT sink_id FROM settled WHERE id = o.id) AS sink_id,
                    coalesce(
                        (SELECT max(position) FROM queue
                         WHERE o.is_digest_leader = 1 AND folded_into = o.id),
                        (SELECT position FROM settled WHERE id = o.id), o.id) AS position
                FROM unnest(outcomes) o WHERE o.status = 1 AND o.order_key IS NOT NULL
            LOOP
                UPDATE settled SET flags = flags | 8192
                WHERE sink_id = success.sink_id AND order_key = success.order_key
                    AND position < success.position AND status > 1 AND flags & 8192 = 0;
                UPDATE queue SET flags = flags | 8192
                WHERE lane = success.lane AND order_key = success.order_key
                    AND position < success.position AND generation > 0;
            END LOOP;

            WITH moved AS (
                DELETE FROM queue q USING unnest(outcomes) o
                WHERE q.folded_into = ANY (outcome_ids) AND o.status > 0 AND o.is_digest_leader = 1
                    AND q.folded_into = o.id AND (SELECT id FROM queue WHERE id = o.id) IS NULL
                RETURNING q.id, q.event_id, q.sink_id, q.lane, q.order_key, q.position, q.flags,
                    o.attempts, q.generation, q.folded_into, o.status, o.finished_at AS settled_at,
                    o.reason, o.detail
            ), inserted AS (
                INSERT INTO settled (
                    id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
                    folded_into, status, settled_at, reason, detail)
                SELECT
                    id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
                    folded_into, status, settled_at, reason, detail
                FROM moved RETURNING status
            )
            SELECT statuses || ARRAY(SELECT status FROM inserted) INTO statuses;

            -- An attempt that was in flight when its delivery was cancelled may have succeeded.
            UPDATE settled s SET status = 1, reason = NULL, detail = NULL, attempts = o.attempts
            FROM unnest(outcomes) o
            WHERE s.id = ANY (outcome_ids) AND o.status = 1 AND s.id = o.id
                AND s.generation = o.generation AND s.status + 0 = 2;
            GET DIAGNOSTICS corrected_count = ROW_COUNT;

            RETURN QUERY
            UPDATE queue q SET due_at = CASE WHEN q.tried_at IS NULL THEN 0 ELSE 1 END
            WHERE q.due_at IS NULL AND q.id = ANY (ARRAY(
                SELECT (SELECT id FROM queue WHERE lane = o.lane AND order_key = o.order_key
                        ORDER BY position LIMIT 1)
                FROM unnest(outcomes) o WHERE o.status > 0 AND o.order_key IS NOT NULL))
            RETURNING NULL::BIGINT, NULL::BIGINT, NULL::BIGINT, NULL::BIGINT, q.lane;
        END IF;
        dequeued_count := cardinality(statuses);
    END IF;

    IF cardinality(new_keys) > 0 THEN
        -- In the order of the hashes, so that two nodes cannot deadlock.
        INSERT INTO dedupe_keys AS d (event_id, nonce, expires_at, content_hash, hash)
        SELECT event_id, nonce, expires_at, content_hash, hash FROM unnest(new_keys) ORDER BY hash
        ON CONFLICT (hash) DO UPDATE
        SET event_id = excluded.event_id, nonce = excluded.nonce, expires_at = excluded.expires_at,
            content_hash = excluded.content_hash
        WHERE d.expires_at <= now_ms OR d.content_hash IS DISTINCT FROM excluded.content_hash
            -- After a backward step of the clock, the key's age is unknown.
            OR d.content_hash IS NOT NULL AND d.expires_at > excluded.expires_at + 60000;
        GET DIAGNOSTICS changed_count = ROW_COUNT;

        IF changed_count < cardinality(new_keys) THEN
            FOR duplicate_id, original_id, original_nonce IN
                SELECT k.event_id, d.event_id, d.nonce
                FROM unnest(new_keys) k JOIN dedupe_keys d USING (hash)
                WHERE d.hash = ANY (ARRAY(SELECT hash FROM unnest(new_keys)))
                    AND d.event_id <> k.event_id
            LOOP
                duplicate_ids := duplicate_ids || duplicate_id;
                RETURN NEXT;
            END LOOP;
            discarded_ids := ARRAY(SELECT unnest(duplicate_ids) EXCEPT SELECT unnest(retained_ids));
            new_events := ARRAY(SELECT n FROM unnest(new_events) n
                WHERE n.id <> ALL (discarded_ids));
            new_payloads := ARRAY(SELECT n FROM unnest(new_payloads) n
                WHERE n.event_id <> ALL (discarded_ids));
            new_settled := ARRAY(
                SELECT n FROM unnest(new_settled) n
                WHERE n.event_id <> ALL (discarded_ids)
                    AND (n.status = 3 OR n.event_id <> ALL (duplicate_ids))
                UNION ALL
                SELECT ROW(n.id, n.event_id, n.sink_id, n.lane, n.order_key, n.position, n.flags,
                    0, 0, NULL, 3, e.received_at, 'duplicate', NULL, NULL, NULL, NULL, NULL
                )::settled_input_v2
                FROM (
                    SELECT id, event_id, sink_id, lane, order_key, position, flags
                    FROM unnest(new_queue)
                    UNION ALL
                    SELECT id, event_id, sink_id, lane, order_key, position, flags
                    FROM unnest(new_settled) WHERE status <> 3
                ) n JOIN unnest(new_events) e ON e.id = n.event_id
                WHERE e.id = ANY (duplicate_ids));
            new_queue := ARRAY(SELECT n FROM unnest(new_queue) n
                WHERE n.event_id <> ALL (duplicate_ids));
        END IF;

        IF cardinality(renewed_keys) > 0 THEN
            UPDATE dedupe_keys d
            SET event_id = k.event_id, nonce = k.nonce, expires_at = k.expires_at,
                content_hash = k.content_hash
            FROM (SELECT DISTINCT ON (hash) hash, event_id, nonce, expires_at, content_hash
                  FROM unnest(renewed_keys) WITH ORDINALITY
                  ORDER BY hash, ordinality DESC) k
            WHERE d.hash = ANY (ARRAY(SELECT hash FROM unnest(renewed_keys))) AND d.hash = k.hash;
        END IF;
    END IF;

    IF cardinality(new_events) > 0 THEN
        IF EXISTS (SELECT FROM source_pauses) THEN
            new_queue := hold_paused_deliveries_v2(new_queue, new_events);
            RETURN QUERY SELECT NULL::BIGINT, NULL::BIGINT, NULL::BIGINT, id, NULL::BIGINT
            FROM unnest(new_queue) WHERE lane < 0 AND order_key IS NULL;
        END IF;
        INSERT INTO events (
            id, nonce, source_id, received_at, occurred_at, size, delivery_count, caught_as,
            provider, type, title, url, severity, sender_id, sent_by, tag, sealed_address,
            sealed_secret)
        SELECT
            id, nonce, source_id, received_at, occurred_at, size, delivery_count, caught_as,
            provider, type, title, url, severity, sender_id, sent_by, tag, sealed_address,
            sealed_secret
        FROM unnest(new_events);
        INSERT INTO payloads (event_id, packed) SELECT event_id, packed FROM unnest(new_payloads);
        INSERT INTO queue (
            id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
            folded_into, due_at, tried_at, spent_attempts, spent_ms, digest_of, died_of, detail)
        SELECT
            id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
            folded_into, due_at, tried_at, spent_attempts, spent_ms, digest_of, died_of, detail
        FROM unnest(new_queue) WHERE order_key IS NULL;
        GET DIAGNOSTICS changed_count = ROW_COUNT;

        -- Positions follow the commits, not the ids, which come from each node's clock.
        IF changed_count < cardinality(new_queue) THEN
            RETURN QUERY WITH added AS (
                INSERT INTO queue (
                    id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
                    folded_into, due_at, tried_at, spent_attempts, spent_ms, digest_of, died_of,
                    detail)
                SELECT id, event_id, sink_id, lane, order_key,
                    greatest(id, last_position + batch_rank), flags, attempts, generation,
                    folded_into, CASE WHEN last_position IS NULL AND batch_rank = 1 THEN due_at END,
                    tried_at, spent_attempts, spent_ms, digest_of, died_of, detail
                FROM (
                    SELECT id, event_id, sink_id, lane, order_key, flags, attempts, generation,
                        folded_into, due_at, tried_at, spent_attempts, spent_ms, digest_of, died_of,
                        detail,
                        row_number() OVER (PARTITION BY lane, order_key ORDER BY id) AS batch_rank,
                        (SELECT position FROM queue WHERE lane = n.lane AND order_key = n.order_key
                         ORDER BY position DESC LIMIT 1) AS last_position
                    FROM unnest(new_queue) n WHERE order_key IS NOT NULL
                    -- The sort finishes the lookups before the first insert, whose rows they would scan.
                    ORDER BY id
                ) ranked
                RETURNING id, due_at
            ) SELECT NULL::BIGINT, NULL::BIGINT, NULL::BIGINT, id, NULL::BIGINT
            FROM added WHERE due_at IS NULL;
        END IF;
        statuses := statuses || array_fill(0::BIGINT, ARRAY[cardinality(new_queue)]);

        IF cardinality(new_settled) > 0 THEN
            INSERT INTO settled (
                id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
                folded_into, status, settled_at, reason, detail,
                started_at, duration_us, status_code, reply)
            SELECT
                id, event_id, sink_id, lane, order_key, position, flags, attempts, generation,
                folded_into, status, settled_at, reason, detail,
                started_at, duration_us, status_code, reply
            FROM unnest(new_settled);
            statuses := statuses || ARRAY(SELECT status FROM unnest(new_settled));
        END IF;
    END IF;

    PERFORM add_to_totals_v2(node_number, statuses, dequeued_count);
    IF corrected_count > 0 THEN
        UPDATE totals SET dead = dead - corrected_count, delivered = delivered + corrected_count
        WHERE node = node_number;
    END IF;
END $$;

-- Membership and leases use the database's clock, and one lock serializes them.
CREATE FUNCTION lock_cluster_v2(writer_version BIGINT, is_changing BOOLEAN) RETURNS void
LANGUAGE sql AS $$
    SELECT begin_write_v2(writer_version, '{}');
    SELECT pg_advisory_xact_lock(1752134263, -2);
    UPDATE cluster SET version = version + 1 WHERE is_changing;
    SELECT pg_notify('hookrelay', 'cluster') WHERE is_changing;
$$;

CREATE FUNCTION join_cluster_v2(writer_version BIGINT, lease_ms BIGINT)
RETURNS TABLE (id BIGINT, number BIGINT) LANGUAGE sql AS $$
    SELECT lock_cluster_v2(writer_version, true);
    DELETE FROM nodes WHERE expires_at < clock_timestamp();
    INSERT INTO nodes (number, expires_at, shards, addresses)
    SELECT min(candidate), clock_timestamp() + lease_ms * interval '1 ms', '{}', '{}'
    FROM generate_series(1, 256) candidate WHERE candidate NOT IN (SELECT number FROM nodes)
    RETURNING id, number;
$$;

-- A NULL `eligible_shards`, `source_addresses`, `sink_ids` or `sink_shards` keeps the stored value.
CREATE FUNCTION publish_update_v2(
    writer_version BIGINT, node_id BIGINT, eligible_shards BIGINT[], source_addresses TEXT[],
    sink_ids BIGINT[], sink_shards BIGINT[], released_epochs BIGINT[], changed_queue_ids BIGINT[],
    retried_sink_ids BIGINT[]
) RETURNS BIGINT LANGUAGE sql AS $$
    SELECT lock_cluster_v2(writer_version, true);
    UPDATE nodes SET shards = coalesce(eligible_shards, shards),
        addresses = coalesce(source_addresses, addresses),
        file_sink_ids = coalesce(sink_ids, file_sink_ids),
        file_sink_shards = coalesce(sink_shards, file_sink_shards)
    WHERE id = node_id;
    DELETE FROM leases WHERE node = node_id AND epoch = ANY (released_epochs);
    -- An owner that has not read a change within a minute has lost its lease.
    DELETE FROM changed_lanes WHERE changed_at < now() - interval '1 min';
    INSERT INTO changed_lanes (lane, node, version, changed_at, ends_waits)
    SELECT unnest(changed_queue_ids), node_id, version, now(), false FROM cluster
    UNION ALL SELECT unnest(retried_sink_ids), node_id, version, now(), true FROM cluster;
    SELECT node_id;
$$;

CREATE FUNCTION leave_cluster_v2(writer_version BIGINT, node_id BIGINT) RETURNS BIGINT
LANGUAGE sql AS $$
    SELECT lock_cluster_v2(writer_version, true);
    DELETE FROM nodes WHERE id = node_id;
    SELECT node_id;
$$;

-- Renews the node's leases. Returns no rows if the node was evicted. Otherwise the first row has
-- `cluster_version` and `now_micros`. Unless that version is `known_version`, there follows a row
-- for each of the node's leases, and one for each queue that another node has changed since.
CREATE FUNCTION heartbeat_v2(
    writer_version BIGINT, node_id BIGINT, lease_ms BIGINT, known_version BIGINT,
    applied_version BIGINT
) RETURNS TABLE (
    cluster_version BIGINT, now_micros BIGINT, lease_shard BIGINT, lease_epoch BIGINT,
    should_keep BOOLEAN, changed_queue_id BIGINT, retried_sink_id BIGINT
) LANGUAGE plpgsql AS $$
DECLARE
    assigned_shards BIGINT[];
BEGIN
    PERFORM lock_cluster_v2(writer_version, false);
    UPDATE nodes
    SET expires_at = clock_timestamp() + lease_ms * interval '1 ms', obeyed = applied_version
    WHERE id = node_id;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM nodes WHERE expires_at < clock_timestamp();
    IF FOUND THEN
        PERFORM lock_cluster_v2(writer_version, true);
    END IF;

    SELECT version INTO cluster_version FROM cluster;
    now_micros := (extract(epoch FROM clock_timestamp()) * 1e6)::BIGINT;
    RETURN NEXT;
    IF cluster_version <> known_version THEN
        -- Rendezvous hashing: a node that joins or leaves moves only its own share of the shards.
        -- While config files differ, a shard goes to a node that has the most of its sinks.
        assigned_shards := ARRAY(
            SELECT shard FROM (
                SELECT DISTINCT ON (shard) shard, id FROM nodes, unnest(shards) shard
                ORDER BY shard, cardinality(array_positions(file_sink_shards, shard)) DESC,
                    hashint8extended(shard, number)
            ) owners WHERE id = node_id);
        INSERT INTO leases (shard, node) SELECT unnest(assigned_shards), node_id
        ON CONFLICT DO NOTHING;
        RETURN QUERY SELECT cluster_version, now_micros, shard, epoch,
            shard IN (SELECT unnest(assigned_shards)), NULL::BIGINT, NULL::BIGINT
        FROM leases WHERE node = node_id;
        RETURN QUERY SELECT DISTINCT cluster_version, now_micros, NULL::BIGINT, NULL::BIGINT,
            NULL::BOOLEAN, CASE WHEN NOT ends_waits THEN lane END,
            CASE WHEN ends_waits THEN lane END
        FROM changed_lanes WHERE known_version > 0 AND version > known_version AND node <> node_id;
    END IF;
END $$;

-- `content_hash` is set if `hash` is derived from a resource id; see `DedupeKind::LatestContent`.
ALTER TABLE dedupe_keys DROP COLUMN previous_only, ADD COLUMN content_hash BYTEA;

-- Format 1 gave the order key 0 to every message of a chat, push or email sink.
UPDATE queue SET order_key = NULL, position = NULL,
    due_at = CASE WHEN coalesce(folded_into, id) = id THEN coalesce(due_at, 0) END
WHERE order_key = 0;
UPDATE settled SET order_key = NULL, position = NULL WHERE order_key = 0;

-- The flag 8192 is `DeliveryFlags::SUPERSEDED`.
UPDATE settled SET flags = settled.flags | 8192
FROM (
    SELECT sink_id, order_key, max(position) AS position FROM settled
    WHERE status = 1 AND order_key IN (SELECT order_key FROM settled WHERE status > 1)
    GROUP BY sink_id, order_key
) delivered
WHERE settled.status > 1 AND settled.sink_id = delivered.sink_id
    AND settled.order_key = delivered.order_key AND settled.position < delivered.position;
CREATE INDEX settled_replayable ON settled (sink_id, order_key, position)
    WHERE order_key IS NOT NULL AND status > 1 AND flags & 8192 = 0;
