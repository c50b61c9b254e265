//! Macros that declare C items and list what they assume, so that no assumption goes unchecked.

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
/// `or` names what stands in for a function that older releases lack.
#[macro_export]
#[doc(hidden)]
macro_rules! c_functions {
    ($(#[$meta:meta])* $table:ident from $soname:literal, package $package:literal {
        $($(#[$doc:meta])* $field:ident = $symbol:literal @ $version:literal
            $(or $stand_in:ident)?:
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

        #[cfg(feature = "system")]
        impl $table {
            #[doc = concat!("Loads `", $soname, "` once, for the life of the process.")]
            ///
            /// # Errors
            /// Why the library cannot be used, and what would fix that.
            pub fn system() -> Result<&'static Self, &'static str> {
                static TABLE: ::std::sync::OnceLock<Result<$table, String>> =
                    ::std::sync::OnceLock::new();
                let load = || {
                    let library = $crate::library::Library::open($soname, $package)?;
                    Ok($table {$(
                        $field: library.symbol($symbol, $version).map(|address| {
                            // SAFETY: the symbol version fixes the function's signature.
                            unsafe {
                                ::std::mem::transmute::<
                                    ::std::ptr::NonNull<::std::ffi::c_void>,
                                    unsafe extern "C" fn($($arg),*) $(-> $ret)?,
                                >(address)
                            }
                        })$(.or(Ok::<_, String>($stand_in)))??,
                    )*})
                };
                TABLE.get_or_init(load).as_ref().map_err(String::as_str)
            }
        }
    };
}
