use hookrelay_model::SourceId;
use proptest::{prelude::*, sample::select};

use super::{
    command::Command,
    replies::Reply,
    session::{MAX_LINE_BYTES, MAX_RECIPIENTS, Recipient, Session, SessionAction},
};

const MAX_MESSAGE_BYTES: usize = 200;
const COMMANDS_UP_TO_DATA: &[u8] = b"EHLO a\r\nMAIL FROM:<a@b>\r\nRCPT TO:<known@b>\r\nDATA\r\n";
const FRAGMENTS: &[&[u8]] = &[
    COMMANDS_UP_TO_DATA,
    b"EHLO a\r\n",
    b"helo a\n",
    b"MAIL FROM:<> SIZE=10 BODY=8BITMIME SMTPUTF8\r\n",
    b"RCPT TO:<known@b>\r\n",
    b"RCPT TO:<\"o\\ ther\"@b> NOTIFY=NEVER ORCPT=rfc822;a+2Bb@c\r\n",
    b"DATA\r\n",
    b"RSET\r\n",
    b"NOOP\r\n",
    b"AUTH PLAIN AA==\r\n",
    b"AUTH LOGIN\r\n",
    b"\r\n.\r\n",
    b"\r\n",
    b"\r",
    b"\n",
    b".",
    b"\xff\0",
    &[b'x'; 90],
];

#[derive(Debug, Default, PartialEq)]
struct Transcript {
    output: Vec<u8>,
    messages: Vec<Vec<u8>>,
    final_action: Option<SessionAction>,
}

impl Transcript {
    fn parse_reply_codes(&self) -> Vec<u16> {
        let lines = str::from_utf8(&self.output).unwrap().split_terminator("\r\n");
        let last_lines = lines.filter(|line| line.as_bytes()[3] == b' ');
        last_lines.map(|line| line[..3].parse().unwrap()).collect()
    }
}

/// Runs a session on `input`, split into chunks whose lengths cycle through `chunk_sizes`.
fn run_chunked_session(mut input: &[u8], chunk_sizes: &[usize]) -> Transcript {
    let (mut session, mut transcript) =
        (Session::new("mx.example", MAX_MESSAGE_BYTES), Transcript::default());
    let (mut chunk_sizes, mut chunk) = (chunk_sizes.iter().cycle(), &[][..]);
    let mut decoded = Vec::new();
    transcript.final_action = loop {
        match session.advance(&mut chunk) {
            SessionAction::ReadInput if input.is_empty() => break None,
            SessionAction::ReadInput => {
                assert!(chunk.is_empty());
                decoded.extend(
                    session
                        .current_message()
                        .and_then(|(_, decoder)| decoder.take_decoded())
                        .unwrap_or_default(),
                );
                assert!(decoded.len() <= MAX_MESSAGE_BYTES);
                (chunk, input) = input.split_at(input.len().min(*chunk_sizes.next().unwrap()));
            }
            SessionAction::ResolveRecipient { address, .. } if address == "known@b" => {
                session.complete_recipient(Ok(Recipient {
                    source_id: SourceId(1),
                    max_message_bytes: MAX_MESSAGE_BYTES,
                }));
            }
            SessionAction::ResolveRecipient { .. } => {
                session.complete_recipient(Err(Reply::UNKNOWN_RECIPIENT))
            }
            SessionAction::StoreMessage(envelope, message) => {
                assert!((1..=MAX_RECIPIENTS).contains(&envelope.recipients.len()));
                session.complete_message(message.clone().err().unwrap_or(Reply::OK));
                let prefix = std::mem::take(&mut decoded);
                transcript
                    .messages
                    .extend(message.map(|last_chunk| [prefix, last_chunk.into()].concat()));
            }
            final_action => break Some(final_action),
        }
    };
    Transcript { output: session.take_output(), ..transcript }
}

fn run_unchunked_session(parts: &[&[u8]]) -> Transcript {
    run_chunked_session(&parts.concat(), &[usize::MAX])
}

fn arbitrary_chunk_sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1..4usize, 1..200usize], 1..8)
}

