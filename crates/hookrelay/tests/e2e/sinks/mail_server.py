"""An SMTP server on loopback. Prints its port, then each email as a line of JSON.

The argument is the URL scheme. With TLS, it requires user `me` and password `SECRETpass`.
"""

import asyncio
import email
import email.policy
import json
import ssl
import sys

from aiosmtpd.smtp import SMTP, AuthResult

SCHEME = sys.argv[1]
MAX_MESSAGES_PER_CONNECTION = 3
tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls_context.load_cert_chain("cert.pem", "key.pem")


class Handler:
    has_greylisted = False

    async def handle_MAIL(self, server, session, envelope, address, options):
        session.message_count = getattr(session, "message_count", 0) + 1
        if session.message_count > MAX_MESSAGES_PER_CONNECTION:
            return "421 4.7.0 Too many messages"
        envelope.mail_from = address
        return "250 OK"

    async def handle_QUIT(self, server, session, envelope):
        if getattr(session, "should_report_quit", False):
            print(json.dumps("QUIT"), flush=True)
        return "221 Bye"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if SCHEME != "smtp+plain" and not session.authenticated:
            return "530 5.7.0 Authentication required"
        if address.startswith("unknown@"):
            return "550 5.1.1 No such user"
        if address.startswith("full@"):
            return "452 4.2.2 Mailbox full"
        if address.startswith("greylisted@") and not self.has_greylisted:
            self.has_greylisted = True
            return "451 4.7.1 Greylisted"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        content = envelope.content
        message = email.message_from_bytes(content, policy=email.policy.default)
        text = message.get_body(["plain"]).get_content()
        record = {"to": envelope.rcpt_tos, "subject": message["subject"], "text": text}
        print(json.dumps(record | {"position": session.message_count}), flush=True)
        session.should_report_quit = message["subject"] == "Last"
        if message["subject"] == "Disconnect":
            asyncio.get_running_loop().call_soon(server.transport.close)
        if message["subject"] == "Stall":
            await asyncio.sleep(300)
        return "250 2.0.0 Queued as 42"


def authenticate(server, session, envelope, mechanism, login):
    is_valid = (login.login, login.password) == (b"me", b"SECRETpass")
    return AuthResult(success=is_valid, handled=False)


async def main():
    handler = Handler()
    server = await asyncio.get_running_loop().create_server(
        lambda: SMTP(
            handler,
            hostname="localhost",
            authenticator=authenticate,
            tls_context=tls_context if SCHEME == "smtp" else None,
            require_starttls=SCHEME == "smtp",
            auth_require_tls=SCHEME != "smtps",
        ),
        "127.0.0.1",
        0,
        ssl=tls_context if SCHEME == "smtps" else None,
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
