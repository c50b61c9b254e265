//! Letting a transport that pays for each hand-over keep messages in this process for a while.

use std::rc::Rc;

use crate::{EndpointRef, iface::IfaceCore};

/// What a sender has allowed its interface's driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Permission {
    None,
    Given,
    Used,
}

/// While this lives, what the interface accepts may wait in this process until
/// [`push`](EndpointRef::push) or the next progress call. Its holder must not report it as sent
/// before then.
#[doc(hidden)]
pub struct Gathering(Rc<IfaceCore>);

impl Gathering {
    /// Whether anything was left waiting.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.0.gathering.get() == Permission::Used
    }
}

impl Drop for Gathering {
    #[inline]
    fn drop(&mut self) {
        self.0.gathering.set(Permission::None);
    }
}

impl std::fmt::Debug for Gathering {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Gathering").field(&self.is_used()).finish()
    }
}

impl EndpointRef {
    /// Whether its transport makes use of a [`Gathering`].
    #[doc(hidden)]
    pub fn can_gather(&self) -> bool {
        self.iface.driver().is_ok_and(|driver| driver.can_gather())
    }

    /// Allows gathering. Send on no other endpoint meanwhile.
    #[inline]
    #[doc(hidden)]
    pub fn gather(&self) -> Gathering {
        self.iface.gathering.set(Permission::Given);
        Gathering(Rc::clone(&self.iface))
    }

    /// A hint, during a [`Gathering`], that the next message is useless without the one after it.
    #[doc(hidden)]
    pub fn expect_more(&self) {
        let _ = self.control(|driver| {
            driver.expect_more(self.id);
            Ok(())
        });
    }

    /// Hands over what was gathered, which then arrives without further calls.
    #[doc(hidden)]
    pub fn push(&self) {
        let _ = self.control(|driver| {
            driver.push(self.id);
            Ok(())
        });
    }
}