proptest! {
    #![proptest_config(hookrelay_fuzz::build_proptest_config(1000))]

    #[test]
    fn fuzz_chunking_changes_nothing(
        fragments in prop::collection::vec(select(FRAGMENTS), 0..40),
        chunk_sizes in arbitrary_chunk_sizes(),
    ) {
        prop_assert_eq!(run_chunked_session(&fragments.concat(), &chunk_sizes), run_unchunked_session(&fragments));
    }

    #[test]
    fn fuzz_a_message_arrives_exactly_or_is_too_large(
        fragments in prop::collection::vec(select(&["\r\n", "\r", "\n", ".", "QUIT", "é"][..]), 0..120),
        chunk_sizes in arbitrary_chunk_sizes(),
    ) {
        let message = fragments.concat() + "\r\n";
        let stuffed = format!("\r\n{message}").replace("\r\n.", "\r\n..");
        let input = [COMMANDS_UP_TO_DATA, &stuffed.as_bytes()[2..], b".\r\nNOOP\r\n"].concat();
        let transcript = run_chunked_session(&input, &chunk_sizes);
        let fits = message.len() <= MAX_MESSAGE_BYTES;
        prop_assert_eq!(&transcript.parse_reply_codes()[5..], [if fits { 250 } else { 552 }, 250]);
        prop_assert_eq!(transcript.messages, Vec::from_iter(fits.then_some(message.into_bytes())));
    }
}

#[test]
fn fuzz_sessions_neither_panic_nor_depend_on_chunking() {
    let mut rng = fastrand::Rng::with_seed(1);
    let message = [COMMANDS_UP_TO_DATA, b"Subject: a\r\n\r\n..b\r\n.\r\nSTARTTLS\r\n"].concat();
    let commands = [&FRAGMENTS[1..].concat(), &message[..]].concat();
    hookrelay_fuzz::fuzz_bytes(3000, &[message, commands], |input| {
        let chunked = run_chunked_session(input, &[rng.usize(1..4), rng.usize(1..60)]);
        assert_eq!(chunked, run_unchunked_session(&[input]));
        assert!(chunked.parse_reply_codes().iter().all(|code| (220..600).contains(code)));
        !chunked.messages.is_empty()
    });
}

#[test]
fn only_crlf_dot_crlf_terminates_message() {
    for invalid_terminator in
        ["\n.\n", "\n.\r\n", "\r\n.\n", "\r.\r", "\r\n.\r", "\r.\r\n", "\r\n.\0\r\n"]
    {
        let transcript = run_unchunked_session(&[
            COMMANDS_UP_TO_DATA,
            b"a",
            invalid_terminator.as_bytes(),
            b"QUIT\r\n.\r\n",
        ]);
        assert_eq!(
            transcript.parse_reply_codes(),
            [220, 250, 250, 250, 354, 250],
            "{invalid_terminator:?}"
        );
        assert!(transcript.messages[0].ends_with(b"QUIT\r\n"));
    }
}

#[test]
fn rejects_out_of_order_commands() {
    let transcript = run_unchunked_session(&[
        b"MAIL FROM:<a@b>\r\nHELO a\r\nRCPT TO:<known@b>\r\nDATA\r\nMAIL FROM:<>\r\nMAIL FROM:<>\r\n",
        b"RCPT TO:<x@elsewhere>\r\nDATA\r\nRCPT TO:<known@b>\r\nRSET\r\nDATA\r\nWHAT\r\nQUIT\r\n",
    ]);
    let expected = [220, 250, 250, 503, 503, 250, 503, 550, 554, 250, 250, 503, 500, 221];
    assert_eq!(transcript.parse_reply_codes(), expected);
}

#[test]
fn starttls_resets_session_state() {
    let mut session = Session::new("mx.example", MAX_MESSAGE_BYTES);
    assert_eq!(
        session.advance(&mut &b"EHLO a\r\nMAIL FROM:<>\r\nSTARTTLS\r\n"[..]),
        SessionAction::StartTls
    );
    session.take_output();
    session.advance(&mut &b"RCPT TO:<known@b>\r\nMAIL FROM:<>\r\nEHLO a\r\nSTARTTLS\r\n"[..]);
    let transcript = Transcript { output: session.take_output(), ..Transcript::default() };
    assert_eq!(transcript.parse_reply_codes(), [503, 250, 250, 503]);
    assert!(!String::from_utf8_lossy(&transcript.output).contains("STARTTLS"));
}

