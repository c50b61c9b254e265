//! The stand-in's entry points. Built with `--cfg stand_in_library`, the crate exports them under
//! the driver's names, and can be loaded in its place.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ffi::{CStr, c_char, c_void},
    fs::File,
    io::{Seek, SeekFrom},
    os::fd::{AsRawFd, IntoRawFd},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use rustix::fs::{MemfdFlags, memfd_create};
use ucrux_ucs::sys::{Mapping, page_size};

use super::machine::{Event, Kind, Occupancy, Range, Work, machine};
use crate::{
    driver::api::{
        Api, CAPTURE_RELAXED, Handle, IpcHandle, MEMORY_DEVICE, MEMORY_HOST, RANGE_AS_DMA_BUF,
        Status, attribute,
    },
    queue::Transfer,
};

const GPUS: usize = 2;
const NAME: &CStr = match cfg!(stand_in_library) {
    true => c"a stand-in library, which is no GPU",
    false => c"stand-in",
};
const CAPACITY: usize = 8 << 30;
const QUERIES_PER_COPY: u8 = 3;
/// How much of new memory holds rubbish. The rest is zero, and stays sparse.
const DIRTY: usize = 4096;
const INVALID_VALUE: Status = Status(1);
const INVALID_CONTEXT: Status = Status(201);
const NO_PEER_ACCESS: Status = Status(217);
const CONTEXT_IS_DESTROYED: Status = Status(709);
const ALREADY_REGISTERED: Status = Status(712);

static IS_STARTED: AtomicBool = AtomicBool::new(false);
/// The id of each GPU's primary context; zero while it has none.
static PRIMARY: [AtomicUsize; GPUS] = [const { AtomicUsize::new(0) }; GPUS];

