//! Serializers for request fields whose types do not implement `Serialize`.

use hookrelay_model::{Interval, Secret};
use serde::{Serialize, Serializer};

pub(crate) fn serialize_secret<S: Serializer>(
    secret: &Option<Secret>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    secret.as_ref().map(Secret::expose).serialize(serializer)
}

pub(crate) fn serialize_interval<S: Serializer>(
    interval: &Option<Interval>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    interval.map(|interval| interval.to_string()).serialize(serializer)
}
