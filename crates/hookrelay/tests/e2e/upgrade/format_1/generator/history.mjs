// Creates events, deliveries in every status, dedupe keys, rejected requests and signals.
import { gzipSync } from "node:zlib";
import { MAX_DURATION, buildBearerHeader, buildApiRequest, buildWebhookRequest, computeHmacSha256Hex, waitUntil } from "./client.mjs";
import { FILE_SECRET } from "./config.mjs";
import { createSink, createSource, createToken } from "./definitions.mjs";

/** Over 1 MiB, so it is stored in chunks. No two chunks are equal. */
const LARGE_PAYLOAD = { title: "Large", lines: Array.from({ length: 600 }, (_, index) => `${index} ${"x".repeat(2000)}`) };

/** Creates a source and a sink, both called `name`, and posts one event. */
async function createRoute(fixture, name, mode, sinkSettings, sourceSettings) {
  await createSink(fixture, name, mode, sinkSettings);
  const source = await createSource(fixture, name, { sinks: [name], ...sourceSettings });
  return fixture.postEvent(source, { type: "example.created", title: `Event for ${name}` });
}

/** Runs with the initial config. */
export async function createPrunedHistory(fixture) {
  const { server, postEvent } = fixture;
  const eventId = await postEvent({ path: "/hooks/old-orders", secret: FILE_SECRET }, { title: "Pruned" });
  await server.postJson("/sinks/removed/pause");
  await postEvent({ path: "/hooks/orphaned", secret: FILE_SECRET }, { title: "Its sink is removed" });
  await waitUntil("retention", () => server.send(buildApiRequest("GET", `/events/${eventId}/raw`), 410).catch(() => false));
  fixture.removedPayloads.add(eventId);
}

export async function createSettledDeliveries(fixture) {
  const { server, waitForStatus, addCheck } = fixture;
  const createDead = async (...parameters) => waitForStatus(await createRoute(fixture, ...parameters), "dead");

  const rejected = await createDead("dead", "reject");
  addCheck("deliveries", buildApiRequest("POST", `/deliveries/${rejected.id}/replay`, {}));
  await createDead("exhausted", "fail", { retry: { first: "10ms", attempts: 3 }, breaker: false });
  await createDead("template-error", "accept", {}, { routes: { "template-error": { payload: "not JSON: {{ payload.title }}" } } });
  await waitForStatus(await fixture.postEvent(await createSource(fixture, "untrusted", { sinks: ["untrusted"] }), { title: "Blocked address" }), "dead");

  const acknowledged = await createDead("acknowledged", "reject");
  await server.postJson(`/deliveries/${acknowledged.id}/acknowledge`, { reason: "obsolete", note: "A test order" });
  const erased = await createDead("erased", "reject");
  await server.postJson(`/events/${erased.eventId}/erase`);
  fixture.removedPayloads.add(erased.eventId);

  const replayed = await createDead("replayed", "reject", { format: "cloudevents", secret: "supplied-secret" });
  await server.postJson("/sinks/replayed/pause");
  await server.postJson(`/deliveries/${replayed.id}/replay`);
  addCheck("deliveries", buildApiRequest("POST", "/sinks/replayed/resume", {}));
}

export async function createPendingDeliveries(fixture) {
  const { server, postEvent, addCheck } = fixture;
  const orders = { path: "/hooks/orders", secret: FILE_SECRET };
  for (const [index, order] of ["a", "b", "a", "a", "b"].entries()) {
    const eventId = await postEvent(orders, { type: "order.updated", title: `Order ${order}`, order, index });
    (fixture.orderedEvents[order] ??= []).push(eventId);
  }
  await postEvent(orders, { type: "customer.created", title: "Filtered" });
  await postEvent({ path: "/hooks/any-name?page=2", secret: FILE_SECRET }, { title: "Wildcard source: żółć 🎉" });

  const settings = { method: "PUT", headers: { "X-Tenant": "acme" }, auth: { bearer: "sink-token" }, success: [409], concurrency: 3, rate: "50/s" };
  await createRoute(fixture, "retrying", "reset", settings);
  const [{ secret }] = (await server.postJson("/sinks/retrying/rotate")).credentials;
  fixture.signingSecrets["/reset/retrying"].push(secret);

  await createSink(fixture, "paused", "accept");
  await server.postJson("/sinks/paused/pause");
  const source = await createSource(fixture, "bodies", { sinks: ["paused"] });
  await postEvent(source, { title: "Compressed", items: Array.from({ length: 100 }, (_, index) => ({ index, status: "completed" })) });
  await postEvent(source, { title: "Compressed without the dictionary", lines: LARGE_PAYLOAD.lines.slice(0, 50) });
  await postEvent(source, LARGE_PAYLOAD);
  await postEvent(source, "name=form&value=1", { "content-type": "application/x-www-form-urlencoded" });
  const email = await createSource(fixture, "email", { provider: "email", sinks: ["paused"], primary_link_labels: ["View incident"] });
  await server.send({ method: "POST", path: email.path, headers: { "x-envelope-from": "bounces@status.example.test" }, body: buildEmail(email.email) });
  addCheck("deliveries", buildApiRequest("POST", "/sinks/paused/resume", {}));

  const paused = await createSource(fixture, "paused", { sinks: ["archive"], severity: "critical", fallback_url: "https://example.test/paused" });
  await server.postJson("/sources/paused/pause");
  await postEvent(paused, { title: "Held by its source" });
  addCheck("deliveries", buildApiRequest("POST", "/sources/paused/resume", {}));
  fixture.eventToCancel = await postEvent(paused, { title: "Cancelled" });
}

