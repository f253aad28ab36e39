//! The Jinja filters and functions that hookrelay adds or overrides.

use minijinja::{Environment, Error, State, Value, value::Kwargs};

use crate::{
    build_operation_error, date::format_date, is_absent, output, rule_context::json_to_value,
};
use hookrelay_model::{Json, text};

/// The error source with which `skip()` aborts a template.
#[derive(Debug, thiserror::Error)]
#[error("skipped")]
pub(crate) struct Skip;

pub(crate) fn register_builtins(env: &mut Environment<'static>) {
    env.add_filter("d", apply_default);
    env.add_filter("date", format_date);
    env.add_filter("default", apply_default);
    env.add_filter("fromjson", parse_json_text);
    env.add_filter("money", format_money);
    env.add_filter("string", convert_to_string);
    env.add_filter("tojson", convert_to_json);
    env.add_filter("truncate", truncate_text);
    env.add_function("skip", || {
        Err::<Value, _>(build_operation_error("skipped").with_source(Skip))
    });
}

/// Unlike Jinja's `default`, this also replaces null, which most providers use for an absent field.
fn apply_default(value: Value, fallback: Option<Value>, replace_falsy: Option<bool>) -> Value {
    if is_absent(&value) || replace_falsy == Some(true) && !value.is_true() {
        return fallback.unwrap_or_else(|| "".into());
    }
    value
}

fn convert_to_string(state: &State, value: Value) -> Result<Value, Error> {
    if value.as_str().is_some() {
        return Ok(value);
    }
    Ok(Value::from(&*output::value_to_text(state, &value)?))
}

fn format_money(amount: Value, currency: Value) -> Result<Value, Error> {
    let Some(currency) = currency.as_str() else {
        return Err(build_operation_error(
            r#"`money` needs a currency code, as in `| money("usd")`"#,
        ));
    };
    // A string with decimals, such as Shopify's "12.00", is in the major unit and stays an error.
    let text = amount.to_string();
    let digits = text.strip_suffix(".0").filter(|_| amount.is_number()).unwrap_or(&text);
    let minor_units = digits.trim().parse().map_err(|_| {
        build_operation_error(
            "`money` expects an integer in the currency's smallest unit, such as cents",
        )
    })?;
    Ok(text::format_money(minor_units, currency).into())
}

/// Parses JSON text. Any other value is already parsed, and is returned unchanged.
fn parse_json_text(value: Value) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return Ok(value) };
    if text.trim().is_empty() {
        return Ok(Value::UNDEFINED);
    }
    let json = Json::parse(text.to_owned().into())
        .ok_or_else(|| build_operation_error("the input of `fromjson` is not valid JSON"))?;
    Ok(json_to_value(&json, 0))
}

fn truncate_text(
    state: &State,
    value: Value,
    max_chars: Option<usize>,
    kwargs: Kwargs,
) -> Result<Value, Error> {
    let max_chars = max_chars.or(kwargs.get("length")?).unwrap_or(255);
    kwargs.assert_all_used()?;
    let truncated_text =
        text::truncate(&output::value_to_text(state, &value)?, max_chars).into_owned();
    Ok(if value.is_safe() {
        Value::from_safe_string(truncated_text)
    } else {
        truncated_text.into()
    })
}

/// Unlike Jinja's `tojson`, this keeps large numbers exact, and its result is still escaped in
/// Markdown.
fn convert_to_json(
    state: &State,
    value: Value,
    indent: Option<usize>,
    kwargs: Kwargs,
) -> Result<Value, Error> {
    let indent = indent.or(kwargs.get("indent")?);
    kwargs.assert_all_used()?;
    let json = output::value_to_json(state, &value, indent)?;
    Ok(if *state.auto_escape() == output::JSON_AUTO_ESCAPE {
        Value::from_safe_string(json)
    } else {
        json.into()
    })
}
