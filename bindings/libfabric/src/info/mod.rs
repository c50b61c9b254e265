//! What the provider offers, and how that is fitted to a caller's hints.

mod instances;
mod read;

use std::ffi::c_int;

pub(crate) use instances::Instances;
pub(crate) use read::Info;
use ucrux::ucp::{self, SetupError};

use crate::{
    abi::*,
    c::{Out, Text, allocate},
    device, domain,
    error::{Errno, NO_MATCH, Result, ensure},
    name::Name,
    object::guard,
    provider::{self, NAME},
};

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const MEMORY: u64 = FI_RMA | FI_ATOMIC;
const MESSAGE_ROLES: u64 = FI_SEND | FI_RECV;
const MEMORY_ROLES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_CAPS: u64 = MESSAGES | MEMORY | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
const RX_ONLY_CAPS: u64 = FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE;
const RX_CAPS: u64 = MESSAGES | MEMORY | RX_ONLY_CAPS | FI_REMOTE_READ | FI_REMOTE_WRITE;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// The flags that may be an endpoint's defaults.
pub(crate) const TX_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub(crate) const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// Queues take memory only as they fill, but callers may size tables of their own by this.
pub(crate) const QUEUE_SIZE: usize = 1 << 20;
pub(crate) const IOV_LIMIT: usize = 16;
/// What is advertised unless more is asked for. libfabric's own providers, and so its tests, stop here.
const USUAL_IOV_LIMIT: usize = 4;
const MAX_MESSAGE: usize = isize::MAX as usize;
const MAX_OBJECTS: usize = 1 << 16;
/// 64 fields of one bit: any bit can be matched or ignored.
const ANY_TAG: u64 = 0xaaaa_aaaa_aaaa_aaaa;
/// The flag with which libfabric's utility providers look for one to stack on.
const CORE_PROVIDERS_ONLY: u64 = 1 << 59;

/// What is fixed once a domain is open.
#[derive(Clone, Copy)]
pub(crate) struct DomainTraits {
    threading: u32,
    mr_mode: u32,
    has_hmem: bool,
}

/// Hints, or an info that the caller may have altered.
#[derive(Default)]
pub(crate) struct Request {
    pub(crate) info: fi_info,
    pub(crate) tx: fi_tx_attr,
    pub(crate) rx: fi_rx_attr,
    ep: fi_ep_attr,
    pub(crate) domain: fi_domain_attr,
    fabric: fi_fabric_attr,
    pub(crate) source: Option<Name>,
    destination: Option<Name>,
}

impl Request {
    /// Gives `FI_ENODATA` if `info` asks for more than is offered.
    pub(crate) fn read(info: Option<&Info>) -> Result<Self> {
        let request = info.map(Info::copy).transpose()?.unwrap_or_default();
        if let Some(hint) = request.first_unmet() {
            tracing::info!("the libfabric provider cannot meet the hint {hint}");
            return Err(NO_MATCH);
        }
        Ok(request)
    }

