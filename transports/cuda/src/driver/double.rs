//! A stand-in for the driver, with two GPUs whose memory is the host's.
//!
//! It is strict where the driver is silent. Device addresses fault when dereferenced; copies run
//! only after their event was asked about a few times; and a call without the right context, a
//! kernel's access to pageable memory, or freeing what is still in use, aborts the process.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    ffi::{c_char, c_void},
    fs::File,
    os::fd::{AsFd, AsRawFd},
    ptr,
    sync::{Mutex, MutexGuard},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{self, MapFlags, ProtFlags},
};
use ucrux_ucs::sys::Mapping;
use ucrux_uct::Memory;

use super::{
    Source,
    api::{Api, Handle, IpcHandle, MEMORY_DEVICE, MEMORY_HOST, Status, attribute},
    lock,
};
use crate::{Cuda, CudaCopy, CudaIpc, queue::Transfer};

const GPUS: usize = 2;
const CAPACITY: usize = 8 << 30;
const QUERIES_PER_COPY: u8 = 3;
const INVALID_VALUE: Status = Status(1);
const INVALID_CONTEXT: Status = Status(201);
const ALREADY_REGISTERED: Status = Status(712);

/// `cuda_copy` on the stand-in.
pub fn copy() -> CudaCopy {
    CudaCopy(Source::Double)
}

/// `cuda_ipc` on the stand-in.
pub fn ipc() -> CudaIpc {
    CudaIpc(Source::Double)
}

/// The stand-in itself.
pub fn cuda() -> Cuda {
    Cuda(Source::Double.start().expect("the stand-in starts"))
}

/// Zeroed device memory that cannot be exported, like that of a memory pool.
pub fn allocate_unexportable(len: usize) -> Memory {
    let memory = cuda().allocate(0, len).expect("there is room");
    let address = memory.as_ptr().addr() as u64;
    state()
        .ranges
        .get_mut(&address)
        .expect("allocated")
        .exportable = false;
    memory
}

struct Range {
    len: usize,
    id: u64,
    /// `None` for pinned host memory.
    device: Option<Backing>,
    exportable: bool,
    imported: bool,
}

struct Backing {
    gpu: usize,
    /// Importers hold a shared lock on it.
    file: File,
    bytes: Mapping,
}

enum Work {
    Copy(Transfer),
    Kernel { list: u64, count: usize, gpu: usize },
    Event(Handle),
}

struct State {
    ranges: BTreeMap<u64, Range>,
    /// Each stream's GPU and work.
    streams: BTreeMap<usize, (usize, VecDeque<Work>)>,
    /// Each recorded event's stream, and how often it was asked about.
    events: BTreeMap<usize, (Handle, u8)>,
    host_allocations: BTreeMap<u64, Mapping>,
    last_id: usize,
}

thread_local!(static CONTEXTS: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) });

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        ranges: BTreeMap::new(),
        streams: BTreeMap::new(),
        events: BTreeMap::new(),
        host_allocations: BTreeMap::new(),
        last_id: 0,
    });
    lock(&STATE)
}

fn current_gpu() -> usize {
    CONTEXTS.with_borrow(|stack| stack.last().expect("a context is current").0 - 1)
}

impl State {
    fn new_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    fn find(&self, address: u64) -> Option<(u64, &Range)> {
        let (&start, range) = self.ranges.range(..=address).next_back()?;
        (address - start < range.len as u64).then_some((start, range))
    }

    fn add(&mut self, start: u64, len: usize, device: Option<Backing>, imported: bool) {
        let (id, exportable) = (self.new_id() as u64, device.is_some() && !imported);
        self.ranges.insert(
            start,
            Range {
                len,
                id,
                device,
                exportable,
                imported,
            },
        );
    }

