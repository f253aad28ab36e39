// Reads GitHub's OpenAPI description from standard input, and prints the operations on hooks,
// repositories and Apps, each with plain JSON Schemas.
import { json } from "node:stream/consumers";

const INCLUDED_PATHS = [
  /^\/(repos\/{owner}\/{repo}|orgs\/{org})\/hooks/,
  /^\/(app|user|user\/repos|orgs\/{org}\/repos|repos\/{owner}\/{repo}|installation\/repositories)$/,
  /^\/app\/installations(\/{installation_id}\/access_tokens)?$/,
];
const description = await json(process.stdin);

function resolveReferences(node) {
  if (Array.isArray(node)) return node.map(resolveReferences);
  if (node === null || typeof node !== "object") return node;
  if (node.$ref) return resolveReferences(node.$ref.split("/").slice(1).reduce((parent, key) => parent[key], description));
  const { nullable, example: _example, examples: _examples, ...fields } = node;
  const resolved = Object.fromEntries(Object.entries(fields).map(([key, value]) => [key, resolveReferences(value)]));
  return nullable === true ? { anyOf: [resolved, { type: "null" }] } : resolved;
}

const getJsonSchema = (node) => resolveReferences(node)?.content?.["application/json"]?.schema ?? null;
const operations = Object.entries(description.paths)
  .filter(([path]) => INCLUDED_PATHS.some((pattern) => pattern.test(path)))
  .flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, { parameters = [], requestBody, responses }]) => ({
      method: method.toUpperCase(),
      path,
      query: resolveReferences(parameters).filter((parameter) => parameter.in === "query").map(({ name }) => name),
      request: getJsonSchema(requestBody),
      needsBody: requestBody?.required === true,
      replies: Object.fromEntries(Object.entries(responses).map(([status, response]) => [status, getJsonSchema(response)])),
    })),
  );
console.log(JSON.stringify({ operations, error: resolveReferences(description.components.schemas["basic-error"]) }));
