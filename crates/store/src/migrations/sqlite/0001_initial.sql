-- Times are Unix milliseconds. The column order is relied on by rows.rs and by `db copy`, and is
-- the same on PostgreSQL.

CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- Every name that a source or sink has had. The id outlives a rename.
CREATE TABLE identities (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    id INTEGER NOT NULL,
    latest INTEGER NOT NULL,
    PRIMARY KEY (kind, name)
) WITHOUT ROWID;
CREATE UNIQUE INDEX identities_by_id ON identities (kind, id) WHERE latest = 1;
INSERT INTO identities VALUES ('source', 'ingest', 0, 1), ('sink', 'ingest', 0, 1);

CREATE TABLE pauses (sink_id INTEGER PRIMARY KEY);
CREATE TABLE source_pauses (source_id INTEGER PRIMARY KEY);

CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    nonce INTEGER NOT NULL,
    source_id INTEGER NOT NULL,
    received_at INTEGER NOT NULL,
    occurred_at INTEGER,
    size INTEGER NOT NULL,
    delivery_count INTEGER NOT NULL,
    caught_as TEXT, -- the name that the sender used, under the `*` source
    provider TEXT NOT NULL,
    type TEXT NOT NULL,
    title TEXT NOT NULL,
    url TEXT,
    severity TEXT NOT NULL,
    sender_id TEXT,
    sent_by TEXT, -- this and the rest are for /ingest
    tag TEXT,
    sealed_address BLOB,
    sealed_secret BLOB
);
CREATE INDEX events_by_source ON events (source_id);
CREATE INDEX events_by_tag ON events (tag) WHERE tag IS NOT NULL;

CREATE TABLE payloads (event_id INTEGER PRIMARY KEY, packed BLOB NOT NULL);

