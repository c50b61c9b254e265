//! Summaries that a few wild runs do not move.

/// The values below which a quarter, a half and three quarters of the samples lie.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quartiles {
    /// The first quartile.
    pub lower: f64,
    /// The median.
    pub median: f64,
    /// The third quartile.
    pub upper: f64,
}

impl Quartiles {
    /// Interpolates between neighbouring samples. With none, each is NaN.
    pub(super) fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let sample = |index: f64| samples.get(index as usize).copied().unwrap_or(f64::NAN);
        let [lower, median, upper] = [0.25, 0.5, 0.75].map(|fraction| {
            let index = fraction * samples.len().saturating_sub(1) as f64;
            let (below, above) = (sample(index.floor()), sample(index.ceil()));
            below + (above - below) * index.fract()
        });
        Self {
            lower,
            median,
            upper,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_interpolate_and_ignore_order() {
        let of = |samples: &[f64]| {
            let quartiles = Quartiles::of(samples.into());
            [quartiles.lower, quartiles.median, quartiles.upper]
        };
        assert_eq!(of(&[900.0, 1.0, 4.0, 2.0, 3.0]), [2.0, 3.0, 4.0]);
        assert_eq!(of(&[5.0, 1.0]), [2.0, 3.0, 4.0]);
        assert_eq!(of(&[7.0]), [7.0; 3]);
    }
}
