//! All SMTP replies except the greetings. None echoes client input, which may contain a token.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply(&'static str);

impl Reply {
    pub const START_TLS: Self = Self("220 2.0.0 Ready to start TLS");
    pub const BYE: Self = Self("221 2.0.0 Bye");
    pub const AUTHENTICATED: Self = Self("235 2.7.0 Authentication successful");
    pub const OK: Self = Self("250 2.0.0 OK");
    pub const CANNOT_VERIFY: Self = Self("252 2.5.2 Addresses are not verified");
    pub const SEND_CREDENTIALS: Self = Self("334 ");
    /// `Username:` in base64.
    pub const SEND_USERNAME: Self = Self("334 VXNlcm5hbWU6");
    /// `Password:` in base64.
    pub const SEND_PASSWORD: Self = Self("334 UGFzc3dvcmQ6");
    pub const SEND_DATA: Self = Self("354 End the message with <CRLF>.<CRLF>");

    pub const SHUTTING_DOWN: Self = Self("421 4.3.2 Shutting down, try again shortly");
    pub const TIMED_OUT: Self = Self("421 4.4.2 Timed out");
    pub const DATA_TIMED_OUT: Self = Self("421 4.4.2 Timed out waiting for <CRLF>.<CRLF>");
    pub const TOO_MANY_CONNECTIONS: Self = Self("421 4.7.0 Too many connections");
    pub const TOO_MANY_ERRORS: Self = Self("421 4.7.0 Too many errors");
    pub const STORE_UNAVAILABLE: Self =
        Self("451 4.3.0 The store is unavailable, try again shortly");
    pub const ROLLING_OUT: Self = Self("451 4.3.5 The address is being set up, try again shortly");
    pub const RATE_LIMITED: Self = Self("451 4.7.1 Too many messages, try again later");
    pub const OVERLOADED: Self = Self("452 4.3.1 The server is overloaded, try again shortly");
    pub const TOO_MANY_RECIPIENTS: Self = Self("452 4.5.3 Too many recipients");

    pub const UNKNOWN_COMMAND: Self = Self("500 5.5.1 Unknown command");
    pub const BAD_SYNTAX: Self =
        Self("501 5.5.4 Expected MAIL FROM:<address> or RCPT TO:<address>, with one address");
    pub const AUTH_CANCELLED: Self = Self("501 5.7.0 Authentication cancelled");
    pub const NOT_IMPLEMENTED: Self = Self("502 5.5.1 Not implemented");
    pub const OUT_OF_ORDER: Self = Self("503 5.5.1 Send MAIL, RCPT and DATA in that order");
    pub const UNKNOWN_MECHANISM: Self = Self("504 5.5.4 Use PLAIN or LOGIN, or no authentication");
    pub const UNKNOWN_RECIPIENT: Self = Self("550 5.1.1 No such recipient");
    pub const SENDER_NOT_ALLOWED: Self =
        Self("550 5.7.1 This address does not accept mail from that sender");
    pub const CLIENT_NOT_ALLOWED: Self = Self("550 5.7.1 This client may not send to this address");
    pub const NEEDS_SECRET: Self = Self("550 5.7.1 This source has a secret, so it needs HTTP");
    pub const TOO_LARGE: Self = Self("552 5.3.4 The message is too large");
    pub const NO_RECIPIENTS: Self = Self("554 5.5.1 No valid recipients");

    pub fn is_error(self) -> bool {
        self.0.starts_with(['4', '5'])
    }

    pub fn to_line(self) -> String {
        [self.0, "\r\n"].concat()
    }
}
