/// Returns 32 random hex digits, for a sample or a signed request. Not suitable for a secret.
pub(crate) fn generate_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}
