//! The `from` and `to` settings. Addresses are never taken from an event.

use hookrelay_model::{SettingsReader, ValidationError, declare_settings};
use lettre::message::{Mailbox, Mailboxes};
use serde::Deserialize;

use crate::validation::AtKey;

pub struct Addresses {
    pub from: Mailbox,
    pub to: Vec<Mailbox>,
}

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    pub struct AddressSettings {
        #[setting(
            Readable,
            label = "From",
            hint = "Such as Relay <relay@example.com>",
            is_required = true,
        )]
        from: String,
        #[setting(Readable, label = "To", hint = "Comma-separated addresses.", is_required = true)]
        to: Recipients,
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected an address, or a list of them")]
enum Recipients {
    Text(String),
    List(Vec<String>),
}

impl Addresses {
    pub fn from_settings(
        settings: &mut SettingsReader,
        max_recipients: usize,
    ) -> Result<Self, ValidationError> {
        let address_settings: AddressSettings = settings.take_declared()?;
        let Ok([from]) =
            <[Mailbox; 1]>::try_from(parse_mailboxes(&address_settings.from).at_key("from")?)
        else {
            return Err(ValidationError::new("expected one address").prepend_path("from"));
        };
        let entries = match address_settings.to {
            Recipients::Text(text) => vec![text],
            Recipients::List(list) => list,
        };
        let mut to: Vec<Mailbox> = Vec::new();
        for text in &entries {
            for mailbox in parse_mailboxes(text).at_key("to")? {
                if !to.iter().any(|existing| existing.email == mailbox.email) {
                    to.push(mailbox);
                }
                if to.len() > max_recipients {
                    return Err(ValidationError::new(format!(
                        "more than {max_recipients} addresses"
                    ))
                    .with_hint("split them among several sinks")
                    .prepend_path("to"));
                }
            }
        }
        if to.is_empty() {
            return Err(ValidationError::new("expected at least one address").prepend_path("to"));
        }
        Ok(Self { from, to })
    }
}

/// Parses a comma-separated list of addresses.
fn parse_mailboxes(text: &str) -> Result<Vec<Mailbox>, ValidationError> {
    let text = text.trim_matches(|character: char| character == ',' || character.is_whitespace());
    let parsed_mailboxes =
        text.parse::<Mailboxes>().ok().filter(|_| !text.contains(char::is_control));
    let mailboxes: Vec<Mailbox> = parsed_mailboxes.map(Into::into).ok_or_else(|| {
        ValidationError::new("not a valid email address").with_hint(
            "write `ops@example.com` or `Ops <ops@example.com>`, and quote a name with punctuation",
        )
    })?;
    if mailboxes.iter().any(|mailbox| !mailbox.email.to_string().is_ascii()) {
        return Err(ValidationError::new("the address is not ASCII")
            .with_hint("write its domain as `xn--…`"));
    }
    Ok(mailboxes)
}
