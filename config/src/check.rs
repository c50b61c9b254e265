//! Judging a whole configuration: bad values, and names that nothing knows.

use std::collections::BTreeSet;

use crate::config::{FILE_VARIABLE, validate};
use crate::source::{Assignment, Namespace, Strength};
use crate::{Config, ConfigError, Group, Settings, Warning};

crate::settings! {
    /// Configuration
    pub(crate) struct Reporting in [""] {
        /// Warn about `UCRUX_` variables, and lines of the configuration file, that have no effect.
        warn_unused_env_vars: bool = "y";
    }
}

/// Every name that `groups` answer to.
pub(crate) fn known_names(groups: &[&Group]) -> BTreeSet<String> {
    let groups = groups.iter().chain([&Reporting::GROUP]);
    groups
        .flat_map(|group| group.settings.iter().flat_map(|s| group.names(s)))
        .collect()
}

impl Config {
    /// Checks the whole configuration against every group that the program has.
    ///
    /// A bad value is an error, and so is an unknown name given to [`set`](Self::set). Unknown
    /// `UCRUX_` variables and unknown names in the file are warnings, unless
    /// `WARN_UNUSED_ENV_VARS` is off.
    pub fn check(&self, groups: &[&'static Group]) -> Result<Vec<Warning>, ConfigError> {
        for group in groups {
            for setting in group.settings {
                validate(setting, &self.winner(group, setting))?;
            }
        }
        let known = known_names(groups);
        let mut warnings = self.file_warnings.clone();
        for assignment in &self.assignments {
            if known.contains(assignment.name()) {
                continue;
            }
            match assignment.strength {
                Strength::Program => return Err(ConfigError(unknown(assignment, &known))),
                Strength::Environment(Namespace::Ucrux) | Strength::File(_) => {
                    warnings.push(Warning(unknown(assignment, &known)));
                }
                _ => {}
            }
        }
        if !self.read::<Reporting>()?.warn_unused_env_vars {
            warnings.clear();
        }
        Ok(warnings)
    }
}

fn unknown(assignment: &Assignment, known: &BTreeSet<String>) -> String {
    let (space, name) = Namespace::split(&assignment.variable);
    let file_name = Namespace::split(FILE_VARIABLE).1;
    let candidates = known.iter().map(String::as_str).chain([file_name]);
    let advice = match nearest(&name.to_ascii_uppercase(), candidates) {
        Some(near) if near == file_name => {
            format!("did you mean {FILE_VARIABLE}, in the environment?")
        }
        Some(near) => format!("did you mean {}{near}?", space.prefix()),
        None => "`ucrux config` lists the settings".into(),
    };
    let (variable, source) = (&assignment.variable, &assignment.source);
    format!("unknown setting {variable} ({source}); {advice}")
}

/// The candidate that `name` is most likely a slip for: a typo, or a forgotten prefix.
fn nearest<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let unprefixed = format!("_{name}");
    let scored = candidates.map(|candidate| {
        let distance = match candidate.ends_with(&unprefixed) {
            true => 1,
            false => strsim::osa_distance(name, candidate),
        };
        (distance, candidate.len(), candidate)
    });
    let (distance, _, candidate) = scored.min()?;
    (distance <= name.len().div_ceil(3)).then_some(candidate)
}
