//! Telling a forked child from its parent without a system call.
#![allow(unsafe_code)]

use std::sync::{
    Once,
    atomic::{AtomicU32, Ordering::Relaxed},
};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the first process and the one that made an object. It is for checks on
/// every call, where an [`Origin`](super::Origin) costs too much, and misses a raw `clone`.
#[derive(Clone, Copy, Debug)]
pub struct Generation(u32);

impl Generation {
    /// That of the calling process.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static HANDLER: Once = Once::new();
        // SAFETY: the handler neither allocates nor unwinds.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller got the object by being forked.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}
