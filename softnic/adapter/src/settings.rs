//! The adapter's settings.

use ucrux_config::{Bytes, Limit, Value};

use crate::device::select;
use crate::options::Options;
use crate::{LinkLayer, Models};

ucrux_config::settings! {
    /// The software adapter.
    pub struct Settings in ["SOFTNIC_"] {
        /// The devices softnic0, softnic1 and so on, each with one port, as in `cx5,cx5+rate=25`.
        devices: Models = "cx5";
        /// The ports' link layer: `ib`, or `eth` for RoCE. Peers must agree.
        link_layer: LinkLayer = "ib";
        /// A port is down while this directory has a file with its device's name.
        down_dir: String = "";
        /// Retry a dead peer for as long as a card would. With n, a request whose retry time is
        /// over a second fails at once.
        full_retries: bool = "n";
        /// Refuse regions and queues beyond so many bytes, as the kernel does at `ulimit -l`.
        memlock: Limit<Bytes> = "inf";
        /// Print every work request and completion, decoded, on standard error.
        trace: bool = "n";
    }
}

impl Settings {
    /// The devices that these settings describe.
    pub fn options(&self) -> Options {
        Options {
            devices: self.devices.clone(),
            link_layer: self.link_layer,
            down_dir: (!self.down_dir.is_empty()).then(|| self.down_dir.clone().into()),
            full_retries: self.full_retries,
            memlock: self.memlock.value().map(|bytes| bytes.0),
            trace: self.trace,
            sysfs_dir: None,
        }
    }
}

impl Value for Models {
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }

    fn expected() -> String {
        Self::SYNTAX.to_owned()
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

/// Chooses the devices that this thread's later calls of `get_device_list` report.
///
/// Threads with equal settings share their devices.
pub fn configure(settings: &Settings) {
    select(settings.options());
}

/// The ports that are up, named as in `softnic0:1`. No device is opened.
pub fn active_ports(settings: &Settings) -> Vec<String> {
    let options = settings.options();
    let is_up = |name: &String| !options.down_file(name).is_some_and(|file| file.exists());
    let names = options.device_names().filter(is_up);
    names.map(|name| name + ":1").collect()
}
