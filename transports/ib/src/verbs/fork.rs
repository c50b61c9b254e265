//! Keeping a device from a forked child.
//!
//! The kernel keeps a process's queue pairs, which go on answering, for as long as anybody has the
//! device's file open or mapped. A child would so hide its parent's death from peers on other hosts.

use std::{
    fs::File,
    io::Read,
    os::fd::{FromRawFd, IntoRawFd, OwnedFd, RawFd},
    ptr,
    sync::{
        Once,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use ucrux_ucs::sys::Descriptor;

const DEVICE_FILES: &[u8] = b" /dev/infiniband/uverbs";

static OPEN_DEVICES: AtomicUsize = AtomicUsize::new(0);

/// While it lives, a child gets neither the device's descriptor nor its mappings.
pub(super) struct ForkGuard(Option<Descriptor>);

impl ForkGuard {
    /// `None` for a device without a file, such as the software adapter.
    ///
    /// # Safety
    ///
    /// `descriptor` is negative, or stays open until the guard is dropped.
    pub(super) unsafe fn new(descriptor: RawFd) -> Option<Self> {
        static HANDLER: Once = Once::new();
        if descriptor < 0 {
            return None;
        }
        // SAFETY: the handler neither allocates nor unwinds.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        // SAFETY: it is open, and `drop` gives it up without closing it.
        let listed = Descriptor::open(|| Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }));
        OPEN_DEVICES.fetch_add(1, Relaxed);
        Some(Self(listed.ok()))
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        OPEN_DEVICES.fetch_sub(1, Relaxed);
        let _ = self.0.take().map(|it| OwnedFd::from(it).into_raw_fd());
    }
}

/// The providers map doorbells and queues as they please, so only the kernel's list has them all.
extern "C" fn in_child() {
    if OPEN_DEVICES.load(Relaxed) == 0 {
        return;
    }
    let Ok(mut maps) = File::open("/proc/self/maps") else {
        return;
    };
    // A line's start is enough.
    let (mut chunk, mut line, mut len) = ([0; 4096], [0; 128], 0);
    while let Ok(read @ 1..) = maps.read(&mut chunk) {
        for &byte in &chunk[..read] {
            if byte == b'\n' {
                replace_if_device(&line[..std::mem::take(&mut len)]);
            } else if let Some(place) = line.get_mut(len) {
                (*place, len) = (byte, len + 1);
            }
        }
    }
}

/// Puts plain memory in place of a device's, since inherited objects still own the addresses.
fn replace_if_device(line: &[u8]) -> Option<()> {
    line.windows(DEVICE_FILES.len())
        .find(|it| *it == DEVICE_FILES)?;
    let mut numbers = str::from_utf8(line).ok()?.split(['-', ' ']);
    let mut address = || usize::from_str_radix(numbers.next()?, 16).ok();
    let (start, end) = (address()?, address()?);
    let (rights, kind) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    // SAFETY: the child has one thread, so the range is still the device's, and it stays mapped.
    unsafe {
        libc::mmap(
            ptr::without_provenance_mut(start),
            end - start,
            rights,
            kind,
            -1,
            0,
        )
    };
    Some(())
}
