//! Macros that declare C items and list what they assume, so that no assumption goes unchecked.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;

/// A C expression and the value that our declarations take it to have.
pub type Fact = (&'static str, u64);

/// Declares C structures and unions, and a `FACTS` list of their sizes and offsets.
///
/// `= "..."` after a name gives its C spelling where that differs, as for anonymous types.
#[macro_export]
#[doc(hidden)]
macro_rules! c_types {
    ($($(#[$meta:meta])* $kind:ident $name:ident $(= $c_name:literal)? {
        $($field:ident $(= $c_field:literal)?: $ty:ty,)*
    })*) => {
        $(
            #[doc = concat!("C's `", $crate::c_types!(@name $kind $name $($c_name)?), "`.")]
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(missing_docs)]
            pub $kind $name { $(pub $field: $ty,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: fields are integers, raw pointers and optional function pointers.
                    unsafe { ::std::mem::zeroed() }
                }
            }

            impl ::std::fmt::Debug for $name {
                fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                    f.debug_struct(stringify!($name)).finish_non_exhaustive()
                }
            }
        )*

        #[cfg(feature = "testing")]
        pub(crate) const FACTS: &[$crate::declare::Fact] = &[$(
            // A C `typedef` lets the facts that follow name the type as Rust does.
            (
                concat!("TYPE(", $crate::c_types!(@name $kind $name $($c_name)?), ", ",
                    stringify!($name), ")"),
                size_of::<$name>() as u64,
            ),
            (concat!("ALIGN(", stringify!($name), ")"), align_of::<$name>() as u64),
            $(
                (
                    concat!("OFFSET(", stringify!($name), ", ",
                        $crate::c_types!(@field $field $($c_field)?), ")"),
                    ::std::mem::offset_of!($name, $field) as u64,
                ),
                (
                    concat!("WIDTH(", stringify!($name), ", ",
                        $crate::c_types!(@field $field $($c_field)?), ")"),
                    size_of::<$ty>() as u64,
                ),
            )*
        )*];
    };
    (@name $kind:ident $name:ident) => { concat!(stringify!($kind), " ", stringify!($name)) };
    (@name $kind:ident $name:ident $c_name:literal) => { $c_name };
    (@field $field:ident) => { stringify!($field) };
    (@field $field:ident $c_field:literal) => { $c_field };
}

/// Declares C constants, grouped by Rust type, and a `FACTS` list of their values.
#[macro_export]
#[doc(hidden)]
macro_rules! c_constants {
    ($($ty:ty { $($name:ident = $value:expr,)* })*) => {
        $($(
            #[doc = concat!("C's `", stringify!($name), "`.")]
            pub const $name: $ty = $value;
        )*)*

        #[cfg(feature = "testing")]
        pub(crate) const FACTS: &[$crate::declare::Fact] =
            &[$($((concat!("VALUE(", stringify!($name), ")"), $name as u64),)*)*];
    };
}

/// Declares a table of a library's functions, each pinned to a symbol version, and its loader.
#[macro_export]
#[doc(hidden)]
macro_rules! c_functions {
    ($(#[$meta:meta])* $table:ident from $soname:literal, package $package:literal {
        $($(#[$doc:meta])* $field:ident = $symbol:literal @ $version:literal:
            fn($($arg:ty),*) $(-> $ret:ty)?,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        pub struct $table {
            $(
                #[doc = concat!("`", $symbol, "`.")]
                $(#[$doc])*
                pub $field: unsafe extern "C" fn($($arg),*) $(-> $ret)?,
            )*
        }

        impl $table {
            #[doc = concat!("Loads `", $soname, "` once, for the life of the process.")]
            ///
            /// # Errors
            /// Why the library cannot be used, and what would fix that.
            pub fn system() -> Result<&'static Self, &'static str> {
                static TABLE: ::std::sync::OnceLock<Result<$table, String>> =
                    ::std::sync::OnceLock::new();
                let load = || {
                    let library = $crate::declare::Library::open($soname, $package)?;
                    Ok($table {$(
                        $field: {
                            let address = library.symbol($symbol, $version)?;
                            // SAFETY: the symbol version fixes the function's signature.
                            unsafe {
                                ::std::mem::transmute::<
                                    ::std::ptr::NonNull<::std::ffi::c_void>,
                                    unsafe extern "C" fn($($arg),*) $(-> $ret)?,
                                >(address)
                            }
                        },
                    )*})
                };
                TABLE.get_or_init(load).as_ref().map_err(String::as_str)
            }
        }
    };
}

const RTLD_NOW: c_int = 2;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlerror() -> *const c_char;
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
    handle: NonNull<c_void>,
    soname: &'static str,
}

impl Library {
    /// Loads `soname`; the error suggests installing `package`.
    pub fn open(soname: &'static str, package: &str) -> Result<Self, String> {
        let name = format!("{soname}\0");
        // SAFETY: the name ends in NUL.
        let handle = unsafe { dlopen(name.as_ptr().cast(), RTLD_NOW) };
        NonNull::new(handle)
            .map(|handle| Self { handle, soname })
            .ok_or_else(|| {
                // SAFETY: straight after a failure, `dlerror` returns this thread's message.
                let cause = unsafe { CStr::from_ptr(dlerror()) }.to_string_lossy();
                format!("{cause}; install rdma-core (on Debian, {package})")
            })
    }

    /// Finds one version of a function.
    pub fn symbol(&self, name: &str, version: &str) -> Result<NonNull<c_void>, String> {
        let (c_name, c_version) = (format!("{name}\0"), format!("{version}\0"));
        // SAFETY: the handle is open and both strings end in NUL.
        let address = unsafe {
            dlvsym(
                self.handle.as_ptr(),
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
