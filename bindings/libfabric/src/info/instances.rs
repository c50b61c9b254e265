//! The open objects that hints may name.

use std::{collections::BTreeMap, sync::Mutex};

use ucrux_ucs::lock;

use crate::{
    abi::fid,
    error::{NO_MATCH, Result},
};

/// What is known of each object of one class, by address. A hint may point to another provider's
/// object, so it is looked up and never followed.
pub(crate) struct Instances<T>(Mutex<BTreeMap<usize, T>>);

impl<T: Copy> Instances<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(crate) fn add<O>(&self, object: *const O, known: T) {
        lock(&self.0).insert(object.addr(), known);
    }

    pub(crate) fn remove<O>(&self, object: &O) {
        lock(&self.0).remove(&std::ptr::from_ref(object).addr());
    }

    /// `None` if the hint is null, and `FI_ENODATA` if it is none of these.
    pub(super) fn find(&self, hint: *mut fid) -> Result<Option<T>> {
        let find = || lock(&self.0).get(&hint.addr()).copied().ok_or(NO_MATCH);
        (!hint.is_null()).then(find).transpose()
    }
}
