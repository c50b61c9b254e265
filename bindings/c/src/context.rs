//! The settings and transports.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
};

use ucrux::{
    config::Config,
    uct::{Context, SetupError},
};

use crate::{
    arguments::{Extensible, create, elements, given, invalid, parameters, text},
    status::{c_string, call, destroy, ucrux_status},
};

/// The version of the API that this header declares.
pub const UCRUX_API_VERSION: u32 = 1;

/// Peers may get from the region.
pub const UCRUX_ACCESS_READ: u32 = 1;
/// Peers may put into the region.
pub const UCRUX_ACCESS_WRITE: u32 = 2;
/// Peers may apply atomics to the region.
pub const UCRUX_ACCESS_ATOMIC: u32 = 4;

/// The settings, and every built-in transport.
pub struct ucrux_context(pub(crate) Context);

/// How a context is made.
#[repr(C)]
pub struct ucrux_context_params {
    /// The size of this struct.
    pub size: usize,
    /// Strings such as `DC_NUM_DCI=4`, which override the environment.
    pub settings: *const *const c_char,
    /// How many there are.
    pub setting_count: usize,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_context_params {}

/// The release of the library, such as `0.1.0`. The string is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reads the environment, and starts logging as `LOG_LEVEL` and `LOG_FILE` say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_context_create(
    params: *const ucrux_context_params,
    out: Option<&mut MaybeUninit<*mut ucrux_context>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let mut config = Config::from_env().map_err(SetupError::from)?;
            // SAFETY: the header's contract on pointers.
            unsafe {
                let params = parameters(params)?;
                for &setting in elements(params.settings, params.setting_count)? {
                    let setting = text(setting, "settings")?;
                    let malformed =
                        || invalid(format_args!("the setting {setting:?} is not NAME=value"));
                    let (name, value) = setting.split_once('=').ok_or_else(malformed)?;
                    config.set(name, value);
                }
            }
            ucrux_ucs::logging::init(&config)?;
            Ok(ucrux_context(ucrux::builder().config(config).build()?))
        })
    })
}

/// Destroys the handle. What was opened from it stays open.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_context_destroy(context: Option<Box<ucrux_context>>) {
    destroy(context);
}

/// Calls `each` for every device of every transport. The strings last until it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_context_devices(
    context: *const ucrux_context,
    each: Option<
        extern "C" fn(
            arg: *mut c_void,
            transport: *const c_char,
            device: *const c_char,
            emulated: bool,
        ),
    >,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let each = given(each, "each")?;
        // SAFETY: the header's contract on pointers. It is not used once `each` may have freed it.
        let discovered = given(unsafe { context.as_ref() }, "context")?.0.discover();
        for found in discovered {
            let transport = c_string(&found.transport);
            for device in found.devices.into_iter().flatten() {
                each(
                    arg,
                    transport.as_ptr(),
                    c_string(&device.name).as_ptr(),
                    device.emulated,
                );
            }
        }
        Ok(())
    })
}
