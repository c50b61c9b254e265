//! What all of a worker's connections and protocols share.

use std::{collections::VecDeque, fmt, rc::Weak};

use ucrux_ucs::{logging::Warnings, sys::random_secret};
use ucrux_uct::{self as uct, Error, MemoryType, Result, SetupError};

use super::{deferred::Deferred, spare::Spare, transfers::Callbacks};
use crate::{
    Buffer, Context, Level, Operation, WorkerAddress, WorkerOptions,
    address::{Entry, ID_MASK},
    context::{Resource, ResourceId},
    credit::Budget,
    datatype::Staging,
    dispatch::Core,
    headroom::{self, Headroom},
    quota::GROWTH_PER_OPERATION,
    report,
    request::Requests,
    settings::Settings,
    wire::{Limits, WireId},
};

pub(crate) struct Shared {
    pub(crate) requests: Requests,
    pub(crate) budget: Budget,
    pub(crate) deferred: Deferred,
    pub(crate) transfers: Callbacks,
    pub(crate) spare: Spare,
    pub(crate) staging: Staging,
    pub(crate) counters: Counters,
    pub(crate) context: Context,
    pub(crate) address: WorkerAddress,
    /// One for each of the context's resources on which it opened, until the worker is closed.
    pub(crate) ifaces: Vec<Option<uct::Iface>>,
    /// For the worker's flushes, which take no place in the send queue.
    pub(crate) flush_headroom: Headroom,
    /// The bytes of headers that were copied since memory was last checked for them.
    unchecked_headers: usize,
    pub(crate) peer_count: usize,
    /// The wire ids of the last connections with rails that have ended in good order.
    pub(crate) closed: VecDeque<WireId>,
    pub(crate) default_level: Level,
    pub(crate) max_inject: usize,
    pub(crate) use_device_rdma: bool,
    pub(crate) receives_outlast_close: bool,
    pub(crate) eager_streams: bool,
    pub(crate) guards_memory: bool,
    pub(crate) has_warned_of_unmatched: bool,
    pub(crate) warnings: Warnings,
    /// What the report says of the last connections that have ended.
    pub(crate) ended: VecDeque<report::Peer>,
    pub(crate) is_closed: bool,
}

/// The events that [`counters`](crate::WorkerRef::counters) reports.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) rendezvous: u64,
    pub(crate) single_copies: u64,
    pub(crate) emulated: u64,
    pub(crate) registrations: u64,
    pub(crate) fallbacks: u64,
    pub(crate) throttled: u64,
    pub(crate) dropped: u64,
    pub(crate) failovers: u64,
    pub(crate) recoveries: u64,
}

impl Counters {
    /// Counts an attempt to register a buffer for one transfer, unless a cache has spared it.
    pub(crate) fn count_registration(&mut self, outcome: &Result<uct::Region, SetupError>) {
        self.registrations += u64::from(!outcome.as_ref().is_ok_and(uct::Region::is_reused));
    }
}

impl Shared {
    pub(crate) fn new(
        context: &Context,
        worker: &uct::Worker,
        options: &WorkerOptions,
    ) -> Result<Self, SetupError> {
        let (resources, settings) = (&context.0.resources, &context.0.settings);
        let ifaces = context.open_ifaces(worker)?;
        let entries = ifaces.iter().zip(resources).map(|(iface, resource)| {
            Some(Entry {
                address: iface.as_ref()?.address().clone(),
                device: resource.md.device().name.as_bytes().into(),
                auxiliary: resource.auxiliary,
                is_further: resource.is_further,
            })
        });
        Ok(Self {
            requests: Requests::new(options),
            budget: Budget::new(settings),
            deferred: Deferred::new(worker.rest_handle()),
            transfers: Callbacks::default(),
            spare: Spare::default(),
            staging: Staging::new(context),
            counters: Counters::default(),
            context: context.clone(),
            address: WorkerAddress::full(random_secret()? & ID_MASK, entries.collect()),
            ifaces,
            flush_headroom: Headroom::default(),
            unchecked_headers: 0,
            peer_count: 0,
            closed: VecDeque::new(),
            default_level: context.offer().provides.level,
            max_inject: context.max_inject(),
            use_device_rdma: settings.use_device_rdma,
            receives_outlast_close: options.receives_outlast_close,
            eager_streams: options.eager_streams,
            guards_memory: options.guards_memory,
            has_warned_of_unmatched: false,
            warnings: Warnings::default(),
            ended: VecDeque::new(),
            is_closed: false,
        })
    }

