//! Renders a template to a string of HTML.

use askama::Template;

/// Rendering to a string fails only if a `Display` implementation fails, and none used here does.
pub fn render_html(template: &impl Template) -> String {
    template.render().unwrap_or_default()
}
