// The mock server's state, and webhook delivery.
import { createHmac, randomUUID } from "node:crypto";
import { request } from "node:http";

/** Only hook URLs with this origin receive deliveries. It is mapped to `state.relay`, a loopback address. */
const PUBLIC_ORIGIN = "https://hooks.example.test";

/** Tests set these fields through /control/set. */
export const state = {
  /** `host:port`, or null while the relay cannot be reached. */
  relay: null,
  repositories: [],
  token: "ghp_test",
  appKeys: [],
  installationTokens: [],
  /** The version that each response reports, or null to omit the header. */
  enterpriseVersion: null,
  /** A hook that names one of these events is rejected. */
  unknownEvents: [],
  pageSize: 100,
  /** Requests per window of the primary rate limit. The window resets after 1 to 2 s. */
  primaryRateLimit: null,
  /** The secondary rate limit rejects every Nth write. 0 disables it. */
  throttleEvery: 0,
  /** `{ method, pathSuffix, status, takesEffect, skip }`: each replaces one response. Status 0 closes the connection. */
  faults: [],
  /** Requests hang once there are this many hooks. */
  stallAtHookCount: null,
  /** The delay between signing an event and sending it. */
  deliveryDelayMs: 0,
  hooks: [],
  /** `METHOD path status` of each request. */
  requests: [],
};

// Above 2^32, like GitHub's ids.
let lastId = 9_000_000_000;
export const nextId = () => ++lastId;
export const formatTimestamp = (millis = Date.now()) => new Date(millis).toISOString().replace(/\.\d+/, "");

function postToRelay(url, headers, body) {
  if (!state.relay || !url.startsWith(`${PUBLIC_ORIGIN}/`)) return 0;
  return new Promise((resolve) => {
    const address = `http://${state.relay}${url.slice(PUBLIC_ORIGIN.length)}`;
    const outgoing = request(address, { method: "POST", headers, agent: false }, (response) => resolve(response.resume().statusCode));
    outgoing.on("error", () => resolve(0)).end(body);
  });
}

/** Sends an event with the hook's current URL and secret, and records the delivery. */
export async function deliverEvent(hook, { event, payload = {}, guid = randomUUID() }, redelivery = false) {
  const [{ url, secret }, body] = [hook.config, JSON.stringify(payload)];
  const headers = { "content-type": "application/json", "x-github-event": event, "x-github-delivery": guid };
  if (secret) headers["x-hub-signature-256"] = `sha256=${createHmac("sha256", secret).update(body).digest("hex")}`;
  if (event !== "ping") await new Promise((resolve) => setTimeout(resolve, state.deliveryDelayMs));
  const code = await postToRelay(url, headers, body);
  const status = code === 0 ? "failed to connect to host" : code < 300 ? "OK" : `Invalid HTTP Response: ${code}`;
  hook.deliveries.unshift({ id: nextId(), guid, delivered_at: formatTimestamp(), redelivery, status, status_code: code, event, payload });
  return code;
}

export function addHook(target, { config, events = ["push"], active = true }) {
  const hook = { id: nextId(), target, events, active, config: { content_type: "form", insecure_ssl: "0", ...config }, deliveries: [] };
  state.hooks.push(hook);
  return hook;
}
