//! Renders a payload in a Markdown code block whose fence the payload cannot close.

const TRUNCATION_NOTICE: &str = "\n\n*The rest is not shown.*";
/// Text is truncated at a longer run of backticks. Otherwise the fence alone could exceed the size
/// limit.
const MAX_BACKTICKS: usize = 100;
const OVERHEAD_BYTES: usize = 2 * (MAX_BACKTICKS + 1) + "json\n\n".len() + TRUNCATION_NOTICE.len();

/// Renders the valid JSON `raw_json`, indented, in at most `max_bytes` bytes.
pub(super) fn render_json(raw_json: &[u8], max_bytes: usize) -> String {
    render_code_block(
        &String::from_utf8_lossy(&indent_json(raw_json, max_bytes)),
        "json",
        max_bytes,
    )
}

/// Renders arbitrary bytes in at most `max_bytes` bytes.
pub(super) fn render_bytes(body: &[u8], max_bytes: usize) -> String {
    match str::from_utf8(body) {
        Ok(text) if text.trim().is_empty() => "*The request had no body.*".into(),
        Ok(text) => render_code_block(text.trim_end(), "", max_bytes),
        Err(_) => format!("*{} bytes that are not UTF-8 text.*", body.len()),
    }
}

fn render_code_block(text: &str, language: &str, max_bytes: usize) -> String {
    let visible_text = &text[..text.floor_char_boundary(max_bytes.saturating_sub(OVERHEAD_BYTES))];
    let overlong_run_start = visible_text.find(&"`".repeat(MAX_BACKTICKS + 1));
    let visible_text = &visible_text[..overlong_run_start.unwrap_or(visible_text.len())];
    let longest_backtick_run = visible_text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_backtick_run.max(2) + 1);
    let notice = if visible_text.len() < text.len() { TRUNCATION_NOTICE } else { "" };
    format!("{fence}{language}\n{visible_text}\n{fence}{notice}")
}

/// Changes only whitespace, so that numbers stay exact. Stops after writing `max_bytes` bytes.
fn indent_json(raw_json: &[u8], max_bytes: usize) -> Vec<u8> {
    let mut text = Vec::with_capacity(max_bytes.min(raw_json.len() * 2));
    let (mut depth, mut is_in_string, mut is_escaped) = (0usize, false, false);
    let mut previous_byte = b' ';
    for &byte in raw_json {
        if text.len() >= max_bytes {
            break;
        }
        if is_in_string {
            text.push(byte);
            is_in_string = is_escaped || byte != b'"';
            is_escaped = !is_escaped && byte == b'\\';
            continue;
        }
        if byte.is_ascii_whitespace() {
            continue;
        }
        let (follows_opening_bracket, is_closing_bracket) =
            (matches!(previous_byte, b'{' | b'['), matches!(byte, b'}' | b']'));
        depth = (depth + usize::from(follows_opening_bracket))
            .saturating_sub(is_closing_bracket.into());
        if follows_opening_bracket != is_closing_bracket || previous_byte == b',' {
            text.push(b'\n');
            text.resize(text.len() + 2 * depth, b' ');
        } else if previous_byte == b':' {
            text.push(b' ');
        }
        text.push(byte);
        is_in_string = byte == b'"';
        previous_byte = byte;
    }
    text
}
