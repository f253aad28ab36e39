//! The HTML subsets that services accept.

use super::neutralize_mentions;
use crate::markdown::Dialect;

pub const HTML: Dialect = Dialect {
    format_text: escape_html,
    format_inline_code: |text| format!("<code>{}</code>", escape_html(text)),
    format_code_block: |_, text| format!("<pre>{}</pre>", escape_html(text)),
    format_link: |label, target| {
        format!("<a href=\"{}\">{}</a>", escape_html(target), escape_html(label))
    },
    bold: ["<b>", "</b>"],
    italic: ["<i>", "</i>"],
    strikethrough: ["<s>", "</s>"],
    quote: ["<blockquote>", "</blockquote>"],
    quote_line_prefix: "",
    bullet: "• ",
    indent: "\u{a0}\u{a0}\u{a0}",
    newline: "<br>",
};

/// Telegram detects mentions in all text except code.
pub const TELEGRAM: Dialect = Dialect {
    format_text: |text| escape_html(&neutralize_mentions(text)),
    format_link: |label, target| (HTML.format_link)(&neutralize_mentions(label), target),
    newline: "\n",
    ..HTML
};

pub const MATRIX: Dialect = Dialect {
    format_code_block: |_, text| format!("<pre><code>{}</code></pre>", escape_html(text)),
    newline: "<br>",
    ..TELEGRAM
};

/// Escapes text and link targets. Quotes are not escaped, because link targets never contain one.
pub fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
