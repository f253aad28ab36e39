// Creates managed sources and sinks, tokens, sessions and GitHub records.
// Each function also adds the requests that will show whether its records are intact.
import { ADMIN_TOKEN, MAX_DURATION, buildBearerHeader, buildApiRequest, buildWebhookRequest } from "./client.mjs";
import { FILE_SLUG } from "./config.mjs";

/** Its rotation is in progress in the snapshot, and the server that opens the snapshot finishes it. */
export const ROTATION_SOURCE = "github-rotation";

/** Returns the generated credentials. */
export async function createSource({ server }, name, settings, generate) {
  const request = { name, settings: settings.provider ? settings : { scheme: "sha256", ...settings }, generate };
  return (await server.postJson("/sources", request)).credentials[0];
}

/** Creates a webhook sink by default. Its timeout outlasts a blocked request. */
export async function createSink(fixture, name, mode, settings = {}) {
  const defaults = { type: "webhook", url: `${fixture.receiverUrl}/${mode}/${name}`, timeout: "10m", retry: { first: "1s" } };
  const { credentials } = await fixture.server.postJson("/sinks", { name, settings: { ...defaults, ...settings } });
  if (credentials?.[0]?.secret) fixture.signingSecrets[`/${mode}/${name}`] = [credentials[0].secret];
}

export async function createToken({ server }, request, headers) {
  return (await server.postJson("/tokens", request, headers)).credentials[0].token;
}

export async function createDefinitions(fixture) {
  const { server, addCheck } = fixture;
  const addHookCheck = (path, secret, status) =>
    addCheck("credentials", buildWebhookRequest(path, secret, { title: `${path} ${secret}` }), status, { compareBody: false });

  const settings = { sinks: ["log"], status: 202, max_body: "2MiB", rate: "100/s", title: "Rotating: {{ payload.title }}" };
  const previous = await createSource(fixture, "rotating", settings, ["secret", "slug"]);
  const [{ secret }] = (await server.postJson("/sources/rotating/rotate", { what: "secret" })).credentials;
  const [{ path }] = (await server.postJson("/sources/rotating/rotate", { what: "slug" })).credentials;
  await server.send(buildWebhookRequest(previous.path, previous.secret, { title: "Sent with the previous credentials" }), 202);
  addHookCheck(previous.path, previous.secret, 202);
  addHookCheck(path, secret, 202);
  addHookCheck(path, "wrong-secret", 401);
  addCheck("credentials", buildApiRequest("POST", "/sources/rotating/reveal", {}));

  await createSink(fixture, "before-rename", "accept");
  const renamed = await createSource(fixture, "before-rename", { sinks: ["before-rename", "log"] });
  await fixture.postEvent(renamed, { title: "Before the rename" });
  await server.postJson("/sinks/before-rename/rename", { to: "renamed" });
  await server.postJson("/sources/before-rename/rename", { to: "renamed" });
  addHookCheck("/hooks/renamed", renamed.secret, 200);
  addHookCheck(`/hook/generic/${FILE_SLUG}`, "unused", 200);
  addCheck("credentials", buildApiRequest("POST", "/sources/inbox/reveal", {}));

  for (const name of ["retired", "finalised"]) {
    await createSink(fixture, name, "accept");
    const source = await createSource(fixture, name, { sinks: [name] });
    await fixture.waitForStatus(await fixture.postEvent(source, { title: `To be ${name}` }), "delivered");
    for (const collection of ["sources", "sinks"]) {
      await server.postJson(`/${collection}/${name}/retire`);
      if (name === "finalised") await server.callApi("DELETE", `/${collection}/${name}`);
    }
  }

  const provisioner = await createToken(fixture, { name: "provisioner", grants: ["provision", "configure", "payloads"] });
  await server.postJson("/sinks", { name: "untrusted", settings: { type: "webhook", url: `${fixture.receiverUrl}/accept/untrusted` } }, buildBearerHeader(provisioner));
  await createSource(fixture, "silent", { expect_every: "1s" });
}

