//! Measuring and truncating plain text.

use hookrelay_model::text::is_control;
use unicode_segmentation::UnicodeSegmentation;

/// A service's maximum text size, in the unit that the service counts.
#[derive(Clone, Copy)]
pub struct SizeLimit {
    pub max: usize,
    pub measure_size: fn(&str) -> usize,
}

impl SizeLimit {
    /// Also safe for services that count characters, since a character is at least one UTF-16 unit.
    pub const fn utf16(max: usize) -> Self {
        Self { max, measure_size: |text| text.encode_utf16().count() }
    }

    pub const fn bytes(max: usize) -> Self {
        Self { max, measure_size: str::len }
    }

    /// An upper bound on the UTF-8 length of any text within the limit.
    pub fn max_bytes(self) -> usize {
        3 * self.max
    }

    pub fn is_within_limit(self, text: &str) -> bool {
        (self.measure_size)(text) <= self.max
    }

    /// Returns `text` if its size is at most `max`.
    pub fn filter_within_limit(self, text: String) -> Option<String> {
        self.is_within_limit(&text).then_some(text)
    }
}

/// Collapses `text` to one line within `limit`. Truncates at a grapheme boundary and appends an
/// ellipsis.
pub fn truncate_to_line(text: &str, limit: SizeLimit) -> String {
    let (mut line, mut has_pending_space) = (String::new(), false);
    for character in text.chars() {
        if character.is_whitespace() || is_control(character) {
            has_pending_space = !line.is_empty();
            continue;
        }
        line.extend(std::mem::take(&mut has_pending_space).then_some(' '));
        line.push(character);
        if line.len() > limit.max_bytes() {
            break;
        }
    }
    if limit.is_within_limit(&line) {
        return line;
    }
    let boundaries: Vec<usize> = line.grapheme_indices(true).map(|(start, _)| start).collect();
    let truncate_at = |end: usize| format!("{}…", line[..end].trim_end());
    let fitting_count = boundaries.partition_point(|end| limit.is_within_limit(&truncate_at(*end)));
    truncate_at(boundaries[fitting_count.saturating_sub(1)])
}
