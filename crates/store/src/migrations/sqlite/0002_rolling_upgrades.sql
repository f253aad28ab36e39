-- For each format from 2 on, the oldest format whose nodes may write to it.
CREATE TABLE formats (version INTEGER PRIMARY KEY, min_writer_version INTEGER NOT NULL);
INSERT INTO formats (version, min_writer_version) VALUES (2, 2);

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
