//! The conformance suite: cases that hold for every transport.
//!
//! A case assumes only what the API promises. An operation may finish at once or later, any send
//! may get `NoResource`, and nothing need move unless both sides progress.

pub(crate) mod am;
pub(crate) mod process;

use ucrux::uct::AmId;

const ID: AmId = AmId::new(0);

/// Runs the whole suite on a target. `conformance!(name: target)` puts the tests in a new module;
/// `conformance!(target)` puts them in the current one, and leaves it a function `target()`.
macro_rules! conformance {
    ($name:ident: $target:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            conformance!($target);
        }
    };
    (@groups $($group:ident { $($case:ident)+ })+) => {$(
        mod $group {
            ucrux_gtest::cases!(super::target(), crate::suite::$group: $($case),+);
        }
    )+};
    ($target:expr) => {
        fn target() -> ucrux_gtest::Target {
            $target
        }

        conformance! { @groups
            am {
                short_sizes bcopy_sizes zcopy_sizes zcopy_pieces beyond_limits every_id keep
                no_handler handler_replaces_itself handler_clears_itself order_across_layouts
                before_connected to_own_iface back_pressure many_endpoints many_senders
                flooding_each_other
            }
            process { messages }
        }
    };
}