export async function createTokensAndSessions(fixture) {
  const { server, addCheck } = fixture;
  const addTokenCheck = (token, status) => addCheck("credentials", buildApiRequest("GET", "/me", undefined, buildBearerHeader(token)), status);

  const secondAdmin = await createToken(fixture, { name: "second-admin", grants: ["admin"], expiresAt: "2200-01-01T00:00:00Z" });
  const scope = { grants: ["read", "retry", "resolve"], sources: ["orders"], sinks: ["archive"] };
  const limited = await createToken(fixture, { name: "limited", ...scope, expiresAt: "2100-01-01T00:00:00Z" }, buildBearerHeader(secondAdmin));
  const expired = await createToken(fixture, { name: "expired", grants: ["read"], expiresAt: new Date(Date.now() + 3000) });
  const replaced = await createToken(fixture, { name: "rotated", grants: ["read", "custody", "handoff"] });
  const [{ token: rotated }] = (await server.postJson("/tokens/rotated/rotate", { overlap: MAX_DURATION })).credentials;
  const revoked = await createToken(fixture, { name: "revoked", grants: ["read"] });
  await server.callApi("DELETE", "/tokens/revoked");
  for (const token of [secondAdmin, limited, replaced, rotated]) addTokenCheck(token, 200);
  for (const token of [expired, revoked]) addTokenCheck(token, 401);
  addCheck("reads", buildApiRequest("GET", "/deliveries", undefined, buildBearerHeader(limited)));

  const buildLogin = (fields) => {
    const headers = { "content-type": "application/x-www-form-urlencoded", "sec-fetch-site": "same-origin" };
    return { method: "POST", path: "/admin/login", headers, body: String(new URLSearchParams(fields)) };
  };
  for (const [token, status] of [[ADMIN_TOKEN, 200], [limited, 403]]) {
    const { headers } = await server.send(buildLogin({ token }), 303);
    const cookie = headers.getSetCookie()[0].split(";")[0];
    addCheck("sessions", buildApiRequest("GET", "/admin/events", undefined, { cookie }));
    addCheck("sessions", buildApiRequest("GET", "/admin/tokens", undefined, { cookie }), status);
  }
  const code = JSON.stringify(await server.postJson("/login-links")).match(/#([\w-]+)/)[1];
  for (const status of [303, 401]) addCheck("sessions", buildLogin({ code }), status);
  return secondAdmin;
}

export async function createGithubRecords(fixture) {
  const { server, github, addCheck } = fixture;
  const repositories = ["shop", "app", "fleet", "leftover", "rotation"].map((name, index) => ({ id: index + 1, name: `acme/${name}` }));
  await github.sendControlCommand("set", { relay: server.address, repositories });
  await server.callApi("PUT", "/github/accounts/personal", { token: "ghp_test", server: github.url });
  const privateKey = await github.sendControlCommand("newKey", null);
  await server.callApi("PUT", "/github/accounts/app", { appId: "42", privateKey, server: github.url });

  const [personal, unstored] = [{ account: "personal" }, { token: "ghp_test", server: github.url }];
  const installHook = (name, target, auth) => server.postJson("/github/hooks", { name, ...target, auth, settings: { sinks: ["archive"], events: ["push", "releases"] } });
  await installHook("github-token", { repo: "acme/shop" }, personal);
  await installHook("github-app", { repo: "acme/app" }, { account: "app" });
  await installHook("github-organization", { org: "acme" }, personal);
  await installHook(ROTATION_SOURCE, { repo: "acme/rotation" }, personal);
  await server.postJson("/github/hooks/github-token/rotate", { what: ["secret", "slug"], overlap: MAX_DURATION });
  const fleet = { name: "acme", repositories: ["acme/fleet"], profiles: { alerts: { sinks: ["log"] } }, auth: personal };
  await server.postJson("/github/fleet/apply", fleet);

  // Without a stored account, the hook of a finalised source stays until the next sync.
  await installHook("github-leftover", { repo: "acme/leftover" }, unstored);
  await server.postJson("/sources/github-leftover/retire");
  await server.callApi("DELETE", "/sources/github-leftover");
  await server.postJson("/github/hooks/github-app/recover");

  for (const name of ["github-token", "github-app", "github-organization"]) {
    addCheck("github", buildApiRequest("POST", `/github/hooks/${name}/verify`, {}));
  }
  addCheck("github", buildApiRequest("POST", "/github/fleet/plan", fleet));
  addCheck("github", buildApiRequest("POST", "/github/hooks/github-leftover/sync", { auth: unstored }), 200, { select: ({ source, hook, state }) => ({ source, hook, state }) });
  addCheck("github", buildApiRequest("GET", "/github/hooks"));
}

export async function startGithubRotation({ server }) {
  await server.postJson(`/github/hooks/${ROTATION_SOURCE}/rotate`, { what: ["secret"], overlap: "15s" });
}
