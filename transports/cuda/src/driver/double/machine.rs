//! The stand-in's memory and streams.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    os::fd::AsFd,
    ptr,
    sync::{Mutex, MutexGuard},
};

use rustix::mm::{self, MapFlags, ProtFlags};
use ucrux_ucs::sys::Mapping;

use crate::{
    driver::{api::Handle, lock},
    queue::Transfer,
};

/// An allocation, or pinned host memory.
pub(super) struct Range {
    pub(super) len: usize,
    pub(super) id: u64,
    pub(super) gpu: usize,
    /// `None` for host memory.
    pub(super) device: Option<Backing>,
}

pub(super) struct Backing {
    pub(super) kind: Kind,
    /// Whether `cuMemsetD8` finishes before it returns.
    pub(super) sync_memops: bool,
    /// Importers hold a shared lock on it.
    pub(super) file: File,
    bytes: Mapping,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    Managed,
    Unmappable,
    /// Opening a handle again in one context gives the same address.
    Imported {
        handle: [u64; 8],
        opens: usize,
    },
}

/// How much of the GPUs a kernel of the program's takes, which waits for a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupancy {
    /// There is no such kernel.
    Idle,
    /// Other kernels run beside it, but a call that waits for the GPU never returns.
    Partial,
    /// Only copies run.
    Full,
}

pub(super) enum Work {
    Copy(Transfer),
    Kernel { list: u64, count: usize, gpu: usize },
    Event(Handle),
}

pub(super) struct Event {
    pub(super) gpu: usize,
    /// The stream that has yet to reach it.
    pub(super) stream: Option<Handle>,
    pub(super) queries: u8,
}

pub(super) struct Machine {
    pub(super) ranges: BTreeMap<u64, Range>,
    /// Each stream's GPU and work.
    pub(super) streams: BTreeMap<usize, (usize, VecDeque<Work>)>,
    pub(super) events: BTreeMap<usize, Event>,
    pub(super) host_allocations: BTreeMap<u64, Mapping>,
    pub(super) occupancy: Occupancy,
    last_id: usize,
}

pub(super) fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: Mutex<Machine> = Mutex::new(Machine {
        ranges: BTreeMap::new(),
        streams: BTreeMap::new(),
        events: BTreeMap::new(),
        host_allocations: BTreeMap::new(),
        occupancy: Occupancy::Idle,
        last_id: 0,
    });
    lock(&MACHINE)
}

impl Machine {
    pub(super) fn new_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn find(&self, address: u64) -> Option<(u64, &Range)> {
        let (&start, range) = self.ranges.range(..=address).next_back()?;
        (address - start < range.len as u64).then_some((start, range))
    }

    /// The GPU of device memory.
    pub(super) fn gpu_of(&self, address: u64) -> Option<usize> {
        let (_, range) = self.find(address)?;
        range.device.as_ref().map(|_| range.gpu)
    }

    /// Whether any of the `len` bytes at `address` is in a range.
    pub(super) fn touches(&self, address: u64, len: usize) -> bool {
        let mut later = self.ranges.range(address..address + len as u64);
        self.find(address).is_some() || later.next().is_some()
    }

    pub(super) fn device(&mut self, start: u64) -> &mut Backing {
        let device = self
            .ranges
            .get_mut(&start)
            .and_then(|it| it.device.as_mut());
        device.expect("the start of device memory")
    }

    pub(super) fn event(&mut self, event: Handle) -> &mut Event {
        self.events.get_mut(&event.0).expect("a live event")
    }

    pub(super) fn add(&mut self, start: u64, len: usize, gpu: usize, device: Option<Backing>) {
        let id = self.new_id() as u64;
        let range = Range {
            len,
            id,
            gpu,
            device,
        };
        self.ranges.insert(start, range);
    }

    pub(super) fn add_device(&mut self, file: File, gpu: usize, kind: Kind) -> u64 {
        let len = file.metadata().expect("a file has a size").len() as usize;
        let bytes = Mapping::shared(file.as_fd(), 0, len).expect("the file maps");
        // SAFETY: the kernel picks the address. It is never unmapped, so stale uses stay faults.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        let start = start.expect("there are addresses").addr() as u64;
        self.add(
            start,
            len,
            gpu,
            Some(Backing {
                kind,
                sync_memops: false,
                file,
                bytes,
            }),
        );
        start
    }

