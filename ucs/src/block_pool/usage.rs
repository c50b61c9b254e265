//! How full a pool is.

use std::fmt;

use super::SizeClass;

/// A snapshot of a pool. It displays as a table, by class and then by region.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The regions, oldest first.
    pub regions: Vec<RegionUsage>,
}

/// How full one region is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionUsage {
    /// The class that it serves.
    pub class: SizeClass,
    /// Its blocks.
    pub counts: Counts,
}

/// The blocks of a region or a class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// How many there are.
    pub blocks: usize,
    /// How many are allocated. A block in a thread's cache is not.
    pub in_use: usize,
}

impl Usage {
    /// The sum over the regions of `class`.
    pub fn class(&self, class: SizeClass) -> Counts {
        let regions = self.regions.iter().filter(|region| region.class == class);
        regions.fold(Counts::default(), |sum, region| Counts {
            blocks: sum.blocks + region.counts.blocks,
            in_use: sum.in_use + region.counts.in_use,
        })
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "class   region    blocks    in use")?;
        for class in SizeClass::ALL {
            let mut row = |region: &dyn fmt::Display, Counts { blocks, in_use }| {
                writeln!(f, "{class:<6}  {region:>6}  {blocks:>8}  {in_use:>8}")
            };
            row(&"all", self.class(class))?;
            for (number, region) in self.regions.iter().enumerate() {
                if region.class == class {
                    row(&number, region.counts)?;
                }
            }
        }
        Ok(())
    }
}
