//! Terminal output. Text from an event or a server must pass through [`escape_control_characters`]
//! or [`escape_to_single_line`], to prevent terminal escape injection.

use std::{
    fmt::Display,
    io::{ErrorKind, IsTerminal, Write},
};

use comfy_table::{ContentArrangement, Table, presets};
use hookrelay_model::text::is_control;
use rustix::fs::{self, FileType, Mode};
use serde::Serialize;
use serde_json::{Map, Value};

use super::api_response::ApiResponse;

#[derive(Clone, Copy, clap::Args)]
pub struct OutputFormat {
    /// Print the API's JSON
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    /// Prints `value` as JSON with `--json`, and otherwise as formatted by `format_text`.
    pub fn print_value<T: Serialize>(
        self,
        value: &T,
        format_text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        // JSON serialisation leaves some control characters unescaped. They are escaped here in
        // JSON's `\u` syntax, so the output stays valid.
        print_line(escape_control_characters(&if self.json {
            serde_json::to_string_pretty(value)?
        } else {
            format_text(value)
        }))
    }

    /// Like [`Self::print_value`], but passes the typed body to `format_text`.
    pub fn print_response<T>(
        self,
        response: &ApiResponse<T>,
        format_text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        self.print_value(response, |response| format_text(response))
    }

    /// Prints `items` as JSON or as a table. An empty table is replaced by `empty_message`.
    pub fn print_list<T, const N: usize>(
        self,
        items: Vec<ApiResponse<T>>,
        empty_message: &str,
        headings: [&str; N],
        format_row: impl Fn(&T) -> [String; N],
    ) -> anyhow::Result<()> {
        self.print_value(&items, |items| match items.is_empty() {
            true => empty_message.into(),
            false => format_table(&headings, items.iter().map(|item| format_row(item))),
        })
    }
}

/// Like `println!`, but ignores a broken pipe, as when the output is piped to `head`.
pub fn print_line(text: impl Display) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints a config file or manifest. If `contains_secrets` and standard output is a file, first
/// sets its mode to 0600.
pub fn print_toml(document: &Map<String, Value>, contains_secrets: bool) -> anyhow::Result<()> {
    let (stdout, toml) = (std::io::stdout(), hookrelay_config::to_toml(document));
    let mode = fs::fstat(&stdout)?.st_mode;
    let is_accessible_to_others = Mode::from_raw_mode(mode).intersects(Mode::RWXG | Mode::RWXO);
    if contains_secrets && is_accessible_to_others && FileType::from_raw_mode(mode).is_file() {
        anyhow::Context::context(
            fs::fchmod(&stdout, Mode::RUSR | Mode::WUSR),
            "the output contains secrets, but the output file is readable by other users; \
                 use a file that you own",
        )?;
        eprintln!(
            "note: the output file contains secrets, so it is now readable only by its owner"
        );
    }
    // The leading blank line separates the output from a file that it is appended to.
    let toml = format!("\n{}", toml.trim_end());
    print_line(if stdout.is_terminal() { escape_control_characters(&toml) } else { toml })
}

/// Returns text such as `1 delivery` or `2 deliveries`.
pub fn format_count(count: u64, [singular, plural]: [&str; 2]) -> String {
    format!("{count} {}", if count == 1 { singular } else { plural })
}

pub fn join_non_empty<const N: usize>(parts: [String; N], separator: &str) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(separator)
}

/// Iterates over the entries of an object. Empty for any other value.
pub fn iter_object(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Formats aligned `label  value` lines, skipping empty values.
pub fn format_details<'a>(lines: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let lines: Vec<_> = lines.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    let width = lines.iter().map(|(label, _)| label.len()).max().unwrap_or_default();
    let format_line = |(label, value): &(&str, String)| {
        escape_to_single_line(&format!("{label:width$}  {value}"))
    };
    lines.iter().map(format_line).collect::<Vec<_>>().join("\n")
}

/// Escapes control and bidirectional formatting characters as `\uXXXX`, except newlines and tabs.
pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        if is_control(character) && !matches!(character, '\n' | '\t') {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

pub fn escape_to_single_line(text: &str) -> String {
    escape_control_characters(text).replace(['\n', '\t'], " ")
}

/// Formats the JSON of `value` on one line. Strings have no quotes, and null is empty.
pub fn format_value(value: &impl Serialize) -> String {
    match &serde_json::to_value(value).unwrap_or_default() {
        Value::Null => String::new(),
        Value::String(text) => escape_to_single_line(text),
        Value::Array(items) => items.iter().map(format_value).collect::<Vec<_>>().join(", "),
        other => escape_to_single_line(&other.to_string()),
    }
}

/// Formats a borderless table, wrapped to the terminal's width. `headings` may be empty.
pub fn format_table<Row: IntoIterator<Item = String>>(
    headings: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic);
    if !headings.is_empty() {
        table.set_header(headings);
    }
    table.add_rows(
        rows.into_iter().map(|row| row.into_iter().map(|cell| escape_to_single_line(&cell))),
    );
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
