//! Named counts, read at run time.

/// A snapshot of an object's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters(Vec<(&'static str, u64)>);

impl Counters {
    /// Records a counter.
    pub fn push(&mut self, name: &'static str, value: u64) {
        self.0.push((name, value));
    }

    /// The counter called `name`, if the object keeps one.
    pub fn get(&self, name: &str) -> Option<u64> {
        let found = self.iter().find(|(known, _)| *known == name);
        found.map(|(_, value)| value)
    }

    /// Every counter, as name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().copied()
    }
}
