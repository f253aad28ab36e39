"""Posts events built by the official SDKs to the server URL in the first argument."""

import json
import sys
import time
import urllib.error
import urllib.request

import stripe
from cloudevents.v1.conversion import to_binary, to_structured
from cloudevents.v1.http import CloudEvent

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post_event(source, headers, body):
    request = urllib.request.Request(f"{sys.argv[1]}/hooks/{source}", body, headers)
    try:
        return opener.open(request, timeout=60).status
    except urllib.error.HTTPError as error:
        return error.code


charge = {"object": "charge", "id": "ch_1", "amount": 1250, "currency": "jpy"}
event = {"id": "evt_1", "type": "charge.succeeded", "data": {"object": charge}}
body, now = json.dumps(event), int(time.time())
for secret, sent_at, expected_status in [
    ("whsec_hush", now, 200),
    ("whsec_hush", now - 3600, 401),
    ("whsec_other", now, 401),
]:
    header = stripe.WebhookSignature.generate_signature_header(body, secret, sent_at)
    headers = {"stripe-signature": header, "content-type": "application/json"}
    assert post_event("stripe", headers, body.encode()) == expected_status

for convert in [to_binary, to_structured]:
    attributes = {"type": convert.__name__, "source": "urn:example"}
    headers, data = convert(CloudEvent(attributes, {"n": 1}))
    headers = {"content-type": "application/json"} | headers
    assert post_event("cloud", headers, data) == 401
    for _ in range(2):
        assert (
            post_event("cloud", headers | {"authorization": "Bearer hush"}, data) == 200
        )