    fn first_unmet(&self) -> Option<&'static str> {
        let (info, tx, rx, ep, domain) = (self.info, self.tx, self.rx, self.ep, self.domain);
        let within = |asked: u64, offered: u64| asked & !offered == 0;
        let ordered_size = ep.max_order_raw_size | ep.max_order_war_size | ep.max_order_waw_size;
        let contexts = ep.tx_ctx_cnt.max(ep.rx_ctx_cnt);
        let shared_contexts = domain.max_ep_stx_ctx | domain.max_ep_srx_ctx;
        let checks = [
            (
                "caps",
                within(info.caps | tx.caps | rx.caps, self.offered()),
            ),
            // Only a descriptor tells device memory from the host's.
            (
                "mr_mode",
                !self.has_hmem() || domain.mr_mode & FI_MR_HMEM != 0,
            ),
            ("domain caps", within(domain.caps, REACH)),
            ("addr_format", info.addr_format == 0),
            ("endpoint type", matches!(ep.kind, 0 | FI_EP_RDM)),
            ("protocol", ep.protocol == 0),
            ("max_msg_size", ep.max_msg_size <= MAX_MESSAGE),
            ("max_order_*_size", ordered_size == 0),
            ("ctx_cnt", contexts <= 1 && shared_contexts == 0),
            (
                "max_ep_*_ctx",
                domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx) <= 1,
            ),
            ("auth_key", ep.auth_key_size | domain.auth_key_size == 0),
            ("tx op_flags", within(tx.op_flags, TX_FLAGS)),
            ("rx op_flags", within(rx.op_flags, RX_FLAGS)),
            (
                "msg_order",
                within(tx.msg_order | rx.msg_order, FI_ORDER_SAS),
            ),
            ("comp_order", tx.comp_order | rx.comp_order == 0),
            ("iov_limit", tx.iov_limit.max(rx.iov_limit) <= IOV_LIMIT),
            ("rma_iov_limit", tx.rma_iov_limit <= 1),
            ("mr_iov_limit", domain.mr_iov_limit <= 1),
            ("cq_data_size", domain.cq_data_size <= size_of::<u64>()),
            ("av_type", domain.av_type <= FI_AV_TABLE),
            ("data_progress", domain.data_progress != FI_PROGRESS_AUTO),
        ];
        checks.iter().find(|(_, met)| !met).map(|&(hint, _)| hint)
    }

    pub(crate) fn has_hmem(&self) -> bool {
        (self.info.caps | self.tx.caps | self.rx.caps) & FI_HMEM != 0
    }

    /// Device memory has no atomics, so a caller gets one or the other.
    fn offered(&self) -> u64 {
        match self.has_hmem() {
            true => CAPS & !FI_ATOMIC | FI_HMEM,
            false => CAPS,
        }
    }

    /// The capabilities asked for, with those that they imply.
    pub(crate) fn caps(&self) -> u64 {
        let caps = self.info.caps | REACH | self.offered() & FI_HMEM;
        if caps & (MESSAGES | MEMORY) == 0 {
            return self.offered();
        }
        with_roles(caps)
    }

    pub(crate) fn domain_traits(&self) -> DomainTraits {
        DomainTraits {
            threading: or(self.domain.threading, FI_THREAD_SAFE),
            mr_mode: self.domain.mr_mode,
            has_hmem: self.has_hmem(),
        }
    }

    /// The traits of the open domain that the hints name, if it can serve them; or of a new one.
    fn offered_traits(&self, api: u32) -> Result<DomainTraits> {
        let mut wanted = self.domain_traits();
        wanted.mr_mode = self.mr_mode(api)?;
        provider::OPEN.find(self.fabric.fabric)?;
        let Some(open) = domain::OPEN.find(self.domain.domain)? else {
            return Ok(wanted);
        };
        let is_safe_enough = open.threading != FI_THREAD_DOMAIN
            || matches!(self.domain.threading, 0 | FI_THREAD_DOMAIN);
        let unbearable = open.mr_mode & !(self.domain.mr_mode | wanted.mr_mode);
        let fits = is_safe_enough && unbearable == 0 && open.has_hmem >= wanted.has_hmem;
        ensure(fits, NO_MATCH).map(|()| open)
    }

    /// Opens the transports that serve this request.
    pub(crate) fn open_context(&self, api: u32) -> Result<ucp::Context> {
        let context = device::open_context(self.has_hmem(), api)?;
        ensure(self.tx.inject_size <= context.max_inject(), NO_MATCH)?;
        Ok(context)
    }

    fn mr_mode(&self, api: u32) -> Result<u32> {
        let needed = if self.has_hmem() { FI_MR_HMEM } else { 0 };
        match self.domain.mr_mode {
            mode @ (FI_MR_BASIC | FI_MR_SCALABLE) => Ok(mode),
            0 if api < version(1, 5) => Ok(FI_MR_SCALABLE),
            _ if api < version(1, 5) => Err(NO_MATCH),
            // Newer callers list what they could live with, which is more than is needed.
            mode if mode & FI_MR_BASIC != 0 => Ok(FI_MR_BASIC | needed),
            _ => Ok(needed),
        }
    }

    /// The info that answers this request, allocated as `fi_freeinfo` expects.
    fn answer(&self, api: u32, inject_size: usize) -> Result<*mut fi_info> {
        let caps = with_roles(self.caps() | self.tx.caps | self.rx.caps);
        let traits = self.offered_traits(api)?;
        let tx = fi_tx_attr {
            caps: caps & (TX_CAPS | FI_HMEM),
            op_flags: self.tx.op_flags,
            msg_order: FI_ORDER_SAS,
            inject_size,
            size: or(self.tx.size, QUEUE_SIZE),
            iov_limit: self.tx.iov_limit.max(USUAL_IOV_LIMIT),
            rma_iov_limit: 1,
            ..Default::default()
        };
        let rx = fi_rx_attr {
            caps: caps & (RX_CAPS | FI_HMEM),
            op_flags: self.rx.op_flags,
            msg_order: FI_ORDER_SAS,
            size: or(self.rx.size, QUEUE_SIZE),
            iov_limit: self.rx.iov_limit.max(USUAL_IOV_LIMIT),
            ..Default::default()
        };
        let ep = fi_ep_attr {
            kind: FI_EP_RDM,
            max_msg_size: MAX_MESSAGE,
            mem_tag_format: or(self.ep.mem_tag_format, ANY_TAG),
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        };
        let domain = fi_domain_attr {
            domain: self.domain.domain,
            name: allocate(NAME.to_bytes()).cast(),
            threading: traits.threading,
            control_progress: or(self.domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: or(self.domain.resource_mgmt, FI_RM_ENABLED),
            av_type: self.domain.av_type,
            mr_mode: traits.mr_mode,
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u64>(),
            cq_cnt: MAX_OBJECTS,
            ep_cnt: MAX_OBJECTS,
            tx_ctx_cnt: MAX_OBJECTS,
            rx_ctx_cnt: MAX_OBJECTS,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            cntr_cnt: MAX_OBJECTS,
            mr_iov_limit: 1,
            caps: REACH,
            mr_cnt: MAX_OBJECTS,
            ..Default::default()
        };
        let fabric = fi_fabric_attr {
            fabric: self.fabric.fabric,
            name: allocate(NAME.to_bytes()).cast(),
            ..Default::default()
        };
        let mut info = fi_info {
            caps,
            tx_attr: allocate(&[tx]),
            rx_attr: allocate(&[rx]),
            ep_attr: allocate(&[ep]),
            domain_attr: allocate(&[domain]),
            fabric_attr: allocate(&[fabric]),
            ..Default::default()
        };
        let source = self.source.as_ref().unwrap_or(&Name::UNBOUND);
        (info.src_addr, info.src_addrlen) = (allocate(&source.to_bytes()), Name::LEN);
        if let Some(name) = &self.destination {
            (info.dest_addr, info.dest_addrlen) = (allocate(&name.to_bytes()), Name::LEN);
        }
        Ok(allocate(&[info]))
    }
}

