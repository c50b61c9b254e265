//! Many descriptors behind one.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::event::{
    Timespec,
    epoll::{self, EventData, EventFlags},
};

use crate::SetupError;

/// What to watch a descriptor for. Errors and hang-ups are always reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// Data to read.
    Read,
    /// Room to write.
    Write,
    /// Either.
    ReadWrite,
    /// Room to write, once each time that some comes.
    WriteEdge,
    /// Nothing else.
    HangUp,
}

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            Self::Read => EventFlags::IN,
            Self::Write => EventFlags::OUT,
            Self::ReadWrite => EventFlags::IN | EventFlags::OUT,
            Self::WriteEdge => EventFlags::OUT | EventFlags::ET,
            Self::HangUp => EventFlags::empty(),
        }
    }
}

/// A descriptor that is ready.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Ready {
    /// The token it was added with.
    pub token: u64,
    /// A read would not block: it gives data, the end of the stream, or an error.
    pub readable: bool,
    /// A write would not block.
    pub writable: bool,
}

/// An epoll set, itself readable while any member is ready.
#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    /// How many descriptors one call to [`ready`](Self::ready) reports at most.
    pub const BATCH: usize = 64;

    /// An empty set.
    pub fn new() -> Result<Self, SetupError> {
        epoll::create(epoll::CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|error| SetupError::os("create an epoll descriptor", error))
    }

    /// Watches `fd`, which will be reported as `token`.
    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        let token = EventData::new_u64(token);
        Ok(epoll::add(&self.0, fd, token, interest.flags())?)
    }

    /// Changes how `fd` is watched.
    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        let token = EventData::new_u64(token);
        Ok(epoll::modify(&self.0, fd, token, interest.flags())?)
    }

    /// Stops watching `fd`, if it is watched. Closing it is not enough, since a forked child may
    /// hold a copy.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Some of the descriptors that are ready now; the others come with later calls. It neither
    /// blocks nor allocates.
    pub fn ready(&self) -> impl ExactSizeIterator<Item = Ready> + use<> {
        let mut space = [MaybeUninit::uninit(); Self::BATCH];
        let mut ready = [Ready::default(); Self::BATCH];
        let mut count = 0;
        if let Ok((events, _)) = epoll::wait(&self.0, &mut space, Some(&Timespec::default())) {
            count = events.len();
            for (ready, event) in ready.iter_mut().zip(events) {
                let (flags, data) = (event.flags, event.data);
                let broken = flags.intersects(EventFlags::ERR | EventFlags::HUP);
                *ready = Ready {
                    token: data.u64(),
                    readable: broken || flags.contains(EventFlags::IN),
                    writable: broken || flags.contains(EventFlags::OUT),
                };
            }
        }
        ready.into_iter().take(count)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
