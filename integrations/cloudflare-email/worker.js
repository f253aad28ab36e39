// A Cloudflare Email Worker that forwards each message to hookrelay. See docs/email.md.
// It needs one variable, HOOKRELAY_URL, such as https://hooks.example.com.

/** Rejection messages for permanent errors, by hookrelay error code. Other failures are retried. */
const PERMANENT_REJECTIONS = new Map([
  ["unknown_source", "No such recipient"],
  ["sender_not_allowed", "This address takes no mail from that sender"],
  ["too_large", "The message is too large"],
]);

/** @satisfies {ExportedHandler<{ HOOKRELAY_URL?: string }>} */
export default {
  async email(message, env) {
    const baseUrl = env.HOOKRELAY_URL?.trim().replace(/\/+$/, "") ?? "";
    // Validate first, because a `fetch` error would include the URL and its token.
    if (!/^https?:\/\//i.test(baseUrl) || !URL.canParse(baseUrl)) {
      throw new Error("Set HOOKRELAY_URL to the relay's address, such as https://hooks.example.com");
    }
    const token = /\+([0-9a-f]{32})@[^@]+$/i.exec(message.to)?.[1];
    if (!token) {
      message.setReject("No such recipient");
      return;
    }

    const response = await fetch(`${baseUrl}/hook/email/${token.toLowerCase()}`, {
      method: "POST",
      headers: { "content-type": "message/rfc822", "x-envelope-from": encodeHeaderValue(message.from) },
      body: await new Response(message.raw).arrayBuffer(),
      redirect: "manual",
    });
    const responseBody = await readResponseBody(response);
    // A login page in front of the relay may also return 200. 204 means that the source is disabled.
    if (responseBody?.ok === true || response.status === 204) {
      return;
    }
    const rejectionMessage = PERMANENT_REJECTIONS.get(responseBody?.error?.code ?? "");
    if (!rejectionMessage) {
      throw new Error(`hookrelay did not accept the message: HTTP ${response.status}`);
    }
    message.setReject(rejectionMessage);
  },
};

/**
 * Percent-encodes `address`, because `fetch` rejects most non-ASCII characters in a header.
 * @param {string} address
 * @returns {string}
 */
function encodeHeaderValue(address) {
  return address.replace(/[^!-$&-~]+/g, encodeURIComponent);
}

/**
 * @typedef {{ ok?: boolean, error?: { code?: string } }} ResponseBody
 * @param {Response} response
 * @returns {Promise<ResponseBody | null>}
 */
function readResponseBody(response) {
  return /** @type {Promise<ResponseBody>} */ (response.json()).catch(() => null);
}
