// Runs the onboarding flow in Chromium. mod.rs starts the relay and a mock receiver, which rejects
// the first `order.paid` delivery.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { launchChromium } from "../../../../../scripts/browser/chromium.mjs";

const [loginUrl = "", receiverUrl = ""] = process.argv.slice(2);
const baseUrl = loginUrl.replace(/\/login#.*/, "");
const axeSource = readFileSync(new URL("../../../../../target/tools/node_modules/axe-core/axe.min.js", import.meta.url), "utf8");
const HTML_TITLE = "<img src=x onerror=alert(1)>";

await using browser = await launchChromium();
const page = await browser.newPage({ viewport: { width: 1280, height: 800 } });
page.setDefaultTimeout(60_000);
/** @type {string[]} */
const errors = [];
page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
page.on("pageerror", (error) => errors.push(error.message));
page.on("dialog", (dialog) => errors.push(`a dialog opened: ${dialog.message()}`));

/** @type {(role: "link" | "button" | "heading", name: string) => ReturnType<typeof page.locator>} */
const findByRole = (role, name) => page.getByRole(role, { name, exact: true }).first();
/** @param {string} label */
const findField = (label) => page.getByLabel(label, { exact: true }).first();

/**
 * Waits for the page titled `heading`, and asserts that it has no accessibility violations,
 * horizontal overflow or console errors.
 * @param {string} heading
 */
async function waitForPage(heading) {
  await page.getByRole("heading", { level: 1, name: heading }).waitFor();
  await page.waitForLoadState();
  await page.evaluate(axeSource);
  /** @type {{id: string, nodes: {html: string}[]}[]} */
  const violations = await page.evaluate("axe.run({ resultTypes: ['violations'] }).then((results) => results.violations)");
  assert.deepEqual(violations.map(({ id, nodes }) => `${id}: ${nodes[0]?.html}`), [], `on ${heading}`);
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${heading} is too wide`);
  assert.deepEqual(errors, [], `on ${heading}`);
}

await page.goto(`${baseUrl}/events`);
await waitForPage("Sign in");
await page.goto(loginUrl);
await waitForPage("Overview");

await findByRole("link", "Add a sink").click();
await waitForPage("Add a sink");
await page.getByRole("link", { name: "Webhook" }).click();
await findField("Name").fill("erp");
await findField("URL").fill("not a url");
await findByRole("button", "Save").click();
await page.getByRole("alert").getByText("URL:").waitFor();
assert.match(errors.pop() ?? "", /status of 400/);
await waitForPage("Add a sink");
assert.deepEqual([await findField("Name").inputValue(), await findField("URL").inputValue()], ["erp", "not a url"]);
await findField("URL").fill(receiverUrl);
await page.keyboard.press("Enter");
await waitForPage("Added erp");
await findByRole("link", "Continue").click();
await findByRole("button", "Send a test").click();
await page.getByText("The test was delivered").waitFor();
await waitForPage("erp");

await page.goto(`${baseUrl}/new/source`);
await findField("Name").fill("shop");
await findField("Who may send").selectOption("slug");
await page.getByRole("checkbox", { name: "erp" }).check();
await page.locator("#preview").getByText("would receive this request").waitFor();
await waitForPage("Add a source");
await findByRole("button", "Save").click();
await waitForPage("Added shop");
const sourceUrl = await page.locator("pre").first().innerText();

await findByRole("link", "Events").click();
await waitForPage("Events");
const order = { type: "order.paid", title: HTML_TITLE, url: "javascript:alert(1)", body: `[x](javascript:alert(1)) ${HTML_TITLE}`, total: 5 };
// `sourceUrl` has the host of `public_url`.
const hookUrl = new URL(new URL(sourceUrl).pathname, baseUrl);
assert.ok((await fetch(hookUrl, { method: "POST", body: JSON.stringify(order) })).ok);
await page.locator("#events .badge.dead").waitFor();
await waitForPage("Events");
await findByRole("link", "Needs attention").click();
await waitForPage("Needs attention");
await page.goBack();
await findByRole("link", HTML_TITLE).click();
await waitForPage(HTML_TITLE);
await page.getByText("<b>no such order</b>").last().waitFor();
assert.equal(await page.locator('main img, [href^="javascript"]').count(), 0);
await findByRole("button", "Replay").click();
await page.getByText("The sink accepted it after a replay").waitFor();
const eventUrl = page.url();

await page.goto(`${baseUrl}/sources/shop/edit`);
await findField("Only when").fill("payload.total > 100");
await page.locator("#preview").getByText("filtered:").waitFor();
await findByRole("button", "Save").click();
await page.getByText('when = "payload.total > 100"').waitFor();

await page.emulateMedia({ colorScheme: "dark" });
await page.setViewportSize({ width: 375, height: 700 });
const headingsByPath = { overview: "Overview", sources: "Sources", "sources/shop/edit": "Edit shop", health: "Health", "changes/create-token": "Create a token", audit: "Audit log" };
for (const [path, heading] of Object.entries(headingsByPath)) {
  await page.goto(`${baseUrl}/${path}`);
  await waitForPage(heading);
}
await page.goto(eventUrl);
await waitForPage(HTML_TITLE);
await findByRole("button", "Sign out").click();
await findByRole("heading", "Sign in").waitFor();
