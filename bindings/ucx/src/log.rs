//! `ucs_log_dispatch`, through which UCX's tools and some programs log. ucxx links libucp alone for it.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_uint},
    sync::Once,
};

use crate::{
    abi::UCS_LOG_LEVEL_WARN,
    c::{Opaque, Text},
    config::Config,
};

/// Stable Rust cannot define a variadic function. On Linux its arguments lie where fixed ones would, so
/// this takes more than any message has, and passes them all on. `snprintf` reads only those that exist.
macro_rules! log_dispatch {
    ($($word:ident)*; $($float:ident)*) => {
        #[unsafe(no_mangle)]
        extern "C" fn ucs_log_dispatch(
            file: Text,
            line: c_uint,
            _function: Text,
            level: c_uint,
            _component: Opaque,
            format: *const c_char,
            $($word: usize,)*
            $($float: f64,)*
        ) {
            let mut text = [0u8; 2048];
            let (start, room) = (text.as_mut_ptr().cast(), text.len());
            // SAFETY: the caller's arguments suit its format, and the text ends within its room.
            unsafe { libc::snprintf(start, room, format, $($word,)* $($float,)*) };
            log(&file, line, level, CStr::from_bytes_until_nul(&text).unwrap_or_default());
        }
    };
}

log_dispatch!(a b c d e f g h i j k l m n o p q r s t; x0 x1 x2 x3 x4 x5 x6 x7);

fn log(file: &Text, line: c_uint, level: c_uint, text: &CStr) {
    // Reading the settings starts the log, and a tool may fail before it does that.
    static START: Once = Once::new();
    START.call_once(|| drop(Config::read(None, None)));
    let file = file.get().unwrap_or_default();
    match level {
        ..UCS_LOG_LEVEL_WARN => tracing::error!("{file}:{line}: {text:?}"),
        UCS_LOG_LEVEL_WARN => tracing::warn!("{file}:{line}: {text:?}"),
        _ => tracing::debug!("{file}:{line}: {text:?}"),
    }
}