    /// Destroys all that was made in `gpu`'s context.
    pub(super) fn reset(&mut self, gpu: usize) {
        self.ranges.retain(|_, range| range.gpu != gpu);
        self.host_allocations
            .retain(|start, _| self.ranges.contains_key(start));
        self.streams.retain(|_, (own, _)| *own != gpu);
        self.events.retain(|_, event| event.gpu != gpu);
    }

    /// The bytes that are allocated on `gpu`.
    pub(super) fn used(&self, gpu: usize) -> usize {
        let is_own = |range: &&Range| {
            let kind = range.device.as_ref().map(|device| device.kind);
            range.gpu == gpu && !matches!(kind, None | Some(Kind::Imported { .. }))
        };
        self.ranges
            .values()
            .filter(is_own)
            .map(|range| range.len)
            .sum()
    }

    /// Takes a range out, on behalf of `gpu`'s context.
    pub(super) fn remove(&mut self, start: u64, gpu: usize) -> Range {
        let range = self.ranges.remove(&start).expect("the range is known");
        assert_eq!(range.gpu, gpu, "the memory is of another context");
        let inside = |address: u64| address.wrapping_sub(start) < range.len as u64;
        for work in self.streams.values().flat_map(|(_, work)| work) {
            let in_use = matches!(work, Work::Copy(copy) if inside(copy.to) || inside(copy.from));
            assert!(!in_use, "memory was released under a copy");
        }
        range
    }

    /// Where the processor finds `len` bytes at `address`, for a copy call or a GPU's kernel.
    pub(super) fn resolve(&self, address: u64, len: usize, kernel_of: Option<usize>) -> *mut u8 {
        let host = ptr::with_exposed_provenance_mut(address as usize);
        let Some((start, range)) = self.find(address) else {
            assert!(kernel_of.is_none(), "a kernel touched pageable memory");
            return host;
        };
        let offset = (address - start) as usize;
        let room = range.len - offset;
        if len > room {
            let may_go_on = kernel_of.is_some() && range.device.is_none();
            assert!(may_go_on, "a copy left its allocation");
            self.resolve(address + room as u64, len - room, kernel_of);
        }
        range.device.as_ref().map_or(host, |device| {
            let is_near = kernel_of.is_none_or(|gpu| gpu == range.gpu);
            assert!(is_near, "a kernel left its GPU");
            device.bytes.start().as_ptr().wrapping_add(offset)
        })
    }

    fn transfer(&self, Transfer { to, from, len }: Transfer, kernel_of: Option<usize>) {
        if len > 0 {
            let [to, from] = [to, from].map(|address| self.resolve(address, len, kernel_of));
            // SAFETY: whoever enqueued the copy vouched for the ranges.
            unsafe { ucrux_ucs::racy::copy(from, to, len) };
        }
    }

    pub(super) fn stream(&mut self, stream: Handle, gpu: usize) -> &mut VecDeque<Work> {
        let (own, work) = self.streams.get_mut(&stream.0).expect("a live stream");
        assert_eq!(*own, gpu, "the stream is of another context");
        work
    }

    /// Runs the work that an event waits for.
    pub(super) fn reach(&mut self, event: Handle) {
        while let Some(stream) = self.event(event).stream {
            self.step(stream);
        }
    }

    /// Runs a stream's next work, if it has any.
    pub(super) fn step(&mut self, stream: Handle) -> bool {
        let (_, work) = self.streams.get_mut(&stream.0).expect("a live stream");
        match work.pop_front() {
            None => return false,
            Some(Work::Copy(copy)) => self.transfer(copy, None),
            Some(Work::Kernel { list, count, gpu }) => {
                let list = self.resolve(list, count * size_of::<Transfer>(), Some(gpu));
                // A GPU takes them in any order, and the first to last would hide that.
                for index in (0..count).rev() {
                    // SAFETY: whoever launched the kernel vouched for the list.
                    let copy = unsafe { list.cast::<Transfer>().add(index).read() };
                    self.transfer(copy, Some(gpu));
                }
            }
            Some(Work::Event(passed)) => self.event(passed).stream = None,
        }
        true
    }
}