const buildEmail = (recipient) => `From: Status <noreply@status.example.test>
To: ${recipient}
Subject: API errors
Date: Sat, 02 Jan 2027 09:00:00 +0000
Message-ID: <42@status.example.test>
Content-Type: multipart/mixed; boundary=part

--part
Content-Type: text/plain

View incident: https://status.example.test/incidents/42
--part
Content-Type: text/csv
Content-Disposition: attachment; filename="errors.csv"

minute,errors
--part--
`.replaceAll("\n", "\r\n");

/** One digest is delivered, one is waiting for a retry, and one has not been built. */
export async function createDigests(fixture) {
  const { server, addCheck } = fixture;
  for (const [name, mode] of [["digest-delivered", "accept"], ["digest-retrying", "retry"], ["digest-waiting", "accept"]]) {
    await createSink(fixture, name, mode, { type: "slack", catch_up: false });
    await server.postJson(`/sinks/${name}/pause`);
    const source = await createSource(fixture, name, { sinks: [name], routes: { [name]: { digest: "2s" } } });
    await waitUntil("the start of a digest window", () => Date.now() % 2000 < 300);
    const titles = [`First of ${name}`, `Second of ${name}`];
    await Promise.all(titles.map((title) => fixture.postEvent(source, { title })));
    fixture.digestTitles[`/${mode}/${name}`] = titles;
    if (name === "digest-waiting") addCheck("deliveries", buildApiRequest("POST", `/sinks/${name}/resume`, {}));
    else await server.postJson(`/sinks/${name}/resume`);
  }
}

export async function createDuplicates(fixture) {
  const { server, addCheck } = fixture;
  const sendFirst = async (request, status) => {
    await server.send(request, status);
    addCheck("duplicates", request);
  };
  const { path, secret } = await createSource(fixture, "deduplicated", { sinks: ["log"] });
  await sendFirst(buildWebhookRequest(path, secret, { title: "By header" }, { "x-event-id": "sender-1" }));
  await sendFirst(buildWebhookRequest(path, secret, { id: "body-1", title: "By body" }));
  await sendFirst(buildWebhookRequest(path, secret, { title: "By the previous request" }));

  const sender = buildBearerHeader(await createToken(fixture, { name: "sender", grants: ["send"] }));
  const buildIngest = (id, mode, fields) =>
    buildApiRequest("POST", "/ingest", { id, url: `${fixture.receiverUrl}/${mode}/${id}`, payload: { type: "invoice.paid", id }, tag: "customer-17", ...fields }, sender);
  const ingestSecret = `whsec_${btoa("signing key of a customer")}`;
  fixture.signingSecrets["/retry/invoice-1"] = [ingestSecret];
  await sendFirst(buildIngest("invoice-1", "retry", { secret: ingestSecret, type: "invoice.sent" }), 202);
  await sendFirst(buildIngest("invoice-2", "block", { secret: "customer-secret", signature: { header: "X-Customer-Signature", prefix: "sha512=", hash: "sha512", encoding: "base64" } }), 202);
  await sendFirst(buildIngest("invoice-3", "accept", { signature: "none" }), 202);
  addCheck("duplicates", buildIngest("invoice-3", "accept", { signature: "none", payload: "different" }), 409);
  addCheck("duplicates", buildApiRequest("GET", "/events/invoice-3", undefined, sender));

  // Mailgun's signature does not cover the body, so its token is valid for one body only.
  await createSource(fixture, "mailgun", { provider: "mailgun", secret: "mailgun-key", tolerance: MAX_DURATION, sinks: ["log"] });
  const [timestamp, token] = [String(Math.floor(Date.now() / 1000)), "single-use-token"];
  const signature = { timestamp, token, signature: computeHmacSha256Hex("mailgun-key", timestamp + token) };
  const buildMailgun = (id) => buildApiRequest("POST", "/hooks/mailgun", { signature, "event-data": { id, event: "failed", timestamp: Number(timestamp) } }, {});
  await server.send(buildMailgun("first"));
  addCheck("duplicates", buildMailgun("second"), 401);
  addCheck("duplicates", buildMailgun("first"));
}

export async function createRejectedRequests(fixture) {
  const { server, addCheck } = fixture;
  await createSource(fixture, "mistyped", { scheme: "timestamped", secret: "mistyped-secret", sinks: ["archive"] });
  const sendRejected = (secret, payload, isCompressed) => {
    const [text, timestamp] = [JSON.stringify(payload), Math.floor(Date.now() / 1000)];
    const headers = { "content-type": "application/json", "x-signature": `t=${timestamp},v1=${computeHmacSha256Hex(secret, `${timestamp}.${text}`)}` };
    if (isCompressed) headers["content-encoding"] = "gzip";
    return server.send({ method: "POST", path: "/hooks/mistyped?attempt=1", headers, body: isCompressed ? gzipSync(text) : text }, 401);
  };
  await sendRejected("correct-secret", { title: "Rejected" });
  await sendRejected("correct-secret", { title: "Rejected and compressed" }, true);
  await sendRejected("correct-secret", LARGE_PAYLOAD);
  await sendRejected("wrong-secret", { title: "Stays rejected" });
  await server.callApi("PATCH", "/sources/mistyped", { settings: { secret: "correct-secret" } });
  await waitUntil("the rejected requests", async () => (await server.getJson("/rejected")).length === 4);
  addCheck("rejected", buildApiRequest("POST", "/rejected/verify", { source: "mistyped" }));
}

export async function acknowledgeSignal({ server }) {
  const isExpected = (signal) => signal.code === "delivery-dead" && signal.sink === "exhausted";
  const { id } = await waitUntil("the signal", async () => (await server.getJson("/signals")).find(isExpected));
  await server.postJson(`/signals/${id}/acknowledge`, { reason: "accepted-loss", note: "The receiver is gone" });
}
