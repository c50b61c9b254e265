//! Violations and the trace.

use std::fmt::{self, Display};
use std::io::Write;
use std::sync::Mutex;

use crate::lock;

/// Violations kept for reading back; one mistake in a loop must not exhaust memory.
const KEPT: usize = 1024;

/// A broken rule, and the field that breaks it.
#[derive(Debug)]
pub(crate) struct Violation {
    field: &'static str,
    rule: String,
}

impl Violation {
    pub(crate) fn new(field: &'static str, rule: impl Into<String>) -> Self {
        Self {
            field,
            rule: rule.into(),
        }
    }
}

impl Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.rule)
    }
}

/// Returns a [`Violation`] of the field, with a formatted rule, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $field:expr, $($rule:tt)+) => {
        if !$condition {
            return Err($crate::report::Violation::new($field, format!($($rule)+)).into());
        }
    };
}
pub(crate) use ensure;

/// How messages name an object: its kind and number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Name(pub(crate) &'static str, pub(crate) u32);

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:#08x}", self.0, self.1)
    }
}

/// Collects violations, and prints each as it happens.
#[derive(Debug, Default)]
pub(crate) struct Report {
    violations: Mutex<Vec<String>>,
}

impl Report {
    pub(crate) fn violation(&self, subject: impl Display, violation: Violation) {
        let message = format!("{subject}: {violation}");
        let mut violations = lock(&self.violations);
        if violations.len() < KEPT {
            print(format_args!("violation: {message}"));
            violations.push(message);
        }
    }

    pub(crate) fn violations(&self) -> Vec<String> {
        lock(&self.violations).clone()
    }
}

/// Prints a line in one write, so that the lines of several processes do not mix.
pub(crate) fn print(line: fmt::Arguments<'_>) {
    // A closed standard error is no reason to stop the adapter.
    let _ = std::io::stderr().write_all(format!("softnic: {line}\n").as_bytes());
}
