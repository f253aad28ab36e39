use hookrelay_store::{DefinitionKind, StoreError};

/// Why a configuration cannot be applied.
#[derive(Debug, thiserror::Error)]
pub enum ConfigureError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("sink `{0}`: {1}")]
    Sink(String, String),
    #[error(
        "{0} `{1}` is in the config file, and was also created through the API. Rename it \
         in the file, or remove it from the file until the API definition is renamed or \
         finalised"
    )]
    NameConflict(DefinitionKind, String),
    #[error(
        "the encryption key is not the one that this store uses. Every node needs the same \
         key: set HOOKRELAY_KEY to the contents of the file `key` in the first node's data \
         directory, or restore that file"
    )]
    WrongKey,
}
