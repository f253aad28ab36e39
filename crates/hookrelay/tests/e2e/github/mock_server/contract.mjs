// Validates requests and responses against GitHub's OpenAPI description.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const [, , descriptionPath] = process.argv;
const Ajv = createRequire(descriptionPath)("ajv");
const ajv = new Ajv({ strict: false, validateFormats: false, validateSchema: false, code: { optimize: false } });
const { operations, error: errorSchema } = JSON.parse(readFileSync(descriptionPath, "utf8"));

/** Contract violations. A test fails if this is not empty. */
export const violations = [];

/** Returns the operation for a request, and its path parameters. */
export function matchOperation(method, path) {
  for (const operation of operations.filter((candidate) => candidate.method === method)) {
    operation.pattern ??= new RegExp(`^${operation.path.replace(/{(\w+)}/g, "(?<$1>[^/]+)")}$`);
    const pathMatch = operation.pattern.exec(path);
    if (pathMatch) return { operation, parameters: pathMatch.groups ?? {} };
  }
  violations.push(`${method} ${path} is not in the description`);
  return {};
}

function validateValue(operation, label, schema, value) {
  if (!ajv.validate(schema, value)) violations.push(`${operation.method} ${operation.path}: ${label}: ${ajv.errorsText()}`);
}

function flattenSchema(schema) {
  if (schema.allOf) {
    const properties = Object.assign({}, ...schema.allOf.map((part) => part.properties));
    return { properties, required: schema.allOf.flatMap((part) => part.required ?? []) };
  }
  const choices = schema.anyOf ?? schema.oneOf;
  return choices ? flattenSchema(choices[0]) : schema;
}

/** Returns the keys of `value` that `schema` does not declare. GitHub ignores them, but the client must not send any. */
function findUnknownKeys(schema, value) {
  const { properties } = flattenSchema(schema);
  if (!properties) return [];
  return Object.keys(value ?? {}).flatMap((key) => (properties[key] ? findUnknownKeys(properties[key], value[key]) : [key]));
}

export function checkRequest(operation, { headers }, query, body) {
  const errors = [...query.keys()].filter((name) => !operation.query.includes(name));
  if (body !== undefined || operation.needsBody) {
    validateValue(operation, "request", operation.request ?? false, body);
    errors.push(...findUnknownKeys(operation.request ?? {}, body));
  }
  if (headers.accept !== "application/vnd.github+json") errors.push("accept");
  errors.push(...["x-github-api-version", "user-agent"].filter((name) => !headers[name]));
  violations.push(...errors.map((error) => `${operation.method} ${operation.path}: ${error}`));
}

/** Returns `partial` with a placeholder value for each missing required field. */
function fillRequiredFields(schema, partial) {
  const { type, properties, required = [], items, enum: choices } = flattenSchema(schema);
  if (partial === null || (partial === undefined && schema.anyOf?.at(-1).type === "null")) return null;
  if (type === "array") return (partial ?? []).map((item) => fillRequiredFields(items, item));
  if (!properties) return partial ?? choices?.[0] ?? { string: "x", boolean: false, object: {} }[type] ?? 1;
  const keys = new Set([...required, ...Object.keys(partial ?? {}).filter((key) => partial[key] !== undefined)]);
  return Object.fromEntries([...keys].map((key) => [key, fillRequiredFields(properties[key] ?? {}, partial?.[key])]));
}

/** Completes and validates a response body. Error statuses that `operation` does not list use the shared error schema. */
export function buildCheckedResponse(operation, status, partial) {
  const schema = status in operation.replies ? operation.replies[status] : status > 300 ? errorSchema : false;
  if (schema === null) return undefined;
  const body = fillRequiredFields(schema || {}, partial);
  validateValue(operation, `response ${status}`, schema, body);
  return body;
}
