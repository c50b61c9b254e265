//! The layers of assignments, and which of them wins.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::group::Setting;
use crate::source::{Assignment, Namespace, Strength};
use crate::{ConfigError, Group, Settings, Source, Value, file};

pub(crate) const FILE_VARIABLE: &str = "UCRUX_CONFIG_FILE";

/// Only these are distinctive enough to be taken from the environment without a namespace.
const BARE_PREFIXES: [&str; 3] = ["DC_", "RC_", "IB_"];

/// What the program, the environment and the configuration file say. The default says nothing.
///
/// The strongest source that sets a setting under any of its prefixes decides. Within that
/// source, the most specific prefix does.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) assignments: Vec<Assignment>,
    /// The conditions for which sections of the file were skipped.
    pub(crate) conditions: Vec<Source>,
}

impl Config {
    /// Reads the environment, and the file that `UCRUX_CONFIG_FILE` names.
    ///
    /// This fails only on the file's form. Values are judged by [`read`](Self::read) and
    /// [`check`](Self::check).
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::from_vars(std::env::vars_os())
    }

    /// Like [`from_env`](Self::from_env), with `vars` in place of the environment.
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self, ConfigError> {
        let mut config = Self::default();
        let mut path = PathBuf::new();
        for (variable, value) in vars {
            let (variable, value) = (variable.as_ref().to_string_lossy(), value.as_ref());
            let (space, name) = Namespace::split(&variable);
            if variable == FILE_VARIABLE {
                path = value.into();
            } else if space != Namespace::Bare || BARE_PREFIXES.iter().any(|p| name.starts_with(p))
            {
                config.assign(Assignment {
                    variable: variable.into_owned(),
                    value: value.to_string_lossy().into_owned(),
                    is_unicode: value.to_str().is_some(),
                    strength: Strength::Environment(space),
                    source: Source::Environment,
                });
            }
        }
        if !path.as_os_str().is_empty() {
            let file = file::read(&path, &format!("{FILE_VARIABLE}="))?;
            config.conditions = file.conditions;
            for assignment in file.assignments {
                config.assign(assignment);
            }
        }
        Ok(config)
    }

    /// Adds the `UCX_` lines of one of UCX's own files. They beat only the defaults, and those of an
    /// earlier such file.
    #[doc(hidden)]
    pub fn read_ucx_file(&mut self, path: &Path) -> Result<(), ConfigError> {
        let lines = file::read(path, "")?.assignments.into_iter();
        for line in lines.filter(Assignment::is_for_ucx) {
            let strength = Strength::UcxFile;
            self.assign(Assignment { strength, ..line });
        }
        Ok(())
    }

    /// Changes a setting by its full name, such as `DC_NUM_DCI`. This beats every other source.
    ///
    /// [`check`](Self::check) reports a name that nothing knows.
    pub fn set(&mut self, name: impl AsRef<str>, value: impl Display) -> &mut Self {
        let name = name.as_ref().trim().to_ascii_uppercase();
        let value = value.to_string();
        self.assign(Assignment::new(
            name,
            value,
            Strength::Program,
            Source::Program,
        ));
        self
    }

    /// Applies an option: a value given to an object that is already open.
    ///
    /// It replaces a default, the file and an earlier option. If the environment or
    /// [`set`](Self::set) gives the setting another value, it fails and changes nothing.
    pub fn set_option(
        &mut self,
        group: &Group,
        name: &str,
        value: impl Display,
    ) -> Result<(), ConfigError> {
        let setting = group.setting(name)?;
        let (name, value) = (group.name(setting), value.to_string());
        let option = Assignment::new(name, value, Strength::Option, Source::Program);
        validate(setting, &option)?;
        let current = self.winner(group, setting);
        if current.strength > Strength::Option {
            validate(setting, &current)?;
            if !(setting.same)(&current.value, &option.value) {
                return Err(ConfigError(format!(
                    "the option {option} disagrees with {current}; make them equal or remove one"
                )));
            }
        }
        self.assign(option);
        Ok(())
    }

    /// Parses one group of settings.
    pub fn read<S: Settings>(&self) -> Result<S, ConfigError> {
        S::read_from(&Reader {
            config: self,
            group: S::GROUP,
        })
    }

    /// An error for settings that are valid alone and not together. It gives each one's
    /// variable, value and source, and then `rule`, which says what is allowed.
    pub fn conflict(&self, settings: &[(&Group, &str)], rule: impl Display) -> ConfigError {
        let cite = |&(group, name): &(&Group, &str)| match group.setting(name) {
            Ok(setting) => self.winner(group, setting).to_string(),
            Err(_) => name.to_owned(),
        };
        let cited: Vec<String> = settings.iter().map(cite).collect();
        ConfigError(format!("cannot use {}: {rule}", cited.join(" with ")))
    }

    /// Adds `new`, in place of an earlier assignment to its name from the same source.
    fn assign(&mut self, new: Assignment) {
        self.assignments
            .retain(|old| old.strength != new.strength || old.name() != new.name());
        self.assignments.push(new);
    }

    /// The assignments to `setting`, strongest first.
    pub(crate) fn candidates(&self, group: &Group, setting: &Setting) -> Vec<&Assignment> {
        let names: Vec<String> = group.names(setting).collect();
        let position = |it: &Assignment| names.iter().position(|name| name == it.name());
        let mut found: Vec<_> = self.assignments.iter().collect();
        found.retain(|it| position(it).is_some());
        found.sort_by_key(|it| (Reverse(it.strength), position(it)));
        found
    }

    /// The assignment that decides `setting`, with the value that takes effect. Those it hides are
    /// never parsed.
    pub(crate) fn winner(&self, group: &Group, setting: &Setting) -> Assignment {
        let mut candidates = self.candidates(group, setting).into_iter();
        let is_ours = |it: &&Assignment| !it.may_be_foreign() || validate(setting, it).is_ok();
        let Some(mut winner) = candidates.find(is_ours).cloned() else {
            return Assignment::new(
                format!("UCRUX_{}", group.name(setting)),
                group.default(setting).to_owned(),
                Strength::Default,
                Source::Default,
            );
        };
        if winner.is_for_ucx() && !(winner.is_unicode && setting.honours(&winner.value)) {
            let default = group.default(setting);
            let nearest = match winner.is_unicode {
                true => setting.nearest(&winner.value, default),
                false => Some(default.into()),
            };
            if let Some(value) = nearest {
                (winner.value, winner.is_unicode) = (value, true);
            }
        }
        winner
    }
}

pub(crate) fn validate(setting: &Setting, assignment: &Assignment) -> Result<(), ConfigError> {
    if !assignment.is_unicode {
        return Err(invalid(assignment, "UTF-8 text"));
    }
    (setting.validate)(&assignment.value).map_err(|allowed| invalid(assignment, &allowed))
}

fn invalid(assignment: &Assignment, allowed: &str) -> ConfigError {
    ConfigError(format!("invalid {assignment}; allowed: {allowed}"))
}

/// A configuration seen through one group's prefixes and defaults.
#[derive(Debug)]
pub struct Reader<'a> {
    config: &'a Config,
    group: &'a Group,
}

impl Reader<'_> {
    /// The checked value of the setting declared as `field`.
    pub fn value<T: Value>(&self, field: &str) -> Result<T, ConfigError> {
        let setting = self.group.setting(field.trim_start_matches("r#"))?;
        let winner = self.config.winner(self.group, setting);
        validate(setting, &winner)?;
        T::parse(winner.value.trim()).ok_or_else(|| invalid(&winner, &T::expected()))
    }
}
