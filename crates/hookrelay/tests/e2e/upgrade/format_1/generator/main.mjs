// Generates one fixture. See ../README.md.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { gzipSync } from "node:zlib";
import { ADMIN_TOKEN, Server, buildWebhookRequest, waitUntil } from "./client.mjs";
import { ORDERED_SECRET, buildConfig, buildInitialConfig } from "./config.mjs";
import { ROTATION_SOURCE, createDefinitions, createGithubRecords, createTokensAndSessions, startGithubRotation } from "./definitions.mjs";
import * as history from "./history.mjs";
import { startGithubMock, startReceiver } from "./mocks.mjs";
import { createPlanTargets, createPlans } from "./plans.mjs";
import { addReadChecks, describeDelivery, recordChecks } from "./recording.mjs";

/** The test replays the groups in this order. */
const CHECK_GROUPS = ["reads", "duplicates", "plans", "credentials", "sessions", "github", "rejected", "deliveries"];
/** The server saves watermarks and time series every 5 s. */
const FLUSH_DELAY_MS = 6000;

const [binary, databaseUrl] = process.argv.slice(2);
assert(binary, "usage: node main.mjs BINARY [POSTGRES_URL]");
const [storeName, host] = databaseUrl ? ["postgres", "127.86.1.2"] : ["sqlite", "127.86.1.1"];
const [receiverAddress, githubAddress] = [`${host}:18601`, `${host}:18602`];
const outputDirectory = join(import.meta.dirname, "..", storeName);
const workDirectory = mkdtempSync(join(tmpdir(), "hookrelay-fixture-"));

const server = new Server(resolve(binary), workDirectory, { HOOKRELAY_ADMIN_TOKEN: ADMIN_TOKEN, HOOKRELAY_DATABASE: databaseUrl });
const receiver = await startReceiver(receiverAddress);
const github = await startGithubMock(githubAddress);
const checks = Object.fromEntries(CHECK_GROUPS.map((group) => [group, []]));
const fixture = {
  server,
  github,
  receiverUrl: `http://${receiverAddress}`,
  /** Standard Webhooks secrets, by the receiver's path. */
  signingSecrets: { "/retry/ordered": [ORDERED_SECRET] },
  /** By the receiver's path. */
  digestTitles: {},
  /** Event ids, by order key. */
  orderedEvents: {},
  removedPayloads: new Set(),
  /** Adds a request to send after the snapshot. */
  addCheck: (group, request, status = 200, options = {}) => checks[group].push({ request, status, options }),
  postEvent: async ({ path, secret }, payload, headers) => (await server.send(buildWebhookRequest(path, secret, payload, headers))).json.eventId,
  /** Returns the event's first delivery. */
  waitForStatus: (eventId, status) =>
    waitUntil(`${eventId} to be ${status}`, async () => {
      const event = await server.getJson(`/events/${eventId}`);
      return event.status === status && event.deliveries[0];
    }),
};

async function restartWithConfig(config) {
  await server.stop();
  writeFileSync(join(workDirectory, "hookrelay.toml"), config);
  await server.start();
}

async function populateStore() {
  // A start without a config file creates `inbox` and `log`.
  await server.start();
  await restartWithConfig(buildInitialConfig(fixture.receiverUrl));
  await history.createPrunedHistory(fixture);
  await restartWithConfig(buildConfig(fixture.receiverUrl, host));
  await createDefinitions(fixture);
  const planToken = await createTokensAndSessions(fixture);
  await createGithubRecords(fixture);
  await history.createSettledDeliveries(fixture);
  await history.createPendingDeliveries(fixture);
  await history.createDigests(fixture);
  await history.createDuplicates(fixture);
  await history.createRejectedRequests(fixture);
  await history.acknowledgeSignal(fixture);
  const changes = await createPlanTargets(fixture);
  // Late, because PostgreSQL keeps its row in `changed_lanes` for one minute.
  const [{ id }] = (await server.getJson(`/events/${fixture.eventToCancel}`)).deliveries;
  await server.postJson(`/deliveries/${id}/cancel`);
  await startGithubRotation(fixture);
  await createPlans(fixture, changes, planToken);
  await sleep(FLUSH_DELAY_MS);
}

function writeSnapshot() {
  const writeCompressed = (name, bytes) => writeFileSync(join(outputDirectory, name), gzipSync(bytes, { level: 9 }));
  mkdirSync(outputDirectory, { recursive: true });
  if (databaseUrl) {
    const options = ["--no-owner", "--no-privileges", "--inserts", databaseUrl];
    const dump = execFileSync("pg_dump", options, { encoding: "utf8", maxBuffer: Infinity });
    // Without psql's meta-commands, any client can run the dump.
    writeCompressed("dump.sql.gz", dump.replaceAll(/^(\\(un)?restrict |-- Dumped ).*\n/gm, ""));
  } else {
    server.runCommand("db", "backup", "backup.db");
    writeCompressed("hookrelay.db.gz", readFileSync(join(workDirectory, "backup.db")));
  }
  copyFileSync(join(workDirectory, "hookrelay.toml"), join(outputDirectory, "hookrelay.toml"));
  writeFileSync(join(outputDirectory, "key"), readFileSync(join(workDirectory, "hookrelay-data/key")));
  writeFileSync(join(outputDirectory, "admin-token"), `${ADMIN_TOKEN}\n`);
}

/** Formats each array item on one line. */
function formatJson(value, indent = "") {
  const inner = `${indent}  `;
  if (Array.isArray(value)) return `[\n${value.map((item) => inner + JSON.stringify(item)).join(",\n")}\n${indent}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{\n${Object.entries(value).map(([key, item]) => `${inner}"${key}": ${formatJson(item, inner)}`).join(",\n")}\n${indent}}`;
}

async function writeManifest(snapshotTimeMs) {
  const isRotating = async () => (await server.getJson(`/sources/${ROTATION_SOURCE}`)).rotations.length > 0;
  assert(await isRotating(), `the rotation of ${ROTATION_SOURCE} finished before the snapshot`);
  const githubState = {};
  for (const key of ["repositories", "appKeys", "hooks"]) githubState[key] = await github.sendControlCommand("get", key);
  for (const hook of githubState.hooks) hook.deliveries = [];
  const storedEventIds = new Set((await server.getJson("/events?limit=1000")).map(({ id }) => id));
  await addReadChecks(fixture);

  await waitUntil("the end of the rotation", async () => !(await isRotating()));
  const exchanges = {};
  for (const group of CHECK_GROUPS) exchanges[group] = await recordChecks(server, checks[group]);
  receiver.unblock();
  const finalStats = await waitUntil("an empty queue", async () => {
    const stats = await server.getJson("/stats");
    return stats.pending === 0 && stats;
  });
  const deliveries = receiver.requests.map((request) => describeDelivery(fixture, storedEventIds, request));
  const orderedEvents = Object.values(fixture.orderedEvents);
  const manifest = { snapshotTimeMs, receiverAddress, githubAddress, githubState, rotatingSource: ROTATION_SOURCE, exchanges, deliveries, orderedEvents, finalStats };
  writeFileSync(join(outputDirectory, "manifest.json"), `${formatJson(manifest)}\n`);
}

try {
  await populateStore();
  receiver.startBlockingAndRecording();
  writeSnapshot();
  await writeManifest(Date.now());
} finally {
  await server.stop("SIGKILL");
  receiver.stop();
  github.stop();
  rmSync(workDirectory, { recursive: true });
}
