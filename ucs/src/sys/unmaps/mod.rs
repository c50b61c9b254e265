//! Learning which addresses have lost their pages, with no hook in the C library.
//!
//! The process has one log of such ranges, and [`Unmaps`] reads it. The kernel's events about a
//! [`Watch`] go there, and whatever the owner of some memory tells [`report_unmap`].

mod areas;
mod guards;
mod log;
mod monitor;
mod userfaultfd;
mod watch;

pub use areas::{area_around, check_private_and_anonymous, is_whole_area};
pub use guards::has_guard_regions;
pub use log::{Unmaps, are_all_unmaps_reported, promise_to_report_unmaps, report_unmap};
pub use watch::{Unwatchable, Watch, end_unused_watches};
