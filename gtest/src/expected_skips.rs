//! The list of cases that skip, which keeps a transport from losing a capability unnoticed.

use std::{collections::BTreeMap, sync::LazyLock};

const FILE: &str = "gtest/src/expected_skips.txt";

/// The reason for each expected skip, by the test's name.
pub fn expected_skips() -> &'static BTreeMap<String, &'static str> {
    static SKIPS: LazyLock<BTreeMap<String, &str>> =
        LazyLock::new(|| parse(include_str!("expected_skips.txt")));
    &SKIPS
}

fn parse(list: &str) -> BTreeMap<String, &str> {
    let mut skips = BTreeMap::new();
    for paragraph in list.split("\n\n") {
        let (mut reason, mut targets, mut cases) = (None, Vec::new(), Vec::new());
        for line in paragraph.lines().filter(|line| !line.starts_with('#')) {
            match line.split_once(": ") {
                Some(("reason", text)) if reason.is_none() => reason = Some(text),
                Some(("targets", names)) => targets.extend(names.split_whitespace()),
                Some(("cases", names)) => cases.extend(names.split_whitespace()),
                _ => panic!("{FILE} has an unexpected line: {line:?}"),
            }
        }
        for target in targets {
            for case in &cases {
                let reason = reason.unwrap_or_else(|| panic!("{FILE} has no reason for {case}"));
                let earlier = skips.insert(format!("{target}::{case}"), reason);
                assert!(earlier.is_none(), "{FILE} has {target}::{case} twice");
            }
        }
    }
    skips
}

/// Panics unless the list agrees that the test `name` skipped for this `reason`, or ran to its end.
pub(crate) fn check(name: &str, reason: Option<&str>) {
    match (expected_skips().get(name).copied(), reason) {
        (None, Some(reason)) => panic!("{name} skipped, which {FILE} does not expect: {reason}"),
        (Some(listed), None) => panic!("{name} ran, but {FILE} expects it to skip: {listed}"),
        (listed, _) => assert_eq!(
            reason, listed,
            "{name} skipped for another reason than in {FILE}"
        ),
    }
}
