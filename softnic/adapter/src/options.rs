//! What a process's threaded devices are made from.

use std::path::PathBuf;

use crate::{LinkLayer, Models};

/// The devices of one emulated host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// The devices.
    pub devices: Models,
    /// The link layer of every port.
    pub link_layer: LinkLayer,
    /// A port is down while this directory has a file with its device's name.
    pub down_dir: Option<PathBuf>,
    /// Whether a dead peer is retried for the whole retry time, however long that is.
    pub full_retries: bool,
    /// The most bytes that all devices together may lock.
    pub memlock: Option<usize>,
    /// Whether to print work requests and completions.
    pub trace: bool,
    /// The directory that stands in for `/sys/class/infiniband`.
    pub sysfs_dir: Option<PathBuf>,
}

/// The name of the device at `index`.
pub(crate) fn device_name(index: usize) -> String {
    format!("softnic{index}")
}

impl Options {
    /// The devices' names, whether their ports are up or down.
    pub fn device_names(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.devices.list.len()).map(device_name)
    }

    /// The file that takes the port of the device `name` down.
    pub(crate) fn down_file(&self, name: &str) -> Option<PathBuf> {
        self.down_dir.as_ref().map(|directory| directory.join(name))
    }
}
