//! The configuration file: `ucx.conf`'s format, as editors and people write it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::source::{Assignment, Namespace, Strength};
use crate::{ConfigError, Source};

const MAX_BYTES: u64 = 1 << 20;
const COMMENT: [char; 2] = ['#', ';'];

/// Keys with which UCX limits a section to some machines, by its own names for them.
const CONDITIONS: [&str; 4] = ["CPU VENDOR", "CPU MODEL", "SYS VENDOR", "PRODUCT NAME"];

#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) assignments: Vec<Assignment>,
    /// The lines from which a section is skipped.
    pub(crate) conditions: Vec<Source>,
}

enum Line {
    Blank,
    Section,
    Condition,
    Assignment { variable: String, value: String },
}

/// An error has `named_by` before the path.
pub(crate) fn read(path: &Path, named_by: &str) -> Result<Contents, ConfigError> {
    let text = load(path).map_err(|cause| {
        let path = path.display();
        ConfigError(format!("cannot read {named_by}{path}: {cause}"))
    })?;
    let mut contents = Contents::default();
    let mut skipping = false;
    for (text, line) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let path = path.to_owned();
        let source = Source::File { path, line };
        // Concatenated files have byte-order marks in the middle.
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        match parse_line(text) {
            Err(fault) => {
                let start: String = text.chars().take(80).collect();
                return Err(ConfigError(format!("{source}: {fault}, in `{start}`")));
            }
            Ok(Line::Section) => skipping = false,
            Ok(Line::Condition) if !skipping => {
                skipping = true;
                contents.conditions.push(source);
            }
            Ok(Line::Assignment { variable, value }) if !skipping => {
                // An escape may spell the replacement character; only decoding leaves a raw one.
                let lossy = [text, &value]
                    .iter()
                    .all(|s| s.contains(char::REPLACEMENT_CHARACTER));
                let strength = Strength::File(Namespace::split(&variable).0);
                contents.assignments.push(Assignment {
                    is_unicode: !lossy,
                    ..Assignment::new(variable, value, strength, source)
                });
            }
            Ok(_) => {}
        }
    }
    Ok(contents)
}

/// The file's text, in UTF-8 or the encoding that its byte-order mark names. Decoding is lossy, so
/// that a comment in a legacy encoding does no harm.
fn load(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("{error}; correct the path or unset the variable"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err("it is larger than 1 MiB, so it is not a configuration file".into());
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err("it holds NUL bytes; save it as UTF-8 text".into());
    }
    Ok(text.into_owned())
}

fn parse_line(line: &str) -> Result<Line, &'static str> {
    const FORM: &str = "expected NAME=value, a [section] or a # comment";
    if is_blank(line) {
        return Ok(Line::Blank);
    }
    if line.starts_with('[') {
        let closed = line.split_once(']').is_some_and(|(_, rest)| is_blank(rest));
        return closed.then_some(Line::Section).ok_or(FORM);
    }
    let (key, value) = line.split_once(['=', ':']).ok_or(FORM)?;
    let key = key.trim_end().to_ascii_uppercase();
    if CONDITIONS.contains(&key.as_str()) {
        return Ok(Line::Condition);
    }
    let is_name = |word: &str| word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    match key.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["EXPORT", name] if is_name(name) => Ok(Line::Assignment {
            variable: name.to_owned(),
            value: parse_value(value)?,
        }),
        _ => Err(FORM),
    }
}

fn is_blank(text: &str) -> bool {
    let text = text.trim_start();
    text.is_empty() || text.starts_with(COMMENT)
}

fn parse_value(text: &str) -> Result<String, &'static str> {
    const UNCLOSED: &str = "the quote is not closed";
    let mut chars = text.trim_start().chars();
    let close = match chars.next() {
        Some(quote @ ('"' | '\'')) => quote,
        Some('\u{201c}') => '\u{201d}',
        Some('\u{2018}') => '\u{2019}',
        _ => return Ok(without_comment(text).trim().to_owned()),
    };
    let mut value = String::new();
    loop {
        match chars.next().ok_or(UNCLOSED)? {
            c if c == close => break,
            '\\' if close == '"' => {
                let (c, rest) = unescape(chars.as_str()).unwrap_or(('\\', chars.as_str()));
                value.push(c);
                chars = rest.chars();
            }
            c => value.push(c),
        }
    }
    let ends = is_blank(chars.as_str());
    ends.then_some(value)
        .ok_or("text follows the closing quote")
}

/// A comment starts only after a space, so `a#b` is a value.
fn without_comment(text: &str) -> &str {
    let mut marks = text.match_indices(COMMENT).map(|(at, _)| &text[..at]);
    let before = marks.find(|before| before.ends_with(char::is_whitespace));
    before.unwrap_or(text)
}

/// The character that the text after a backslash stands for, and what follows it.
fn unescape(text: &str) -> Option<(char, &str)> {
    let (letter, rest) = text.split_at_checked(1)?;
    let c = match letter {
        "n" => '\n',
        "r" => '\r',
        "t" => '\t',
        "\\" => '\\',
        "\"" => '"',
        "u" => {
            let (hex, rest) = rest.strip_prefix('{')?.split_once('}')?;
            return Some((char::from_u32(u32::from_str_radix(hex, 16).ok()?)?, rest));
        }
        _ => return None,
    };
    Some((c, rest))
}
