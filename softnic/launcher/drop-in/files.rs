//! The files that programs expect beside a device: its sysfs directory and its device node.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;
use std::sync::OnceLock;

const AT_FDCWD: i32 = -100;

unsafe extern "C" {
    /// `Dl_info` is four pointers, of which the first is the file's name.
    fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> i32;
    fn fstatat(directory: i32, path: *const c_char, out: *mut c_void, flags: i32) -> i32;
    fn faccessat(directory: i32, path: *const c_char, mode: i32, flags: i32) -> i32;
}

/// The directory of all devices, which the launcher has made beside this library.
pub(crate) fn class_directory() -> &'static Path {
    let first = Path::new(OsStr::from_bytes(sysfs_directory().to_bytes()));
    first.parent().unwrap_or(first)
}

/// The first device's sysfs directory.
fn sysfs_directory() -> &'static CStr {
    static DIRECTORY: OnceLock<CString> = OnceLock::new();
    DIRECTORY.get_or_init(|| {
        let mut info = [null(); 4];
        // SAFETY: `info` has the size of a `Dl_info`, and success sets its name.
        let library = unsafe {
            (dladdr(sysfs_directory as *const c_void, &mut info) != 0).then(|| path(info[0]))
        };
        let directory = library.and_then(Path::parent).unwrap_or(Path::new(""));
        CString::new(directory.join("infiniband/softnic0").as_os_str().as_bytes())
            .unwrap_or_default()
    })
}

/// # Safety
/// `text` is a C string that outlives the result.
unsafe fn path<'a>(text: *const c_char) -> &'a Path {
    // SAFETY: the caller's contract.
    Path::new(OsStr::from_bytes(
        unsafe { CStr::from_ptr(text) }.to_bytes(),
    ))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    sysfs_directory().as_ptr()
}

/// Reads a file without its final newline, and returns its length or -1.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    directory: *const c_char,
    name: *const c_char,
    out: *mut u8,
    capacity: usize,
) -> i32 {
    // SAFETY: the function's contract; the text and its terminator are checked to fit.
    unsafe {
        let Ok(contents) = std::fs::read(path(directory).join(path(name))) else {
            return -1;
        };
        let text = contents.strip_suffix(b"\n").unwrap_or(&contents);
        if text.len() >= capacity {
            return -1;
        }
        out.copy_from(text.as_ptr(), text.len());
        out.add(text.len()).write(0);
        text.len() as i32
    }
}

/// Only root could create the device node, so a look at it sees another character device.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn redirect(path: *const c_char) -> *const c_char {
    // SAFETY: the caller's contract.
    let is_node = !path.is_null()
        && unsafe { CStr::from_ptr(path) }
            .to_bytes()
            .starts_with(b"/dev/infiniband/softnic");
    if is_node { c"/dev/null".as_ptr() } else { path }
}

/// On 64-bit Linux all of these fill the same structure.
macro_rules! stat_functions {
    ($($symbol:ident($($version:ident)?)),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($version: i32,)? path: *const c_char, out: *mut c_void) -> i32 {
            // SAFETY: the contract is passed on.
            unsafe { fstatat(AT_FDCWD, redirect(path), out, 0) }
        }
    )*};
}

stat_functions!(stat(), stat64(), __xstat(_version), __xstat64(_version));

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: i32) -> i32 {
    // SAFETY: the contract is passed on.
    unsafe { faccessat(AT_FDCWD, redirect(path), mode, 0) }
}
