//! An SMTP session as a state machine, without I/O or a clock.

use std::mem::take;

use bytes::Bytes;
use hookrelay_model::SourceId;

use super::{command::Command, data::DataDecoder, replies::Reply};

/// The rest of a longer command is discarded. RFC 5321 requires 512 bytes, plus more for each
/// extension.
pub const MAX_LINE_BYTES: usize = 2048;
/// Postfix's default. RFC 5321 requires 100.
pub const MAX_RECIPIENTS: usize = 1000;
/// Error replies allowed since the last accepted message.
const MAX_ERRORS: usize = 200;

pub struct Session {
    hostname: String,
    max_message_bytes: usize,
    is_tls: bool,
    /// The prompts that remain in an AUTH exchange. While it is set, a line is not a command.
    auth_prompts: Option<&'static [Reply]>,
    error_count: usize,
    line: Vec<u8>,
    envelope: Option<Envelope>,
    decoder: Option<DataDecoder>,
    output: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// Empty for the null sender.
    pub sender: String,
    /// Zero if the client sent no SIZE parameter.
    pub declared_size: usize,
    pub recipients: Vec<Recipient>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipient {
    pub source_id: SourceId,
    pub max_message_bytes: usize,
}

/// What the caller must do before the session can continue.
#[derive(Debug, PartialEq, Eq)]
pub enum SessionAction {
    ReadInput,
    /// Pass the result to [`Session::complete_recipient`].
    ResolveRecipient {
        address: String,
        sender: String,
        declared_size: usize,
    },
    /// A message has ended, complete or rejected. Pass the reply to [`Session::complete_message`].
    StoreMessage(Envelope, Result<Bytes, Reply>),
    /// Run the TLS handshake. Discard buffered plaintext input, which an attacker could have
    /// injected.
    StartTls,
    Close,
}

impl Envelope {
    /// A message gets a single reply, so it must fit the limit of every recipient.
    pub fn get_max_message_bytes(&self) -> usize {
        self.recipients.iter().map(|recipient| recipient.max_message_bytes).min().unwrap_or(0)
    }
}

impl Session {
    pub fn new(hostname: &str, max_message_bytes: usize) -> Self {
        Self {
            hostname: hostname.into(),
            max_message_bytes,
            is_tls: false,
            auth_prompts: None,
            error_count: 0,
            line: Vec::new(),
            envelope: None,
            decoder: None,
            output: format!("220 {hostname} ESMTP hookrelay\r\n").into(),
        }
    }

    /// Consumes `input` until it is empty or the caller must act.
    pub fn advance(&mut self, input: &mut &[u8]) -> SessionAction {
        loop {
            let action = if self.error_count >= MAX_ERRORS {
                Some(self.close(Reply::TOO_MANY_ERRORS))
            } else if input.is_empty() {
                Some(SessionAction::ReadInput)
            } else if self.decoder.is_some() {
                self.read_data(input)
            } else {
                self.read_command(input)
            };
            if let Some(action) = action {
                return action;
            }
        }
    }

    pub fn complete_recipient(&mut self, result: Result<Recipient, Reply>) {
        if let Some(envelope) = &mut self.envelope {
            envelope.recipients.extend(result);
        }
        self.write_reply(result.err().unwrap_or(Reply::OK));
    }

    pub fn complete_message(&mut self, reply: Reply) {
        if !reply.is_error() {
            self.error_count = 0;
        }
        self.write_reply(reply);
    }

    /// Returns the envelope and decoder of the message that is being received.
    pub fn current_message(&mut self) -> Option<(&Envelope, &mut DataDecoder)> {
        self.envelope.as_ref().zip(self.decoder.as_mut())
    }

    pub fn is_between_messages(&self) -> bool {
        self.envelope.is_none()
    }

    pub fn get_timeout_reply(&self) -> Reply {
        if self.decoder.is_some() { Reply::DATA_TIMED_OUT } else { Reply::TIMED_OUT }
    }

    pub fn close(&mut self, reply: Reply) -> SessionAction {
        self.write_reply(reply);
        SessionAction::Close
    }

    /// The replies that have not been sent yet.
    pub fn take_output(&mut self) -> Vec<u8> {
        take(&mut self.output)
    }

    fn read_data(&mut self, input: &mut &[u8]) -> Option<SessionAction> {
        let decoder = self.decoder.take_if(|decoder| decoder.decode(input))?;
        Some(SessionAction::StoreMessage(self.envelope.take()?, decoder.finish()))
    }

