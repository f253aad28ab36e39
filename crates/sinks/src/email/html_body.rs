//! The HTML body of an email. It uses inline styles and table layout, as email clients require.

use crate::{
    markdown::{
        Dialect, Line, LineKind, ListMarker,
        dialects::{HTML, escape_html},
        split_into_blocks,
    },
    notification::NotificationContent,
    text::{SizeLimit, truncate_to_line},
};

/// Length of the preview text that an inbox shows beside the subject.
const PREVIEW_LIMIT: SizeLimit = SizeLimit::utf16(140);
const MONOSPACE_STYLE: &str =
    "font-family:ui-monospace,Menlo,Consolas,monospace;background:#f2f4f7";

const EMAIL_DIALECT: Dialect = Dialect {
    format_inline_code: |text| {
        let style = "font-size:13px;padding:1px 4px;border-radius:4px";
        format!("<code style=\"{MONOSPACE_STYLE};{style}\">{}</code>", escape_html(text))
    },
    format_code_block: |_, text| {
        let style = "font-size:12.5px;margin:0;padding:12px;border-radius:6px;white-space:pre-wrap";
        format!("<pre style=\"{MONOSPACE_STYLE};{style}\">{}</pre>", escape_html(text))
    },
    quote: ["", ""],
    newline: "<br>\n",
    ..HTML
};

pub fn render_html_body(content: &NotificationContent<'_>, title: &str, body: &[Line]) -> String {
    let first_lines: Vec<_> = body.iter().take(5).map(Line::to_plain_text).collect();
    let button = content.link.as_deref().map(|link| {
        format!(
            "<div style=\"margin-top:20px\"><a href=\"{}\" style=\"display:inline-block;\
             padding:10px 16px;border-radius:6px;background:#1668c1;color:#ffffff;\
             font-weight:600;text-decoration:none\">{}</a></div>\n",
            escape_html(link),
            escape_html(&content.format_link_label()),
        )
    });
    let time = content.event_time().to_string().replace('T', " ");
    format!(
        include_str!("body.html"),
        title = escape_html(title),
        preview = escape_html(&truncate_to_line(&first_lines.join(" "), PREVIEW_LIMIT)),
        color = content.color(),
        footer = escape_html(&content.format_footer()),
        body = split_into_blocks(body).map(render_block).collect::<String>(),
        button = button.unwrap_or_default(),
        time = format_args!("{} UTC", time.get(.."2027-01-02 15:04".len()).unwrap_or(&time)),
    )
}

fn render_block(lines: &[Line]) -> String {
    let first_line = &lines[0];
    let html = match first_line.kind {
        LineKind::HorizontalRule => {
            "<hr class=\"line\" style=\"border:0;border-top:1px solid #d8dee6\">".into()
        }
        LineKind::TableRow => render_table(lines),
        _ if lines.iter().any(|line| line.list_marker.is_some() || line.list_depth > 0) => {
            render_list(lines)
        }
        LineKind::Heading => {
            format!(
                "<h2 style=\"margin:18px 0 0;font-size:16px\">{}</h2>",
                EMAIL_DIALECT.render_block(lines)
            )
        }
        _ => EMAIL_DIALECT.render_block(lines),
    };
    let margin = if first_line.has_blank_line_before { "margin:12px 0 0" } else { "margin:0" };
    if first_line.is_quoted {
        let style = "padding-left:12px;border-left:3px solid #d8dee6;color:#5b6673";
        format!("<blockquote class=\"soft line\" style=\"{margin};{style}\">{html}</blockquote>\n")
    } else {
        format!("<div style=\"{margin}\">{html}</div>\n")
    }
}

/// Each item has an explicit number, because truncation or a code block may split a list anywhere.
fn render_list(lines: &[Line]) -> String {
    let is_numbered = |line: &Line| matches!(line.list_marker, Some(ListMarker::Number(_)));
    let is_same_list = |previous: &Line, next: &Line| {
        previous.list_depth == next.list_depth && is_numbered(previous) == is_numbered(next)
    };
    let render_item = |line: &Line| {
        let (value, style) = match line.list_marker {
            Some(ListMarker::Number(number)) => (format!(" value=\"{number}\""), ""),
            Some(ListMarker::Bullet) => (String::new(), ""),
            None => (String::new(), ";list-style:none"),
        };
        format!(
            "<li{value} style=\"margin:4px 0{style}\">{}</li>\n",
            EMAIL_DIALECT.render_inline(&line.runs)
        )
    };
    let lists = lines.chunk_by(is_same_list).map(|lines| {
        let digit_count = match lines.last().and_then(|line| line.list_marker) {
            Some(ListMarker::Number(last_number)) => last_number.to_string().len(),
            _ => 1,
        };
        let indent_px = 22 * lines[0].list_depth.max(1) + 8 * (digit_count - 1);
        let tag = if is_numbered(&lines[0]) { "ol" } else { "ul" };
        let items: String = lines.iter().map(render_item).collect();
        format!("<{tag} style=\"margin:0;padding:0 0 0 {indent_px}px\">\n{items}</{tag}>")
    });
    lists.collect()
}

fn render_table(rows: &[Line]) -> String {
    let style = "padding:6px 12px 6px 0;border-bottom:1px solid #d8dee6;vertical-align:top";
    let render_row = |row: &Line| {
        let cells = row.runs.split(|run| run.style.is_cell_separator);
        let render_cell = |runs| {
            format!(
                "<td class=\"line\" style=\"{style}\">{}</td>",
                EMAIL_DIALECT.render_inline(runs)
            )
        };
        format!("<tr>{}</tr>\n", cells.map(render_cell).collect::<String>())
    };
    format!(
        "<div style=\"overflow-x:auto\"><table width=\"100%\" \
         style=\"border-collapse:collapse;font-size:14px;color:inherit\">\n{}</table></div>",
        rows.iter().map(render_row).collect::<String>()
    )
}
