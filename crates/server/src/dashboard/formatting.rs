//! Formats values for display. These are trait methods, so that templates can call them on a value
//! or a reference.

use askama::{Template, filters::Safe};
use hookrelay_api_types::{AttemptView, DeliveryView, EventView, SignalView};
use hookrelay_model::{AcknowledgementReason, Reason, Severity, SignalCode, Status, Time};

use super::html::render_html;

/// Capitalises `text` and appends a full stop. Error messages from `control` have neither.
pub fn format_sentence(text: &str) -> String {
    let mut characters = text.chars();
    let first_upper = characters.next().into_iter().flat_map(char::to_uppercase);
    first_upper.chain(characters).chain((!text.ends_with(['.', '?'])).then_some('.')).collect()
}

#[derive(Template)]
#[template(path = "inline_code.html")]
struct InlineCodeTemplate<'a> {
    /// Alternating plain text and code.
    parts: Vec<&'a str>,
}

pub trait RenderInlineCode {
    /// Renders text between backticks as `<code>`.
    fn render_inline_code(&self) -> Safe<String>;
}

impl RenderInlineCode for String {
    fn render_inline_code(&self) -> Safe<String> {
        let parts: Vec<_> = self.split('`').collect();
        let parts = if parts.len() % 2 == 1 { parts } else { vec![self.as_str()] };
        Safe(render_html(&InlineCodeTemplate { parts }))
    }
}

pub trait RenderIcon {
    fn render_icon(&self) -> Safe<String>;
}

/// Renders the icon with this name. Implemented only for static strings, because the name is not
/// escaped.
impl RenderIcon for &'static str {
    fn render_icon(&self) -> Safe<String> {
        Safe(format!(
            r#"<svg class="icon" aria-hidden="true"><use href="assets/icons.svg#{self}"/></svg>"#
        ))
    }
}

pub trait VariantName: Copy + Into<&'static str> {
    fn name(&self) -> &'static str {
        (*self).into()
    }

    fn render_badge(&self) -> Safe<String> {
        Safe(format!(r#"<span class="badge {0}">{0}</span>"#, self.name()))
    }
}

impl VariantName for Status {}
impl VariantName for Severity {}
impl VariantName for Reason {}
impl VariantName for SignalCode {}
impl VariantName for AcknowledgementReason {}

pub trait RenderTime: Copy + Into<Option<Time>> {
    /// Renders the time in UTC. `dashboard.js` converts it to local time.
    fn render_time(&self) -> Safe<String> {
        render_time_element(*self, "seconds", |time| format_utc(time, "%b %-d, %H:%M:%S UTC"))
    }

    fn render_time_in_minutes(&self) -> Safe<String> {
        render_time_element(*self, "minutes", |time| format_utc(time, "%b %-d, %H:%M UTC"))
    }

    fn render_relative_time(&self) -> Safe<String> {
        render_time_element(*self, "", |time| {
            let elapsed_seconds =
                jiff::Timestamp::now().as_second().saturating_sub(time.unix_seconds());
            let duration = match elapsed_seconds.unsigned_abs() {
                0..2 => return "now".into(),
                duration @ ..60 => format!("{duration} s"),
                duration @ ..3600 => format!("{} min", duration / 60),
                duration @ ..172_800 => format!("{} h", duration / 3600),
                duration => format!("{} days", duration / 86_400),
            };
            if elapsed_seconds < 0 { format!("in {duration}") } else { format!("{duration} ago") }
        })
    }
}

impl RenderTime for Time {}
impl RenderTime for Option<Time> {}

pub fn format_utc(time: Time, format: &str) -> String {
    jiff::Timestamp::from_millisecond(time.0).unwrap_or_default().strftime(format).to_string()
}

fn render_time_element(
    time: impl RenderTime,
    local_precision: &str,
    format_time: impl Fn(Time) -> String,
) -> Safe<String> {
    Safe(time.into().map_or(r#"<span class="muted">Never</span>"#.into(), |time| {
        let text = format_time(time);
        format!(
            r#"<time datetime="{time}" title="{time}" data-local="{local_precision}">{text}</time>"#
        )
    }))
}

pub trait FormatCount: Copy + TryInto<u64> {
    /// Formats the number with thousands separators.
    fn format_count(&self) -> String {
        match (*self).try_into().unwrap_or(0) {
            number @ ..1000 => number.to_string(),
            number => format!("{},{:03}", (number / 1000).format_count(), number % 1000),
        }
    }
}

impl FormatCount for u64 {}
impl FormatCount for i64 {}

/// The name that identifies an item in a list or heading.
pub trait DisplayName {
    fn display_name(&self) -> &str;
}

impl DisplayName for EventView {
    fn display_name(&self) -> &str {
        self.title.as_deref().filter(|title| !title.trim().is_empty()).unwrap_or(&self.id)
    }
}

impl DisplayName for SignalView {
    fn display_name(&self) -> &str {
        self.sink.as_deref().or(self.source.as_deref()).unwrap_or("The relay")
    }
}

pub trait ToDisplayText {
    fn to_display_text(&self) -> String;
}

/// Formats a duration in milliseconds.
impl ToDisplayText for f64 {
    fn to_display_text(&self) -> String {
        let (amount, unit) = match *self {
            ..1000.0 => (*self, "ms"),
            ..60_000.0 => (self / 1000.0, "s"),
            _ => (self / 60_000.0, "min"),
        };
        let rounding_factor = if amount < 10.0 { 10.0 } else { 1.0 };
        format!("{} {unit}", (amount * rounding_factor).round() / rounding_factor)
    }
}

impl ToDisplayText for Option<Reason> {
    fn to_display_text(&self) -> String {
        let text = self.map_or("No reason was recorded", |reason| match reason {
            Reason::RecordOnly => "This event type is delivered only to raw webhook sinks",
            Reason::SourceFilter => "The source’s filter excluded it",
            Reason::RouteFilter => "The route’s filter excluded it",
            Reason::TemplateSkip => "A template skipped it",
            Reason::Duplicate => "It has the same content as an earlier event",
            Reason::Rejected => "The receiver returned a non-retryable response",
            Reason::RetriesExhausted => "Every retry failed",
            Reason::OutOfOrder => "A later event with the same order key came first",
            Reason::SinkUnreachable => "The sink stayed unreachable for too long",
            Reason::AddressBlocked => "The sink’s address is blocked",
            Reason::Cancelled => "It was cancelled",
            Reason::ExpressionFailed => "An expression failed to evaluate",
            Reason::TemplateFailed => "A template failed to render",
            Reason::Unreadable => "The stored payload or destination cannot be read",
        });
        text.into()
    }
}

impl ToDisplayText for AttemptView {
    fn to_display_text(&self) -> String {
        match (&self.error, self.status_code) {
            (Some(error), _) => error.clone(),
            (None, Some(status_code)) => format!("Accepted with status {status_code}"),
            (None, None) => "Sent".into(),
        }
    }
}

/// The suffix after the sink's name in an event list: the attempt count and the reason.
impl ToDisplayText for DeliveryView {
    fn to_display_text(&self) -> String {
        let was_retried = self.attempts > u32::from(self.status != Status::Pending);
        let attempts_suffix = was_retried.then(|| format!(" ×{}", self.attempts));
        let reason_suffix = self.reason.map(|reason_suffix| format!(" · {}", reason_suffix.name()));
        attempts_suffix.into_iter().chain(reason_suffix).collect()
    }
}