    /// Makes the transports' callbacks lead to `core`, which owns this.
    pub(crate) fn attach(&mut self, core: Weak<Core>) {
        self.transfers = Callbacks::new(core);
    }

    /// Forgets the deferred work, and gives up the interfaces.
    pub(super) fn close(&mut self) -> Vec<uct::Iface> {
        self.deferred = Deferred::default();
        self.ifaces.drain(..).flatten().collect()
    }

    pub(super) fn remember_closed(&mut self, id: WireId) {
        const REMEMBERED: usize = 4096;
        self.closed.push_front(id);
        self.closed.truncate(REMEMBERED);
    }

    pub(super) fn remember_end(&mut self, peer: report::Peer) {
        let most = if self.settings().stat_file.is_empty() {
            16
        } else {
            1 << 16
        };
        if self.ended.len() == most {
            self.ended.pop_front();
        }
        self.ended.push_back(peer);
    }

    /// Logs a warning that each of many peers may cause.
    #[track_caller]
    pub(crate) fn warn(&self, message: fmt::Arguments<'_>) {
        self.warnings.warn(message);
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.context.0.settings
    }

    /// Whether the receives that name a peer fail when it ends with `cause`.
    pub(crate) fn fails_receives(&self, cause: Error) -> bool {
        cause != Error::PeerClosed || !self.receives_outlast_close
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.context.0.strict
    }

    pub(crate) fn resource_ids(&self) -> impl Iterator<Item = ResourceId> {
        ResourceId::present(&self.ifaces).map(|(id, _)| id)
    }

    /// `id` must be one of this worker's.
    pub(crate) fn resource(&self, id: ResourceId) -> &Resource {
        &self.context.0.resources[id.index()]
    }

    /// `id` may come from a peer.
    pub(crate) fn iface(&self, id: ResourceId) -> Result<&uct::Iface> {
        (self.ifaces.get(id.index()).and_then(Option::as_ref)).ok_or(Error::Closed)
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits {
            window: self.budget.window,
            am_max_size: self.settings().am_max_size.0,
            max_unmatched: self.budget.max_unmatched,
        }
    }

    pub(crate) fn expected_peers(&self) -> usize {
        let hinted = self.context.offer().provides.expected_peers;
        (self.settings().stated_peers()).unwrap_or(hinted.max(self.peer_count))
    }

    pub(crate) fn check_memory_type(&self, memory_type: MemoryType) -> Result<()> {
        let offered = &self.context.offer().provides.memory_types;
        (offered.contains(&memory_type).then_some(())).ok_or(Error::Unsupported)
    }

    #[inline(always)]
    pub(crate) fn check_memory(&self, operation: Operation, buffer: &Buffer) -> Result<()> {
        if buffer.is_plain() {
            return Ok(());
        }
        if let Operation::Receive | Operation::Get = operation {
            buffer.check_writable()?;
        }
        self.check_memory_type(buffer.memory_type())
    }

    /// Checks that there is memory to queue a copy of a header, which may be far larger than what a
    /// place in the send queue allows for.
    pub(crate) fn make_room_for_header(&mut self, len: usize) -> Result<()> {
        if self.unchecked_headers + len > headroom::UNCHECKED {
            headroom::ensure(self.requests.sends.used() * GROWTH_PER_OPERATION)?;
            self.unchecked_headers = 0;
        }
        self.unchecked_headers += len;
        Ok(())
    }

    /// Counts something that was dropped, and tells whether to log it. Logging at powers of two
    /// keeps a flood from flooding the log.
    pub(crate) fn count_dropped(&mut self) -> bool {
        self.counters.dropped += 1;
        self.counters.dropped.is_power_of_two()
    }
}
