//! Printing a user's text so that it stays text.

/// Whether `c` would move the cursor, reorder the line or go unseen, or marks undecodable bytes.
fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{fffd}')
}

/// `text` with its hidden characters spelled as escapes.
pub(crate) fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if is_hidden(c) {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// `value` as a file would hold it: bare if that is unambiguous, or else quoted and escaped.
pub(crate) fn quoted(value: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+.,:/^%@".contains(c);
    if value.chars().all(plain) {
        return value.to_owned();
    }
    let escaped = value.replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", printable(&escaped))
}

/// The paragraphs of a doc comment, each on one line.
pub(crate) fn paragraphs(doc: &str) -> Vec<String> {
    let lines: Vec<&str> = doc.lines().map(str::trim).collect();
    let runs = lines.split(|line| line.is_empty());
    runs.filter(|run| !run.is_empty())
        .map(|run| run.join(" "))
        .collect()
}
