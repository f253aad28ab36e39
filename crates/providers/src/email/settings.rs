//! The settings of an email source.

use hookrelay_model::{Flag, declare_settings};
use schemars::JsonSchema;
use serde::Deserialize;

use super::links::normalize_label;

declare_settings! {
    #[derive(Clone, Default, Deserialize, JsonSchema)]
    #[serde(default)]
    pub struct EmailSettings {
        /// An empty list allows every sender.
        #[setting(Readable)]
        allowed_senders: Vec<AllowedSender>,
        #[setting(Readable, grant = Configure)]
        primary_link_labels: Vec<LinkLabel>,
        #[setting(Readable, role = PayloadAccess)]
        pub(crate) forward_raw: Flag,
        #[serde(skip)]
        pub(crate) redacted_slug_hashes: Vec<[u8; 32]>,
    }
}

/// `name@domain` or `@domain`, in lowercase.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
struct AllowedSender(String);

impl TryFrom<String> for AllowedSender {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_lowercase();
        let has_valid_chars = !text.contains(|c: char| c.is_whitespace() || "<>*,;".contains(c));
        match text.split_once('@') {
            Some((_, domain)) if has_valid_chars && !domain.is_empty() && !domain.contains('@') => {
                Ok(Self(text))
            }
            _ => Err(r#"expected one mailbox, "name@example.com", or one domain, "@example.com""#),
        }
    }
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
struct LinkLabel(String);

impl LinkLabel {
    fn normalize(text: &str) -> Self {
        Self(normalize_label(text).to_lowercase())
    }
}

impl TryFrom<String> for LinkLabel {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let label = Some(Self::normalize(&text)).filter(|label| !label.0.is_empty());
        label.ok_or(r#"expected the label of a link, such as "View incident""#)
    }
}

impl EmailSettings {
    pub(crate) fn without_sender_allowlist(&self) -> Self {
        Self { allowed_senders: Vec::new(), ..self.clone() }
    }

    pub fn allows_sender(&self, sender: &str) -> bool {
        let sender = sender.to_lowercase();
        let domain = sender.rfind('@').map(|at_index| &sender[at_index..]);
        let matches_sender = |entry: &AllowedSender| entry.0 == sender || Some(&*entry.0) == domain;
        self.allowed_senders.is_empty() || self.allowed_senders.iter().any(matches_sender)
    }

    pub(super) fn has_primary_link_labels(&self) -> bool {
        !self.primary_link_labels.is_empty()
    }

    pub(super) fn is_primary_link_label(&self, label: &str) -> bool {
        self.primary_link_labels.contains(&LinkLabel::normalize(label))
    }
}
