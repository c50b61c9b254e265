//! The usable value that is nearest to one that UCX takes.
//!
//! UCX reads values with `sscanf`: it ignores what follows a number, and lets a negative number wrap
//! around to a huge one. It also takes `auto` and `inf` for whole types, and checks few ranges.
//! Each function here gives `None` for text that UCX refuses too.

use std::{fmt, time::Duration};

use crate::value::{is_any, parse_integer, seconds_in, size_shift};

/// Stands for `inf`. It is beyond every type's range.
const HUGE: i128 = 1 << 100;
/// Stands for an infinite time: about 30 years, which any clock can still add.
const LONGEST_SECONDS: f64 = 1e9;

/// What a setting allows.
#[derive(Clone, Copy)]
pub struct Allowed<'a> {
    pub(crate) default: &'a str,
    pub(crate) accepts: &'a dyn Fn(&str) -> bool,
}

impl fmt::Debug for Allowed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allowed").finish_non_exhaustive()
    }
}

impl Allowed<'_> {
    /// Spells `wanted`, or else the end of the setting's range on that side. A check only says yes
    /// or no, so the end is found by bisection from the default, if that is a number.
    fn clamp(self, wanted: i128, default: Option<i128>, spell: fn(i128) -> String) -> String {
        if (self.accepts)(&spell(wanted)) {
            return spell(wanted);
        }
        let Some(mut inside) = default else {
            return self.default.into();
        };
        let mut outside = wanted;
        while inside.abs_diff(outside) > 1 {
            let middle = inside.midpoint(outside);
            match (self.accepts)(&spell(middle)) {
                true => inside = middle,
                false => outside = middle,
            }
        }
        spell(inside)
    }
}

/// The longest start of `text` that `parse` reads, and the rest.
fn leading<T>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<(T, &str)> {
    const LONGEST_NUMBER: usize = 38;
    let splits = (1..=LONGEST_NUMBER).rev();
    let mut splits = splits.filter_map(|at| text.split_at_checked(at));
    splits.find_map(|(start, rest)| Some((parse(start)?, rest)))
}

fn leading_unsigned(text: &str) -> Option<(i128, &str)> {
    if is_any(text, &["inf"]) {
        return Some((HUGE, ""));
    }
    let (number, rest) = leading(text, parse_integer)?;
    Some((if number < 0 { HUGE } else { number.min(HUGE) }, rest))
}

/// A unit has two letters at most.
fn unit(rest: &str) -> String {
    rest.chars().take(2).collect::<String>().to_lowercase()
}

pub(crate) fn integer(text: &str, allowed: Allowed<'_>) -> Option<String> {
    if is_any(text, &["auto"]) {
        return Some(allowed.default.into());
    }
    let (wanted, default) = (leading_unsigned(text)?.0, parse_integer(allowed.default));
    Some(allowed.clamp(wanted, default, |number| number.to_string()))
}

pub(crate) fn number(text: &str, allowed: Allowed<'_>) -> Option<String> {
    let thousandths = |text| Some((leading(text, |it| it.parse::<f64>().ok())?.0 * 1e3) as i64);
    let (wanted, default) = (thousandths(text)?, thousandths(allowed.default));
    let spell = |thousandths| (thousandths as f64 / 1e3).to_string();
    Some(allowed.clamp(wanted.into(), default.map(i128::from), spell))
}

pub(crate) fn size(text: &str, allowed: Allowed<'_>) -> Option<String> {
    if is_any(text, &["auto"]) {
        return Some(allowed.default.into());
    }
    let bytes = |text| {
        let (number, rest) = leading_unsigned(text)?;
        let unit = unit(rest);
        let shift = size_shift(unit.strip_suffix('b').unwrap_or(&unit))?;
        Some(number.saturating_mul(1 << shift).min(HUGE))
    };
    let spell = |bytes: i128| match bytes.trailing_zeros() {
        20.. => format!("{}m", bytes >> 20),
        10.. => format!("{}k", bytes >> 10),
        _ => bytes.to_string(),
    };
    let wanted = bytes(text)?;
    // The largest buffers that a setting allows are a poor guess at what `inf` was meant to do.
    let default = bytes(allowed.default).filter(|_| wanted < HUGE);
    Some(allowed.clamp(wanted, default, spell))
}

pub(crate) fn time(text: &str, allowed: Allowed<'_>) -> Option<String> {
    if is_any(text, &["auto"]) {
        return Some(allowed.default.into());
    }
    let micros = |text| {
        let (number, rest) = leading(text, |it| it.parse::<f64>().ok())?;
        let seconds = number * seconds_in(&unit(rest))?;
        Some((seconds.clamp(0.0, LONGEST_SECONDS) * 1e6).round() as i128)
    };
    let spell = |micros| format!("{:?}", Duration::from_micros(micros as u64)).replace('µ', "u");
    Some(allowed.clamp(micros(text)?, micros(allowed.default), spell))
}

/// UCX takes any text as a list, and finds no device or transport by the odd names in it.
pub(crate) fn list(text: &str) -> String {
    let separates = |c: char| c.is_whitespace() || ",;\"'".contains(c);
    let items = text.split(separates).filter(|item| !item.is_empty());
    let excludes = items.clone().next().is_some_and(|it| it.starts_with('^'));
    let names: Vec<_> = (items.filter(|item| excludes || !item.starts_with('^')))
        .map(|item| item.trim_start_matches('^'))
        .filter(|name| !name.is_empty() && !is_any(name, &["all"]))
        .collect();
    format!("{}{}", if excludes { "^" } else { "" }, names.join(","))
}

pub(crate) fn ports(text: &str) -> Option<String> {
    let port = |text: &str| Some(leading_unsigned(text.trim())?.0.min(u16::MAX.into()));
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (port(first)?, port(last)?);
    Some(format!("{}-{}", first.min(last), first.max(last)))
}
