//! Running cases as tests, and skipping them.

use std::{
    fmt::Display,
    panic::{self, AssertUnwindSafe},
};

use crate::{Target, expected_skips, peer::Ran};

/// Why a case ended early.
enum Skip {
    /// It does not apply to its target, on any machine.
    Inapplicable(String),
    /// This machine lacks a device or program.
    Absent(String),
}

/// Ends the case that [`Target::run`] is running, because it does not apply. The list of
/// [expected skips](crate::expected_skips()) must say so.
pub fn skip(reason: impl Display) -> ! {
    panic::resume_unwind(Box::new(Skip::Inapplicable(reason.to_string())))
}

/// Ends the case for want of a device or program that CI must have: with `CI=true` it fails.
#[track_caller]
pub fn skip_absent(reason: impl Display) -> ! {
    ucrux_testkit::forbid_skip_in_ci(&reason);
    skip_without_hardware(reason)
}

/// Ends the case for want of hardware, which CI need not have.
pub(crate) fn skip_without_hardware(reason: impl Display) -> ! {
    panic::resume_unwind(Box::new(Skip::Absent(reason.to_string())))
}

impl Target {
    /// Runs `case` as the test `name`, unless that is an [exception](Self::except). It prints the
    /// reason for a skip, and holds the outcome to the list of [expected skips](crate::expected_skips()).
    pub fn run(&self, name: &str, case: fn(&Self)) {
        let test = name.split_once("::").map_or(name, |(_binary, path)| path);
        let is_named = |path| {
            test.strip_suffix(path)
                .is_some_and(|rest| rest.ends_with("::"))
        };
        let body = || match self.exceptions.iter().find(|(path, _)| is_named(path)) {
            Some((_, reason)) => skip(reason),
            None => self.launch(name, case),
        };
        let reason = match panic::catch_unwind(AssertUnwindSafe(body)) {
            // The process that ran the case has checked the list.
            Ok(Ran::InChild) => return,
            Ok(Ran::Here) => None,
            Err(cause) => match cause.downcast().map(|skip| *skip) {
                Ok(Skip::Inapplicable(reason)) => Some(reason),
                Ok(Skip::Absent(reason)) => return ucrux_testkit::report_skip(test, reason),
                Err(cause) => panic::resume_unwind(cause),
            },
        };
        if let Some(reason) = &reason {
            ucrux_testkit::report_skip(test, reason);
        }
        // What real hardware offers differs from one device to the next.
        if self.device.is_some() {
            expected_skips::check(test, reason.as_deref());
        }
    }
}

/// Declares a test for each case: `cases!(target, module: first, second)` makes the tests `first`
/// and `second`, which call the functions of those names in `module` with `&target`.
#[macro_export]
macro_rules! cases {
    ($target:expr, $module:path: $($case:ident),+ $(,)?) => {$(
        #[test]
        fn $case() {
            use $module as cases;
            let name = concat!(module_path!(), "::", stringify!($case));
            $crate::Target::run(&$target, name, cases::$case);
        }
    )+};
}

/// Declares the test through which a [`Process`](crate::Process) starts. A test binary that uses
/// them has it once, at its root.
#[macro_export]
macro_rules! peer_entry {
    () => {
        #[test]
        #[ignore = "the entry point of the processes that other tests start"]
        fn peer_entry() {
            $crate::peer_main();
        }
    };
}
