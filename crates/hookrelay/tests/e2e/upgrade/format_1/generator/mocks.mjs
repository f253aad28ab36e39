// The webhook receiver and the GitHub mock, on the fixed addresses that the fixture stores.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer as createHttpServer } from "node:http";
import { connect, createServer as createTcpServer } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { buffer } from "node:stream/consumers";

const GITHUB_MOCK_SCRIPT_PATH = join(import.meta.dirname, "../../../github/mock_server/main.mjs");
const GITHUB_OPERATIONS_PATH = join(import.meta.dirname, "../../../../../../../target/tools/github-operations.json");

async function startListening(server, address) {
  const [host, port] = address.split(":");
  await once(server.listen(Number(port), host), "listening");
}

/**
 * Starts the webhook receiver. The first segment of a request's path selects the response:
 * - `accept`: 200. `reject`: 400. `fail`: 500.
 * - `block`: no response until `unblock` is called.
 * - `retry`: 503 on the first attempt; later attempts block.
 * - `reset`: a closed connection on the first attempt; later attempts block.
 *
 * After `startBlockingAndRecording`, every request blocks. After `unblock`, each blocked request
 * gets 200 and is added to `requests`.
 */
export async function startReceiver(address) {
  const [requests, seenDeliveryKeys, unblockResolvers] = [[], new Set(), Promise.withResolvers()];
  let isRecording = false;
  const server = createHttpServer(async (request, response) => {
    const { method, url: path, headers } = request;
    const body = await buffer(request);
    if (!isRecording) {
      const [mode, deliveryKey] = [path.split("/")[1], `${path} ${headers["webhook-id"]}`];
      const isFirstAttempt = !seenDeliveryKeys.has(deliveryKey);
      seenDeliveryKeys.add(deliveryKey);
      if (mode === "reset" && isFirstAttempt) return request.socket.destroy();
      const status = { accept: 200, reject: 400, fail: 500, retry: isFirstAttempt && 503 }[mode];
      // Send `connection: close`: hookrelay retries a failure on a reused connection without recording an attempt.
      if (status) return response.writeHead(status, { connection: "close" }).end(status === 200 ? "ok" : `error ${status}`);
    }
    await unblockResolvers.promise;
    requests.push({ method, path, headers, body });
    return response.end("ok");
  });
  await startListening(server, address);
  const startBlockingAndRecording = () => {
    isRecording = true;
  };
  return { requests, startBlockingAndRecording, unblock: unblockResolvers.resolve, stop: () => server.close().closeAllConnections() };
}

/** Starts the end-to-end tests' GitHub mock, behind a TCP proxy on `address`. */
export async function startGithubMock(address) {
  const child = spawn(process.execPath, [GITHUB_MOCK_SCRIPT_PATH, GITHUB_OPERATIONS_PATH], { stdio: ["ignore", "pipe", "inherit"] });
  const [port] = await once(createInterface(child.stdout), "line");
  const proxy = createTcpServer((client) => {
    const upstream = connect(Number(port), "127.0.0.1");
    client.on("error", () => upstream.destroy()).pipe(upstream).on("error", () => client.destroy()).pipe(client);
  });
  await startListening(proxy, address);
  const sendControlCommand = async (command, body) =>
    (await fetch(`http://127.0.0.1:${port}/control/${command}`, { method: "POST", body: JSON.stringify(body) })).json();
  const stop = () => {
    proxy.close();
    child.kill();
  };
  return { url: `http://${address}`, sendControlCommand, stop };
}
