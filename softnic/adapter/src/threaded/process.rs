//! The process's devices and sockets, and what `fork` and `exit` do to them.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::thread;
use std::time::{Duration, Instant};

use super::Service;
use crate::address::Port;
use crate::card::Card;
use crate::card::packet::MAX_PAYLOAD;
use crate::device::Device;
use crate::locked::LockedMemory;
use crate::model::Model;
use crate::options::Options;
use crate::random::Random;
use crate::{lock, os};

const WAIT_AT_EXIT: Duration = Duration::from_secs(1);

struct Process {
    devices: Vec<(Options, Arc<Device>)>,
    sockets: Vec<RawFd>,
}

static PROCESS: Mutex<Process> = Mutex::new(Process {
    devices: Vec::new(),
    sockets: Vec::new(),
});
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Process>>> = const { Cell::new(None) };
}

fn process() -> MutexGuard<'static, Process> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        os::at_fork(before_fork, in_parent, in_child);
        os::at_exit(finish_work);
    });
    lock(&PROCESS)
}

extern "C" fn before_fork() {
    // A thread that forks while it exits has nowhere to keep the lock.
    let _ = HELD_ACROSS_FORK.try_with(|held| held.set(Some(lock(&PROCESS))));
}

extern "C" fn in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(Cell::take);
}

/// Inherited sockets would hide the parent's death from its peers.
extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    if let Ok(Some(mut process)) = HELD_ACROSS_FORK.try_with(Cell::take) {
        for socket in process.sockets.drain(..) {
            // SAFETY: its owner is a device thread, which the child does not have.
            unsafe { os::close(socket) };
        }
        std::mem::forget(std::mem::take(&mut process.devices));
    }
}

/// A card sends what was posted long before the kernel has ended the process. The thread that stands
/// for it may be asleep, and would be the first to go.
extern "C" fn finish_work() {
    // `exit` may have been called under either lock, from a signal handler.
    let is_finished = || {
        let is_idle = |device: &Device| device.try_card().is_some_and(|mut it| !it.has_work());
        let devices = PROCESS.try_lock().map(|it| it.devices.clone());
        devices.is_ok_and(|all| all.iter().all(|(_, device)| is_idle(device)))
    };
    let start = Instant::now();
    while !is_finished() && start.elapsed() < WAIT_AT_EXIT {
        thread::sleep(Duration::from_micros(200));
    }
}

/// How many forks lie between this process and the first that used the adapter.
pub(super) fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

/// This process's devices with these options.
pub(crate) fn devices(options: &Options) -> Vec<Arc<Device>> {
    let mut process = process();
    if !process.devices.iter().any(|(known, _)| known == options) {
        let locked = Arc::new(Mutex::new(LockedMemory {
            bytes: 0,
            limit: options.memlock,
        }));
        for (name, &model) in options.device_names().zip(&options.devices.list) {
            let device = new_device(options, &name, model, locked.clone());
            process.devices.push((options.clone(), device));
        }
    }
    let found = process.devices.iter().filter(|(known, _)| known == options);
    found.map(|(_, device)| device.clone()).collect()
}

fn new_device(
    options: &Options,
    name: &str,
    model: Model,
    locked: Arc<Mutex<LockedMemory>>,
) -> Arc<Device> {
    let port = Port {
        link_layer: options.link_layer,
        model,
        node_id: 0,
        salt: 0,
    };
    let mut card = Card::new(port, MAX_PAYLOAD, Random::from_entropy(), Arc::default());
    card.shared.locked = locked;
    card.shared.trace = options.trace;
    card.shared.full_retries = options.full_retries;
    let service = Service::new(options.down_file(name));
    Device::new(card, name, options.sysfs_dir.as_deref(), Some(service))
}

/// The violations so far on this process's threaded devices. Each was also printed.
pub fn violations() -> Vec<String> {
    process()
        .devices
        .iter()
        .flat_map(|(_, device)| device.report.violations())
        .collect()
}

/// A socket that a forked child does not keep.
#[derive(Debug)]
pub(super) struct Private<T: AsRawFd>(Option<T>);

impl<T: AsRawFd> Private<T> {
    /// No fork can come between opening the socket and recording it.
    pub(super) fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut process = process();
        let socket = open()?;
        process.sockets.push(socket.as_raw_fd());
        Ok(Self(Some(socket)))
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("taken only when dropped")
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        let mut process = process();
        process.sockets.retain(|&socket| socket != self.as_raw_fd());
        self.0 = None;
    }
}
