//! The reference page.

use std::fmt::Write;

use crate::group::{Setting, families};
use crate::{Group, text};

/// The reference for `groups` in Markdown: a second-level heading and a table for each.
///
/// An inherited setting is listed once, with the further prefixes and defaults it has.
pub fn markdown(groups: &[&'static Group]) -> String {
    let mut out = String::new();
    for (root, heirs) in families(groups) {
        if !out.is_empty() {
            out.push('\n');
        }
        introduce(&mut out, root, &heirs);
        out.push_str("| Setting | Default | Type | Description |\n|---|---|---|---|\n");
        for setting in root.settings {
            let cells = [
                code(&root.name(setting)),
                defaults(setting, root, &heirs),
                setting.allowed(),
                setting.description(),
            ];
            let cells = cells.map(|cell| cell.replace('|', r"\|"));
            let _ = writeln!(out, "| {} |", cells.join(" | "));
        }
    }
    out
}

fn introduce(out: &mut String, root: &Group, heirs: &[&Group]) {
    let mut paragraphs = text::paragraphs(root.doc).into_iter();
    let title = paragraphs.next().unwrap_or_else(|| "Settings".into());
    let _ = writeln!(out, "## {}\n", title.trim_end_matches('.'));
    for paragraph in paragraphs {
        let _ = writeln!(out, "{paragraph}\n");
    }
    let mut others: Vec<String> = Vec::new();
    let descendants = heirs.iter().flat_map(|heir| heir.lineage());
    let inherited = descendants
        .filter(|group| group.parent.is_some())
        .flat_map(|group| group.own_prefixes);
    for prefix in root.own_prefixes[1..].iter().chain(inherited) {
        if !others.contains(&code(prefix)) {
            others.push(code(prefix));
        }
    }
    if !others.is_empty() {
        let _ = writeln!(out, "Also accepted under {}.\n", others.join(", "));
    }
}

fn defaults(setting: &Setting, root: &Group, heirs: &[&Group]) -> String {
    let base = root.default(setting);
    let mut cell = code(base);
    for heir in heirs.iter().filter(|heir| heir.default(setting) != base) {
        let (default, prefix) = (heir.default(setting), heir.own_prefixes[0]);
        let _ = write!(cell, "; {} under {}", code(default), code(prefix));
    }
    cell
}

fn code(text: &str) -> String {
    match text {
        "" => "empty".into(),
        _ => format!("`{text}`"),
    }
}
