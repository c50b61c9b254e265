//! Declarations, as the macros leave them.

use crate::config::Reader;
use crate::nearest::Allowed;
use crate::{ConfigError, Value, text};

/// A struct of settings, made by [`settings!`](crate::settings) or [`inherit!`](crate::inherit).
/// Only those macros may implement it.
pub trait Settings: Sized {
    /// The declaration, for checking and printing.
    const GROUP: &'static Group;

    #[doc(hidden)]
    fn read_from(reader: &Reader<'_>) -> Result<Self, ConfigError>;
}

/// Settings that share their prefixes.
#[derive(Debug)]
pub struct Group {
    /// The declaring type's path. Constants have no stable address to compare.
    id: &'static str,
    pub(crate) doc: &'static str,
    pub(crate) own_prefixes: &'static [&'static str],
    pub(crate) settings: &'static [Setting],
    pub(crate) parent: Option<&'static Group>,
    defaults: &'static [(&'static str, &'static str)],
}

impl Group {
    #[doc(hidden)]
    pub const fn declare(
        id: &'static str,
        doc: &'static str,
        own_prefixes: &'static [&'static str],
        settings: &'static [Setting],
    ) -> Self {
        assert!(!own_prefixes.is_empty(), "write [\"\"] for no prefix");
        Self {
            id,
            doc,
            own_prefixes,
            settings,
            parent: None,
            defaults: &[],
        }
    }

    #[doc(hidden)]
    pub const fn inherit(
        &'static self,
        id: &'static str,
        own_prefixes: &'static [&'static str],
        defaults: &'static [(&'static str, &'static str)],
    ) -> Self {
        Self {
            parent: Some(self),
            defaults,
            ..Self::declare(id, self.doc, own_prefixes, self.settings)
        }
    }

    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Group> {
        std::iter::successors(Some(self), |group| group.parent)
    }

    /// Whether both are the same declaration.
    pub fn is(&self, other: &Group) -> bool {
        self.id == other.id && self.own_prefixes == other.own_prefixes
    }

    /// The group that declared the settings.
    pub(crate) fn root(&self) -> &Group {
        self.lineage().last().unwrap_or(self)
    }

    /// Every name that `setting` answers to, the most specific first.
    pub(crate) fn names(&self, setting: &Setting) -> impl Iterator<Item = String> {
        let prefixes = self.lineage().flat_map(|group| group.own_prefixes);
        prefixes.map(|prefix| setting.name_under(prefix))
    }

    /// The name under which `setting` is listed.
    pub(crate) fn name(&self, setting: &Setting) -> String {
        setting.name_under(self.own_prefixes[0])
    }

    pub(crate) fn default(&self, setting: &Setting) -> &'static str {
        let mut overrides = self.lineage().flat_map(|group| group.defaults);
        overrides
            .find(|(field, _)| *field == setting.field)
            .map_or(setting.default, |(_, default)| default)
    }

    /// Finds a setting by its field, or by any of its full names.
    pub(crate) fn setting(&self, name: &str) -> Result<&'static Setting, ConfigError> {
        let wanted = name.to_ascii_uppercase();
        let all = || self.settings.iter();
        all()
            .find(|s| s.name_under("") == wanted)
            .or_else(|| all().find(|s| self.names(s).any(|full| full == wanted)))
            .ok_or_else(|| ConfigError(format!("{} has no setting {name}", self.id)))
    }
}

/// Each declaring group once, in order of appearance, with the groups that inherit from it.
pub(crate) fn families<'a>(groups: &[&'a Group]) -> Vec<(&'a Group, Vec<&'a Group>)> {
    let mut families: Vec<(&Group, Vec<&Group>)> = Vec::new();
    for &group in [crate::check::Reporting::GROUP].iter().chain(groups) {
        let root = group.root();
        let known = families.iter().position(|(other, _)| other.is(root));
        let index = known.unwrap_or_else(|| {
            families.push((root, Vec::new()));
            families.len() - 1
        });
        let heirs = &mut families[index].1;
        if group.parent.is_some() && !heirs.iter().any(|heir| heir.is(group)) {
            heirs.push(group);
        }
    }
    families
}

/// One declared setting, with its type erased.
#[derive(Debug)]
pub struct Setting {
    field: &'static str,
    default: &'static str,
    doc: &'static str,
    expected: fn() -> String,
    /// On failure, says what is allowed.
    pub(crate) validate: fn(&str) -> Result<(), String>,
    /// What a value that was written for UCX must pass too.
    validate_for_ucx: fn(&str) -> Result<(), String>,
    /// Whether two spellings mean the same value.
    pub(crate) same: fn(&str, &str) -> bool,
    nearest: fn(&str, Allowed<'_>) -> Option<String>,
}

impl Setting {
    /// Declares a setting of type `T`.
    pub const fn new<T: Value>(
        field: &'static str,
        default: &'static str,
        doc: &'static str,
        validate: fn(&str) -> Result<(), String>,
        validate_for_ucx: fn(&str) -> Result<(), String>,
    ) -> Self {
        Self {
            field,
            default,
            doc,
            expected: T::expected,
            validate,
            validate_for_ucx,
            same: |a, b| T::parse(a.trim()) == T::parse(b.trim()),
            nearest: T::nearest,
        }
    }

    /// Whether a value that was written for UCX is used as it is.
    pub(crate) fn honours(&self, text: &str) -> bool {
        (self.validate)(text).is_ok() && (self.validate_for_ucx)(text).is_ok()
    }

    /// A valid value to use in place of `text`, if UCX takes that.
    pub(crate) fn nearest(&self, text: &str, default: &str) -> Option<String> {
        let accepts = &|text: &str| self.honours(text);
        let nearest = (self.nearest)(text.trim(), Allowed { default, accepts })?;
        Some(if accepts(&nearest) {
            nearest
        } else {
            default.into()
        })
    }

    fn name_under(&self, prefix: &str) -> String {
        let field = self.field.trim_start_matches("r#");
        format!("{prefix}{}", field.to_ascii_uppercase())
    }

    /// The type in words, with the range that the setting's own check leaves of it. A check states
    /// its range only when it refuses, so it is shown the ends of the integer types.
    pub(crate) fn allowed(&self) -> String {
        let kind = (self.expected)();
        let ends = ["0", "255", "65535", "4294967295"].into_iter();
        let mut refusals = ends.filter_map(|end| (self.validate)(end).err());
        let Some(range) = refusals.find(|refusal| *refusal != kind) else {
            return kind;
        };
        let unbounded = kind.split_once(" from 0 to ").map_or(&*kind, |it| it.0);
        format!("{unbounded}: {range}")
    }

    pub(crate) fn description(&self) -> String {
        text::paragraphs(self.doc).join(" ")
    }
}

/// Parses `text` and applies the setting's own check. On failure, says what is allowed.
pub fn parse_checked<T: Value>(
    text: &str,
    check: impl Fn(&T) -> Result<(), &'static str>,
) -> Result<T, String> {
    let value = T::parse(text.trim()).ok_or_else(T::expected)?;
    check(&value)?;
    Ok(value)
}
