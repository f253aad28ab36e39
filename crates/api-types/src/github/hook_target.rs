use std::{fmt, str::FromStr};

use hookrelay_model::ValidationError;
use serde::{Deserialize, Serialize};

/// A repository or an organisation. Names are validated as URL path segments, and lowercased
/// because GitHub ignores case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HookTarget {
    owner: String,
    repository: Option<String>,
}

fn normalize_name(name: &str) -> Option<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_valid = name.len() <= 100 && name.chars().all(is_allowed);
    (is_valid && !matches!(name, "" | "." | "..")).then(|| name.to_ascii_lowercase())
}

impl HookTarget {
    pub fn parse_organisation(name: &str) -> Result<Self, ValidationError> {
        let owner = normalize_name(name.trim().trim_start_matches('@'));
        let owner = owner
            .ok_or_else(|| ValidationError::new("expected an owner's name, such as `acme`"))?;
        Ok(Self { owner, repository: None })
    }

    /// Accepts `OWNER/REPO` or a clone URL.
    pub fn parse_repository(text: &str) -> Result<Self, ValidationError> {
        let path = Self::split_remote(text).map_or(text.trim(), |(_, path)| path);
        let path = path.trim_end_matches('/');
        let names = path.trim_suffix(".git").split_once('/');
        let target = names.and_then(|(owner, name)| {
            Some(Self { owner: normalize_name(owner)?, repository: Some(normalize_name(name)?) })
        });
        target.ok_or_else(|| ValidationError::new("expected OWNER/REPO, such as `acme/shop`"))
    }

    /// Returns the host and path of the Git remote URL `text`.
    pub fn split_remote(text: &str) -> Option<(&str, &str)> {
        let (authority, path) = match text.trim().split_once("://") {
            Some((_, remainder)) => remainder.split_once('/')?,
            None => text.trim().split_once(':')?,
        };
        Some((authority.rsplit('@').next()?.split(':').next()?, path))
    }

    /// Parses a request's `repo` and `org` fields, exactly one of which must be set.
    pub fn from_repo_or_org(
        repo: Option<&str>,
        org: Option<&str>,
    ) -> Result<Self, ValidationError> {
        match (repo, org) {
            (Some(repo), None) => {
                Self::parse_repository(repo).map_err(|error| error.prepend_path("repo"))
            }
            (None, Some(org)) => {
                Self::parse_organisation(org).map_err(|error| error.prepend_path("org"))
            }
            _ => Err(ValidationError::new("provide either `repo` or `org`")),
        }
    }

    pub fn owner(&self) -> &str {
        &self.owner
    }

    pub fn is_repository(&self) -> bool {
        self.repository.is_some()
    }

    /// Returns the path of this target in GitHub's API.
    pub fn to_api_path(&self) -> String {
        format!("/{}/{self}", if self.is_repository() { "repos" } else { "orgs" })
    }
}

impl fmt::Display for HookTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.owner)?;
        self.repository.as_ref().map_or(Ok(()), |name| write!(f, "/{name}"))
    }
}

impl FromStr for HookTarget {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        if text.contains('/') {
            Self::parse_repository(text)
        } else {
            Self::parse_organisation(text)
        }
    }
}

impl TryFrom<String> for HookTarget {
    type Error = ValidationError;

    fn try_from(text: String) -> Result<Self, ValidationError> {
        text.parse()
    }
}

impl From<HookTarget> for String {
    fn from(target: HookTarget) -> Self {
        target.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repository_names_and_clone_urls_normalize_to_one_path() {
        for text in [
            " Acme/Shop.js\r\n",
            "https://github.com/acme/shop.js/",
            "https://user:token@ghe.example.com:8443/acme/shop.js.git",
            "git@github.com:acme/shop.js.git",
            "ssh://git@github.com/acme/shop.js",
        ] {
            assert_eq!(
                HookTarget::parse_repository(text).unwrap().to_api_path(),
                "/repos/acme/shop.js",
                "{text}"
            );
        }
    }

    #[test]
    fn rejects_names_that_would_alter_the_api_path() {
        for text in ["acme", "acme/", "a/b/c", "../user", "a/..", "a/b?x", "a/b#", "a/%2e", "a/é"]
        {
            assert!(HookTarget::parse_repository(text).is_err(), "{text}");
        }
        assert!(HookTarget::parse_organisation("acme/shop").is_err());
    }
}
