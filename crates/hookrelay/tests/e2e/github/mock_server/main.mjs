// A mock GitHub Enterprise Server on loopback. Prints its port; tests configure it through /control/.
import { generateKeyPairSync, verify } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { checkRequest, buildCheckedResponse, matchOperation, violations } from "./contract.mjs";
import { performOperation } from "./operations.mjs";
import { addHook, deliverEvent, state } from "./state.mjs";

const APP_ID = 42;
const rateLimits = { writeCount: 0, remaining: 0, reset: 0, blockedUntil: 0 };

function isAppJwt(token) {
  const [header, claims, signature = ""] = token.split(".");
  const isSigned = (key) => verify("sha256", `${header}.${claims}`, key, Buffer.from(signature, "base64url"));
  if (!state.appKeys.some(isSigned)) return false;
  const [{ alg }, { iss, iat, exp }] = [header, claims].map((part) => JSON.parse(Buffer.from(part, "base64url")));
  const now = Date.now() / 1000;
  return alg === "RS256" && iss === APP_ID && iat <= now && now < exp && exp <= now + 600;
}

/** Returns an error response if the primary or secondary rate limit applies. Adds the primary limit's headers to `headers`. */
function applyRateLimits(method, headers) {
  const now = Date.now();
  if (now < rateLimits.blockedUntil) violations.push("a request arrived before retry-after had elapsed");
  if (state.primaryRateLimit) {
    if (rateLimits.remaining <= 0 && now >= rateLimits.reset * 1000) rateLimits.remaining = state.primaryRateLimit;
    if (rateLimits.remaining > 0) rateLimits.reset = Math.ceil(now / 1000) + 1;
    // Simulates another client that uses the last request of the window, so this client gets no warning.
    const isExhausted = --rateLimits.remaining <= 0;
    Object.assign(headers, { "x-ratelimit-remaining": Math.max(rateLimits.remaining, 0), "x-ratelimit-reset": rateLimits.reset });
    if (rateLimits.remaining < 0) violations.push("a request arrived before the rate limit was reset");
    if (isExhausted) return [403, { message: "API rate limit exceeded" }];
  }
  if (method === "GET" || !state.throttleEvery || ++rateLimits.writeCount % state.throttleEvery) return undefined;
  rateLimits.blockedUntil = now + 990;
  return [429, { message: "You have exceeded a secondary rate limit" }, { "retry-after": 1 }];
}

function takeFault(method, path) {
  const fault = state.faults.find((candidate) => candidate.method === method && path.endsWith(candidate.pathSuffix));
  if (!fault || fault.skip-- > 0) return undefined;
  state.faults = state.faults.filter((candidate) => candidate !== fault);
  return fault;
}

function handleApiRequest(request, url, body, headers) {
  const path = url.pathname.replace(/^\/api\/v3/, "");
  const { operation, parameters } = matchOperation(request.method, path);
  if (!operation) return [404];
  checkRequest(operation, request, url.searchParams, body);
  const token = request.headers.authorization?.replace(/^Bearer /, "") ?? "";
  const isApp = state.installationTokens.includes(token);
  const isAuthenticated = path.startsWith("/app") ? isAppJwt(token) : isApp || token === state.token;
  const runOperation = () => performOperation(operation, { ...parameters, url, body, isApp });
  const fault = takeFault(request.method, path);
  if (fault?.takesEffect) runOperation();
  const [status, partialBody, extraHeaders] = fault
    ? [fault.status, { message: "Injected fault" }, fault.headers]
    : isAuthenticated ? (applyRateLimits(request.method, headers) ?? runOperation()) : [401, { message: "Bad credentials" }];
  Object.assign(headers, extraHeaders, state.enterpriseVersion && { "x-github-enterprise-version": state.enterpriseVersion });
  state.requests.push(`${request.method} ${path} ${status}`);
  return [status, status && buildCheckedResponse(operation, status, partialBody)];
}

const CONTROL_HANDLERS = {
  set: (changes) => void Object.assign(state, changes),
  get: (key) => ({ ...state, violations })[key],
  addHook: ({ target, ...hook }) => addHook(target, hook).id,
  editHook: ({ id, ...changes }) => void Object.assign(state.hooks.find((hook) => hook.id === id), changes),
  /** Sends `event` to each subscribed hook on `target`, and returns the response status codes. */
  emit: ({ target, event, payload }) => {
    const isSubscribed = (hook) => hook.target === target && hook.active && hook.events.some((name) => name === event || name === "*");
    return Promise.all(state.hooks.filter(isSubscribed).map((hook) => deliverEvent(hook, { event, payload })));
  },
  /** Registers a new App key and returns the private key as PKCS#1 PEM, as GitHub does. */
  newKey: () => {
    const encoding = { type: "pkcs1", format: "pem" };
    const pair = generateKeyPairSync("rsa", { modulusLength: 2048, publicKeyEncoding: encoding, privateKeyEncoding: encoding });
    state.appKeys.push(pair.publicKey);
    return pair.privateKey;
  },
};

const server = createServer(async (request, response) => {
  const [url, bodyText, headers] = [new URL(request.url, `http://${request.headers.host}`), await text(request).catch(() => ""), {}];
  const body = bodyText ? JSON.parse(bodyText) : undefined;
  const control = CONTROL_HANDLERS[url.pathname.replace("/control/", "")];
  if (control) return response.end(JSON.stringify((await control(body)) ?? null));
  const [status, responseBody] = handleApiRequest(request, url, body, headers);
  if (state.stallAtHookCount !== null && state.hooks.length >= state.stallAtHookCount) return undefined;
  if (!status) return request.socket.destroy();
  return response.writeHead(status, { "content-type": "application/json", ...headers }).end(JSON.stringify(responseBody));
});
server.keepAliveTimeout = 0;
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