-- Pending deliveries. A delivery is either here or in `settled`.
CREATE TABLE queue (
    id INTEGER PRIMARY KEY,
    event_id INTEGER NOT NULL,
    sink_id INTEGER NOT NULL,
    lane INTEGER NOT NULL, -- negative while its source is paused
    order_key INTEGER,
    position INTEGER, -- its place among those of its order key
    flags INTEGER NOT NULL, -- see `Flags`
    attempts INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    folded_into INTEGER, -- the delivery whose message stands for this one; its own id if it leads
    due_at INTEGER, -- 0: not tried yet. NULL: behind another of its order key, or folded
    tried_at INTEGER,
    spent_attempts INTEGER NOT NULL,
    spent_ms INTEGER NOT NULL,
    digest_of INTEGER, -- the source whose digest it waits for
    died_of TEXT, -- the reason that it had before a replay
    detail TEXT
);
CREATE INDEX queue_due ON queue (lane, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX queue_order ON queue (lane, order_key, position) WHERE order_key IS NOT NULL;
CREATE INDEX queue_digests ON queue (lane, digest_of) WHERE digest_of IS NOT NULL;
CREATE INDEX queue_folds ON queue (folded_into) WHERE folded_into IS NOT NULL;

CREATE TABLE settled (
    id INTEGER PRIMARY KEY,
    event_id INTEGER NOT NULL,
    sink_id INTEGER NOT NULL,
    lane INTEGER NOT NULL,
    order_key INTEGER,
    position INTEGER,
    flags INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    folded_into INTEGER,
    status INTEGER NOT NULL, -- 1 delivered, 2 dead, 3 filtered
    settled_at INTEGER NOT NULL,
    reason TEXT,
    detail TEXT,
    -- The attempt that delivered it. Most deliveries need only one, and so no row in `attempts`.
    started_at INTEGER,
    duration_us INTEGER,
    status_code INTEGER,
    reply TEXT
);
CREATE INDEX settled_by_sink ON settled (sink_id);
CREATE INDEX settled_undelivered ON settled (status) WHERE status > 1;
-- Dead, and neither cancelled nor acknowledged.
CREATE INDEX settled_unattended ON settled (reason, sink_id, settled_at)
    WHERE status = 2 AND reason <> 'cancelled' AND flags & 8 = 0;

CREATE TABLE attempts (
    delivery_id INTEGER NOT NULL,
    number INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    duration_us INTEGER NOT NULL,
    status_code INTEGER,
    error_kind TEXT,
    error TEXT,
    reply TEXT,
    PRIMARY KEY (delivery_id, number)
) WITHOUT ROWID;

-- Deliveries by status, so that nobody counts the history.
CREATE TABLE totals (
    node INTEGER PRIMARY KEY,
    pending INTEGER NOT NULL,
    delivered INTEGER NOT NULL,
    dead INTEGER NOT NULL,
    filtered INTEGER NOT NULL
);
INSERT INTO totals VALUES (0, 0, 0, 0, 0);

CREATE TABLE receipts (
    id INTEGER PRIMARY KEY,
    applied_at INTEGER NOT NULL,
    affected INTEGER NOT NULL,
    caller TEXT NOT NULL,
    change TEXT NOT NULL,
    effects TEXT NOT NULL,
    plan TEXT UNIQUE -- so that a plan is applied once
);

-- Definitions, tokens and whatever else is managed at run time. See queries/records.rs.
CREATE TABLE records (
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    revision INTEGER NOT NULL,
    sealed BLOB,
    PRIMARY KEY (kind, key)
);
CREATE INDEX records_by_revision ON records (revision);
INSERT INTO meta VALUES ('revision', '0');

CREATE TABLE plans (
    id TEXT PRIMARY KEY,
    caller TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    sealed BLOB NOT NULL
);
CREATE INDEX plans_expiry ON plans (expires_at);

-- The dashboard's sessions and one-time links.
CREATE TABLE sessions (hash TEXT PRIMARY KEY, expires_at INTEGER NOT NULL, sealed BLOB NOT NULL);

-- Counts for charts. See queries/traffic.rs.
CREATE TABLE traffic (
    minutes INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    measure INTEGER NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (minutes, slot, measure)
);

-- A signal without a source or sink has '' there.
CREATE TABLE signals (
    code TEXT NOT NULL,
    source TEXT NOT NULL,
    sink TEXT NOT NULL,
    first_seen INTEGER NOT NULL,
    last_seen INTEGER NOT NULL,
    count INTEGER NOT NULL,
    resolved_at INTEGER,
    ack_at INTEGER,
    ack_by TEXT,
    ack_reason TEXT,
    ack_note TEXT,
    PRIMARY KEY (code, source, sink)
);

-- What was last said about each topic of signals.
CREATE TABLE alerts (
    topic TEXT PRIMARY KEY,
    told_at INTEGER NOT NULL,
    is_open INTEGER NOT NULL,
    error TEXT
);

-- Of dead deliveries.
CREATE TABLE acknowledgements (
    delivery_id INTEGER PRIMARY KEY,
    ack_at INTEGER NOT NULL,
    ack_by TEXT NOT NULL,
    ack_reason TEXT NOT NULL,
    ack_note TEXT
);

-- See `Mark`.
CREATE TABLE marks (
    kind INTEGER NOT NULL,
    id INTEGER NOT NULL,
    value INTEGER NOT NULL,
    PRIMARY KEY (kind, id)
);

-- The quarantine.
CREATE TABLE rejected (
    id INTEGER PRIMARY KEY,
    source_id INTEGER NOT NULL,
    received_at INTEGER NOT NULL,
    size INTEGER NOT NULL,
    address TEXT NOT NULL,
    reason TEXT NOT NULL,
    sealed BLOB NOT NULL
);
CREATE INDEX rejected_by_source ON rejected (source_id, id);

-- The bodies of large payloads and rejected requests, in parts. `total` is the whole length.
CREATE TABLE large_bodies (
    owner INTEGER NOT NULL,
    start INTEGER NOT NULL,
    total INTEGER NOT NULL,
    packed BLOB NOT NULL,
    PRIMARY KEY (owner, start)
);

CREATE TABLE erasures (event_id INTEGER PRIMARY KEY);

-- Events that one transaction sets apart. It is empty in between.
CREATE TABLE picked (event_id INTEGER PRIMARY KEY);

-- Signatures that do not cover the body, each with the body that it first came with.
CREATE TABLE single_use (
    token BLOB PRIMARY KEY,
    body_hash BLOB NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX single_use_expiry ON single_use (expires_at);

-- Dedupe keys. See keys.rs.
CREATE TABLE key_log (id INTEGER PRIMARY KEY, entries BLOB NOT NULL);
CREATE TABLE key_runs (id INTEGER PRIMARY KEY, expires_at INTEGER NOT NULL, filter BLOB NOT NULL);
CREATE TABLE key_buckets (id INTEGER PRIMARY KEY, entries BLOB NOT NULL);
