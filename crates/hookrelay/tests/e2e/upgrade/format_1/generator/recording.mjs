// Records what the released binary returns and delivers after the snapshot.
import { buildApiRequest, hashBody } from "./client.mjs";
import { ROTATION_SOURCE } from "./definitions.mjs";

const omitKeys = (object, ...keys) => Object.fromEntries(Object.entries(object).filter(([key]) => !keys.includes(key)));
const pickKeys = (object, ...keys) => Object.fromEntries(keys.map((key) => [key, object[key]]));

/** Adds a check for everything that the API can read. `select` drops what changes with time. */
export async function addReadChecks({ server, addCheck, removedPayloads }) {
  const addRead = (path, options, status = 200) => addCheck("reads", buildApiRequest("GET", path), status, options);
  for (const path of ["/stats", "/attention", "/dead-letter", "/deliveries?limit=1000", "/deliveries?tag=customer-17", "/sinks?limit=1000", "/tokens", "/manifest", "/github/accounts", "/github/hooks"]) {
    addRead(path);
  }
  addRead("/sources?limit=1000", { select: (sources) => sources.map((source) => (source.name === ROTATION_SOURCE ? pickKeys(source, "name") : source)) });
  addRead("/receipts?limit=1000", { allowExtraItems: true, select: (receipts) => receipts.filter(({ change }) => change.step?.to !== "end-overlap") });
  // Only the dashboard shows the time series. Its first three figures are totals.
  addRead("/admin/overview?period=30d", { selectText: (html) => html.match(/<dd>\d+<\/dd>/g).slice(0, 3) });
  addRead("/rejected", { select: (requests) => requests.map((request) => omitKeys(request, "id", "expiresAt")) });
  addRead("/signals", { allowExtraItems: true, select: (signals) => signals.map(selectSignal) });
  addRead("/status", { allowExtraItems: true, select: selectStatus });
  addRead("/events?limit=1000", { select: (events) => events.map((event) => pickKeys(event, "id", "status")) });
  for (const { id, provider } of await server.getJson("/events?limit=1000")) {
    addRead(`/events/${id}`, { select: (event) => (event.body?.length > 1000 ? omitKeys(event, "body") : event) });
    if (removedPayloads.has(id)) addRead(`/events/${id}/raw`, {}, 410);
    else addRead(`/events/${id}/raw`, { hashBody: true });
    if (provider === "email") for (const part of ["links", "attachments"]) addRead(`/events/${id}/${part}`);
  }
}

/** The server resolves or counts other signals as time passes. */
const selectSignal = (signal) => (signal.code === "delivery-dead" && signal.acknowledgement ? omitKeys(signal, "summary") : pickKeys(signal, "id", "code", "source", "sink", "firstSeen"));

const selectStatus = (status) => ({
  ...pickKeys(status, "totals", "oldestPendingAt", "sources", "retention"),
  sinks: status.sinks.map((sink) => (sink.name === "log" ? pickKeys(sink, "name") : sink)),
  alerts: status.alerts.map((alert) => (alert.topic.includes("silent") ? alert : pickKeys(alert, "topic"))),
});

/** Sends the request of each check, and returns it with the expected response. */
export async function recordChecks(server, checks) {
  const exchanges = [];
  for (const { request, status, options } of checks) {
    const { bytes, json } = await server.send(request, status);
    const expected = { status, allowExtraItems: options.allowExtraItems };
    if (options.hashBody) expected.bodySha256 = hashBody(bytes);
    else if (options.selectText) expected.bodyIncludes = options.selectText(String(bytes));
    else if (json?.error) expected.json = { error: pickKeys(json.error, "code") };
    else if (json?.receipt && !options.keepReceipt) expected.json = omitKeys(json, "receipt");
    else if (json && options.compareBody !== false) expected.json = options.select?.(json) ?? json;
    exchanges.push({ request, expected });
  }
  return exchanges;
}

const VARIABLE_HEADERS = ["host", "user-agent", "content-length", "webhook-timestamp", "webhook-signature"];
const ID_HEADERS = ["webhook-id", "idempotency-key", "x-hookrelay-delivery-id", "x-hookrelay-event-id", "x-event-id", "x-github-delivery"];

/** An event that is not in `storedEventIds` was created after the snapshot, so its ids vary. */
export function describeDelivery({ digestTitles, signingSecrets }, storedEventIds, { method, path, headers, body }) {
  if (digestTitles[path]) return { method, path, bodyIncludes: digestTitles[path] };
  const variable = storedEventIds.has(headers["x-hookrelay-event-id"]) ? VARIABLE_HEADERS : [...VARIABLE_HEADERS, ...ID_HEADERS];
  return { method, path, headers: omitKeys(headers, ...variable), bodySha256: hashBody(body), signingSecrets: signingSecrets[path] };
}
