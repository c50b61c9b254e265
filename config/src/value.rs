//! The syntax of values.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::nearest::{self, Allowed};

/// A type that a setting can have.
pub trait Value: Sized + PartialEq {
    /// Parses `text`, which has no space around it.
    fn parse(text: &str) -> Option<Self>;

    /// What [`parse`](Self::parse) accepts, as a noun phrase such as "y or n".
    fn expected() -> String;

    /// What to use in place of `text`, which the setting refuses, if UCX takes it. The default is
    /// used if the setting refuses that too.
    #[doc(hidden)]
    fn nearest(_text: &str, _allowed: Allowed<'_>) -> Option<String> {
        None
    }
}

pub(crate) fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Splits `8 KB` into `8` and `kb`.
fn split_unit(text: &str) -> (&str, String) {
    let number = text.trim_end_matches(char::is_alphabetic);
    (number.trim_end(), text[number.len()..].to_lowercase())
}

impl Value for String {
    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }

    fn expected() -> String {
        "text".into()
    }
}

impl Value for bool {
    fn parse(text: &str) -> Option<Self> {
        let yes = is_any(text, &["y", "yes", "on", "1", "true"]);
        (yes || is_any(text, &["n", "no", "off", "0", "false"])).then_some(yes)
    }

    fn expected() -> String {
        "y or n".into()
    }
}

pub(crate) fn parse_integer(text: &str) -> Option<i128> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) if hex.starts_with(['+', '-']) => None,
        Some(hex) => i128::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

macro_rules! integers {
    ($($ty:ty),*) => {$(
        impl Value for $ty {
            fn parse(text: &str) -> Option<Self> {
                parse_integer(text)?.try_into().ok()
            }

            fn expected() -> String {
                match (Self::MIN, Self::BITS) {
                    (0, 32..) => format!("an integer from 0 to 2^{}-1", Self::BITS),
                    (_, 32..) => format!("a signed {}-bit integer", Self::BITS),
                    _ => format!("an integer from {} to {}", Self::MIN, Self::MAX),
                }
            }

            fn nearest(text: &str, allowed: Allowed<'_>) -> Option<String> {
                nearest::integer(text, allowed)
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

impl Value for f64 {
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().filter(|v: &f64| v.is_finite())
    }

    fn expected() -> String {
        "a number such as 0.25".into()
    }

    fn nearest(text: &str, allowed: Allowed<'_>) -> Option<String> {
        nearest::number(text, allowed)
    }
}

/// A size in bytes, written with an optional unit: `8256`, `32k`, `2MB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub usize);

pub(crate) fn size_shift(unit: &str) -> Option<u32> {
    Some(match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    })
}

impl Value for Bytes {
    fn parse(text: &str) -> Option<Self> {
        let (number, unit) = split_unit(text);
        let shift = size_shift(&unit)?;
        let bytes = number.parse::<u64>().ok()?.checked_mul(1 << shift)?;
        bytes.try_into().ok().map(Self)
    }

    fn expected() -> String {
        "a size (whole number with optional b, k, m, g or t)".into()
    }

    fn nearest(text: &str, allowed: Allowed<'_>) -> Option<String> {
        nearest::size(text, allowed)
    }
}

pub(crate) fn seconds_in(unit: &str) -> Option<f64> {
    Some(match unit {
        "m" | "min" => 60.0,
        "" | "s" => 1.0,
        "ms" => 1e-3,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
        "ns" => 1e-9,
        _ => return None,
    })
}

impl Value for Duration {
    fn parse(text: &str) -> Option<Self> {
        let (number, unit) = split_unit(text);
        Self::try_from_secs_f64(f64::parse(number)? * seconds_in(&unit)?).ok()
    }

    fn expected() -> String {
        "a time (number with m, s, ms, us or ns)".into()
    }

    fn nearest(text: &str, allowed: Allowed<'_>) -> Option<String> {
        nearest::time(text, allowed)
    }
}

/// A value, or `auto` to leave the choice to the transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Auto<T> {
    /// The transport chooses.
    Auto,
    /// The user chose.
    Value(T),
}

/// A bound, or none: `inf`, also spelled `-1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Limit<T> {
    /// No bound.
    Unlimited,
    /// The bound.
    Value(T),
}

macro_rules! word_or_value {
    ($ty:ident::$variant:ident, $word:literal $(, $alias:literal)*) => {
        impl<T> $ty<T> {
            #[doc = concat!("The value, or `None` for `", $word, "`.")]
            pub fn value(self) -> Option<T> {
                match self {
                    Self::$variant => None,
                    Self::Value(value) => Some(value),
                }
            }

            #[doc = concat!("The value, or `otherwise` for `", $word, "`.")]
            pub fn unwrap_or(self, otherwise: T) -> T {
                self.value().unwrap_or(otherwise)
            }
        }

        impl<T: Value> Value for $ty<T> {
            fn parse(text: &str) -> Option<Self> {
                if is_any(text, &[$word $(, $alias)*]) {
                    return Some(Self::$variant);
                }
                T::parse(text).map(Self::Value)
            }

            fn expected() -> String {
                format!("{}, or {}", $word, T::expected())
            }

            fn nearest(text: &str, allowed: Allowed<'_>) -> Option<String> {
                T::nearest(text, allowed)
            }
        }
    };
}
word_or_value!(Auto::Auto, "auto");
word_or_value!(Limit::Unlimited, "inf", "-1");

/// Yes, no, or use it where it works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ternary {
    /// Do not use it.
    No,
    /// Use it, and fail if it is missing.
    Yes,
    /// Use it if it is there.
    Try,
}