#[test]
fn lines_recipients_and_errors_are_bounded() {
    // The discarded part of a line is not a command.
    let long_line = run_unchunked_session(&[
        b"NOOP",
        &[b' '; MAX_LINE_BYTES - 4],
        b"QUIT\r\n",
        &[b' '; MAX_LINE_BYTES],
        b"QUIT\r\nQUIT\r\n",
    ]);
    assert_eq!(long_line.parse_reply_codes(), [220, 250, 500, 221]);

    let recipient_commands = b"RCPT TO:<known@b>\r\n".repeat(MAX_RECIPIENTS + 500);
    let transcript = run_unchunked_session(&[
        b"EHLO a\r\nMAIL FROM:<>\r\n",
        &recipient_commands,
        b"DATA\r\n.\r\n",
    ]);
    assert_eq!(transcript.parse_reply_codes().iter().filter(|code| **code == 452).count(), 500);
    assert_eq!(transcript.messages, [b""]);

    let unknown_recipients =
        run_unchunked_session(&[b"EHLO a\r\nMAIL FROM:<>\r\n", &b"RCPT TO:<x@b>\r\n".repeat(1000)]);
    assert_eq!(unknown_recipients.parse_reply_codes().last(), Some(&421));
}

#[test]
fn sender_and_size_are_extracted_from_nonconforming_paths() {
    for (path, sender, declared_size) in [
        ("raid@example.com", "raid@example.com", 0),
        (" raid@example.com AUTH=<> size=12", "raid@example.com", 12),
        ("<ups@[192.0.2.7]>SIZE=12", "ups@[192.0.2.7]", 12),
        ("<ups@[IPv6:2001:db8::7]> SIZE=many", "ups@[IPv6:2001:db8::7]", 0),
        ("<root> X=1", "root", 0),
        ("< >", "", 0),
        ("", "", 0),
        ("<< a@b. >> SIZE=12", "a@b", 12),
        ("Front door <a@b> SIZE=12", "a@b", 12),
        ("<\"Door, <front>\" <a@b (camera)>>", "a@b", 0),
        ("<\"a \\\"b\"@c>", "a \"b@c", 0),
        ("<@x,@y:a@b>", "a@b", 0),
        ("<ż@b>\0", "ż@b", 0),
    ] {
        let expected = Command::Mail { sender: sender.into(), declared_size };
        assert_eq!(Command::parse(&format!("MAIL FROM:{path}\r\n")), Ok(expected), "{path}");
    }
}

#[test]
fn recipient_list_is_rejected_instead_of_truncated() {
    for path in [
        "<known@b>,<c@d>",
        "<known@b> <c@d>",
        "known@b, c@d",
        "<known@b;c@d>",
        "c@d,<known@b>",
        "c@d; <known@b>",
    ] {
        let commands = format!("MAIL FROM:<>\r\nRCPT TO:{path}\r\nDATA\r\n");
        let reply_codes = run_unchunked_session(&[commands.as_bytes()]).parse_reply_codes();
        assert!(matches!(reply_codes[..], [220, 250, 501 | 550, 554]), "{path}: {reply_codes:?}");
    }
}

#[test]
fn any_login_succeeds_and_grants_nothing() {
    for (exchange, expected_codes) in [
        ("AUTH PLAIN AGEAYg==\r\n", &[235][..]),
        ("auth plain\r\nAGEAYg==\r\n", &[334, 235]),
        // `DATA` and `QUIT` are valid base64.
        ("AUTH LOGIN\r\nDATA\r\nQUIT\r\n", &[334, 334, 235]),
        ("AUTH LOGIN YQ==\r\n\r\n", &[334, 235]),
        ("AUTH LOGIN\r\n*\r\n", &[334, 501]),
        ("AUTH CRAM-MD5\r\n", &[504]),
    ] {
        let transcript = run_unchunked_session(&[
            exchange.as_bytes(),
            b"MAIL FROM:<>\r\nRCPT TO:<x@elsewhere>\r\nRCPT TO:<known@b>\r\n",
        ]);
        let expected_codes = [&[220], expected_codes, &[250, 550, 250]].concat();
        assert_eq!(transcript.parse_reply_codes(), expected_codes, "{exchange}");
    }
}
