//! One interface's copies in flight. They run and finish in the order in which they were started.
#![allow(unsafe_code)]

mod kernel;
mod scratch;

use std::{collections::VecDeque, mem::MaybeUninit};

use scratch::Scratch;
use ucrux_uct::{Counters, Error, Result, transport::Setup};

use crate::{
    domain::Domain,
    driver::{
        Context, Entered, Runtime,
        api::{EVENT_DISABLE_TIMING, Handle, Status, output},
    },
};

/// The most pieces in one operation.
pub(crate) const MAX_LIST: usize = scratch::MAX_TAKE / size_of::<Transfer>();

/// One range to copy, laid out as the kernel reads it.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(32))]
pub(crate) struct Transfer {
    pub(crate) to: u64,
    pub(crate) from: u64,
    pub(crate) len: usize,
}

/// Where memory is, as far as copying it goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Host memory that only the driver's copy calls reach.
    Pageable,
    /// Host memory that kernels reach too.
    Pinned,
    Gpu(usize),
}

impl Place {
    pub(crate) fn gpu(self) -> Option<usize> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            _ => None,
        }
    }

    pub(crate) fn to_bits(self) -> u64 {
        match self {
            Self::Pageable => 0,
            Self::Pinned => 1,
            Self::Gpu(gpu) => 2 + gpu as u64,
        }
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        match bits {
            0 => Self::Pageable,
            1 => Self::Pinned,
            _ => Self::Gpu(bits as usize - 2),
        }
    }

    pub(crate) fn is_addressable_by(self, gpu: usize) -> bool {
        self == Self::Pinned || self == Self::Gpu(gpu)
    }
}

/// The queue's stream on one GPU.
struct Lane {
    context: Context,
    stream: Handle,
    idle_events: Vec<Handle>,
}

struct Entry<T> {
    gpu: usize,
    event: Handle,
    scratch_end: usize,
    job: T,
}

/// Each operation carries a `T`, which is given back once its copies are over.
pub(crate) struct Queue<T> {
    runtime: &'static Runtime,
    setup: Setup,
    limit: usize,
    has_kernel: bool,
    lanes: Vec<Option<Lane>>,
    entries: VecDeque<Entry<T>>,
    scratch: Scratch,
    /// The scratch position after the last operation that was started.
    scratch_used: usize,
    copy_calls: u64,
    kernel_launches: u64,
}

impl<T> Queue<T> {
    pub(crate) fn new(domain: &Domain) -> Self {
        let (runtime, limit) = (domain.runtime, domain.queue_len);
        let mut queue = Self {
            runtime,
            setup: domain.setup.clone(),
            limit,
            has_kernel: domain.has_list_kernel,
            lanes: Vec::new(),
            entries: VecDeque::with_capacity(limit),
            scratch: Scratch::new(runtime),
            scratch_used: 0,
            copy_calls: 0,
            kernel_launches: 0,
        };
        for gpu in (0..runtime.gpus().len()).filter(|&gpu| runtime.is_active(gpu)) {
            // What fails is tried again, and reported, at its first use.
            let _ = queue.warm_up(gpu);
        }
        queue
    }

