// Handlers for GitHub's API operations. Each returns `[status, body, headers]`.
import { randomUUID } from "node:crypto";
import { addHook, deliverEvent, formatTimestamp, state } from "./state.mjs";

const NOT_FOUND = [404, { message: "Not Found" }];
const MAX_HOOKS_PER_EVENT = 20;

function paginate({ url }, items, { pageParameter = "page", wrap = (page) => page } = {}) {
  const size = Math.min(Number(url.searchParams.get("per_page") ?? 30), state.pageSize);
  const position = Number(url.searchParams.get(pageParameter) ?? (pageParameter === "page" ? 1 : Infinity));
  const remaining = pageParameter === "page" ? items.slice((position - 1) * size) : items.filter((item) => item.id <= position);
  // GitHub's links name a repository by its id, so a client cannot rely on their path.
  const nextLink = `<${url.origin}/repositories/1/list?per_page=${size}&${pageParameter}=${pageParameter === "page" ? position + 1 : remaining[size]?.id}>`;
  return [200, wrap(remaining.slice(0, size)), remaining.length > size ? { link: `${nextLink}; rel="next"` } : {}];
}

function serializeHook({ id, events, active, config }) {
  return { id, name: "web", events: events.toSorted(), active, config: { ...config, ...(config.secret && { secret: "********" }) } };
}

/** For an installation token, GitHub reports every permission as false. */
function serializeRepository({ isApp }, { id, name, admin = true, ...flags }) {
  const permissions = { admin: admin && !isApp, push: !isApp, pull: !isApp };
  return { id, full_name: name, private: flags.private ?? false, archived: flags.archived ?? false, permissions };
}

const listRepositories = (context, owner) =>
  state.repositories.filter((repository) => !owner || repository.name.startsWith(`${owner}/`)).map((repository) => serializeRepository(context, repository));

function validateHook(context, events, url) {
  const unknownEvent = events.find((event) => state.unknownEvents.includes(event));
  if (unknownEvent) return [422, { message: `Invalid event: ${unknownEvent}` }];
  const otherHooks = context.hooks.filter((candidate) => candidate !== context.hook);
  const findHooksWithEvent = (event) => otherHooks.filter((candidate) => candidate.events.includes(event));
  const eventAtLimit = events.find((event) => findHooksWithEvent(event).length >= MAX_HOOKS_PER_EVENT);
  const isDuplicate = events.some((event) => findHooksWithEvent(event).some((candidate) => candidate.config.url === url));
  const message = isDuplicate ? "Hook already exists on this repository" : eventAtLimit && `The "${eventAtLimit}" event cannot have more than 20 hooks`;
  return message && [422, { message: "Validation Failed", errors: [{ resource: "Hook", code: "custom", message }] }];
}

function createHook(context) {
  const errorResponse = validateHook(context, context.body.events ?? ["push"], context.body.config.url);
  if (errorResponse) return errorResponse;
  const hook = addHook(context.target, context.body);
  deliverEvent(hook, { event: "ping" });
  return [201, serializeHook(hook)];
}

function updateHook(context) {
  const { hook, body } = context;
  const errorResponse = validateHook(context, body.events ?? hook.events, (body.config ?? hook.config).url);
  if (errorResponse) return errorResponse;
  const { secret: _cleared, ...retainedConfig } = hook.config;
  Object.assign(hook, body, { config: { ...retainedConfig, ...body.config } });
  return [200, serializeHook(hook)];
}

const HOOK_HANDLERS = {
  "GET ": (context) => paginate(context, context.hooks.map(serializeHook)),
  "POST ": createHook,
  "GET /{hook_id}": ({ hook }) => [200, serializeHook(hook)],
  "PATCH /{hook_id}": updateHook,
  "DELETE /{hook_id}": ({ hook }) => {
    state.hooks = state.hooks.filter((candidate) => candidate !== hook);
    return [204];
  },
  "POST /{hook_id}/pings": ({ hook }) => {
    deliverEvent(hook, { event: "ping" });
    return [204];
  },
  "GET /{hook_id}/deliveries": (context) =>
    paginate(context, context.hook.deliveries.map((entry) => ({ ...entry, payload: undefined })), { pageParameter: "cursor" }),
  "POST /{hook_id}/deliveries/{delivery_id}/attempts": ({ hook, delivery_id }) => {
    const delivery = hook.deliveries.find((entry) => entry.id === Number(delivery_id));
    if (!delivery) return NOT_FOUND;
    deliverEvent(hook, delivery, true);
    return [202, {}];
  },
};

const OTHER_HANDLERS = {
  "GET /user": () => [200, { login: "octocat", user_view_type: "private" }],
  "GET /user/repos": (context) => paginate(context, listRepositories(context)),
  "GET /orgs/{org}/repos": (context) => (context.org === "acme" ? paginate(context, listRepositories(context, "acme")) : NOT_FOUND),
  "GET /repos/{owner}/{repo}": (context) => [200, serializeRepository(context, context.repository)],
  "GET /installation/repositories": (context) =>
    paginate(context, listRepositories(context, "acme"), { wrap: (repositories) => ({ repositories }) }),
  "GET /app": () => [200, { slug: "acme-relay", permissions: { metadata: "read", repository_hooks: "write" } }],
  "GET /app/installations": (context) =>
    paginate(context, ["other", "Acme"].map((login, index) => ({ id: index + 1, account: { login } }))),
  "POST /app/installations/{installation_id}/access_tokens": ({ installation_id }) => {
    if (installation_id !== "2") return NOT_FOUND;
    state.installationTokens.push(`ghs_${randomUUID()}`);
    return [201, { token: state.installationTokens.at(-1), expires_at: formatTimestamp(Date.now() + 3_600_000) }];
  },
};

/** `context` has the URL, the body, the path parameters, and `isApp`. */
export function performOperation({ method, path }, context) {
  context.target = context.org ?? `${context.owner}/${context.repo}`;
  context.repository = state.repositories.find((repository) => repository.name.toLowerCase() === context.target);
  if (context.repo && !context.repository) return NOT_FOUND;
  const [, hookSubpath] = path.split("/hooks");
  if (hookSubpath === undefined) return OTHER_HANDLERS[`${method} ${path}`](context);
  context.hooks = state.hooks.filter((candidate) => candidate.target === context.target);
  context.hook = context.hooks.find((candidate) => candidate.id === Number(context.hook_id));
  const isAdmin = context.org ? context.org === "acme" : context.repository.admin !== false;
  return isAdmin && (context.hook || !context.hook_id) ? HOOK_HANDLERS[`${method} ${hookSubpath}`](context) : NOT_FOUND;
}
