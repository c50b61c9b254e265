//! Memory that a test maps and unmaps as a C program would.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    ops::Range,
    ptr::{NonNull, null_mut},
};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use ucrux::ucp::{Buffer, Memory};

use super::LEN;

/// [`LEN`] bytes that the test alone uses, and never while an operation has them. They stay mapped.
#[derive(Clone, Copy)]
pub(super) struct Pages(*mut c_void);

// SAFETY: one thread uses them at a time.
unsafe impl Send for Pages {}

/// A way to put other pages at the same addresses.
pub(super) type Replacement = (&'static str, fn(Pages));

/// Each is sound, since it touches only the test's own pages.
#[allow(clippy::undocumented_unsafe_blocks)]
pub(super) const REPLACEMENTS: [Replacement; 9] = [
    ("munmap", |it| {
        it.unmap();
        assert!(it.try_to_map_again());
    }),
    ("mmap", |it| _ = map(it.0, LEN, MAP_FIXED | PRIVATE, -1)),
    ("mmap of a part", |it| {
        map(it.0.wrapping_add(LEN / 5), LEN / 5, MAP_FIXED | PRIVATE, -1);
    }),
    ("madvise", |it| unsafe {
        assert_eq!(libc::madvise(it.0, LEN, libc::MADV_DONTNEED), 0);
    }),
    ("mremap onto it", |it| Pages::new().move_to(it, 0)),
    ("mremap away", |it| {
        it.move_to(Pages::new(), 0);
        assert!(it.try_to_map_again());
    }),
    ("mremap of only its pages", |it| {
        it.move_to(Pages::new(), libc::MREMAP_DONTUNMAP);
    }),
    ("shmat", |it| unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
        let attached = libc::shmat(segment, it.0, libc::SHM_REMAP);
        libc::shmctl(segment, libc::IPC_RMID, null_mut());
        assert_eq!(attached, it.0);
    }),
    // SAFETY: as above.
    (
        "shmat, and then private memory that a neighbour has watched",
        |it| unsafe {
            let segment = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
            assert_eq!(libc::shmat(segment, it.0, libc::SHM_REMAP), it.0);
            libc::shmctl(segment, libc::IPC_RMID, null_mut());
            map(it.0, LEN, PRIVATE | MAP_FIXED, -1).unwrap();
            if super::reuse::monitors() > 0 {
                ucrux_ucs::sys::unmaps::Watch::new(it.addresses()).unwrap();
            }
        },
    ),
];

const PRIVATE: i32 = MAP_PRIVATE | MAP_ANONYMOUS;

fn map(address: *mut c_void, len: usize, flags: i32, file: i32) -> Option<Pages> {
    // SAFETY: it replaces only the test's own pages.
    let mapped = unsafe { libc::mmap(address, len, PROT_READ | PROT_WRITE, flags, file, 0) };
    (mapped != libc::MAP_FAILED).then_some(Pages(mapped))
}

impl Pages {
    pub(super) fn new() -> Self {
        map(null_mut(), LEN, PRIVATE, -1).unwrap()
    }

    pub(super) fn pair() -> [Self; 2] {
        [Self::new(), Self::new()]
    }

    pub(super) fn of_file(file: i32) -> Self {
        map(null_mut(), LEN, libc::MAP_SHARED, file).unwrap()
    }

    /// At the end of the heap.
    pub(super) fn by_brk() -> Self {
        // SAFETY: the allocator copes with another user of the break.
        unsafe {
            libc::sbrk(libc::sbrk(0).align_offset(64 << 10) as isize);
            Self(libc::sbrk(LEN as isize))
        }
    }

    /// Gives up those from [`by_brk`](Self::by_brk), and takes new ones.
    pub(super) fn renew_by_brk(self) {
        // SAFETY: they are the end of the heap.
        unsafe {
            assert_eq!(libc::sbrk(0), self.0.add(LEN));
            libc::sbrk(-(LEN as isize));
            assert_eq!(libc::sbrk(LEN as isize), self.0);
        }
    }

    pub(super) fn addresses(self) -> Range<usize> {
        self.0.addr()..self.0.addr() + LEN
    }

    /// Between inaccessible neighbours, so that the kernel joins them with no other mapping.
    pub(super) fn apart() -> Self {
        let all = map(null_mut(), 3 * LEN, PRIVATE, -1).unwrap().0;
        // SAFETY: they are the test's own.
        assert_eq!(unsafe { libc::mprotect(all, 3 * LEN, libc::PROT_NONE) }, 0);
        map(all.wrapping_add(LEN), LEN, MAP_FIXED | PRIVATE, -1).unwrap()
    }

    /// Whether the kernel has them registered with a userfaultfd.
    pub(super) fn are_watched(self) -> bool {
        let areas = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let start = format!("{:08x}-", self.0.addr());
        let mut lines = areas.lines().skip_while(|it| !it.starts_with(&start));
        lines
            .find(|it| it.starts_with("VmFlags:"))
            .unwrap()
            .contains(" uw")
    }

    pub(super) fn unmap(self) {
        // SAFETY: they are the test's own.
        assert_eq!(unsafe { libc::munmap(self.0, LEN) }, 0);
    }

    pub(super) fn try_to_map_again(self) -> bool {
        map(self.0, LEN, libc::MAP_FIXED_NOREPLACE | PRIVATE, -1).is_some()
    }

    pub(super) fn move_to(self, to: Self, flags: i32) {
        let flags = flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both are the test's own.
        assert_eq!(unsafe { libc::mremap(self.0, LEN, LEN, flags, to.0) }, to.0);
    }

    /// Discards them with a guard region, which sends no event. False before Linux 6.13.
    pub(super) fn guard_and_unguard(self) -> bool {
        const MADV_GUARD_INSTALL: i32 = 102;
        const MADV_GUARD_REMOVE: i32 = 103;
        // SAFETY: they are the test's own.
        [MADV_GUARD_INSTALL, MADV_GUARD_REMOVE]
            .iter()
            .all(|&it| unsafe { libc::madvise(self.0, LEN, it) } == 0)
    }

    pub(super) fn set_writable(self, is_writable: bool) {
        let rights = PROT_READ | if is_writable { PROT_WRITE } else { 0 };
        // SAFETY: they are the test's own.
        assert_eq!(unsafe { libc::mprotect(self.0, LEN, rights) }, 0);
    }

    pub(super) fn buffer(self) -> Buffer {
        // SAFETY: the test leaves them alone until the operation is over.
        unsafe { Buffer::from_raw(self.0.cast(), LEN) }
    }

    pub(super) fn memory(self) -> Memory {
        let start = NonNull::new(self.0.cast()).unwrap();
        // SAFETY: the test leaves them alone until the memory is dropped.
        unsafe { Memory::from_raw(NonNull::slice_from_raw_parts(start, LEN)) }
    }

    pub(super) fn read(self) -> Vec<u8> {
        self.buffer().into_vec()
    }

    pub(super) fn write(self, bytes: &[u8]) {
        self.buffer().store(bytes).unwrap();
    }
}
