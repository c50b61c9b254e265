//! Asking for what a program needs, and opening it.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
};

use ucrux::ucp::{Context, Error, Features, Hints, SetupError, Threading, query};

use super::params::level;
use crate::{
    arguments::{Extensible, create, fill, given, invalid, parameters},
    context::ucrux_context,
    status::{Failure, c_string, call, destroy, ucrux_status},
};

/// Tagged and untagged messages.
pub const UCRUX_FEATURE_TAG: u32 = 0x1;
/// Active messages.
pub const UCRUX_FEATURE_AM: u32 = 0x2;
/// Puts and gets.
pub const UCRUX_FEATURE_RMA: u32 = 0x4;
/// Atomics.
pub const UCRUX_FEATURE_ATOMICS: u32 = 0x8;
/// Other processes can be reached.
pub const UCRUX_FEATURE_INTER_PROCESS: u32 = 0x100;
/// Other hosts can be reached.
pub const UCRUX_FEATURE_INTER_HOST: u32 = 0x200;
/// Other processes can use allocated regions without their owner calling progress.
pub const UCRUX_FEATURE_ONE_SIDED: u32 = 0x400;

/// One thread at a time uses each worker, and the protocol layer starts none.
pub const UCRUX_THREADING_SINGLE: u64 = 1;
/// Several threads use one worker at once. No configuration of this API meets that.
pub const UCRUX_THREADING_MULTIPLE: u64 = 2;

/// The open transports, which workers share.
pub struct ucrux_ucp_context(pub(super) Context);

/// What a program needs of the protocol layer.
#[repr(C)]
pub struct ucrux_ucp_context_params {
    /// The size of this struct.
    pub size: usize,
    /// How many peers a worker will have, if known.
    pub expected_peers: usize,
    /// The `UCRUX_FEATURE_` flags that must work; by default, every kind of operation.
    pub features: u32,
    /// The `UCRUX_LEVEL_` value of operations that name none; by default, `UCRUX_LEVEL_LOCAL`.
    pub level: u32,
    /// The `UCRUX_API_VERSION` that the program was written for; by default, the first.
    pub api_version: u32,
    /// Which of the configurations that `ucrux_ucp_query` lists to open, counting from the best at 0.
    pub offer: u32,
    /// The `UCRUX_THREADING_` value that must be safe; by default, `UCRUX_THREADING_SINGLE`.
    pub threading: u64,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_context_params {}

impl ucrux_ucp_context_params {
    fn hints(&self) -> Result<Hints, Failure> {
        let mut hints = Hints::default();
        if self.features != 0 {
            hints.features = Features::from_bits(self.features)
                .ok_or_else(|| invalid("`features` is not made of UCRUX_FEATURE_ flags"))?;
        }
        hints.threading = match self.threading {
            0 | UCRUX_THREADING_SINGLE => Threading::Single,
            UCRUX_THREADING_MULTIPLE => {
                let message = "no configuration meets the hint threading = MULTIPLE, since a worker \
                               takes no lock; give each thread its own, or lock around every call";
                return Err(SetupError::new(Error::Unsupported, message).into());
            }
            _ => return Err(invalid("`threading` is no UCRUX_THREADING_ value")),
        };
        hints.level = level(self.level)?.unwrap_or_default();
        hints.api_version = self.api_version.max(1);
        hints.expected_peers = self.expected_peers;
        Ok(hints)
    }
}

/// What an open context provides.
#[repr(C)]
pub struct ucrux_ucp_attributes {
    /// The size of this struct.
    pub size: usize,
    /// `UCRUX_FEATURE_` flags.
    pub features: u64,
    /// The most bytes that an `inject` function takes.
    pub max_inject: usize,
    /// The `UCRUX_THREADING_` value that is safe.
    pub threading: u64,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_attributes {}

/// One configuration that meets a program's needs.
#[repr(C)]
pub struct ucrux_ucp_offer {
    /// The size of this struct.
    pub size: usize,
    /// All the `UCRUX_FEATURE_` flags that it has.
    pub features: u64,
    /// Its transports and devices, such as `shm/memory,tcp/eth0`.
    pub devices: *const c_char,
    /// The `UCRUX_THREADING_` value that is safe.
    pub threading: u64,
}

/// Calls `each` with the configurations that meet `params`, best first; each lasts until it returns.
/// If there is none, the error names the need that nothing met.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_query(
    context: *const ucrux_context,
    params: *const ucrux_ucp_context_params,
    each: Option<extern "C" fn(arg: *mut c_void, offer: &ucrux_ucp_offer)>,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let each = given(each, "each")?;
        // SAFETY: the header's contract on pointers. They are not used once `each` may have run.
        let (context, params) = unsafe { (context.as_ref(), parameters(params)?) };
        for offer in query(&given(context, "context")?.0, &params.hints()?)? {
            let name = |(transport, device): &(String, String)| format!("{transport}/{device}");
            let devices: Vec<_> = offer.devices.iter().map(name).collect();
            let devices = c_string(&devices.join(","));
            let offer = ucrux_ucp_offer {
                size: size_of::<ucrux_ucp_offer>(),
                features: offer.provides.features.bits().into(),
                devices: devices.as_ptr(),
                threading: UCRUX_THREADING_SINGLE,
            };
            each(arg, &offer);
        }
        Ok(())
    })
}

/// Opens a configuration that meets `params`: by default, every transport that the settings allow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_context_create(
    context: Option<&ucrux_context>,
    params: *const ucrux_ucp_context_params,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_context>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let params = unsafe { parameters(params) }?;
            let (transports, hints) = (&given(context, "context")?.0, params.hints()?);
            if params.offer == 0 {
                return Ok(ucrux_ucp_context(Context::with_hints(transports, &hints)?));
            }
            let offers = query(transports, &hints)?;
            let count = offers.len();
            let offer = (offers.get(params.offer as usize))
                .ok_or_else(|| invalid(format_args!("`offer` must be below {count}")))?;
            Ok(ucrux_ucp_context(Context::open(transports, offer)?))
        })
    })
}

/// Fills in the context's attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_context_query(
    context: Option<&ucrux_ucp_context>,
    out: *mut ucrux_ucp_attributes,
) -> ucrux_status {
    let describe = || {
        let context = &given(context, "context")?.0;
        Ok(ucrux_ucp_attributes {
            size: 0,
            features: context.offer().provides.features.bits().into(),
            max_inject: context.max_inject(),
            threading: UCRUX_THREADING_SINGLE,
        })
    };
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { fill(out, describe) })
}

/// Destroys the handle. Its workers and regions stay open.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_context_destroy(context: Option<Box<ucrux_ucp_context>>) {
    destroy(context);
}