    fn read_command(&mut self, input: &mut &[u8]) -> Option<SessionAction> {
        let newline_index = memchr::memchr(b'\n', input);
        let (line_part, remaining_input) =
            input.split_at(newline_index.map_or(input.len(), |index| index + 1));
        self.line.extend(line_part.iter().take(MAX_LINE_BYTES - self.line.len()));
        *input = remaining_input;
        newline_index?;
        let line = take(&mut self.line);
        let reply = match self.auth_prompts.take() {
            Some(_) if line.trim_ascii() == b"*" => Reply::AUTH_CANCELLED,
            Some(prompts) => self.continue_auth(prompts),
            None => match Command::parse(&String::from_utf8_lossy(&line)) {
                Ok(command) => return self.handle_command(command),
                Err(reply) => reply,
            },
        };
        self.write_reply(reply);
        None
    }

    /// Returns the first of `prompts`, or success if none remains. Any login succeeds and grants
    /// nothing, because the token in the recipient address is the credential.
    fn continue_auth(&mut self, prompts: &'static [Reply]) -> Reply {
        let [prompt, remaining_prompts @ ..] = prompts else { return Reply::AUTHENTICATED };
        self.auth_prompts = Some(remaining_prompts);
        *prompt
    }

    fn handle_command(&mut self, command: Command) -> Option<SessionAction> {
        let reply = match (command, &self.envelope) {
            (Command::Hello { is_extended }, _) => return self.write_greeting(is_extended),
            (Command::Auth { prompts }, _) => self.continue_auth(prompts),
            (Command::Mail { sender, declared_size }, None) => {
                self.envelope = Some(Envelope { sender, declared_size, recipients: Vec::new() });
                Reply::OK
            }
            (Command::Recipient { .. }, Some(envelope))
                if envelope.recipients.len() >= MAX_RECIPIENTS =>
            {
                // Not counted as an error: the client sends the remaining recipients in its next
                // message.
                self.output.extend(Reply::TOO_MANY_RECIPIENTS.to_line().bytes());
                return None;
            }
            (Command::Recipient { address }, Some(Envelope { sender, declared_size, .. })) => {
                let (sender, declared_size) = (sender.clone(), *declared_size);
                return Some(SessionAction::ResolveRecipient { address, sender, declared_size });
            }
            (Command::Data, Some(envelope)) if envelope.recipients.is_empty() => {
                Reply::NO_RECIPIENTS
            }
            (Command::Data, Some(envelope)) => {
                self.decoder = Some(DataDecoder::new(envelope.get_max_message_bytes()));
                Reply::SEND_DATA
            }
            (Command::StartTls, _) if !self.is_tls => {
                (self.is_tls, self.envelope) = (true, None);
                self.write_reply(Reply::START_TLS);
                return Some(SessionAction::StartTls);
            }
            (
                Command::Mail { .. }
                | Command::Recipient { .. }
                | Command::Data
                | Command::StartTls,
                _,
            ) => Reply::OUT_OF_ORDER,
            (Command::Reset, _) => {
                self.envelope = None;
                Reply::OK
            }
            (Command::Noop, _) => Reply::OK,
            (Command::Verify, _) => Reply::CANNOT_VERIFY,
            (Command::Quit, _) => return Some(self.close(Reply::BYE)),
            // The BDAT chunk follows immediately, and must not be parsed as commands.
            (Command::BinaryData, _) => return Some(self.close(Reply::NOT_IMPLEMENTED)),
        };
        self.write_reply(reply);
        None
    }

    fn write_greeting(&mut self, is_extended: bool) -> Option<SessionAction> {
        self.envelope = None;
        let Self { hostname, max_message_bytes, .. } = self;
        let starttls_line = if self.is_tls { "" } else { "250-STARTTLS\r\n" };
        // `AUTH=` is the syntax of a draft of RFC 4954, and the only one that some clients know.
        let greeting = match is_extended {
            true => format!(
                "250-{hostname}\r\n250-SIZE {max_message_bytes}\r\n250-8BITMIME\r\n250-SMTPUTF8\r\n\
                 250-PIPELINING\r\n{starttls_line}250-AUTH PLAIN LOGIN\r\n250-AUTH=PLAIN LOGIN\r\n\
                 250 ENHANCEDSTATUSCODES\r\n"
            ),
            false => format!("250 {hostname}\r\n"),
        };
        self.output.extend(greeting.bytes());
        None
    }

    fn write_reply(&mut self, reply: Reply) {
        self.error_count += usize::from(reply.is_error());
        self.output.extend(reply.to_line().bytes());
    }
}
