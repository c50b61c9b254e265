//! Judging a whole configuration: bad values, and names that nothing knows.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::{FILE_VARIABLE, validate};
use crate::group::Setting;
use crate::source::{Assignment, Namespace, Strength};
use crate::{Config, ConfigError, Group, Settings, Source, Warning, text};

/// A file from `ucx_info -c` has hundreds of names that mean nothing here.
const MOST_LISTED: usize = 8;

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
    /// A bad value is an error, and so is an unknown name given to [`set`](Self::set). A `UCX_` value
    /// that gives way to the nearest usable one is a warning. So are unknown `UCRUX_` variables and
    /// what has no effect in the file, unless `WARN_UNUSED_ENV_VARS` is off.
    pub fn check(&self, groups: &[&'static Group]) -> Result<Vec<Warning>, ConfigError> {
        self.check_where(groups, |_| true)
    }

    /// Like [`check`](Self::check), but a bad value from the environment or the file is only a
    /// warning in a group for which `is_needed` is false. Reading that group still fails.
    pub fn check_where(
        &self,
        groups: &[&'static Group],
        is_needed: impl Fn(&Group) -> bool,
    ) -> Result<Vec<Warning>, ConfigError> {
        // By variable, since several groups may read the same one.
        let mut doubts = BTreeMap::new();
        for group in groups {
            for setting in group.settings {
                let winner = self.winner(group, setting);
                match validate(setting, &winner) {
                    Ok(()) => doubts.extend(self.not_as_written(group, setting, &winner)),
                    Err(error) if winner.source == Source::Program || is_needed(group) => {
                        return Err(error);
                    }
                    Err(ConfigError(error)) => {
                        let message = format!("{error}; no device here reads it");
                        doubts.insert(winner.variable, Warning(message));
                    }
                }
            }
        }
        let mut warnings: Vec<_> = doubts.into_values().collect();
        let unused = self.unused(&known_names(groups))?;
        if self.read::<Reporting>()?.warn_unused_env_vars {
            warnings.extend(unused);
        }
        Ok(warnings)
    }

    /// The strongest variable that names `setting` and a warning, if `winner` has another value.
    fn not_as_written(
        &self,
        group: &Group,
        setting: &Setting,
        winner: &Assignment,
    ) -> Option<(String, Warning)> {
        let written = *self.candidates(group, setting).first()?;
        let message = match validate(setting, written) {
            _ if written == winner => return None,
            Err(fault) if written.may_be_foreign() => {
                format!("ignored as another program's variable: {}", fault.0)
            }
            _ => {
                let used = text::quoted(&winner.value);
                format!("{written} cannot be honoured; using {used}")
            }
        };
        Some((written.variable.clone(), Warning(message)))
    }

    /// A warning for each unknown name of ours, and one for all that only UCX would use in the file.
    fn unused(&self, known: &BTreeSet<String>) -> Result<Vec<Warning>, ConfigError> {
        let (mut warnings, mut for_ucx) = (Vec::new(), Vec::new());
        let assignments = self.assignments.iter();
        for assignment in assignments.filter(|it| !known.contains(it.name())) {
            match assignment.strength {
                Strength::Program => return Err(ConfigError(unknown(assignment, known))),
                Strength::File(Namespace::Ucx) => for_ucx.push(assignment.variable.clone()),
                Strength::Environment(Namespace::Ucrux) | Strength::File(_) => {
                    warnings.push(Warning(unknown(assignment, known)));
                }
                _ => {}
            }
        }
        if let rest @ 1.. = for_ucx.len().saturating_sub(MOST_LISTED) {
            for_ucx.splice(MOST_LISTED.., [format!("{rest} more names")]);
        }
        let skipped = |at| format!("the section from {at}, whose condition is not evaluated");
        for_ucx.extend(self.conditions.iter().map(skipped));
        if !for_ucx.is_empty() {
            let list = for_ucx.join("; ");
            let message = format!("these parts of {FILE_VARIABLE} mean nothing here: {list}");
            warnings.push(Warning(message));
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
