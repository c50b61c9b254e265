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

/// The capability `AM_SHORT` of the transport layer.
pub const UCRUX_CAP_AM_SHORT: u64 = 0x1;
/// The capability `AM_BCOPY` of the transport layer.
pub const UCRUX_CAP_AM_BCOPY: u64 = 0x2;
/// The capability `AM_ZCOPY` of the transport layer.
pub const UCRUX_CAP_AM_ZCOPY: u64 = 0x4;
/// The capability `PUT_SHORT` of the transport layer.
pub const UCRUX_CAP_PUT_SHORT: u64 = 0x8;
/// The capability `PUT_BCOPY` of the transport layer.
pub const UCRUX_CAP_PUT_BCOPY: u64 = 0x10;
/// The capability `PUT_ZCOPY` of the transport layer.
pub const UCRUX_CAP_PUT_ZCOPY: u64 = 0x20;
/// The capability `GET_SHORT` of the transport layer.
pub const UCRUX_CAP_GET_SHORT: u64 = 0x40;
/// The capability `GET_BCOPY` of the transport layer.
pub const UCRUX_CAP_GET_BCOPY: u64 = 0x80;
/// The capability `GET_ZCOPY` of the transport layer.
pub const UCRUX_CAP_GET_ZCOPY: u64 = 0x100;
/// The capability `ADD32` of the transport layer.
pub const UCRUX_CAP_ADD32: u64 = 0x10000;
/// The capability `AND32` of the transport layer.
pub const UCRUX_CAP_AND32: u64 = 0x20000;
/// The capability `OR32` of the transport layer.
pub const UCRUX_CAP_OR32: u64 = 0x40000;
/// The capability `XOR32` of the transport layer.
pub const UCRUX_CAP_XOR32: u64 = 0x80000;
/// The capability `SWAP32` of the transport layer.
pub const UCRUX_CAP_SWAP32: u64 = 0x100000;
/// The capability `CSWAP32` of the transport layer.
pub const UCRUX_CAP_CSWAP32: u64 = 0x200000;
/// The capability `ADD64` of the transport layer.
pub const UCRUX_CAP_ADD64: u64 = 0x1000000;
/// The capability `AND64` of the transport layer.
pub const UCRUX_CAP_AND64: u64 = 0x2000000;
/// The capability `OR64` of the transport layer.
pub const UCRUX_CAP_OR64: u64 = 0x4000000;
/// The capability `XOR64` of the transport layer.
pub const UCRUX_CAP_XOR64: u64 = 0x8000000;
/// The capability `SWAP64` of the transport layer.
pub const UCRUX_CAP_SWAP64: u64 = 0x10000000;
/// The capability `CSWAP64` of the transport layer.
pub const UCRUX_CAP_CSWAP64: u64 = 0x20000000;
/// The capability `CONNECT_TO_IFACE` of the transport layer.
pub const UCRUX_CAP_CONNECT_TO_IFACE: u64 = 0x100000000;
/// The capability `CONNECT_TO_ENDPOINT` of the transport layer.
pub const UCRUX_CAP_CONNECT_TO_ENDPOINT: u64 = 0x200000000;
/// The capability `INTER_PROCESS` of the transport layer.
pub const UCRUX_CAP_INTER_PROCESS: u64 = 0x400000000;
/// The capability `INTER_HOST` of the transport layer.
pub const UCRUX_CAP_INTER_HOST: u64 = 0x800000000;
/// The capability `ONE_SIDED` of the transport layer.
pub const UCRUX_CAP_ONE_SIDED: u64 = 0x1000000000;
/// The capability `CPU_ATOMICS` of the transport layer.
pub const UCRUX_CAP_CPU_ATOMICS: u64 = 0x2000000000;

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
        // SAFETY: the header's contract on pointers.
        let packed = unsafe { bytes(packed, len) }?;
        let md = &given(md, "md")?.0;
        create(out, || Ok(ucrux_uct_key(md.unpack_key(packed)?)))
    })
}

/// Destroys the key.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_key_destroy(key: Option<Box<ucrux_uct_key>>) {
    destroy(key);
}
