//! A worker's copies between a device's memory and pinned host chunks.

use std::{
    cell::RefCell,
    rc::Rc,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_uct::{self as uct, Access, Error, Md, Memory, MemoryType, Piece, Result, SetupError};

use crate::Context;

/// A chunk takes microseconds, so a device that has not finished one in this time has hung.
const COPY_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const CHUNK: usize = 512 << 10;
/// Idle chunks that stay pinned.
const MAX_SPARE: usize = 8;

/// A worker's stager, which is opened when a buffer first needs it.
pub(crate) struct Staging {
    context: Context,
    stager: Option<Rc<Stager>>,
    /// How many transfers went through host memory.
    pub(crate) count: u64,
}

impl Staging {
    pub(crate) fn new(context: &Context) -> Self {
        Self {
            context: context.clone(),
            stager: None,
            count: 0,
        }
    }

    pub(crate) fn stager(&mut self, memory_type: MemoryType) -> Result<Rc<Stager>> {
        if let Some(stager) = &self.stager {
            return Ok(Rc::clone(stager));
        }
        let mut resources = self.context.0.resources.iter();
        let copier = resources.find(|it| it.stages(memory_type));
        let md = &copier.ok_or(Error::Unsupported)?.md;
        let stager = Stager::open(self.context.transports(), md).map_err(report)?;
        Ok(Rc::clone(self.stager.insert(Rc::new(stager))))
    }
}

/// It has a progress engine of its own, so that it can
/// be waited for inside the worker's callbacks.
pub(crate) struct Stager {
    endpoint: uct::Endpoint,
    iface: uct::Iface,
    worker: uct::Worker,
    spare: RefCell<Vec<Chunk>>,
}

/// Pinned bytes, and where on the device each piece of them belongs.
pub(crate) struct Chunk {
    pub(crate) region: uct::Region,
    pub(crate) pieces: Vec<Piece>,
    /// How many bytes the pieces have, and how many of those the processor has dealt with.
    pub(crate) len: usize,
    pub(super) used: usize,
    done: uct::Completion,
}

impl Chunk {
    pub(crate) fn add(&mut self, remote: usize, len: usize) {
        match self.pieces.last_mut() {
            Some(last) if last.remote + last.len == remote => last.len += len,
            _ => self.pieces.push(Piece {
                local: self.len,
                remote,
                len,
            }),
        }
        self.len += len;
    }
}

/// Device memory that the stager can copy.
pub(crate) struct Window {
    key: uct::RemoteKey,
    _region: uct::Region,
}

impl Stager {
    fn open(context: &uct::Context, md: &Md) -> Result<Self, SetupError> {
        let worker = uct::Worker::new(context)?;
        let iface = worker.open_iface(md)?;
        Ok(Self {
            endpoint: iface.connect(iface.address())?,
            iface,
            worker,
            spare: RefCell::default(),
        })
    }

    pub(crate) fn max_pieces(&self) -> usize {
        self.iface.attributes().max_list
    }

    pub(crate) fn window(&self, memory: Memory) -> Result<Window> {
        let md = self.iface.md();
        let region = md
            .register(memory, Access::READ | Access::WRITE)
            .map_err(report)?;
        Ok(Window {
            key: md.unpack_key(&region.pack_key()).map_err(report)?,
            _region: region,
        })
    }

    pub(crate) fn chunk(&self) -> Result<Chunk> {
        let new = || {
            let region = self
                .iface
                .md()
                .allocate_as(MemoryType::Host, CHUNK, Access::empty());
            Ok(Chunk {
                region: region.map_err(report)?,
                pieces: Vec::new(),
                len: 0,
                used: 0,
                done: uct::Completion::new(),
            })
        };
        self.spare.borrow_mut().pop().map_or_else(new, Ok)
    }

    /// Starts to copy a chunk's pieces: to the device for `WRITE`, and from it for `READ`.
    pub(crate) fn start(&self, right: Access, chunk: &Chunk, window: &Window) -> Result<()> {
        let (near, far, done) = (chunk.region.iov(..)?, window.key.at(0), Some(&chunk.done));
        self.drive(|| {
            let started = match right {
                Access::WRITE => self.endpoint.put_list(near, far, &chunk.pieces, done),
                _ => self.endpoint.get_list(near, far, &chunk.pieces, done),
            };
            match started {
                Err(Error::NoResource) => Poll::Pending,
                _ => Poll::Ready(started.map(drop)),
            }
        })
    }

    pub(super) fn wait(&self, chunk: &Chunk) -> Result<()> {
        self.drive(|| chunk.done.status())
    }

    /// Calls progress until `poll` is ready, or the device has had its time.
    fn drive(&self, mut poll: impl FnMut() -> Poll<Result<()>>) -> Result<()> {
        let mut deadline = None;
        loop {
            if let Poll::Ready(result) = poll() {
                return result;
            }
            let now = Instant::now();
            if now > *deadline.get_or_insert(now + COPY_TIMEOUT) {
                tracing::warn!("a device has not finished a copy in {COPY_TIMEOUT:?}");
                return Err(Error::TimedOut);
            }
            self.worker.progress();
        }
    }

    /// Waits for a chunk's copy, and keeps the chunk for the next.
    pub(crate) fn recycle(&self, mut chunk: Chunk) -> Result<()> {
        self.wait(&chunk)?;
        let mut spare = self.spare.borrow_mut();
        if spare.len() < MAX_SPARE {
            chunk.pieces.clear();
            (chunk.len, chunk.used) = (0, 0);
            spare.push(chunk);
        }
        Ok(())
    }
}

fn report(error: SetupError) -> Error {
    tracing::warn!("cannot stage device memory: {error}");
    error.kind()
}