thread_local! {
    static CONTEXTS: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

fn require_start() -> Result<(), Status> {
    (IS_STARTED.load(SeqCst).then_some(())).ok_or(Status::NOT_INITIALIZED)
}

fn assert_relaxed() {
    let mode = CAPTURE_MODE.get();
    assert_eq!(mode, CAPTURE_RELAXED, "the call may spoil a graph capture");
}

fn assert_idle() {
    assert_eq!(
        machine().occupancy,
        Occupancy::Idle,
        "the call waits for the program's kernel"
    );
}

/// The GPU of the current context, for a call that needs one.
fn current_gpu() -> usize {
    assert_relaxed();
    let gpu = CONTEXTS.with_borrow(|stack| stack.last().expect("a context is current").0 - 1);
    assert_ne!(PRIMARY[gpu].load(SeqCst), 0, "the context was reset");
    gpu
}

fn allocate_device(len: usize, kind: Kind) -> Result<u64, Status> {
    match len {
        0 => return Err(INVALID_VALUE),
        1..=CAPACITY => {}
        _ => return Err(Status::OUT_OF_MEMORY),
    }
    let file = File::from(memfd_create("gpu", MemfdFlags::CLOEXEC).expect("a memory file"));
    file.set_len(len as u64).expect("a memory file grows");
    let (mut machine, dirty) = (machine(), len.min(DIRTY));
    let address = machine.add_device(file, current_gpu(), kind);
    // SAFETY: the bytes were just allocated.
    unsafe {
        machine
            .resolve(address, dirty, None)
            .write_bytes(0xa5, dirty)
    };
    Ok(address)
}

/// An attribute's value, and how many bytes the driver stores for it.
fn attribute_of(asked: u32, address: u64, found: Option<(u64, &Range)>) -> (u64, usize) {
    let of = |value: fn(&Range) -> u64| found.map_or(0, |(_, range)| value(range));
    let memory_type = |it: &Range| it.device.as_ref().map_or(MEMORY_HOST, |_| MEMORY_DEVICE);
    let exportable = |it: &Range| {
        let kind = it.device.as_ref().map(|device| device.kind);
        matches!(kind, Some(Kind::Plain | Kind::Unmappable)).into()
    };
    let managed = |it: &Range| {
        (it.device.as_ref())
            .is_some_and(|it| it.kind == Kind::Managed)
            .into()
    };
    match asked {
        attribute::MEMORY_TYPE => (of(memory_type), 4),
        attribute::DEVICE_ORDINAL => (found.map_or(-2_i64 as u64, |(_, it)| it.gpu as u64), 4),
        attribute::CONTEXT => (of(|it| it.gpu as u64 + 1), 8),
        attribute::DEVICE_POINTER => {
            current_gpu();
            (found.map_or(0, |_| address), 8)
        }
        attribute::IS_MANAGED => (of(managed), 4),
        attribute::BUFFER_ID => (of(|it| it.id), 8),
        attribute::RANGE_START => (found.map_or(0, |(start, _)| start), 8),
        attribute::RANGE_SIZE => (of(|it| it.len as u64), 8),
        attribute::IPC_CAPABLE => (of(exportable), 1),
        _ => panic!("there is no attribute {asked}"),
    }
}

/// Defines the table. Each body may return early with a failure.
macro_rules! stand_in {
    ($($symbol:literal fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {
        pub(in crate::driver) static API: Api = Api {$(
            $name: {
                #[allow(unsafe_op_in_unsafe_fn)]
                #[cfg_attr(stand_in_library, unsafe(export_name = $symbol))]
                unsafe extern "C" fn $name($($argument: $type),*) -> Status {
                    let body = || -> Result<(), Status> {
                        $body
                        Ok(())
                    };
                    body().err().unwrap_or(Status::SUCCESS)
                }
                $name
            },
        )*};
    };
}

stand_in! {
    "cuInit" fn init(flags: u32) {
        assert_eq!(flags, 0);
        IS_STARTED.store(true, SeqCst);
    }
    "cuGetErrorString" fn error_string(_: Status, text: *mut *const c_char) {
        *text = c"refused".as_ptr();
    }
    "cuDeviceGetCount" fn device_count(count: *mut i32) {
        require_start()?;
        *count = GPUS as i32;
    }
    "cuDeviceGetName" fn device_name(name: *mut c_char, room: i32, _: i32) {
        name.copy_from(NAME.as_ptr(), (NAME.count_bytes() + 1).min(room as usize));
    }
    "cuDeviceGetUuid_v2" fn device_uuid(uuid: *mut [u64; 2], gpu: i32) { *uuid = [1, gpu as u64]; }
    "cuDevicePrimaryCtxRetain" fn retain_primary_context(context: *mut Handle, gpu: i32) {
        require_start()?;
        let _ = PRIMARY[gpu as usize].compare_exchange(0, machine().new_id(), SeqCst, SeqCst);
        *context = Handle(gpu as usize + 1);
    }
    "cuDevicePrimaryCtxReset_v2" fn reset_primary_context(gpu: i32) {
        machine().reset(gpu as usize);
        PRIMARY[gpu as usize].store(0, SeqCst);
    }
    "cuDevicePrimaryCtxGetState" fn primary_state(gpu: i32, flags: *mut u32, active: *mut i32) {
        (*flags, *active) = (0, (PRIMARY[gpu as usize].load(SeqCst) != 0).into());
    }
    "cuCtxGetId" fn context_id(context: Handle, id: *mut u64) {
        match PRIMARY[context.0 - 1].load(SeqCst) {
            0 => return Err(CONTEXT_IS_DESTROYED),
            current => *id = current as u64,
        }
    }
    "cuCtxPushCurrent_v2" fn push_context(context: Handle) {
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
    }
    "cuCtxPopCurrent_v2" fn pop_context(context: *mut Handle) {
        *context = CONTEXTS.with_borrow_mut(Vec::pop).expect("a context was pushed");
    }
    "cuCtxGetDevice" fn current_device(gpu: *mut i32) {
        let context = CONTEXTS.with_borrow(|stack| stack.last().copied());
        *gpu = context.ok_or(INVALID_CONTEXT)?.0 as i32 - 1;
    }
    "cuThreadExchangeStreamCaptureMode" fn swap_capture_mode(mode: *mut u32) {
        *mode = CAPTURE_MODE.replace(*mode);
    }
    "cuMemGetInfo_v2" fn memory_info(free: *mut usize, total: *mut usize) {
        (*free, *total) = (CAPACITY - machine().used(current_gpu()), CAPACITY);
    }
    "cuMemAlloc_v2" fn allocate(address: *mut u64, len: usize) {
        *address = allocate_device(len, Kind::Plain)?;
    }
    "cuMemAllocManaged" fn allocate_managed(address: *mut u64, len: usize, _: u32) {
        *address = allocate_device(len, Kind::Managed)?;
    }
    "cuMemFree_v2" fn free(address: u64) {
        let device = machine().remove(address, current_gpu()).device.expect("device memory");
        assert!(device.file.try_lock().is_ok(), "freed while a peer has it mapped");
    }
    "cuMemHostAlloc" fn allocate_host(address: *mut u64, len: usize, _: u32) {
        assert_idle();
        let (pages, mut machine) = (Mapping::anonymous(len).expect("host memory"), machine());
        *address = pages.start().as_ptr().expose_provenance() as u64;
        machine.add(*address, len, current_gpu(), None);
        machine.host_allocations.insert(*address, pages);
    }
    "cuMemFreeHost" fn free_host(address: u64) {
        let mut machine = machine();
        machine.remove(address, current_gpu());
        machine.host_allocations.remove(&address).expect("the driver allocated it");
    }
    "cuMemHostRegister_v2" fn register_host(address: u64, len: usize, _: u32) {
        assert_idle();
        let mut machine = machine();
        if machine.touches(address, len) {
            return Err(ALREADY_REGISTERED);
        }
        machine.add(address, len, current_gpu(), None);
    }
    "cuMemHostUnregister" fn unregister_host(address: u64) {
        machine().remove(address, current_gpu());
    }
    "cuPointerGetAttributes" fn pointer_attributes(
        count: u32, asked: *const u32, places: *const *mut u64, address: u64
    ) {
        require_start()?;
        let machine = machine();
        for index in 0..count as usize {
            let (value, width) = attribute_of(*asked.add(index), address, machine.find(address));
            (*places.add(index)).cast::<u8>().copy_from(value.to_le_bytes().as_ptr(), width);
        }
    }
    "cuPointerSetAttribute" fn set_pointer_attribute(value: *const u32, asked: u32, address: u64) {
        assert_eq!(asked, attribute::SYNC_MEMOPS);
        let mut machine = machine();
        let (start, _) = machine.find(address).ok_or(INVALID_VALUE)?;
        machine.device(start).sync_memops = *value != 0;
    }
    "cuIpcGetMemHandle" fn export(handle: *mut IpcHandle, address: u64) {
        let mut machine = machine();
        let gpu = machine.ranges.get(&address).ok_or(INVALID_VALUE)?.gpu;
        assert_eq!(gpu, current_gpu(), "the memory is of another context");
        let (id, device) = (machine.ranges[&address].id, machine.device(address));
        let is_mappable = match device.kind {
            Kind::Plain => 1,
            Kind::Unmappable => 0,
            _ => return Err(INVALID_VALUE),
        };
        let (pid, descriptor) = (std::process::id().into(), device.file.as_raw_fd() as u64);
        *handle = IpcHandle([pid, descriptor, is_mappable, 0, 0, 0, 0, id]);
    }
    "cuIpcOpenMemHandle_v2" fn import(address: *mut u64, opened: IpcHandle, _: u32) {
        let (mut machine, gpu) = (machine(), current_gpu());
        let handle @ [pid, descriptor, is_mappable, ..] = opened.0;
        if pid == std::process::id().into() {
            return Err(INVALID_CONTEXT);
        } else if is_mappable == 0 {
            return Err(NO_PEER_ACCESS);
        }
        for (&start, range) in machine.ranges.iter_mut().filter(|(_, range)| range.gpu == gpu) {
            let kind = range.device.as_mut().map(|device| &mut device.kind);
            if let Some(Kind::Imported { handle: known, opens }) = kind && *known == handle {
                (*address, *opens) = (start, *opens + 1);
                return Ok(());
            }
        }
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let file = File::options().read(true).write(true).open(path).or(Err(INVALID_VALUE))?;
        file.lock_shared().expect("a file locks");
        *address = machine.add_device(file, gpu, Kind::Imported { handle, opens: 1 });
    }
    "cuIpcCloseMemHandle" fn close_import(address: u64) {
        let mut machine = machine();
        let device = machine.device(address);
        let Kind::Imported { opens, .. } = &mut device.kind else { panic!("it was not imported") };
        *opens -= 1;
        if *opens == 0 {
            device.file.unlock().expect("a file unlocks");
            machine.remove(address, current_gpu());
        }
    }
    // For the dma-buf stands the memory's file, positioned at the range, as softnic takes it.
    "cuMemGetHandleForAddressRange" fn export_range(
        descriptor: *mut i32, address: u64, len: usize, kind: u32, flags: u64
    ) {
        assert_eq!((kind, flags), (RANGE_AS_DMA_BUF, 0));
        let mut machine = machine();
        let (start, range) = machine.find(address).ok_or(INVALID_VALUE)?;
        assert_eq!(range.gpu, current_gpu(), "the memory is of another context");
        let offset = (address - start) as usize;
        let fits = offset + len <= range.len.next_multiple_of(page_size());
        let device = machine.device(start);
        if !fits || !(offset | len).is_multiple_of(page_size()) || device.kind == Kind::Managed {
            return Err(INVALID_VALUE);
        }
        let path = format!("/proc/self/fd/{}", device.file.as_raw_fd());
        let mut file = File::options().read(true).write(true).open(path).or(Err(INVALID_VALUE))?;
        file.seek(SeekFrom::Start(offset as u64)).expect("a memory file seeks");
        *descriptor = file.into_raw_fd();
    }
    "cuStreamCreate" fn create_stream(stream: *mut Handle, _: u32) {
        let mut machine = machine();
        *stream = Handle(machine.new_id());
        machine.streams.insert((*stream).0, (current_gpu(), VecDeque::new()));
    }
    "cuStreamDestroy_v2" fn destroy_stream(stream: Handle) {
        let mut machine = machine();
        assert!(machine.stream(stream, current_gpu()).is_empty(), "the stream has work left");
        machine.streams.remove(&stream.0);
    }
    "cuStreamSynchronize" fn wait_for_stream(stream: Handle) {
        assert_relaxed();
        let mut machine = machine();
        while machine.step(stream) {}
    }
    "cuStreamWaitEvent" fn follow_event(stream: Handle, event: Handle, _: u32) {
        let mut machine = machine();
        machine.stream(stream, current_gpu());
        machine.reach(event);
    }
    "cuEventCreate" fn create_event(event: *mut Handle, _: u32) {
        let mut machine = machine();
        *event = Handle(machine.new_id());
        machine.events.insert((*event).0, Event { gpu: current_gpu(), stream: None, queries: 0 });
    }
    "cuEventDestroy_v2" fn destroy_event(event: Handle) {
        machine().events.remove(&event.0).expect("a live event");
    }
    "cuEventRecord" fn record_event(event: Handle, stream: Handle) {
        let (mut machine, gpu) = (machine(), current_gpu());
        assert_eq!(machine.event(event).gpu, gpu, "the event is of another context");
        machine.stream(stream, gpu).push_back(Work::Event(event));
        *machine.event(event) = Event { gpu, stream: Some(stream), queries: 0 };
    }
    "cuEventQuery" fn query_event(event: Handle) {
        assert_relaxed();
        let mut machine = machine();
        let asked = machine.event(event);
        if asked.stream.is_some() && asked.queries + 1 < QUERIES_PER_COPY {
            asked.queries += 1;
            return Err(Status::NOT_READY);
        }
        machine.reach(event);
    }
    "cuMemcpyAsync" fn copy(to: u64, from: u64, len: usize, stream: Handle) {
        let mut machine = machine();
        // The driver has only some kinds of memory reach another GPU that way.
        if let [Some(target), Some(source)] = [to, from].map(|it| machine.gpu_of(it)) {
            assert_eq!(target, source, "a plain copy went between two GPUs");
        }
        machine.stream(stream, current_gpu()).push_back(Work::Copy(Transfer { to, from, len }));
    }
    "cuMemcpyPeerAsync" fn copy_between(
        to: u64, target: Handle, from: u64, source: Handle, len: usize, stream: Handle
    ) {
        let (mut machine, named) = (machine(), [target, source].map(|it| Some(it.0 - 1)));
        assert_eq!([to, from].map(|it| machine.gpu_of(it)), named, "it is of another context");
        machine.stream(stream, current_gpu()).push_back(Work::Copy(Transfer { to, from, len }));
    }
    "cuMemsetD8Async" fn fill(address: u64, value: u8, len: usize, stream: Handle) {
        let mut machine = machine();
        machine.stream(stream, current_gpu());
        let changed = if value == 0 { len.min(DIRTY) } else { len };
        machine.resolve(address, len, None).write_bytes(value, changed);
    }
    "cuMemsetD8_v2" fn fill_by_default(address: u64, value: u8, len: usize) {
        let mut machine = machine();
        let (start, _) = machine.find(address).ok_or(INVALID_VALUE)?;
        // Otherwise it is left on the default stream, which nothing here waits for.
        if machine.device(start).sync_memops {
            machine.resolve(address, len, Some(current_gpu())).write_bytes(value, len);
        }
    }
    "cuModuleLoadData" fn load_module(module: *mut Handle, _: *const c_char) {
        assert_idle();
        if machine().used(current_gpu()) >= CAPACITY {
            return Err(Status::OUT_OF_MEMORY);
        }
        *module = Handle(PRIMARY[current_gpu()].load(SeqCst));
    }
    "cuModuleGetFunction" fn module_function(kernel: *mut Handle, module: Handle, _: *const c_char) {
        *kernel = module;
    }
    "cuLaunchKernel" fn launch(
        kernel: Handle, count: u32, shares: u32, _: u32, threads: u32, _: u32, _: u32, _: u32,
        stream: Handle, arguments: *const *const u64, _: *const c_void
    ) {
        let (list, count, gpu) = (**arguments, count as usize, current_gpu());
        assert_eq!(kernel.0, PRIMARY[gpu].load(SeqCst), "the kernel is of another context");
        assert_ne!(machine().occupancy, Occupancy::Full, "the kernel finds no room to run");
        if count == 0 || !(1..=65_535).contains(&shares) || !(1..=1024).contains(&threads) {
            return Err(INVALID_VALUE);
        }
        machine().stream(stream, gpu).push_back(Work::Kernel { list, count, gpu });
    }
}
