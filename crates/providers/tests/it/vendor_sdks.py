"""Prints requests that the vendors' own SDKs have signed, as JSON.

Arguments: the URL, the Unix time and the secret.
"""

import base64
import json
import os
import sys
from datetime import UTC, datetime
from urllib.parse import urlencode

import standardwebhooks
import stripe
from cloudevents.v1.conversion import to_binary, to_structured
from cloudevents.v1.http import CloudEvent
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from sendgrid.helpers.eventwebhook import EventWebhook
from slack_sdk.signature import SignatureVerifier
from twilio.request_validator import RequestValidator

URL, NOW, SECRET = sys.argv[1], int(sys.argv[2]), sys.argv[3]
BODY = '{"type": "thing.made", "note": "Café ☕"}'
FORM = {"content-type": "application/x-www-form-urlencoded"}
requests = []


def add_request(provider, headers, body=BODY, settings=None, **extra):
    settings = settings or {"secret": SECRET}
    requests.append(
        {"provider": provider, "settings": settings, "headers": headers, "body": body}
        | extra
    )


header = stripe.WebhookSignature.generate_signature_header(BODY, SECRET, NOW)
add_request("stripe", {"stripe-signature": header})
add_request("generic", {"x-signature": header})

header = SignatureVerifier(SECRET).generate_signature(timestamp=str(NOW), body=BODY)
add_request(
    "slack", {"x-slack-signature": header, "x-slack-request-timestamp": str(NOW)}
)

twilio = RequestValidator(SECRET)
fields = {"To": "+15005550006", "Body": "héllo & bye", "Empty": ""}
for signed_url, algorithm in [
    (URL, "HMAC_SHA1"),
    (URL.replace(".com/", ".com:443/"), "HMAC_SHA1"),
    (URL, "HMAC_SHA256"),
]:
    headers = FORM | {
        "x-twilio-signature": twilio.compute_signature(
            f"{signed_url}?a=b", fields, algorithm
        ),
        "x-twilio-webhooks-signature-settings": f"key=k,algorithm={algorithm}",
    }
    add_request("twilio", headers, urlencode(fields), query="a=b")
query = f"bodySHA256={twilio.compute_hash(BODY)}"
header = twilio.compute_signature(f"{URL}?{query}", {})
add_request("twilio", {"x-twilio-signature": header}, query=query)

sent_at = datetime.fromtimestamp(NOW, UTC)
key = base64.b64encode(SECRET.encode()).decode()
symmetric_signer = standardwebhooks.Webhook(f"whsec_{key}")


def build_standard_headers(prefix, signature):
    values = {"id": "msg_1", "timestamp": str(NOW), "signature": signature}
    return {f"{prefix}-{name}": value for name, value in values.items()}


signature = symmetric_signer.sign("msg_1", sent_at, BODY)
add_request(
    "standard-webhooks",
    build_standard_headers("svix", signature),
    settings={"secret": key},
)
for provider in ["standard-webhooks", "gitlab"]:
    add_request(
        provider,
        build_standard_headers("webhook", signature),
        settings={"secret": f"whsec_{key}"},
    )
add_request(
    "standard-webhooks",
    build_standard_headers("webhook", signature) | {"webhook-challenge": "prove it"},
    settings={"secret": ["another", f"whsec_{key}"]},
    challenge_response=symmetric_signer.endpoint_verification_response("prove it"),
)

signer = standardwebhooks.WebhookAsymmetricSigner(
    "whsk_" + base64.b64encode(os.urandom(32)).decode()
)
settings = {"public_key": signer.public_key(), "endpoint_id": "ep_1"}
headers = build_standard_headers("webhook", signer.sign("ep_1", "msg_1", sent_at, BODY))
consumer = standardwebhooks.WebhookAsymmetric("ep_1", [signer.public_key()])
add_request("standard-webhooks", headers, settings=settings)
add_request(
    "standard-webhooks",
    headers | {"webhook-challenge": "prove it"},
    settings=settings,
    challenge_response=consumer.endpoint_verification_response("prove it"),
)

# SendGrid's SDK only verifies, so sign here and check the signature with the SDK.
private_key = ec.generate_private_key(ec.SECP256R1())
pem = private_key.public_key().public_bytes(
    Encoding.PEM, PublicFormat.SubjectPublicKeyInfo
)
batch = f"[{BODY}]\r\n"
der = private_key.sign(f"{NOW}{batch}".encode(), ec.ECDSA(hashes.SHA256()))
signature = base64.b64encode(der).decode()
sendgrid = EventWebhook("".join(pem.decode().splitlines()[1:-1]))
assert sendgrid.verify_signature(batch, signature, str(NOW))
headers = {
    "x-twilio-email-event-webhook-signature": signature,
    "x-twilio-email-event-webhook-timestamp": str(NOW),
}
add_request("sendgrid", headers, batch, {"public_key": pem.decode()})

event = CloudEvent({"type": "thing.made", "source": "urn:example"}, {"n": 1})
for convert in [to_binary, to_structured]:
    headers, body = convert(event)
    headers["authorization"] = f"Bearer {SECRET}"
    add_request("cloudevents", headers, body.decode(), unsigned_body=True)

json.dump(requests, sys.stdout)
