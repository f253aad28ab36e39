// Progressive enhancement: every page works without this script. It adds live refresh, previews,
// local times and copy buttons.

const REFRESH_INTERVAL_MS = 2000;
const PREVIEW_DEBOUNCE_MS = 350;
const PAGE_SIZE = 50;

/** @param {number} milliseconds */
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * @param {string} url
 * @param {RequestInit} [options]
 * @returns {Promise<Document | undefined>} `undefined` if the request fails.
 */
async function fetchPage(url, options) {
  try {
    const response = await fetch(url, { ...options, headers: { accept: "text/html", "x-background": "1" } });
    // A redirect means that the session expired. Reloading after a POST would discard form input.
    if (response.redirected && !options) location.reload();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    localiseTimes(page);
    return page;
  } catch {
    return undefined;
  }
}

/** @param {Document} page */
function localiseTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    if (!time.dataset.local) continue;
    time.textContent = date.toLocaleString(undefined, {
      year: date.getFullYear() === new Date().getFullYear() ? undefined : "numeric",
      month: "short",
      day: "numeric",
      hour: "2-digit",
      minute: "2-digit",
      second: time.dataset.local === "seconds" ? "2-digit" : undefined,
      hourCycle: "h23",
    });
  }
}

/** Periodically replaces each `data-live` element, unless it contains the focus or a text selection. */
async function refreshLiveElements() {
  const toggle = document.querySelector("button.live-toggle");
  toggle?.addEventListener("click", () => {
    toggle.ariaPressed = String(toggle.ariaPressed !== "true");
  });
  while (document.querySelector("[data-live]")) {
    await sleep(REFRESH_INTERVAL_MS);
    if (document.hidden || toggle?.ariaPressed === "false") continue;
    const page = await fetchPage(location.href);
    for (const element of document.querySelectorAll("[data-live]")) {
      const updatedElement = page?.getElementById(element.id);
      const selection = getSelection();
      const isSelected = selection?.type === "Range" && selection.containsNode(element, true);
      if (updatedElement && !isSelected && !element.querySelector(":focus-visible, :active") && !updatedElement.isEqualNode(element)) {
        element.replaceWith(updatedElement);
      }
    }
  }
}

/** A search that times out returns partial results. Follows its cursor until there are `PAGE_SIZE` rows. */
async function continueSearch() {
  const eventList = document.querySelector("#events");
  const tableBody = eventList?.querySelector("tbody");
  while (eventList && tableBody && tableBody.children.length < PAGE_SIZE) {
    const nextLink = eventList.querySelector("a[data-partial-results]");
    if (!(nextLink instanceof HTMLAnchorElement)) return;
    const page = await fetchPage(nextLink.href);
    const footer = page?.querySelector("#events footer");
    if (!page || !footer) return;
    tableBody.append(...page.querySelectorAll("#events tbody tr"));
    eventList.querySelector("footer")?.replaceWith(footer);
  }
}

/** @param {HTMLFormElement} form */
function enableLivePreview(form) {
  let latestRequestId = 0;
  const updatePreview = async () => {
    const requestId = ++latestRequestId;
    await sleep(PREVIEW_DEBOUNCE_MS);
    if (requestId !== latestRequestId) return;
    const body = new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value)]));
    body.set("preview", "1");
    const updatedElement = (await fetchPage(location.href, { method: "POST", body }))?.querySelector("#preview");
    if (updatedElement && requestId === latestRequestId) document.querySelector("#preview")?.replaceChildren(...updatedElement.childNodes);
  };
  form.addEventListener("input", updatePreview);
}

/** @param {HTMLFormElement} form */
function submitLoginCode(form) {
  const [code, field] = [location.hash.slice(1), form.querySelector("input")];
  if (!code || !field) return;
  history.replaceState(null, "", location.pathname);
  field.value = code;
  form.submit();
}

/** @param {HTMLButtonElement} button */
async function copyToClipboard(button) {
  const textElement = button.previousElementSibling;
  if (!textElement) return;
  getSelection()?.selectAllChildren(textElement);
  // The Clipboard API is unavailable over plain HTTP, so the text is only selected.
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(textElement.textContent ?? "");
  button.textContent = "Copied";
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof Element)) return;
  if (target instanceof HTMLButtonElement && target.matches(".copyable button")) void copyToClipboard(target);
  if (target.closest("a, button, summary") || getSelection()?.type === "Range") return;
  const link = target.closest("tr")?.querySelector("td.primary-cell > a");
  if (link instanceof HTMLAnchorElement) link.click();
});

document.addEventListener("keydown", (event) => {
  const searchInput = document.querySelector(".search input");
  const isTyping = document.activeElement?.matches("input, textarea, select");
  if (event.key === "/" && !isTyping && searchInput instanceof HTMLInputElement) {
    event.preventDefault();
    searchInput.select();
  }
});

for (const form of document.forms) {
  if (form.id === "editor") enableLivePreview(form);
  if (form.id === "login-link") {
    submitLoginCode(form);
    addEventListener("hashchange", () => submitLoginCode(form));
  }
}
localiseTimes(document);
void refreshLiveElements();
void continueSearch();
