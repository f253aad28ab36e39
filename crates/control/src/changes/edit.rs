//! The changes that write stored records.

use hookrelay_api_types::{CredentialKind, Manifest, NewToken};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::write_only::WriteOnly;
use crate::{
    definitions::settings::WriteMode,
    draft::{DefinitionRef, extension::ExtensionEdit},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Edit {
    /// Creates, replaces or patches a definition.
    #[serde(rename = "define")]
    Upsert {
        #[serde(flatten)]
        target: DefinitionRef,
        mode: WriteMode,
        settings: WriteOnly<Map<String, Value>>,
        generate: Vec<CredentialKind>,
    },
    Rename {
        #[serde(flatten)]
        target: DefinitionRef,
        #[serde(rename = "to")]
        new_name: String,
    },
    /// Adds a new secret or slug and keeps the old one valid. Generates the value if `secret` is
    /// `None`.
    Rotate {
        #[serde(flatten)]
        target: DefinitionRef,
        #[serde(rename = "what")]
        credential: CredentialKind,
        secret: Option<WriteOnly<String>>,
    },
    /// Removes the old secret or slug.
    FinishRotation {
        #[serde(flatten)]
        target: DefinitionRef,
        #[serde(rename = "what")]
        credential: CredentialKind,
    },
    Retire(DefinitionRef),
    Restore(DefinitionRef),
    Finalise(DefinitionRef),
    /// Returns the generated credentials. Changes nothing, but records a receipt.
    Reveal(DefinitionRef),
    Manifest {
        manifest: WriteOnly<Manifest>,
        prune: bool,
    },

    /// Creates the `inbox` source and `log` sink if nothing has ever been defined.
    FirstStart,
    /// Updates token allowlists for sources and sinks that the config file has renamed.
    FollowRenames,
    CreateToken {
        token: NewToken,
    },
    RotateToken {
        name: String,
        /// How long the old token remains valid.
        overlap: Option<String>,
    },
    RevokeToken {
        name: String,
    },
    /// Must be the last variant: it is untagged because it has its own `kind`.
    #[serde(untagged)]
    Extension(ExtensionEdit),
}