impl Value for Ternary {
    fn parse(text: &str) -> Option<Self> {
        match bool::parse(text) {
            Some(true) => Some(Self::Yes),
            Some(false) => Some(Self::No),
            None => is_any(text, &["try", "maybe"]).then_some(Self::Try),
        }
    }

    fn expected() -> String {
        "y, n or try".into()
    }
}

/// A selection by name: `all`, `a,b`, or `^a,b` for all but those. Case is ignored, and `a[0-2]`
/// stands for `a0,a1,a2`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowList {
    names: Vec<String>,
    excludes: bool,
}

impl AllowList {
    /// Whether `name` is selected.
    pub fn allows(&self, name: &str) -> bool {
        self.allows_any(&[name])
    }

    /// Whether something that goes by all these names is selected. Excluding one excludes it.
    pub fn allows_any(&self, aliases: &[&str]) -> bool {
        self.names().any(|listed| is_any(listed, aliases)) != self.excludes
    }

    /// Whether `name` is asked for by name, and not merely through `all` or `^`.
    pub fn requests(&self, name: &str) -> bool {
        !self.excludes && self.allows(name)
    }

    /// The names that were written, whether to allow or to exclude them.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// Whether [`names`](Self::names) are the ones left out. `all` leaves out none.
    pub fn excludes(&self) -> bool {
        self.excludes
    }
}

/// The names that `item` stands for, if it has a range of numbers, or else itself.
fn expand(item: &str) -> Vec<String> {
    const MAX_NAMES: usize = 1024;
    let names = || {
        let (before, rest) = item.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let numbers = (first.parse::<u32>().ok()?..=last.parse().ok()?).take(MAX_NAMES);
        let names: Vec<_> = numbers.map(|it| format!("{before}{it}{after}")).collect();
        (!names.is_empty()).then_some(names)
    };
    names().unwrap_or_else(|| vec![item.into()])
}

impl Value for AllowList {
    fn parse(text: &str) -> Option<Self> {
        if is_any(text, &["all"]) {
            let (names, excludes) = (Vec::new(), true);
            return Some(Self { names, excludes });
        }
        let excludes = text.starts_with('^');
        let items = text[usize::from(excludes)..].split(',').map(str::trim);
        let names: Vec<_> = items.filter(|s| !s.is_empty()).flat_map(expand).collect();
        // Another separator would make one long name that silently matches nothing.
        let separates = |c: char| c.is_whitespace() || "^;\"'".contains(c);
        let is_name = |name: &String| !name.contains(separates) && !is_any(name, &["all"]);
        (!names.is_empty() && names.iter().all(is_name)).then_some(Self { names, excludes })
    }

    fn expected() -> String {
        "all, a list a,b or an exclusion ^a,b".into()
    }

    fn nearest(text: &str, _: Allowed<'_>) -> Option<String> {
        Some(nearest::list(text))
    }
}

/// One port or a range of them: `7000`, `7000-7010`, or `0` for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    /// The ports to try in turn. Port 0 lets the kernel choose.
    pub fn ports(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }
}

impl Value for PortRange {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        // `0-9` would bind port 0 first, which is any port and so outside the range.
        (first <= last && (first > 0 || last == 0)).then_some(Self { first, last })
    }

    fn expected() -> String {
        "a port, a range first-last within 1-65535, or 0 for any".into()
    }

    fn nearest(text: &str, _: Allowed<'_>) -> Option<String> {
        nearest::ports(text)
    }
}
