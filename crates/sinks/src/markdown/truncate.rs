//! Finds the longest prefix of a body that fits a service's size limit.

use hookrelay_model::ValidationError;
use unicode_segmentation::UnicodeSegmentation;

use super::{Line, Style, TextRun, parse::parse_markdown};

/// Extra source bytes to parse for markup that is not displayed: comments, tags and link targets.
const HIDDEN_MARKUP_BYTES: usize = 64 * 1024;

/// Renders all of `markdown`, or the longest prefix that fits followed by `notice`.
///
/// `render` returns `None` if the lines exceed the service's limit. `max_bytes` is an upper bound
/// on the text that can fit; the running time depends on it, not on the length of `markdown`.
pub fn render_to_fit<T>(
    markdown: &str,
    max_bytes: usize,
    notice: &str,
    render: impl Fn(&[Line]) -> Option<T>,
) -> Result<T, ValidationError> {
    let (lines, is_complete) = parse_markdown(markdown, HIDDEN_MARKUP_BYTES + max_bytes);
    let text: String = lines.iter().map(|line| line.to_plain_text() + "\n").collect();
    if is_complete
        && text.trim_end().len() <= max_bytes
        && let Some(rendered) = render(&lines)
    {
        return Ok(rendered);
    }

    let render_prefix = |end: usize| {
        let mut prefix_lines = take_prefix(&lines, end);
        prefix_lines.push(Line::from_text(notice, Style { is_italic: true, ..Style::default() }));
        render(&prefix_lines)
    };
    let text = &text[..text.floor_char_boundary(max_bytes)];
    let boundaries: Vec<usize> = text.grapheme_indices(true).map(|(start, _)| start).collect();
    let fitting_count = boundaries.partition_point(|end| render_prefix(*end).is_some());
    let end = fitting_count.checked_sub(1).map_or(0, |last_index| boundaries[last_index]);
    // A shorter prefix can render larger, for example when a truncated URL needs a link label.
    render_prefix(find_break_offset(text, end))
        .or_else(|| render_prefix(end))
        .or_else(|| render_prefix(0))
        .ok_or_else(|| {
            ValidationError::new("even an empty message exceeds the service's size limit")
        })
}

/// Returns the offset of the last newline in the final quarter before `end`, else of the last space
/// there, else `end`.
fn find_break_offset(text: &str, end: usize) -> usize {
    let search_start = end - end / 4;
    let last_quarter = text.as_bytes().get(search_start..=end).unwrap_or_default();
    let find_last = |separator: u8| last_quarter.iter().rposition(|byte| *byte == separator);
    find_last(b'\n').or_else(|| find_last(b' ')).map_or(end, |offset| search_start + offset)
}

/// Returns the lines up to byte offset `end`, counting one byte for each line ending.
fn take_prefix(lines: &[Line], mut end: usize) -> Vec<Line> {
    let mut prefix_lines = Vec::new();
    for line in lines {
        let mut runs = Vec::new();
        for run in &line.runs {
            let text = &run.text[..run.text.floor_char_boundary(end)];
            end = end.saturating_sub(run.text.len());
            if !text.is_empty() {
                runs.push(TextRun { text: text.into(), style: run.style.clone() });
            }
            if end == 0 {
                break;
            }
        }
        if !runs.is_empty() || line.runs.is_empty() {
            prefix_lines.push(Line { runs, kind: line.kind.clone(), ..*line });
        }
        if end <= 1 {
            break;
        }
        end -= 1;
    }
    prefix_lines
}
