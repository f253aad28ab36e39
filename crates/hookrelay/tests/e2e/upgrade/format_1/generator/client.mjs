// The server under test, an HTTP client for it, and request signing.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { createHash, createHmac } from "node:crypto";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

export const ADMIN_TOKEN = "hkr_admin-token-of-the-format-1-fixture";
/** The longest duration that the server accepts. */
export const MAX_DURATION = "3650d";

export const hashBody = (body) => createHash("sha256").update(body).digest("hex");
export const computeHmacSha256Hex = (secret, text) => createHmac("sha256", secret).update(text).digest("hex");
export const buildBearerHeader = (token) => ({ authorization: `Bearer ${token}` });

/** Polls until `condition` returns a truthy value, and returns that value. */
export async function waitUntil(description, condition) {
  for (const deadline = Date.now() + 60_000; Date.now() < deadline; await sleep(100)) {
    const value = await condition();
    if (value) return value;
  }
  throw new Error(`timed out waiting for ${description}`);
}

/** A request with the admin token, unless `headers` replaces it. */
export function buildApiRequest(method, path, body, headers = buildBearerHeader(ADMIN_TOKEN)) {
  if (body === undefined) return { method, path, headers };
  return { method, path, headers: { ...headers, "content-type": "application/json" }, body: JSON.stringify(body) };
}

/** A request with an `X-Signature` that holds no timestamp, so that it stays valid. */
export function buildWebhookRequest(path, secret, payload, extraHeaders = {}) {
  const body = typeof payload === "string" ? payload : JSON.stringify(payload);
  const headers = { "content-type": "application/json", "x-signature": computeHmacSha256Hex(secret, body), ...extraHeaders };
  return { method: "POST", path, headers, body };
}

export class Server {
  #binary;
  #options;
  #child;

  constructor(binary, directory, environment) {
    this.#binary = binary;
    this.#options = { cwd: directory, env: { HOOKRELAY_LISTEN: "127.0.0.1:0", ...environment } };
  }

  async start() {
    this.#child = spawn(this.#binary, ["serve"], { ...this.#options, stdio: ["ignore", "ignore", "pipe"] });
    const lines = [];
    this.address = await new Promise((resolve, reject) => {
      this.#child.on("close", () => reject(new Error(`the server exited:\n${lines.join("\n")}`)));
      createInterface(this.#child.stderr).on("line", (line) => {
        lines.push(line);
        if (line.includes('"message":"listening"')) resolve(JSON.parse(line).address);
      });
    });
  }

  async stop(signal = "SIGTERM") {
    if (this.#child?.kill(signal)) await once(this.#child, "exit");
  }

  runCommand(...commandArguments) {
    execFileSync(this.#binary, commandArguments, this.#options);
  }

  /** Fails unless the response has `expectedStatus`. */
  async send({ method, path, headers, body }, expectedStatus = 200) {
    const response = await fetch(`http://${this.address}${path}`, { method, headers, body, redirect: "manual" });
    const bytes = Buffer.from(await response.arrayBuffer());
    assert.equal(response.status, expectedStatus, `${method} ${path}: ${bytes}`);
    const isJson = response.headers.get("content-type")?.startsWith("application/json");
    return { headers: response.headers, bytes, json: isJson ? JSON.parse(bytes) : undefined };
  }

  async callApi(method, path, body, headers) {
    return (await this.send(buildApiRequest(method, path, body, headers))).json;
  }

  getJson(path) {
    return this.callApi("GET", path);
  }

  postJson(path, body = {}, headers = undefined) {
    return this.callApi("POST", path, body, headers);
  }
}
