//! OpenAPI and JSON Schema definitions for the types that have a custom serialized form.

use utoipa::{
    PartialSchema, ToSchema,
    openapi::{KnownFormat, ObjectBuilder, RefOr, Schema, SchemaFormat, Type},
};

use crate::{
    BoundedU32, ByteSize, DeliveryId, EventId, Flag, Interval, Rate, Secret, Secrets, Time,
};

macro_rules! impl_openapi_string_schema {
    ($($type:ty => $method:ident($value:expr);)*) => {$(
        impl PartialSchema for $type {
            fn schema() -> RefOr<Schema> {
                ObjectBuilder::new().schema_type(Type::String).$method($value).into()
            }
        }

        impl ToSchema for $type {}
    )*};
}

impl_openapi_string_schema! {
    Time => format(Some(SchemaFormat::KnownFormat(KnownFormat::DateTime)));
    Secret => write_only(true);
    EventId => pattern(Some("^evt_[0-9a-f]{28}$"));
    DeliveryId => pattern(Some("^dlv_[0-9a-f]{28}$"));
}

macro_rules! impl_config_json_schema {
    ($($type:ty => $schema:tt;)*) => {$(
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )*};
}

impl_config_json_schema! {
    Secret => { "type": "string" };
    Secrets => { "type": ["string", "array"], "items": { "type": "string" } };
    Flag => { "type": "boolean" };
    Interval => { "type": "string", "examples": ["15s", "1h 30m", "3d"] };
    Rate => { "type": "string", "examples": ["2/s", "30/min"] };
    ByteSize => { "type": ["string", "integer"], "examples": ["25MiB"] };
}

impl<const MIN: u32, const MAX: u32> schemars::JsonSchema for BoundedU32<MIN, MAX> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("BoundedU32From{MIN}To{MAX}").into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "integer", "minimum": MIN, "maximum": MAX })
    }
}
