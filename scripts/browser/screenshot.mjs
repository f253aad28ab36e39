// Captures dashboard screenshots. Run it through scripts/screenshot.

import { launchChromium } from "./chromium.mjs";
import { startRelay } from "./sample.mjs";

const [binary = "", outputDirectory] = process.argv.slice(2);
const SECTIONS = ["overview", "events", "attention", "sources", "sinks", "health", "tokens", "audit"];
const VIEWPORTS = { wide: { width: 1360, height: 860 }, narrow: { width: 390, height: 800 } };
const browser = await launchChromium();

/** @param {boolean} hasSampleData */
async function signIn(hasSampleData) {
  const relay = await startRelay(binary, hasSampleData);
  const page = await browser.newPage({ viewport: VIEWPORTS.wide, deviceScaleFactor: outputDirectory ? 1 : 1.5, locale: "en-US", timezoneId: "UTC" });
  await page.goto(relay.url + (await relay.callApi("/login-links", {})).path);
  await page.waitForURL("**/overview", { waitUntil: "networkidle" });
  return { ...relay, page };
}

/** @param {boolean} hasSampleData */
async function captureAllPages(hasSampleData) {
  const { url, callApi, page } = await signIn(hasSampleData);
  const paths = [...SECTIONS, ...(hasSampleData ? [] : ["login", "new/sink", "new/sink?type=webhook", "new/source", "nowhere"])];
  if (hasSampleData) {
    const [deadDelivery] = await callApi("/deliveries?status=dead");
    paths.push(`events/${deadDelivery.eventId}`, "events?q=nothing&type=order.*", "sources/shop", "sources/shop/edit");
    paths.push("sources/stripe", "sinks/billing", "sinks/warehouse", "sinks/warehouse/edit");
    paths.push("changes/replay", "changes/acknowledge", "changes/retire?of=sink&name=warehouse", "changes/create-token");
  }
  for (const path of paths) {
    await page.goto(`${url}/admin/${path}`);
    await captureScreenshots(path.replace(/evt_\w+/, "one").replaceAll(/\W/g, "-"));
  }
  if (hasSampleData) {
    await page.fill("[name=name]", "deploy");
    await page.click("main button.primary");
    await captureScreenshots("form-error");
    await page.check("[value=read]");
    await page.click("main button.primary");
    await captureScreenshots("credentials");
  }
  await page.close();

  /** @param {string} pageName */
  async function captureScreenshots(pageName) {
    await page.waitForLoadState();
    const name = `${hasSampleData ? "populated" : "empty"}-${pageName}`;
    for (const [size, viewport] of Object.entries(VIEWPORTS)) {
      await page.setViewportSize(viewport);
      for (const colorScheme of /** @type {const} */ (["light", "dark"])) {
        await page.emulateMedia({ colorScheme });
        await page.screenshot({ path: `${outputDirectory}/${name}-${size}-${colorScheme}.png`, fullPage: true });
      }
    }
  }
}

if (outputDirectory) {
  await captureAllPages(true);
  await captureAllPages(false);
} else {
  const { page } = await signIn(true);
  await page.setViewportSize({ ...VIEWPORTS.wide, height: await page.evaluate(() => document.body.scrollHeight) });
  await page.screenshot({ path: "docs/screenshot.png" });
}
await browser.close();
process.exit();