/// A kind of operation that is asked for without a role has all its roles.
fn with_roles(mut caps: u64) -> u64 {
    for (kinds, roles) in [(MESSAGES, MESSAGE_ROLES), (MEMORY, MEMORY_ROLES)] {
        if caps & kinds != 0 && caps & roles == 0 {
            caps |= roles;
        }
    }
    caps
}

/// `asked`, unless it is unspecified.
pub(crate) fn or<T: Default + PartialEq>(asked: T, default: T) -> T {
    if asked == T::default() {
        default
    } else {
        asked
    }
}

/// The name for a node and a service, either of which may be null.
pub(crate) fn resolve(node: Text, service: Text, flags: u64) -> Option<Name> {
    let host = if flags & FI_SOURCE == 0 {
        "127.0.0.1"
    } else {
        "0.0.0.0"
    };
    let numeric = flags & FI_NUMERICHOST != 0;
    let node = node.get().unwrap_or(host.into());
    Name::resolve(&node, &service.get().unwrap_or("0".into()), numeric)
}

/// A C program has no subscriber of its own, so the `LOG_` settings apply.
fn start_logging() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let config = ucrux::config::Config::from_env().map_err(SetupError::from);
        if let Err(error) = config.and_then(|it| ucrux_ucs::logging::init(&it)) {
            eprintln!("ucrux: {error}");
        }
    });
}

pub(crate) extern "C" fn getinfo(
    api: u32,
    node: Text,
    service: Text,
    flags: u64,
    hints: Option<&Info>,
    out: Out<*mut fi_info>,
) -> c_int {
    guard(|| {
        ensure(flags & CORE_PROVIDERS_ONLY == 0, NO_MATCH)?;
        start_logging();
        let mut request = Request::read(hints)?;
        if node.get().or(service.get()).is_some() {
            let name = Some(resolve(node, service, flags).ok_or(NO_MATCH)?);
            match flags & FI_SOURCE {
                0 => request.destination = name,
                _ => request.source = name,
            }
        }
        let context = request.open_context(api).or(Err(NO_MATCH))?;
        out.write(request.answer(api, context.max_inject())?);
        Ok::<_, Errno>(())
    }) as c_int
}
