// Headless Chromium, for the dashboard's tests and screenshots.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import playwright from "../../target/tools/node_modules/playwright-core/index.js";

/** @typedef {import("../../target/tools/node_modules/playwright-core/index.js").Page} Page */

export function launchChromium() {
  const candidatePaths = (process.env.PATH ?? "").split(delimiter).map((directory) => join(directory, "chromium"));
  const executablePath = candidatePaths.find(existsSync);
  if (!executablePath) throw new Error("chromium was not found on PATH; run `scripts/test --setup-only` to install it");
  // Playwright already disables background networking, updates and sync.
  return playwright.chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic", "--no-proxy-server"] });
}
