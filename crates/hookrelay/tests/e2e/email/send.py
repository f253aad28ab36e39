"""Sends a message with smtplib: send.py HOST:PORT RECIPIENT SUBJECT plain|starttls|CA_FILE."""

import smtplib
import ssl
import sys
from email.message import EmailMessage

server_address, recipient, subject, tls_mode = sys.argv[1:]
message = EmailMessage()
message["From"] = "Żaneta <żaneta@status.example>"
message["To"] = recipient
message["Subject"] = subject
message.set_content("Zażółć\n.\nDone", cte="8bit")
message.add_attachment(
    bytes(range(256)), maintype="image", subtype="png", filename="graf ż.png"
)

host, port = server_address.split(":")
with smtplib.SMTP(host, int(port), local_hostname="test", timeout=60) as smtp:
    if tls_mode == "starttls":
        smtp.starttls()
    elif tls_mode != "plain":
        smtp.starttls(context=ssl.create_default_context(cafile=tls_mode))
    smtp.ehlo()
    for extension in ["size", "8bitmime", "smtputf8", "pipelining"]:
        assert smtp.has_extn(extension), extension
    smtp.send_message(message)
