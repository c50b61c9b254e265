//! The transports that work here, and the rows that follow from their attributes.

use std::fmt;

use ucrux::uct::{Attributes, Capabilities, Context, Device, MemoryType};

use super::{
    Metric::{self, Bandwidth, Latency, Rate},
    Row,
    rows::SMALL,
};

/// The size of the survey's bandwidth rows, where the transport allows it.
const LARGE: usize = 8192;
const LARGEST_SWEPT: usize = 1 << 20;

/// A transport on a device that opens here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The transport's name.
    pub transport: &'static str,
    /// The device.
    pub device: Device,
    attributes: Attributes,
}

/// For each transport of host memory, its best real device and its best emulated one. Both ends
/// run on this host, so one that does not lead out of it counts as best.
pub fn routes(context: &Context) -> Vec<Route> {
    let mut routes = Vec::new();
    for found in context.discover() {
        let mut devices = found.devices.unwrap_or_default();
        devices.retain(|device| device.memory_type == MemoryType::Host);
        for emulated in [false, true] {
            let md = (devices.iter().filter(|device| device.emulated == emulated))
                .filter_map(|device| context.open_md(found.transport, &device.name).ok())
                .min_by_key(|md| (md.attributes().capabilities).contains(Capabilities::INTER_HOST));
            routes.extend(md.map(|md| Route {
                transport: found.transport,
                device: md.device().clone(),
                attributes: md.attributes().clone(),
            }));
        }
    }
    routes
}

impl Route {
    /// Its latency, rate and bandwidth.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let large = LARGE.min(self.attributes.am.max_bcopy);
        let wanted = [(Latency, SMALL), (Rate, SMALL), (Bandwidth, large)];
        (wanted.into_iter()).filter_map(|(metric, size)| self.row(metric, size))
    }

    /// Sizes from 8 bytes up, each four times the last, as far as the transport goes.
    pub(super) fn sweep_rows(&self, metric: Metric) -> impl Iterator<Item = Row> {
        let sizes = std::iter::successors(Some(SMALL), |size| Some(size * 4));
        let sizes = sizes.take_while(|size| *size <= LARGEST_SWEPT);
        sizes.map_while(move |size| self.row(metric, size))
    }

    /// Active messages of `size` bytes in the first layout that takes them, if any does.
    fn row(&self, metric: Metric, size: usize) -> Option<Row> {
        let limits = self.attributes.am;
        let layouts = [
            ("short", limits.max_short.min(LARGE - 1)),
            ("bcopy", limits.max_bcopy),
            ("zcopy", limits.max_zcopy),
        ];
        let (layout, _) = layouts
            .into_iter()
            .find(|(_, limit)| (SMALL..=*limit).contains(&size))?;
        let (suffix, test) = match metric {
            Latency => ("lat", "am_lat"),
            Rate => ("rate", "am_bw"),
            Bandwidth => ("bw", "am_bw"),
        };
        let mut words = Vec::new();
        if !self
            .attributes
            .capabilities
            .contains(Capabilities::INTER_PROCESS)
        {
            words.push("-l");
        }
        words.extend(["-t", test, "-x", self.transport, "-d", &self.device.name]);
        let size_word = size.to_string();
        if (size, layout) != (SMALL, "short") {
            words.extend(["-s", &size_word, "-D", layout]);
        }
        Some(Row {
            name: format!("{}_{suffix}", self.transport),
            metric,
            size,
            emulated: self.device.emulated,
            target: None,
            words: words.into_iter().map(Into::into).collect(),
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let note = if self.device.emulated {
            " (emulated)"
        } else {
            ""
        };
        write!(f, "{} on {}{note}", self.transport, self.device.name)
    }
}
