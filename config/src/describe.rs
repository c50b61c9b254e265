//! The effective settings, as data and as `NAME=value` text.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::check::known_names;
use crate::group::{Setting, families};
use crate::source::Namespace;
use crate::{Config, Group, Source, text};

/// Every setting's effective value. Made by [`Config::describe`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// Each setting, followed by the more specific names under which it has another value.
    pub entries: Vec<Entry>,
    /// The `UCX_` variables that mean nothing here, sorted.
    pub ignored: Vec<String>,
}

/// One setting and its effective value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The full name without a namespace, such as `IB_SEG_SIZE`.
    pub name: String,
    /// The value as it was written. [`Config::check`] says whether it is valid.
    pub value: String,
    /// Where the value came from.
    pub source: Source,
    /// The name that set it there, such as `UCX_RC_SEG_SIZE`; none for a default.
    pub variable: Option<String>,
    /// The value when nothing sets it.
    pub default: &'static str,
    /// The type and its range, in words.
    pub expected: String,
    /// What the setting does.
    pub description: String,
    /// The less specific name that this entry overrides, if it is an override.
    pub overrides: Option<String>,
}

impl Config {
    /// Lists the settings of `groups`, each with its value and where that came from.
    pub fn describe(&self, groups: &[&'static Group]) -> Description {
        let mut entries = Vec::new();
        for (root, heirs) in families(groups) {
            for setting in root.settings {
                entries.push(self.entry(root, setting));
                let base = self.winner(root, setting);
                for heir in &heirs {
                    let own = self.winner(heir, setting);
                    let inherits = own == base || own.source == Source::Default;
                    if !inherits || own.value != base.value {
                        entries.push(self.entry(heir, setting));
                    }
                }
            }
        }
        let mut listed = BTreeSet::new();
        entries.retain(|entry| listed.insert(entry.name.clone()));

        let known = known_names(groups);
        let variables = self.assignments.iter().map(|a| &a.variable);
        let ignored: BTreeSet<&String> = variables
            .filter(
                |v| matches!(Namespace::split(v), (Namespace::Ucx, name) if !known.contains(name)),
            )
            .collect();
        let ignored = ignored.into_iter().cloned().collect();
        Description { entries, ignored }
    }

    fn entry(&self, group: &Group, setting: &Setting) -> Entry {
        let winner = self.winner(group, setting);
        Entry {
            name: group.name(setting),
            value: winner.value,
            variable: (winner.source != Source::Default).then_some(winner.variable),
            source: winner.source,
            default: group.default(setting),
            expected: setting.allowed(),
            description: setting.description(),
            overrides: group.parent.map(|_| group.root().name(setting)),
        }
    }
}

impl Description {
    /// One `UCRUX_NAME=value` line for each entry, with its source in a comment.
    /// The text can be used as a configuration file.
    pub fn to_text(&self) -> String {
        self.render(false)
    }

    /// Like [`to_text`](Self::to_text), with each description, type and default above its line.
    pub fn to_documented_text(&self) -> String {
        self.render(true)
    }

    fn render(&self, documented: bool) -> String {
        let mut out = String::new();
        for entry in &self.entries {
            if documented {
                entry.document(&mut out);
            }
            let assignment = format!("UCRUX_{}={}", entry.name, text::quoted(&entry.value));
            let _ = write!(out, "{assignment:<44} # {}", entry.source);
            if let Some(variable) = &entry.variable {
                let _ = write!(out, ": {variable}");
            }
            out.push('\n');
        }
        if !self.ignored.is_empty() {
            out.push_str("\n# Set for UCX, and ignored here:\n");
        }
        for variable in &self.ignored {
            let _ = writeln!(out, "#   {}", text::printable(variable));
        }
        out
    }
}

impl Entry {
    fn document(&self, out: &mut String) {
        if !out.is_empty() {
            out.push('\n');
        }
        match &self.overrides {
            Some(base) => comment(out, &format!("Overrides UCRUX_{base}.")),
            None => comment(out, &self.description),
        }
        comment(out, &format!("Type: {}", self.expected));
        match self.default {
            "" => comment(out, "Default: empty"),
            default => comment(out, &format!("Default: {default}")),
        }
    }
}

/// Appends `words` as comment lines that fit a terminal.
fn comment(out: &mut String, words: &str) {
    let mut line = String::from("#");
    for word in words.split_whitespace() {
        if line.len() > 1 && line.len() + word.len() >= 80 {
            let _ = writeln!(out, "{line}");
            line.truncate(1);
        }
        let _ = write!(line, " {word}");
    }
    let _ = writeln!(out, "{line}");
}