    fn add_device(&mut self, file: File, imported: bool) -> u64 {
        let len = file.metadata().expect("a file has a size").len() as usize;
        let bytes = Mapping::shared(file.as_fd(), 0, len).expect("the file maps");
        // SAFETY: the kernel picks the address. It is never unmapped, so stale uses stay faults.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        let (start, gpu) = (
            start.expect("there are addresses").addr() as u64,
            current_gpu(),
        );
        self.add(start, len, Some(Backing { gpu, file, bytes }), imported);
        start
    }

    fn remove(&mut self, start: u64) -> Range {
        let range = self.ranges.remove(&start).expect("the range is known");
        let inside = |address: u64| address.wrapping_sub(start) < range.len as u64;
        for work in self.streams.values().flat_map(|(_, work)| work) {
            let in_use = matches!(work, Work::Copy(copy) if inside(copy.to) || inside(copy.from));
            assert!(!in_use, "memory was released under a copy");
        }
        range
    }

    /// Where the processor finds `len` bytes at `address`, for a copy call or a GPU's kernel.
    fn resolve(&self, address: u64, len: usize, kernel_of: Option<usize>) -> *mut u8 {
        let host = ptr::with_exposed_provenance_mut(address as usize);
        let Some((start, range)) = self.find(address) else {
            assert!(kernel_of.is_none(), "a kernel touched pageable memory");
            return host;
        };
        let offset = (address - start) as usize;
        assert!(offset + len <= range.len, "a copy left its allocation");
        range.device.as_ref().map_or(host, |device| {
            assert!(
                kernel_of.is_none_or(|gpu| gpu == device.gpu),
                "a kernel left its GPU"
            );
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

    fn enqueue(&mut self, stream: Handle, work: Work) {
        let (gpu, queue) = self.streams.get_mut(&stream.0).expect("a live stream");
        assert_eq!(*gpu, current_gpu(), "the stream is of another context");
        queue.push_back(work);
    }

    /// Runs a stream's work up to `event`, or all of it.
    fn run(&mut self, stream: Handle, event: Option<Handle>) {
        while let Some(work) = self
            .streams
            .get_mut(&stream.0)
            .and_then(|(_, q)| q.pop_front())
        {
            match work {
                Work::Copy(copy) => self.transfer(copy, None),
                Work::Kernel { list, count, gpu } => {
                    let list = self.resolve(list, count * size_of::<Transfer>(), Some(gpu));
                    for index in 0..count {
                        // SAFETY: whoever launched the kernel vouched for the list.
                        let copy = unsafe { list.cast::<Transfer>().add(index).read() };
                        self.transfer(copy, Some(gpu));
                    }
                }
                Work::Event(passed) => {
                    self.events.remove(&passed.0);
                    if event == Some(passed) {
                        return;
                    }
                }
            }
        }
    }
}

/// Defines the table. Each body may return early with a failure.
macro_rules! stand_in {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {
        pub(super) static API: Api = Api {$(
            $name: {
                #[allow(unsafe_op_in_unsafe_fn)]
                unsafe extern "C" fn $name($($argument: $type),*) -> Status {
                    $body
                    Status::SUCCESS
                }
                $name
            },
        )*};
    };
}

stand_in! {
    fn init(_: u32) {}
    fn error_string(_: Status, text: *mut *const c_char) { *text = c"refused".as_ptr(); }
    fn device_count(count: *mut i32) { *count = GPUS as i32; }
    fn device_name(name: *mut c_char, _: i32, _: i32) { name.copy_from(c"stand-in".as_ptr(), 9); }
    fn device_uuid(uuid: *mut [u64; 2], gpu: i32) { *uuid = [1, gpu as u64]; }
    fn retain_primary_context(context: *mut Handle, gpu: i32) {
        *context = Handle(gpu as usize + 1);
    }
    fn push_context(context: Handle) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)); }
    fn pop_context(context: *mut Handle) {
        *context = CONTEXTS.with_borrow_mut(Vec::pop).expect("a context was pushed");
    }
    fn current_device(gpu: *mut i32) {
        if CONTEXTS.with_borrow(Vec::is_empty) {
            return INVALID_CONTEXT;
        }
        *gpu = current_gpu() as i32;
    }
    fn memory_info(free: *mut usize, total: *mut usize) {
        let state = state();
        let own = state.ranges.values().filter(|range| range.device.is_some() && !range.imported);
        (*free, *total) = (CAPACITY - own.map(|range| range.len).sum::<usize>(), CAPACITY);
    }
    fn allocate(address: *mut u64, len: usize) {
        if len > CAPACITY {
            return Status::OUT_OF_MEMORY;
        }
        let file = File::from(memfd_create("gpu", MemfdFlags::CLOEXEC).expect("a memory file"));
        file.set_len(len as u64).expect("a memory file grows");
        *address = state().add_device(file, false);
    }
    fn free(address: u64) {
        let device = state().remove(address).device.expect("device memory");
        assert!(device.file.try_lock().is_ok(), "freed while a peer has it mapped");
    }
    fn allocate_host(address: *mut u64, len: usize, _: u32) {
        let (pages, mut state) = (Mapping::anonymous(len).expect("host memory"), state());
        *address = pages.start().as_ptr().expose_provenance() as u64;
        state.add(*address, len, None, false);
        state.host_allocations.insert(*address, pages);
    }
    fn free_host(address: u64) {
        let mut state = state();
        state.remove(address);
        state.host_allocations.remove(&address);
    }
    fn register_host(address: u64, len: usize, _: u32) {
        let (mut state, end) = (state(), address + len as u64);
        if state.find(address).is_some() || state.ranges.range(address..end).next().is_some() {
            return ALREADY_REGISTERED;
        }
        state.add(address, len, None, false);
    }
    fn unregister_host(address: u64) { state().remove(address); }
    fn pointer_attributes(count: u32, asked: *const u32, places: *const *mut u64, address: u64) {
        let state = state();
        let Some((start, range)) = state.find(address) else { return Status::SUCCESS };
        let gpu = range.device.as_ref().map(|device| device.gpu as u64);
        for index in 0..count as usize {
            **places.add(index) = match *asked.add(index) {
                attribute::MEMORY_TYPE => gpu.map_or(MEMORY_HOST, |_| MEMORY_DEVICE),
                attribute::DEVICE_ORDINAL => gpu.unwrap_or(0),
                attribute::CONTEXT => gpu.unwrap_or(0) + 1,
                attribute::DEVICE_POINTER => address,
                attribute::BUFFER_ID => range.id,
                attribute::RANGE_START => start,
                attribute::RANGE_SIZE => range.len as u64,
                attribute::IPC_CAPABLE => range.exportable.into(),
                _ => return INVALID_VALUE,
            };
        }
    }
    fn export(handle: *mut IpcHandle, address: u64) {
        let state = state();
        let Some(Range { device: Some(device), exportable: true, .. }) = state.ranges.get(&address)
        else {
            return INVALID_VALUE;
        };
        let (pid, descriptor) = (std::process::id().into(), device.file.as_raw_fd() as u64);
        *handle = IpcHandle([pid, descriptor, 0, 0, 0, 0, 0, 0]);
    }
    fn import(address: *mut u64, handle: IpcHandle, _: u32) {
        let [pid, descriptor, ..] = handle.0;
        if pid == std::process::id().into() {
            return INVALID_CONTEXT;
        }
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let Ok(file) = File::options().read(true).write(true).open(path) else {
            return INVALID_VALUE;
        };
        file.lock_shared().expect("a file locks");
        *address = state().add_device(file, true);
    }
    fn close_import(address: u64) {
        let device = state().remove(address).device.expect("device memory");
        device.file.unlock().expect("a file unlocks");
    }
    fn create_stream(stream: *mut Handle, _: u32) {
        let mut state = state();
        *stream = Handle(state.new_id());
        state.streams.insert((*stream).0, (current_gpu(), VecDeque::new()));
    }
    fn destroy_stream(stream: Handle) {
        let (_, work) = state().streams.remove(&stream.0).expect("a live stream");
        assert!(work.is_empty(), "a stream was destroyed with work left");
    }
    fn wait_for_stream(stream: Handle) { state().run(stream, None); }
    fn follow_event(_: Handle, event: Handle, _: u32) {
        let mut state = state();
        if let Some(&(stream, _)) = state.events.get(&event.0) {
            state.run(stream, Some(event));
        }
    }
    fn create_event(event: *mut Handle, _: u32) { *event = Handle(state().new_id()); }
    fn destroy_event(_: Handle) {}
    fn record_event(event: Handle, stream: Handle) {
        let mut state = state();
        state.enqueue(stream, Work::Event(event));
        state.events.insert(event.0, (stream, 0));
    }
    fn query_event(event: Handle) {
        let mut state = state();
        if let Some((stream, queries)) = state.events.get_mut(&event.0) {
            *queries += 1;
            if *queries < QUERIES_PER_COPY {
                return Status::NOT_READY;
            }
            let stream = *stream;
            state.run(stream, Some(event));
        }
    }
    fn copy(to: u64, from: u64, len: usize, stream: Handle) {
        state().enqueue(stream, Work::Copy(Transfer { to, from, len }));
    }
    fn fill(address: u64, value: u8, len: usize, _: Handle) {
        // New memory is zero already, and stays sparse if it is left alone.
        if value != 0 {
            state().resolve(address, len, None).write_bytes(value, len);
        }
    }
    fn load_module(module: *mut Handle, _: *const c_char) { *module = Handle(current_gpu()); }
    fn module_function(kernel: *mut Handle, module: Handle, _: *const c_char) { *kernel = module; }
    fn launch(
        kernel: Handle, count: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32,
        stream: Handle, arguments: *const *const u64, _: *const c_void
    ) {
        let (list, count, gpu) = (**arguments, count as usize, current_gpu());
        assert_eq!(kernel.0, gpu, "the kernel is of another context");
        state().enqueue(stream, Work::Kernel { list, count, gpu });
    }
}
