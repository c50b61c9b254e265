//! Memory domains, regions and keys.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
    ptr,
};

use ucrux::uct::{Limits, Md, Region, RemoteKey};

use crate::{
    arguments::{Extensible, access, bytes, copy_out, create, fill, given, memory, text},
    context::ucrux_context,
    status::{call, destroy, ucrux_status},
};

/// One transport opened on one device.
pub struct ucrux_uct_md(pub(super) Md);

/// Memory that a domain knows.
pub struct ucrux_uct_region {
    pub(super) region: Region,
    /// Whether the bytes are the caller's, who must know when they are free.
    borrowed: bool,
}

/// A peer's key, unpacked for the interfaces of one domain.
pub struct ucrux_uct_key(pub(super) RemoteKey);

/// The size limits of one kind of operation. Zero means that the layout is lacking.
#[repr(C)]
pub struct ucrux_uct_limits {
    /// Bytes in the short layout, an active message's header included.
    pub max_short: usize,
    /// Bytes in the buffered layout.
    pub max_bcopy: usize,
    /// Bytes in the zero-copy layout.
    pub max_zcopy: usize,
    /// Pieces in the zero-copy layout.
    pub max_iov: usize,
}

/// What the interfaces of a domain can do.
#[repr(C)]
pub struct ucrux_uct_attributes {
    /// The size of this struct.
    pub size: usize,
    /// `UCRUX_CAP_` flags.
    pub capabilities: u64,
    /// Those that also work on a peer's region that was registered, not allocated.
    pub on_registered_memory: u64,
    /// Limits of active messages.
    pub am: ucrux_uct_limits,
    /// Limits of puts.
    pub put: ucrux_uct_limits,
    /// Limits of gets.
    pub get: ucrux_uct_limits,
    /// The longest header of a zero-copy active message.
    pub max_am_header: usize,
    /// An estimate of a short message's one-way time, in seconds.
    pub latency: f64,
    /// An estimate, in bytes per second.
    pub bandwidth: f64,
    /// How many pieces one list may have.
    pub max_list: usize,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_uct_attributes {}

/// Opens a transport on a device, such as `shm` on `memory`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_md_open(
    context: Option<&ucrux_context>,
    transport: *const c_char,
    device: *const c_char,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_md>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let (transport, device) =
                unsafe { (text(transport, "transport")?, text(device, "device")?) };
            Ok(ucrux_uct_md(
                given(context, "context")?.0.open_md(transport, device)?,
            ))
        })
    })
}

/// Destroys the handle. The domain stays open for its interfaces, regions and keys.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_md_destroy(md: Option<Box<ucrux_uct_md>>) {
    destroy(md);
}

/// Fills in the domain's attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_md_query(
    md: Option<&ucrux_uct_md>,
    out: *mut ucrux_uct_attributes,
) -> ucrux_status {
    let limits = |limits: Limits| ucrux_uct_limits {
        max_short: limits.max_short,
        max_bcopy: limits.max_bcopy,
        max_zcopy: limits.max_zcopy,
        max_iov: limits.max_iov,
    };
    let describe = || {
        let attributes = given(md, "md")?.0.attributes();
        Ok(ucrux_uct_attributes {
            size: 0,
            capabilities: attributes.capabilities.bits(),
            on_registered_memory: attributes.on_registered_memory.bits(),
            am: limits(attributes.am),
            put: limits(attributes.put),
            get: limits(attributes.get),
            max_am_header: attributes.max_am_header,
            latency: attributes.latency.as_secs_f64(),
            bandwidth: attributes.bandwidth,
            max_list: attributes.max_list,
        })
    };
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { fill(out, describe) })
}

/// Allocates zeroed bytes on which every operation works. `rights` is `UCRUX_ACCESS_` flags.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_region_allocate(
    md: Option<&ucrux_uct_md>,
    len: usize,
    rights: u32,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_region>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let region = given(md, "md")?.0.allocate(len, access(rights)?)?;
            Ok(ucrux_uct_region {
                region,
                borrowed: false,
            })
        })
    })
}

/// Registers the caller's bytes, which must stay valid until the region has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_region_register(
    md: Option<&ucrux_uct_md>,
    start: *mut c_void,
    len: usize,
    rights: u32,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_region>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let region = given(md, "md")?
                .0
                .register(unsafe { memory(start, len) }?, access(rights)?)?;
            Ok(ucrux_uct_region {
                region,
                borrowed: true,
            })
        })
    })
}

/// The region's first byte, or NULL for no region.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_region_start(region: Option<&ucrux_uct_region>) -> *mut c_void {
    region.map_or(ptr::null_mut(), |region| region.region.as_ptr().cast())
}

/// Copies the key for peers to `buffer`, which has room for `*len` bytes. Sets `*len` to the key's
/// length, also when that is too long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_region_pack_key(
    region: Option<&ucrux_uct_region>,
    buffer: *mut c_void,
    len: Option<&mut usize>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { copy_out(&given(region, "region")?.region.pack_key(), buffer, len) })
}

/// Revokes the key and destroys the region. While an operation uses a registered region, this gives
/// `UCRUX_ERR_BUSY` and the region stays: progress, and call again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_region_destroy(region: *mut ucrux_uct_region) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        crate::arguments::revoke(
            region,
            |ucrux_uct_region { region, borrowed }| match borrowed {
                true => region
                    .revoke()
                    .err()
                    .map(|region| ucrux_uct_region { region, borrowed }),
                false => None,
            },
        )
    })
}

/// Reads a peer's packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_key_unpack(
    md: Option<&ucrux_uct_md>,
    packed: *const c_void,
    len: usize,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_key>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let packed = unsafe { bytes(packed, len) }?;
            Ok(ucrux_uct_key(given(md, "md")?.0.unpack_key(packed)?))
        })
    })
}

/// Destroys the key.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_key_destroy(key: Option<Box<ucrux_uct_key>>) {
    destroy(key);
}
