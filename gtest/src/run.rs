//! Running cases as tests, and skipping them.

use std::{
    fmt::Display,
    panic::{self, AssertUnwindSafe},
};

struct Skip(String);

/// Ends the case that [`run`] is running, because it does not apply.
pub fn skip(reason: impl Display) -> ! {
    panic::resume_unwind(Box::new(Skip(reason.to_string())))
}

/// Like [`skip`], for want of a device or program that CI must have: with `CI=true` it fails.
#[track_caller]
pub fn skip_absent(reason: impl Display) -> ! {
    ucrux_testkit::forbid_skip_in_ci(&reason);
    skip(reason)
}

/// Runs the body of the test `name`, and prints the reason if it [skips](skip).
pub fn run(name: &str, body: impl FnOnce()) {
    let Err(cause) = panic::catch_unwind(AssertUnwindSafe(body)) else {
        return;
    };
    let Some(Skip(reason)) = cause.downcast_ref() else {
        panic::resume_unwind(cause);
    };
    let name = name.split_once("::").map_or(name, |(_binary, path)| path);
    ucrux_testkit::report_skip(name, reason);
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
