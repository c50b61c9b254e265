//! Loading a shared library, and finding its functions by symbol version.

use std::error::Error;
use std::ffi::{c_char, c_void};
use std::ptr::NonNull;

use libloading::os::unix::{self, RTLD_NOW};

// libloading cannot ask for a version.
unsafe extern "C" {
    #[cfg(target_env = "gnu")]
    fn dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
    #[cfg(not(target_env = "gnu"))]
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// Other C libraries have no symbol versions, and bind the default one.
#[cfg(not(target_env = "gnu"))]
unsafe fn dlvsym(handle: *mut c_void, name: *const c_char, _: *const c_char) -> *mut c_void {
    // SAFETY: the caller's contract is that of `dlsym`.
    unsafe { dlsym(handle, name) }
}

/// A shared library that is never unloaded, since objects keep pointers into it.
#[derive(Debug)]
pub struct Library {
    handle: *mut c_void,
    soname: &'static str,
}

impl Library {
    /// Loads `soname`; the error suggests installing `package`.
    pub fn open(soname: &'static str, package: &str) -> Result<Self, String> {
        // SAFETY: the initializers of rdma-core's libraries may run at any time, on any thread.
        let library = unsafe { unix::Library::open(Some(soname), RTLD_NOW) }.map_err(|error| {
            let cause = error.source().unwrap_or(&error);
            format!("{cause}; install rdma-core (on Debian, {package})")
        })?;
        let handle = library.into_raw();
        Ok(Self { handle, soname })
    }

    /// Finds one version of a function.
    pub fn symbol(&self, name: &str, version: &str) -> Result<NonNull<c_void>, String> {
        let (c_name, c_version) = (format!("{name}\0"), format!("{version}\0"));
        // SAFETY: the handle is open and both strings end in NUL.
        let address = unsafe {
            dlvsym(
                self.handle,
                c_name.as_ptr().cast(),
                c_version.as_ptr().cast(),
            )
        };
        NonNull::new(address).ok_or_else(|| {
            format!(
                "{} lacks {name}@{version}; install rdma-core 32 or later",
                self.soname
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Library;

    #[test]
    fn absence_is_a_reason_that_names_the_fix() {
        let reason = Library::open("libucrux-absent.so.1", "some-package").unwrap_err();
        assert!(reason.contains("libucrux-absent.so.1") && reason.contains("some-package"));
    }

    #[test]
    #[cfg(target_env = "gnu")]
    fn a_wrong_version_is_not_bound() {
        let libc = Library::open("libc.so.6", "libc6").unwrap();
        assert!(
            libc.symbol("malloc", "NO_SUCH_1.0")
                .unwrap_err()
                .contains("malloc@NO_SUCH_1.0")
        );
    }
}