    /// Loading a kernel and pinning memory may wait for the program's kernels, and later one of those
    /// may be waiting for a copy.
    fn warm_up(&mut self, gpu: usize) -> Result<(), Status> {
        self.scratch.take(gpu, 0)?;
        if self.has_kernel {
            kernel::load(self.runtime, &self.runtime.enter(gpu)?)?;
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether another operation can begin. Buffers of one that was never started are forgotten.
    pub(crate) fn begin(&mut self) -> bool {
        self.scratch.rewind(self.scratch_used);
        self.entries.len() < self.limit && self.scratch.has_room()
    }

    /// Pinned bytes for the next operation, which stay as they are until the next call after it
    /// [finished](Self::finished).
    pub(crate) fn buffer(&mut self, gpu: usize, len: usize) -> Result<&mut [MaybeUninit<u8>]> {
        let failed = |status| self.runtime.report("allocate pinned memory", status);
        self.scratch.take(gpu, len).map_err(failed)
    }

    /// Starts `copies` on `gpu`: by the kernel, if there are several and it can address them all.
    /// Each comes with the places of its target and its source. `job` is called if that succeeds.
    ///
    /// # Safety
    ///
    /// The ranges must stay valid until the job is given back or the queue is dropped.
    pub(crate) unsafe fn start(
        &mut self,
        gpu: usize,
        addressable: bool,
        copies: impl ExactSizeIterator<Item = (Transfer, [Place; 2])>,
        job: impl FnOnce() -> T,
    ) -> Result<()> {
        let runtime = self.runtime;
        let failed = |status| runtime.report("start a copy", status);
        let entered = runtime.enter(gpu).map_err(failed)?;
        let is_pinned = runtime.pins.renew(runtime, &entered);
        let kernel = match copies.len() {
            3.. if self.has_kernel => self.kernel(addressable && is_pinned, &entered)?,
            _ => None,
        };
        let (stream, event) = self.prepare(gpu, &entered).map_err(failed)?;
        // SAFETY: the caller vouches for the ranges, and the handles are this GPU's.
        let started = unsafe {
            self.enqueue(gpu, stream, kernel, copies)
                .and_then(|()| (runtime.api.record_event)(event, stream).ok())
        };
        if let Err(status) = started {
            // SAFETY: the stream is ours. Nothing will hold the memory of what it was given.
            let _ = unsafe { (runtime.api.wait_for_stream)(stream) };
            self.recycle(gpu, event);
            return Err(failed(status));
        }
        self.scratch_used = self.scratch.position();
        self.entries.push_back(Entry {
            gpu,
            event,
            scratch_end: self.scratch_used,
            job: job(),
        });
        Ok(())
    }

    fn kernel(&self, addressable: bool, entered: &Entered) -> Result<Option<Handle>> {
        let cause = match addressable.then(|| kernel::load(self.runtime, entered)) {
            Some(Ok(kernel)) => return Ok(Some(kernel)),
            Some(Err(status)) => {
                (self.runtime.api.error("compile the list kernel", status)).to_string()
            }
            None => "the list is in pageable memory or on two GPUs; use `Memory::new` for host \
                     memory"
                .to_owned(),
        };
        let reason = format!("a list is copied with one driver call per piece: {cause}");
        let allowed = self.setup.fall_back(&reason);
        allowed.map(|()| None).map_err(|_| Error::Unsupported)
    }

    /// The stream of `gpu`, ordered after all earlier operations, and an event.
    fn prepare(&mut self, gpu: usize, entered: &Entered) -> Result<(Handle, Handle), Status> {
        let api = self.runtime.api;
        self.lanes.resize_with(self.runtime.gpus().len(), || None);
        let lane = match &mut self.lanes[gpu] {
            Some(lane) if lane.context == entered.context => lane,
            absent_or_reset => absent_or_reset.insert(Lane {
                context: entered.context,
                stream: self.runtime.new_stream(entered)?,
                idle_events: Vec::new(),
            }),
        };
        if let Some(last) = self.entries.back().filter(|last| last.gpu != gpu) {
            // SAFETY: both handles are alive. A stream may follow another GPU's event.
            unsafe { (api.follow_event)(lane.stream, last.event, 0) }.ok()?;
        }
        // SAFETY: the call stores one handle.
        let create = || output(|event| unsafe { (api.create_event)(event, EVENT_DISABLE_TIMING) });
        Ok((lane.stream, lane.idle_events.pop().map_or_else(create, Ok)?))
    }

    unsafe fn enqueue(
        &mut self,
        gpu: usize,
        stream: Handle,
        kernel: Option<Handle>,
        copies: impl ExactSizeIterator<Item = (Transfer, [Place; 2])>,
    ) -> Result<(), Status> {
        let Some(kernel) = kernel else {
            let mut copies = copies.filter(|(copy, _)| copy.len > 0);
            return copies.try_for_each(|(Transfer { to, from, len }, places)| {
                self.copy_calls += 1;
                // SAFETY: as for `start`.
                unsafe {
                    match places {
                        [Place::Gpu(target), Place::Gpu(source)] if target != source => {
                            (self.runtime).copy_between([target, source], (to, from, len), stream)
                        }
                        _ => self.runtime.copy((to, from, len), stream),
                    }
                }
            });
        };
        self.kernel_launches += 1;
        let room = self
            .scratch
            .take(gpu, copies.len() * size_of::<Transfer>())?;
        // SAFETY: uninitialized entries may hold any bytes.
        let (_, list, _) = unsafe { room.align_to_mut::<MaybeUninit<Transfer>>() };
        let written = list
            .iter_mut()
            .zip(copies)
            .map(|(entry, (copy, _))| entry.write(copy));
        let count = written.count();
        // SAFETY: that many entries were written. They are pinned, and kept until the job is over.
        unsafe {
            kernel::launch(
                self.runtime,
                kernel,
                stream,
                list[..count].assume_init_ref(),
            )
        }
    }

    /// The oldest operation and its outcome, if it is over.
    #[inline]
    pub(crate) fn finished(&mut self) -> Option<(T, Result<()>)> {
        let event = self.entries.front()?.event;
        let _relaxed = self.runtime.relax();
        // SAFETY: the event is alive. It knows its own context.
        let status = unsafe { (self.runtime.api.query_event)(event) };
        if status == Status::NOT_READY {
            return None;
        }
        let entry = self.entries.pop_front()?;
        self.recycle(entry.gpu, entry.event);
        self.scratch.return_up_to(entry.scratch_end);
        // Any other error means that the context is lost, and runs nothing any more.
        let failed = |status| self.runtime.report("finish a copy", status);
        Some((entry.job, status.ok().map_err(failed)))
    }

    fn recycle(&mut self, gpu: usize, event: Handle) {
        let lane = self.lanes[gpu].as_mut().expect("an event has a lane");
        lane.idle_events.push(event);
    }

    /// The jobs in flight, oldest first.
    pub(crate) fn jobs(&mut self) -> impl DoubleEndedIterator<Item = &mut T> {
        self.entries.iter_mut().map(|entry| &mut entry.job)
    }

    pub(crate) fn counters(&self, counters: &mut Counters) {
        counters.push("copy_calls", self.copy_calls);
        counters.push("kernel_launches", self.kernel_launches);
    }
}

/// Copies cannot be stopped, so this waits for them.
impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        let api = self.runtime.api;
        for (gpu, lane) in self.lanes.iter().enumerate() {
            let Some(lane) = lane else { continue };
            let Some(_entered) = self.runtime.reenter(lane.context) else {
                continue;
            };
            let busy = self.entries.iter().filter(|entry| entry.gpu == gpu);
            // SAFETY: the handles are ours, and are not used again.
            unsafe {
                let _ = (api.wait_for_stream)(lane.stream);
                for &event in busy.map(|entry| &entry.event).chain(&lane.idle_events) {
                    let _ = (api.destroy_event)(event);
                }
                let _ = (api.destroy_stream)(lane.stream);
            }
        }
    }
}
