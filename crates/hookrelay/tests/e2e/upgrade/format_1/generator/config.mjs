// The config file, before and after its edit.
import { MAX_DURATION, hashBody } from "./client.mjs";

export const FILE_SECRET = "file-source-secret";
export const FILE_SLUG = "fileSlug0123456789abcd";
export const ORDERED_SECRET = `whsec_${btoa("signing key of the ordered sink")}`;

/** The first version prunes payloads, and has names that the second renames or removes. */
export const buildInitialConfig = (receiverUrl) => `
retention = { payloads = "1s" }

[sources.old-orders]
scheme = "sha256"
secret = "${FILE_SECRET}"
sinks = ["old-archive"]

[sources.orphaned]
scheme = "sha256"
secret = "${FILE_SECRET}"
sinks = ["removed"]

[sinks.old-archive]
type = "webhook"
url = "${receiverUrl}/accept/archive"
signature = "none"

[sinks.removed]
type = "log"
`;

export const buildConfig = (receiverUrl, receiverHost) => `public_url = "https://hooks.example.test"
smtp = { address = "relay@mail.example.test" }
alerts = { sinks = ["log"], cooldown = "${MAX_DURATION}" }
ingest = { allow_networks = ["${receiverHost}"], timeout = "10m", retry = { first = "1s" } }

[sources.orders]
renamed_from = "old-orders"
scheme = "sha256"
secret = "${FILE_SECRET}"
sinks = ["archive", "ordered"]
filter = { types = ["order.*"] }
routes.ordered = { order_by = "payload.order" }

[sources.private]
slug_hash = "${hashBody(FILE_SLUG)}"
sinks = ["archive"]

[sources."*"]
scheme = "sha256"
secret = "${FILE_SECRET}"
sinks = ["blocked"]

[sinks.archive]
renamed_from = "old-archive"
type = "webhook"
url = "${receiverUrl}/accept/archive"
signature = "none"

[sinks.ordered]
type = "webhook"
url = "${receiverUrl}/retry/ordered"
secret = "${ORDERED_SECRET}"
timeout = "10m"
retry = { first = "1s" }

[sinks.blocked]
type = "webhook"
url = "${receiverUrl}/block/file"
signature = "sha256"
secret = "file-sink-secret"
timeout = "10m"

# Overrides the managed sink that the first start created.
[sinks.log]
type = "log"
`;
