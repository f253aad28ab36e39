//! Encryption of secrets at rest. Format: a version byte, a random 12-byte nonce, then the
//! AES-256-GCM-SIV ciphertext, whose associated data is its location in the store.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use aws_lc_rs::{
    aead::{AES_256_GCM_SIV, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    error::Unspecified,
};
use hookrelay_model::hash_parts;
use hookrelay_store::CiphertextLocation;

const FORMAT_VERSION: u8 = 2;
/// Storage format 1 wrote this version, which has no associated data. It is only decrypted.
const LEGACY_FORMAT_VERSION: u8 = 1;

/// Decrypts with any of its keys, and encrypts with the one that the store lists as active.
pub struct Keyring {
    /// Newest first, and never empty.
    keys: Vec<EncryptionKey>,
    active_index: AtomicUsize,
}

struct EncryptionKey {
    cipher: RandomizedNonceKey,
    /// Identifies the key without revealing it.
    fingerprint: String,
}

impl EncryptionKey {
    fn decrypt(&self, location: &CiphertextLocation, ciphertext: &[u8]) -> Option<Vec<u8>> {
        let (version, remainder) = ciphertext.split_first()?;
        let associated_data = match *version {
            FORMAT_VERSION => Aad::from(location.as_associated_data()),
            LEGACY_FORMAT_VERSION => Aad::from(&[][..]),
            _ => return None,
        };
        let (nonce, buffer) = remainder.split_first_chunk::<NONCE_LEN>()?;
        let mut buffer = buffer.to_vec();
        Some(
            self.cipher
                .open_in_place(Nonce::from(nonce), associated_data, &mut buffer)
                .ok()?
                .to_vec(),
        )
    }
}

impl Keyring {
    pub fn new(key: &[u8; 32]) -> Result<Self, Unspecified> {
        Self::with_keys(&[*key])
    }

    pub fn with_keys(keys: &[[u8; 32]]) -> Result<Self, Unspecified> {
        keys.first().ok_or(Unspecified)?;
        let build_key = |key: &[u8; 32]| {
            let fingerprint = hex::encode(&hash_parts(&[b"hookrelay key", key])[..16]);
            RandomizedNonceKey::new(&AES_256_GCM_SIV, key)
                .map(|cipher| EncryptionKey { cipher, fingerprint })
        };
        Ok(Self {
            keys: keys.iter().map(build_key).collect::<Result<_, _>>()?,
            active_index: 0.into(),
        })
    }

    fn active_key(&self) -> &EncryptionKey {
        &self.keys[self.active_index.load(Relaxed)]
    }

    /// Returns the fingerprint of the key used for encryption.
    pub fn active_fingerprint(&self) -> &str {
        &self.active_key().fingerprint
    }

    pub fn fingerprints(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().map(|key| key.fingerprint.as_str())
    }

    /// Makes the first of the space-separated `fingerprints` the active key. Returns `false` and
    /// changes nothing if any of them is unknown.
    pub fn select_active_key(&self, fingerprints: &str) -> bool {
        let find_index =
            |fingerprint| self.fingerprints().position(|candidate| candidate == fingerprint);
        let indexes: Option<Vec<_>> = fingerprints.split(' ').map(find_index).collect();
        let first_index = indexes.and_then(|indexes| indexes.first().copied());
        first_index.inspect(|first_index| self.active_index.store(*first_index, Relaxed)).is_some()
    }

    /// The result decrypts only with the same `location`.
    pub fn encrypt(
        &self,
        location: &CiphertextLocation,
        plaintext: &str,
    ) -> Result<Vec<u8>, Unspecified> {
        self.encrypt_bytes(location, plaintext.as_bytes())
    }

    pub fn encrypt_bytes(
        &self,
        location: &CiphertextLocation,
        bytes: &[u8],
    ) -> Result<Vec<u8>, Unspecified> {
        let mut buffer = Vec::with_capacity(bytes.len() + AES_256_GCM_SIV.tag_len());
        buffer.extend_from_slice(bytes);
        let associated_data = Aad::from(location.as_associated_data());
        let nonce =
            self.active_key().cipher.seal_in_place_append_tag(associated_data, &mut buffer)?;
        Ok([&[FORMAT_VERSION], &nonce.as_ref()[..], &buffer].concat())
    }

    pub fn decrypt(&self, location: &CiphertextLocation, ciphertext: &[u8]) -> Option<String> {
        String::from_utf8(self.decrypt_bytes(location, ciphertext)?).ok()
    }

    pub fn decrypt_bytes(
        &self,
        location: &CiphertextLocation,
        ciphertext: &[u8],
    ) -> Option<Vec<u8>> {
        self.keys.iter().find_map(|key| key.decrypt(location, ciphertext))
    }

    /// Returns `None` if `ciphertext` already has the current version and the active key, or cannot
    /// be decrypted.
    pub fn reencrypt(&self, location: &CiphertextLocation, ciphertext: &[u8]) -> Option<Vec<u8>> {
        if ciphertext.starts_with(&[FORMAT_VERSION])
            && self.active_key().decrypt(location, ciphertext).is_some()
        {
            return None;
        }
        self.encrypt_bytes(location, &self.decrypt_bytes(location, ciphertext)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ciphertext_decrypts_only_at_its_location() {
        let (keyring, location) =
            (Keyring::new(&[7; 32]).unwrap(), CiphertextLocation::for_ingest_secret(1));
        let mut ciphertext = keyring.encrypt(&location, "secret").unwrap();
        assert_eq!(keyring.decrypt(&location, &ciphertext).unwrap(), "secret");
        for other_location in
            [CiphertextLocation::for_ingest_secret(2), CiphertextLocation::for_ingest_url(1)]
        {
            assert_eq!(keyring.decrypt(&other_location, &ciphertext), None);
            assert_eq!(keyring.reencrypt(&other_location, &ciphertext), None);
        }
        ciphertext[0] = LEGACY_FORMAT_VERSION;
        assert_eq!(keyring.decrypt(&location, &ciphertext), None);
    }

    #[test]
    fn legacy_ciphertext_decrypts_and_reencryption_adds_associated_data() {
        let (keyring, location) =
            (Keyring::new(&[7; 32]).unwrap(), CiphertextLocation::for_plan("a"));
        let mut buffer = b"secret".to_vec();
        let nonce = keyring
            .active_key()
            .cipher
            .seal_in_place_append_tag(Aad::empty(), &mut buffer)
            .unwrap();
        let legacy_ciphertext = [&[1], &nonce.as_ref()[..], &buffer].concat();
        assert_eq!(keyring.decrypt(&location, &legacy_ciphertext).unwrap(), "secret");

        let reencrypted_ciphertext = keyring.reencrypt(&location, &legacy_ciphertext).unwrap();
        assert_eq!(keyring.decrypt(&location, &reencrypted_ciphertext).unwrap(), "secret");
        assert_eq!(
            keyring.decrypt(&CiphertextLocation::for_plan("b"), &reencrypted_ciphertext),
            None
        );
        assert_eq!(keyring.reencrypt(&location, &reencrypted_ciphertext), None);
    }
}
