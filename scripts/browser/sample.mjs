// Starts a relay on loopback and populates it with sample data for a fictional shop.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const ADMIN_TOKEN = `hkr_${crypto.randomUUID()}`;

/** @param {string} receiverUrl */
const buildConfig = (receiverUrl) => `
[sources]
stripe = { provider = "stripe", secret = "whsec_sample", sinks = ["billing"] }
github = { provider = "github", secret = "sample", sinks = ["deploys", "team"] }
alerts = { provider = "alertmanager", secret = "sample", sinks = ["team"] }

[sinks]
billing = { type = "webhook", url = "${receiverUrl}/billing", secret = "sample" }
deploys = { type = "webhook", url = "${receiverUrl}/deploys", secret = "sample" }
team = { type = "log" }
`;

/**
 * @param {string} binary
 * @param {boolean} hasSampleData If false, the relay keeps its first-start state.
 */
export async function startRelay(binary, hasSampleData) {
  const directory = mkdtempSync(join(tmpdir(), "hookrelay-sample-"));
  const receiver = createServer((request, response) => {
    const [status, responseBody] = request.headers["x-event-type"] === "order.refunded"
      ? [422, '{"error":"order 10482 is already closed"}']
      : [request.url === "/warehouse" && request.headers["x-delivery-attempt"] === "1" && request.headers["x-event-type"] === "order.paid" ? 503 : 200, "ok"];
    request.resume().on("end", () => response.writeHead(status).end(responseBody));
  });
  await once(receiver.listen(0, "127.0.0.1"), "listening");
  const receiverUrl = `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (receiver.address()).port}`;
  if (hasSampleData) writeFileSync(join(directory, "hookrelay.toml"), buildConfig(receiverUrl));
  const child = spawn(resolve(binary), ["serve", "--listen", "127.0.0.1:0"], {
    cwd: directory,
    env: { HOOKRELAY_ADMIN_TOKEN: ADMIN_TOKEN },
  });
  process.on("exit", () => {
    child.kill("SIGKILL");
    rmSync(directory, { recursive: true, force: true, maxRetries: 5 });
  });
  let url = "";
  for await (const line of createInterface(child.stderr)) {
    const entry = JSON.parse(line);
    if (entry.message !== "listening") continue;
    url = `http://${entry.address}`;
    break;
  }
  child.stderr.resume();

  /** @type {(path: string, body?: object) => Promise<any>} */
  const callApi = async (path, body) => {
    const headers = { authorization: `Bearer ${ADMIN_TOKEN}` };
    const response = await fetch(url + path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
    if (!response.ok) throw new Error(`${path}: ${await response.text()}`);
    return response.json();
  };
  if (hasSampleData) {
    insertTimeSeries(join(directory, "hookrelay-data", "hookrelay.db"));
    await createSampleData(callApi, url, receiverUrl);
  }
  return { url, callApi };
}

/**
 * @param {(path: string, body?: object) => Promise<any>} callApi
 * @param {string} url
 * @param {string} receiverUrl
 */
async function createSampleData(callApi, url, receiverUrl) {
  await callApi("/sinks", { name: "warehouse", settings: { type: "webhook", url: `${receiverUrl}/warehouse`, retry: { first: "200ms" } } });
  const routes = { team: { filter: { when: "payload.total > 500" } } };
  await callApi("/sources", { name: "shop", settings: { secret: "sample", sinks: ["warehouse", "team"], routes } });
  await callApi("/tokens", { name: "support", grants: ["read", "payloads", "retry"] });
  await fetch(`${url}/hooks/stripe`, { method: "POST", body: "{}" });
  /** @type {(type: string, id: number, total: number) => Promise<unknown>} */
  const sendOrder = (type, id, total) => {
    const items = [{ sku: "TEA-SENCHA-100", quantity: 2, gift: false }];
    const body = JSON.stringify({ type: `order.${type}`, title: `Order ${id} was ${type}`, order_id: id, total, items });
    return callApi("/sources/shop/send", { body });
  };
  await sendOrder("placed", 10481, 64);
  await callApi("/sources/alerts/send", {});
  await sendOrder("refunded", 10482, 129);
  await callApi("/sources/github/send", {});
  await sendOrder("paid", 10483, 840);
  await callApi("/sources/stripe/send", {});
  while ((await callApi("/stats")).pending > 0) await sleep(100);
}

/**
 * Inserts 24 hours of synthetic time series counts for the charts.
 * @param {string} databasePath
 */
function insertTimeSeries(databasePath) {
  const latestBucket = Math.floor(Date.now() / 1_800_000);
  const rows = Array.from({ length: 48 }, (_, age) => {
    const noise = Math.abs(Math.sin(age * 12.9898) * 437.585) % 1;
    const received = Math.round(1900 - 1150 * Math.cos((age + 17) / 7.6) + 520 * noise);
    const outage = Math.max(0, 4 - Math.abs(age - 15));
    const failed = Math.round(outage * 38 + noise * noise * 16);
    const [slowFraction, delivered] = [0.02 + 0.07 * noise + 0.06 * outage, Math.round(received * 1.6)];
    const latencyBuckets = [0, 0.02, 0.2, 0.72 - slowFraction, 1 - slowFraction, 1, 1, 1, 1, 1, 1, 1, 1].map((fraction) => Math.round(fraction * delivered));
    return [received, delivered, failed, 0, ...latencyBuckets].map((count, seriesIndex) => `(30, ${latestBucket - age}, ${seriesIndex}, ${count})`);
  });
  const pythonScript = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.stdin.read())";
  execFileSync("python3", ["-c", pythonScript, databasePath], { input: `INSERT INTO traffic VALUES ${rows.flat().join(",")};` });
}
