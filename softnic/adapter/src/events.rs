//! Events that a program reads through a descriptor and must then acknowledge.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;
use crate::os::{self, Errno, PollFd, errno_of};
use crate::report::{Violation, ensure};

/// How long a destroy waits for another thread's acknowledgement. libibverbs waits for ever.
const ACKNOWLEDGE_WITHIN: Duration = Duration::from_secs(2);

/// A completion channel, or a context's asynchronous events. Objects are named by address.
#[derive(Debug)]
pub(crate) struct EventQueue {
    counter: File,
    state: Mutex<State>,
    acknowledged: Condvar,
}

#[derive(Debug, Default)]
struct State {
    unread: VecDeque<(usize, u32)>,
    unacknowledged: BTreeMap<usize, u32>,
}

impl EventQueue {
    pub(crate) fn new() -> Result<Arc<Self>, Errno> {
        let counter = os::semaphore()?;
        Ok(Arc::new(Self {
            counter,
            state: Mutex::default(),
            acknowledged: Condvar::new(),
        }))
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.counter.as_raw_fd()
    }

    /// Takes an object and event type. Blocks unless the program made the descriptor non-blocking.
    pub(crate) fn read(&self) -> Result<(usize, u32), Errno> {
        loop {
            (&self.counter).read(&mut [0; 8]).map_err(errno_of)?;
            let mut state = lock(&self.state);
            if let Some((object, kind)) = state.unread.pop_front() {
                *state.unacknowledged.entry(object).or_default() += 1;
                return Ok((object, kind));
            }
        }
    }

    pub(crate) fn acknowledge(&self, object: usize, count: u32) -> Result<(), Violation> {
        let mut state = lock(&self.state);
        let owed = state.unacknowledged.remove(&object).unwrap_or(0);
        self.acknowledged.notify_all();
        ensure!(
            count <= owed,
            "events",
            "{count} acknowledged, but only {owed} were read"
        );
        if count < owed {
            state.unacknowledged.insert(object, owed - count);
        }
        Ok(())
    }

    /// Discards the unread events of an object being destroyed, and waits out those that were read.
    pub(crate) fn retire(&self, object: usize) -> Result<(), Violation> {
        let mut state = lock(&self.state);
        let before = state.unread.len();
        state.unread.retain(|event| event.0 != object);
        for _ in state.unread.len()..before {
            let mut watch = [PollFd::new(self.fd(), false)];
            os::poll(&mut watch, Duration::ZERO);
            if watch[0].is_readable() {
                // Failure means that a reader took the count, and will find no event for it.
                let _ = (&self.counter).read(&mut [0; 8]);
            }
        }
        let is_owed = |state: &mut State| state.unacknowledged.contains_key(&object);
        let waited = self
            .acknowledged
            .wait_timeout_while(state, ACKNOWLEDGE_WITHIN, is_owed);
        let owed = waited
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .unacknowledged
            .remove(&object);
        let owed = owed.unwrap_or(0);
        ensure!(
            owed == 0,
            "events",
            "{owed} unacknowledged; libibverbs would hang in this destroy"
        );
        Ok(())
    }
}

/// Raises events about one object.
#[derive(Debug)]
pub(crate) struct Notifier {
    pub(crate) queue: Arc<EventQueue>,
    pub(crate) object: usize,
}

impl Notifier {
    pub(crate) fn raise(&self, kind: u32) {
        let mut state = lock(&self.queue.state);
        state.unread.push_back((self.object, kind));
        // The counter cannot fill, so this fails only if the program closed the descriptor.
        let _ = (&self.queue.counter).write(&1u64.to_ne_bytes());
    }
}
