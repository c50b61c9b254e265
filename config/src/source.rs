//! Where a value comes from, and how strong that makes it.

use std::fmt;
use std::path::PathBuf;

use crate::text;

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// [`Config::set`](crate::Config::set) or [`Config::set_option`](crate::Config::set_option).
    Program,
    /// An environment variable.
    Environment,
    /// The file that `UCRUX_CONFIG_FILE` names, or one of UCX's.
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// Nothing set it.
    Default,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Program => f.write_str("program"),
            Self::Environment => f.write_str("environment"),
            Self::File { path, line } => {
                write!(f, "{}:{line}", text::printable(&path.to_string_lossy()))
            }
            Self::Default => f.write_str("default"),
        }
    }
}

/// What a variable's name starts with, from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Namespace {
    Bare,
    Ucx,
    Ucrux,
}

impl Namespace {
    /// Splits a variable into its namespace and the setting's name.
    pub(crate) fn split(variable: &str) -> (Self, &str) {
        [Self::Ucrux, Self::Ucx]
            .into_iter()
            .find_map(|space| Some((space, variable.strip_prefix(space.prefix())?)))
            .unwrap_or((Self::Bare, variable))
    }

    pub(crate) fn prefix(self) -> &'static str {
        match self {
            Self::Bare => "",
            Self::Ucx => "UCX_",
            Self::Ucrux => "UCRUX_",
        }
    }
}

/// From weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Strength {
    Default,
    /// One of UCX's own files, in which most names mean nothing here.
    UcxFile,
    File(Namespace),
    /// Below the environment, with which it has been made to agree.
    Option,
    Environment(Namespace),
    Program,
}

/// One `NAME=value` from any source.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    /// The name as it was written, with its namespace.
    pub(crate) variable: String,
    pub(crate) value: String,
    /// False if `value` is a lossy copy. That matters only if a setting uses it.
    pub(crate) is_unicode: bool,
    pub(crate) strength: Strength,
    pub(crate) source: Source,
}

impl Assignment {
    /// Whether it was written for UCX, and so may hold a value that only UCX takes.
    pub(crate) fn is_for_ucx(&self) -> bool {
        matches!(
            self.strength,
            Strength::Environment(Namespace::Ucx)
                | Strength::File(Namespace::Ucx)
                | Strength::UcxFile
        )
    }

    /// Whether it may be another program's variable, which only shares a setting's name.
    pub(crate) fn may_be_foreign(&self) -> bool {
        self.strength == Strength::Environment(Namespace::Bare)
    }

    pub(crate) fn new(variable: String, value: String, strength: Strength, source: Source) -> Self {
        Self {
            variable,
            value,
            is_unicode: true,
            strength,
            source,
        }
    }

    /// The name without its namespace.
    pub(crate) fn name(&self) -> &str {
        Namespace::split(&self.variable).1
    }
}

impl fmt::Display for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = match self.value.as_str() {
            "" => "\"\"".into(),
            value => text::quoted(value),
        };
        write!(f, "{}={value} ({})", self.variable, self.source)
    }
}
