//! What kind of card a device is, and how its port is configured.

use std::fmt;
use std::str::FromStr;

pub(crate) const MAX_DEVICES: usize = 16;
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
    rate: (u16, u8, u8),
}

impl Default for Model {
    fn default() -> Self {
        Self { rate: RATES[3] }
    }
}

impl Model {
    /// The port's `active_width` and `active_speed`.
    pub(crate) fn width_and_speed(&self) -> (u8, u8) {
        (self.rate.1, self.rate.2)
    }

    fn parse(text: &str) -> Option<Self> {
        let (mut model, mut words) = (Self::default(), text.trim().split('+'));
        if words.next()? != "cx5" {
            return None;
        }
        for word in words {
            match word.split_once('=').unwrap_or((word, "")) {
                ("rate", rate) => {
                    model.rate = RATES.into_iter().find(|it| rate.parse() == Ok(it.0))?;
                }
                _ => return None,
            }
        }
        Some(model)
    }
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
    pub(crate) const SYNTAX: &str = "up to 16 cards with commas between them, each cx5 and then \
        any of +rate=10|25|50|100|200|400";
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
        for text in ["", "cx5,", "cx9", "cx5+", "cx5+rate=7", &too_many] {
            assert!(text.parse::<Models>().is_err(), "{text}");
        }
    }
}
