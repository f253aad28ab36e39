// Creates one plan for each kind of change. No two plans have the same target.
import { buildBearerHeader, buildApiRequest } from "./client.mjs";
import { createSink, createSource, createToken } from "./definitions.mjs";

/** Returns `[method, path, body]` for each change. */
export async function createPlanTargets(fixture) {
  const { server } = fixture;
  for (const action of ["patch", "rename", "rotate", "finish", "retire", "restore", "finalise", "reveal", "pause", "resume"]) {
    await createSource(fixture, `plan-${action}`, { sinks: ["log"] });
  }
  await server.postJson("/sources/plan-finish/rotate");
  await server.postJson("/sources/plan-restore/retire");
  await server.postJson("/sources/plan-finalise/retire");
  await server.postJson("/sources/plan-resume/pause");
  for (const name of ["plan-rotate", "plan-revoke"]) await createToken(fixture, { name, grants: ["read"], expiresAt: "2100-01-01T00:00:00Z" });
  await server.callApi("PUT", "/github/accounts/plan-delete", { token: "ghp_test", server: fixture.github.url });

  const dead = {};
  for (const action of ["replay", "acknowledge", "erase"]) {
    const name = `plan-${action}`;
    await createSink(fixture, name, "reject");
    const eventId = await fixture.postEvent(await createSource(fixture, name, { sinks: [name] }), { title: name });
    dead[action] = await fixture.waitForStatus(eventId, "dead");
  }
  const { revision } = await server.getJson("/sources/plan-patch");
  const signal = (await server.getJson("/signals")).find(({ sink }) => sink === "untrusted");
  return [
    ["POST", "/sources", { name: "plan-create", settings: { sinks: ["log"], status: 201 }, generate: ["secret", "slug"] }],
    ["PATCH", "/sources/plan-patch", { settings: { max_body: "1MiB" }, revision }],
    ["POST", "/sources/plan-rename/rename", { to: "plan-renamed" }],
    ["POST", "/sources/plan-rotate/rotate", { secret: "planned-secret" }],
    ["POST", "/sources/plan-finish/finish-rotation", {}],
    ["POST", "/sources/plan-retire/retire", {}],
    ["POST", "/sources/plan-restore/restore", {}],
    ["DELETE", "/sources/plan-finalise"],
    ["POST", "/sources/plan-reveal/reveal", {}],
    ["POST", "/sources/plan-pause/pause", {}],
    ["POST", "/sources/plan-resume/resume", {}],
    ["POST", "/manifest", { sinks: { "plan-manifest": { type: "log" } }, sources: { "plan-manifest": { sinks: ["log"], generate: ["slug"] } } }],
    ["POST", "/tokens", { name: "plan-create", grants: ["read"], sources: ["orders"], sinks: ["archive"], expiresAt: "2100-01-01T00:00:00Z" }],
    ["POST", "/tokens/plan-rotate/rotate", {}],
    ["DELETE", "/tokens/plan-revoke"],
    ["DELETE", "/github/accounts/plan-delete"],
    ["POST", "/deliveries/replay", { sink: "plan-replay", source: "plan-replay", cause: "rejected", since: "2020-01-01T00:00:00Z" }],
    ["POST", "/deliveries/cancel", { sink: "removed" }],
    ["POST", `/deliveries/${dead.acknowledge.id}/acknowledge`, { reason: "recovered", note: "Planned" }],
    ["POST", `/signals/${signal.id}/acknowledge`, { reason: "obsolete", note: "Planned" }],
    ["POST", "/events/erase", { ids: [dead.erase.eventId] }],
    ["POST", "/rejected/verify", { source: "plan-patch" }],
  ];
}

export async function createPlans({ server, addCheck }, changes, token) {
  const headers = buildBearerHeader(token);
  const createPlan = (method, path, body) => server.callApi(method, `${path}?preview=true`, body, headers);

  // Applying it again must return the same receipt and credentials.
  const appliedId = (await createPlan("POST", "/sources", { name: "plan-applied", settings: {} })).plan.id;
  await server.postJson(`/plans/${appliedId}/apply`, {}, headers);
  addCheck("plans", buildApiRequest("POST", `/plans/${appliedId}/apply`, {}, headers), 200, { keepReceipt: true });

  for (const change of changes) {
    const { plan, effects } = await createPlan(...change);
    // A plan conflicts if the text of a note differs, and a later release may edit that text.
    if (effects.some(({ notes }) => notes.length > 0)) continue;
    addCheck("plans", buildApiRequest("POST", `/plans/${plan.id}/apply`, {}, headers));
  }
  addCheck("reads", buildApiRequest("GET", "/plans", undefined, headers));
}
