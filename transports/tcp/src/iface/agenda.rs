//! Lists of the connections that need one kind of attention.

use std::collections::VecDeque;

/// Keys of connections, each at most once, oldest first.
#[derive(Default)]
pub(super) struct KeyList {
    keys: VecDeque<usize>,
    is_listed: Vec<bool>,
}

impl KeyList {
    /// Prepares for a new connection, so that listing it never allocates.
    pub(super) fn reserve(&mut self, key: usize) {
        if self.is_listed.len() <= key {
            self.is_listed.resize(key + 1, false);
            self.keys.reserve(key + 1);
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Tells whether the key is new.
    #[inline]
    pub(super) fn insert(&mut self, key: usize) -> bool {
        let is_new = !std::mem::replace(&mut self.is_listed[key], true);
        if is_new {
            self.keys.push_back(key);
        }
        is_new
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<usize> {
        (self.keys.pop_front()).inspect(|&key| self.is_listed[key] = false)
    }

    pub(super) fn remove(&mut self, key: usize) {
        if std::mem::take(&mut self.is_listed[key]) {
            self.keys.retain(|&other| other != key);
        }
    }
}

/// The connections that need attention.
#[derive(Default)]
pub(super) struct Agenda {
    /// They were given output since the last progress call.
    pub(super) due: KeyList,
    /// Their input waits for handlers to run.
    pub(super) backlog: KeyList,
    /// They wait for their peers' windows.
    pub(super) cramped: KeyList,
    /// They may have Nagle's algorithm on.
    pub(super) streaming: KeyList,
    /// They may owe their peers an acknowledgement.
    pub(super) unacknowledged: KeyList,
}

impl Agenda {
    pub(super) fn lists(&mut self) -> [&mut KeyList; 5] {
        let Self {
            due,
            backlog,
            cramped,
            streaming,
            unacknowledged,
        } = self;
        [due, backlog, cramped, streaming, unacknowledged]
    }
}
