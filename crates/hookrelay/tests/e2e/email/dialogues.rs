//! Sends the same nonconforming dialogues to the relay and to a real Postfix.

use super::{postfix::Postfix, *};

/// A dialogue that every server accepts. Each case replaces some of its lines.
const BASE_DIALOGUE: [&[u8]; 5] = [
    b"EHLO device",
    b"MAIL FROM:<ups@example.com>",
    b"RCPT TO:<{to}>",
    b"DATA",
    b"Subject: Alert\r\n\r\nText\r\n.",
];
const HELLO: usize = 0;
const MAIL: usize = 1;
const RCPT: usize = 2;
const DATA: usize = 3;
const MESSAGE: usize = 4;

/// An index into [`BASE_DIALOGUE`], and the line that replaces that one. In a line, `{to}` is the
/// recipient and `{long}` is 5,000 letters. CRLF is appended unless the line ends with LF.
type Case = (usize, &'static [u8]);

const ACCEPTED_BY_BOTH: &[Case] = &[
    (HELLO, b"HELO device"),
    (HELLO, b"NOOP without a greeting"),
    (HELLO, b"  ehlo\tFront door camera  "),
    (HELLO, b"HELO 192.0.2.7\n"),
    (HELLO, b"EHLO my_camera\0"),
    (HELLO, b"EHLO device\r\r\n"),
    (HELLO, b"EHLO {long}"),
    (MAIL, b"MAIL FROM:raid@example.com"),
    (MAIL, b"mail from: raid@example.com\n"),
    (MAIL, b"Mail  From:\t< ups@example.com > "),
    (MAIL, b"MAIL FROM:<ups@[192.0.2.7]>"),
    (MAIL, b"MAIL FROM:<ups@[IPv6:2001:db8::7]>"),
    (MAIL, b"MAIL FROM:root"),
    (MAIL, b"MAIL FROM:< >"),
    (MAIL, b"MAIL FROM:<<ups@example.com>>"),
    (MAIL, b"MAIL FROM:<\"UPS 1\" <ups@example.com>>"),
    (MAIL, b"MAIL FROM:UPS<ups@example.com>"),
    (MAIL, b"MAIL FROM:<ups@example.com (rack 1)>"),
    (MAIL, b"MAIL FROM:<\"ups>1\"@example.com>"),
    (MAIL, b"MAIL FROM:<ups..1.@rack_1.example.com.>"),
    (MAIL, b"MAIL FROM:<@a.example,@b.example:ups@example.com>"),
    (MAIL, b"MAIL FROM:<\xc5\xbc@example.com>"),
    (MAIL, b"MAIL FROM:<ups@example.com>\0"),
    (MAIL, b"MAIL FROM:<ups@example.com>  size=10 body=7bit AUTH=<> RET=HDRS ENVID=1"),
    (RCPT, b"rcpt to: {to}\n"),
    (RCPT, b"RCPT TO:<{to}.>"),
    (RCPT, b"RCPT TO:<{to}>;"),
    (RCPT, b"RCPT TO:<Operator <{to}>>"),
    (RCPT, b"RCPT TO:<@a.example:{to}>"),
    (RCPT, b"RCPT TO:<{to}> NOTIFY=NEVER ORCPT=rfc822;ops@example.com"),
    (DATA, b"data \n"),
    (MESSAGE, b"."),
    (MESSAGE, b"No headers\r\n."),
    (MESSAGE, b"Subject: Bare LF\n\nText\r\n."),
    (MESSAGE, b"Subject: Temp\xe9rature\r\n\r\n\0\xff\r\n."),
    (MESSAGE, b"Subject: {long}\r\n\r\n{long}\r\n."),
];

const ACCEPTED_ONLY_BY_RELAY: &[Case] = &[
    (HELLO, b"HELO"),
    (HELLO, b"EHLO "),
    (HELLO, b"EHLO cam\xe9ra"),
    (HELLO, b"AUTH PLAIN AGEAYg=="),
    (MAIL, b"MAIL FROM:"),
    (MAIL, b"MAIL FROM :<ups@192.0.2.7>"),
    (MAIL, b"MAIL FROM:<root@(none)>"),
    (MAIL, b"MAIL FROM:Cam\xe9ra 1 <camera@example.com>"),
    (MAIL, b"MAIL FROM:<ups@example.com>SIZE=10"),
    (MAIL, b"MAIL FROM:<ups@example.com> SIZE= UNKNOWN=1"),
    (RCPT, b"RCPT TO:<{to}> UNKNOWN"),
];

const REJECTED_BY_BOTH: &[Case] = &[
    (MAIL, b"MAIL"),
    (MAIL, b"NOOP"),
    (MAIL, b"MAIL FROM:<ups@example.com> SIZE=999999999"),
    (RCPT, b"RCPT TO:<>"),
    (RCPT, b"RCPT TO:<{to}>,<{to}>"),
    (RCPT, b"RCPT TO:<ops@elsewhere.example>"),
    (RCPT, b"RSET"),
];

/// Returns whether the server at `address` accepts every line of the dialogue.
async fn run_dialogue(address: &str, (replaced_index, replacement): Case) -> bool {
    let mut client = SmtpClient::connect_to(address).await;
    assert_eq!(client.read_reply_code().await, 220);
    let mut dialogue = BASE_DIALOGUE;
    dialogue[replaced_index] = replacement;
    for line in dialogue {
        // Each byte maps to one character and back, so invalid UTF-8 is preserved.
        let line = String::from_iter(line.iter().copied().map(char::from))
            .replace("{to}", &build_email_address(TOKEN))
            .replace("{long}", &"x".repeat(5000));
        let line_ending = if line.ends_with('\n') { "" } else { "\r\n" };
        let bytes = Vec::from_iter((line + line_ending).chars().map(|character| character as u8));
        client.0.write_all(&bytes).await.unwrap();
        if !(200..400).contains(&client.read_reply_code().await) {
            return false;
        }
    }
    true
}

#[tokio::test]
async fn relay_accepts_every_dialogue_that_postfix_accepts() {
    let (server, _receiver) = start_server("").await;
    let postfix = Postfix::start("relay_domains = mail.example\n", "").await;
    let (relay_address, mut mismatches) = (server.get_smtp_address(), Vec::new());
    for (cases, expected) in [
        (ACCEPTED_BY_BOTH, (true, true)),
        (ACCEPTED_ONLY_BY_RELAY, (true, false)),
        (REJECTED_BY_BOTH, (false, false)),
    ] {
        for &case in cases {
            let actual = tokio::join!(
                run_dialogue(&relay_address, case),
                run_dialogue(&postfix.address, case)
            );
            if actual != expected {
                mismatches
                    .push(format!("{}: (relay, Postfix) = {actual:?}", case.1.escape_ascii()));
            }
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
    let accepted_count = ACCEPTED_BY_BOTH.len() + ACCEPTED_ONLY_BY_RELAY.len();
    server.wait_for_stats(json!({ "delivered": accepted_count })).await;
}
