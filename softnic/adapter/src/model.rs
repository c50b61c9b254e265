//! What kind of card a device is, and how its port is configured.

use std::fmt;
use std::str::FromStr;

use ucrux_rdma_core_sys::{IBV_ODP_SUPPORT_READ, IBV_ODP_SUPPORT_WRITE};

pub(crate) const MAX_DEVICES: usize = 16;
/// The most stream channels of a DCI, and the most of them in error, as powers of two.
pub(crate) const LOG_MAX_STREAMS: [u8; 2] = [6, 4];
/// Link rates in Gb/s, each with its codes for `active_width` and `active_speed`.
const RATES: [(u16, u8, u8); 6] = [
    (10, 1, 8),
    (25, 1, 32),
    (50, 1, 64),
    (100, 2, 32),
    (200, 2, 64),
    (400, 2, 128),
];

/// One device, parsed from a card's name and its properties, as in `cx5+rate=25`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    is_connectx_4: bool,
    pub(crate) has_dc: bool,
    /// Whether its responders apply masked atomics.
    pub(crate) has_masked_atomics: bool,
    /// Whether its DCIs can have stream channels.
    pub(crate) has_streams: bool,
    /// Whether regions hold their pages, and not only their addresses.
    pub(crate) pins: bool,
    /// Whether it registers dma-bufs.
    pub(crate) has_dma_buf: bool,
    /// Whether it has on-demand paging.
    pub(crate) has_odp: bool,
    /// Whether it has memory windows.
    pub(crate) has_windows: bool,
    /// Whether writes are placed out of order, as under adaptive routing.
    pub(crate) reorders: bool,
    /// Whether writes are acknowledged before they are in memory.
    pub(crate) posts_writes: bool,
    pub(crate) subnet: u8,
    /// The partition table. Unused entries are zero.
    pub(crate) pkeys: [u16; 4],
    rate: (u16, u8, u8),
}

impl Default for Model {
    fn default() -> Self {
        Self {
            is_connectx_4: false,
            has_dc: true,
            has_masked_atomics: true,
            has_streams: false,
            pins: false,
            has_dma_buf: false,
            has_odp: true,
            has_windows: true,
            reorders: false,
            posts_writes: false,
            subnet: 0,
            pkeys: [0xffff, 0, 0, 0],
            rate: RATES[3],
        }
    }
}

impl Model {
    /// The port's `active_width` and `active_speed`.
    pub(crate) fn width_and_speed(&self) -> (u8, u8) {
        (self.rate.1, self.rate.2)
    }

    /// The operations that may use memory paged on demand, on RC and DC alike.
    pub(crate) fn odp_operations(&self) -> u32 {
        u32::from(self.has_odp) * (IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE)
    }

    /// The PCI device id.
    pub(crate) fn part_id(&self) -> u32 {
        if self.is_connectx_4 { 4115 } else { 4119 }
    }

    /// Cards of different versions do not understand each other's DC packets.
    pub(crate) fn dc_version(&self) -> u8 {
        if self.is_connectx_4 { 1 } else { 2 }
    }

    /// The length of the partition table.
    pub(crate) fn pkey_count(&self) -> u16 {
        self.pkeys.iter().rposition(|&key| key != 0).unwrap_or(0) as u16 + 1
    }

    fn parse(text: &str) -> Option<Self> {
        let (mut model, mut words) = (Self::default(), text.trim().split('+'));
        model.is_connectx_4 = match words.next()? {
            "cx4" => true,
            "cx5" => false,
            _ => return None,
        };
        for word in words {
            match word.split_once('=').unwrap_or((word, "")) {
                ("rate", rate) => {
                    model.rate = RATES.into_iter().find(|it| rate.parse() == Ok(it.0))?;
                }
                ("no_dc", "") => model.has_dc = false,
                ("no_masked", "") => model.has_masked_atomics = false,
                ("no_mw", "") => model.has_windows = false,
                ("reorder", "") if !model.is_connectx_4 => model.reorders = true,
                ("streams", "") if !model.is_connectx_4 => model.has_streams = true,
                ("posted", "") => model.posts_writes = true,
                ("pin", "") => model.pins = true,
                ("dmabuf", "") => model.has_dma_buf = true,
                ("no_odp", "") => model.has_odp = false,
                ("subnet", number) => model.subnet = number.parse().ok()?,
                ("pkeys", keys) => model.pkeys = parse_pkeys(keys)?,
                _ => return None,
            }
        }
        Some(model)
    }
}

fn parse_pkeys(text: &str) -> Option<[u16; 4]> {
    let mut table = [0; 4];
    for (index, key) in text.split('/').enumerate() {
        *table.get_mut(index)? = u16::from_str_radix(key.strip_prefix("0x")?, 16).ok()?;
    }
    Some(table)
}

impl FromStr for Model {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).ok_or(Models::SYNTAX)
    }
}

/// A host's devices, parsed from a list with commas. The first is `softnic0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Models {
    text: String,
    pub(crate) list: Vec<Model>,
}

impl Models {
    pub(crate) const SYNTAX: &str = "up to 16 cards with commas between them, each cx4 or cx5 and \
        then any of +rate=10|25|50|100|200|400, +no_dc, +no_masked, +no_mw, +no_odp, +pin, \
        +dmabuf, +posted, +subnet=N, +pkeys=0xKEY/0xKEY and, on cx5, +reorder and +streams";
}

impl Default for Models {
    fn default() -> Self {
        Self {
            text: "cx5".into(),
            list: vec![Model::default()],
        }
    }
}

impl FromStr for Models {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase();
        let list: Vec<_> = text.split(',').map(str::parse).collect::<Result<_, _>>()?;
        (list.len() <= MAX_DEVICES)
            .then_some(Self { text, list })
            .ok_or(Self::SYNTAX)
    }
}

impl fmt::Display for Models {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_cards_and_properties_parse() {
        let models: Models = "cx5, CX5+rate=25".parse().unwrap();
        let codes: Vec<_> = models.list.iter().map(Model::width_and_speed).collect();
        assert_eq!(codes, [(2, 32), (1, 32)]);
        let too_many = ["cx5"; 17].join(",");
        for text in [
            "",
            "cx5,",
            "cx9",
            "cx5+",
            "cx5+rate=7",
            "cx4+reorder",
            "cx5+pkeys=1",
            &too_many,
        ] {
            assert!(text.parse::<Models>().is_err(), "{text}");
        }
    }
}
