//! Parses SMTP commands. The grammar is a superset of what a default Postfix accepts, because
//! devices and scripts rarely follow RFC 5321.

use super::replies::Reply;

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    /// EHLO if `is_extended`, otherwise HELO. The client's name is ignored.
    Hello {
        is_extended: bool,
    },
    /// The client sends one more line for each of `prompts`.
    Auth {
        prompts: &'static [Reply],
    },
    /// `declared_size` is zero without a valid SIZE parameter. Other parameters are ignored.
    Mail {
        sender: String,
        declared_size: usize,
    },
    Recipient {
        address: String,
    },
    Data,
    BinaryData,
    StartTls,
    Reset,
    Noop,
    Verify,
    Quit,
}

impl Command {
    /// Parses one `line`, or returns the reply that rejects it.
    pub fn parse(line: &str) -> Result<Self, Reply> {
        let (verb, arguments) = split_word(line);
        Ok(match verb.to_ascii_uppercase().as_str() {
            "EHLO" => Self::Hello { is_extended: true },
            "HELO" => Self::Hello { is_extended: false },
            "AUTH" => parse_auth(arguments)?,
            "MAIL" => parse_mail(arguments)?,
            "RCPT" => parse_recipient(arguments)?,
            "DATA" => Self::Data,
            "BDAT" => Self::BinaryData,
            "STARTTLS" => Self::StartTls,
            "RSET" => Self::Reset,
            "NOOP" => Self::Noop,
            "VRFY" => Self::Verify,
            "QUIT" => Self::Quit,
            "HELP" | "EXPN" | "ETRN" => return Err(Reply::NOT_IMPLEMENTED),
            _ => return Err(Reply::UNKNOWN_COMMAND),
        })
    }
}

/// NUL counts as a separator, because some firmware also sends the terminator of a C string.
fn is_separator(character: char) -> bool {
    character.is_ascii_whitespace() || character == '\0'
}

/// Returns the first word of `text` and the remaining text, both trimmed.
fn split_word(text: &str) -> (&str, &str) {
    let text = text.trim_matches(is_separator);
    let (word, remaining_text) = text.split_once(is_separator).unwrap_or((text, ""));
    (word, remaining_text.trim_start_matches(is_separator))
}

fn parse_auth(arguments: &str) -> Result<Command, Reply> {
    let (mechanism, initial_response) = split_word(arguments);
    let prompts: &[Reply] =
        match (mechanism.to_ascii_uppercase().as_str(), initial_response.is_empty()) {
            ("PLAIN", true) => &[Reply::SEND_CREDENTIALS],
            ("PLAIN", false) => &[],
            ("LOGIN", true) => &[Reply::SEND_USERNAME, Reply::SEND_PASSWORD],
            ("LOGIN", false) => &[Reply::SEND_PASSWORD],
            _ => return Err(Reply::UNKNOWN_MECHANISM),
        };
    Ok(Command::Auth { prompts })
}

fn parse_mail(arguments: &str) -> Result<Command, Reply> {
    let (sender, parameters) = split_path(strip_keyword(arguments, "FROM")?);
    let declared_size = parameters.split(is_separator).find_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        value.parse().ok().filter(|_| name.eq_ignore_ascii_case("SIZE"))
    });
    Ok(Command::Mail { sender, declared_size: declared_size.unwrap_or(0) })
}

fn parse_recipient(arguments: &str) -> Result<Command, Reply> {
    let (address, parameters) = split_path(strip_keyword(arguments, "TO")?);
    // A second address must not be ignored like a parameter, because its copy would be lost.
    let is_address = |word: &str| word.contains('@') && !word.contains('=');
    if address.is_empty() || parameters.split(is_separator).any(is_address) {
        return Err(Reply::BAD_SYNTAX);
    }
    Ok(Command::Recipient { address })
}

/// Returns the text after `keyword` and its colon.
fn strip_keyword<'a>(arguments: &'a str, keyword: &str) -> Result<&'a str, Reply> {
    match arguments.split_once(':') {
        Some((name, path)) if name.trim_ascii_end().eq_ignore_ascii_case(keyword) => Ok(path),
        _ => Err(Reply::BAD_SYNTAX),
    }
}

/// Splits `text` into an address and the parameters after it. The address loses its angle brackets,
/// quotes, comments, display name, source route and trailing punctuation. It is not validated.
fn split_path(text: &str) -> (String, &str) {
    let mut is_bracketed = text.split(is_separator).any(|word| word.starts_with('<'));
    let (mut characters, mut address, mut is_quoted) =
        (text.trim_start_matches(is_separator).chars(), String::new(), false);
    while let Some(character) = characters.next() {
        match character {
            '\\' => address.extend(characters.next()),
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => address.push(character),
            '(' => _ = characters.find(|character| *character == ')'),
            // After a comma or a semicolon, the preceding text is an address, not a display name.
            '<' if !address.trim_end().ends_with([',', ';']) => {
                address.clear();
                is_bracketed = true;
            }
            ':' if address.starts_with('@') => address.clear(),
            '>' => break,
            _ if is_separator(character) && !is_bracketed => break,
            _ => address.push(character),
        }
    }
    let address = address.trim_matches(is_separator).trim_end_matches(['.', ',', ';']);
    (address.into(), characters.as_str())
}
