//! `ucp_context_h`, and what the library says of itself.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_uint},
    sync::Once,
};

use ucrux::ucp::{self, Hints, MemoryType};

use crate::{
    abi::*,
    c::{self, Closing, File, Out},
    config::Config,
    gpu::Gpu,
    request::{self, PrivateArea},
    status::{OK, Status, status_of},
};

/// The release of UCX that it answers to.
const VERSION: ([c_uint; 3], &CStr) = ([1, 22, 0], c"1.22.0");

pub(crate) struct Context {
    pub(crate) ucp: ucp::Context,
    pub(crate) private_area: PrivateArea,
    /// `None` on a host without CUDA.
    pub(crate) gpu: Option<Gpu>,
    name: Name,
}

impl Context {
    /// Open MPI and ucxx read these lines.
    pub(crate) fn print_resources(&self, to: &File) {
        for (index, (transport, device)) in self.ucp.offer().devices.iter().enumerate() {
            to.print_line(format_args!(
                "#      resource {index:<2} :  md {index:<2} dev {index:<2} flags -- \
                 {transport}/{device}"
            ));
        }
        to.print_line("#");
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    _major: c_uint,
    _minor: c_uint,
    params: Masked<ucp_params_t>,
    config: Option<&Config>,
    out: Out<&Context>,
) -> Status {
    static ANNOUNCE: Once = Once::new();
    status_of(|| {
        let config = config.map_or_else(|| Config::read(None, None), |it| Ok(it.clone()))?;
        ANNOUNCE.call_once(|| {
            tracing::info!(
                "ucrux {} is in use in place of UCX",
                env!("CARGO_PKG_VERSION")
            );
        });
        let (transports, mut hints) = (config.transports()?, Hints::default());
        hints.expected_peers = params.estimated_num_eps().get().unwrap_or(0);
        let (ucp, gpu) = Gpu::open_context(&transports, hints)?;
        out.write(c::give(Context {
            ucp,
            private_area: PrivateArea::new(params)?,
            gpu,
            name: c::name(params.name().get(), "context"),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Closing<Context>) {
    context.take();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, attr: Masked<ucp_context_attr_t>) -> Status {
    let memory_types = &context.ucp.offer().provides.memory_types;
    let has_cuda = u64::from(memory_types.contains(&MemoryType::Cuda));
    (attr.memory_types()).set(
        1 << UCS_MEMORY_TYPE_HOST
            | has_cuda << UCS_MEMORY_TYPE_CUDA
            | has_cuda << UCS_MEMORY_TYPE_CUDA_MANAGED,
    );
    attr.request_size().set(request::HEADER_LEN);
    attr.thread_mode().set(UCS_THREAD_MODE_MULTI);
    attr.name().set(context.name);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: &Context, to: File) {
    to.print_line(concat!(
        "#\n# UCP context, by ucrux ",
        env!("CARGO_PKG_VERSION"),
        "\n#"
    ));
    context.print_resources(&to);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: Masked<ucp_lib_attr_t>) -> Status {
    attr.max_thread_level().set(UCS_THREAD_MODE_MULTI);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    for (out, number) in [major, minor, release].into_iter().zip(VERSION.0) {
        out.write(number);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    VERSION.1.as_ptr()
}
