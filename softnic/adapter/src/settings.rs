//! The adapter's settings.

use ucrux_config::Value;

use crate::LinkLayer;
use crate::device::{Options, select};

ucrux_config::settings! {
    /// The software adapter.
    pub struct Settings in ["SOFTNIC_"] {
        /// The port's link layer: `ib`, or `eth` for RoCE. Peers must agree.
        link_layer: LinkLayer = "ib";
        /// Print every work request and completion, decoded, on standard error.
        trace: bool = "n";
    }
}

impl Value for LinkLayer {
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }

    fn expected() -> String {
        "ib or eth".to_owned()
    }
}

/// Chooses the device that this thread's later calls of `get_device_list` report.
///
/// Threads with equal settings share one device.
pub fn configure(settings: &Settings) {
    select(Options {
        link_layer: settings.link_layer,
        trace: settings.trace,
        ..Options::DEFAULT
    });
}
