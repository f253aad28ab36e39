//! Configurable HMAC header signatures, used both to verify requests and to sign them.

mod scheme;
mod signer;

pub use scheme::{Encoding, HashAlgorithm, HmacScheme, KeyFormat, TimestampFormat};
pub use signer::{
    HmacSigner, SignedMessage, VerificationError, VerifiedSignature, check_timestamp_age,
    get_required_header,
};
