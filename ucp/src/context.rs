//! The transports that a program's workers use.

use std::{fmt, sync::Arc, time::Duration};

use ucrux_ucs::{
    logging::warn_once,
    sys::{distance_to_device, interfaces_of_port},
};
use ucrux_uct::{self as uct, Capabilities, Device, Error, Md, MemoryType, SetupError};

use crate::{Hints, Offer, query, region::Targets, selection::Selection, settings::Settings, wire};

/// Resources are numbered with a byte on the wire.
pub(crate) const MAX_RESOURCES: usize = 63;
/// A host may have hundreds of virtual interfaces, and each that is open costs a worker two descriptors.
const MAX_FURTHER_DEVICES: usize = 7;

/// The open transports and the registered memory that workers share. Clones are cheap.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Contents>);

pub(crate) struct Contents {
    pub(crate) transports: uct::Context,
    pub(crate) settings: Settings,
    pub(crate) strict: bool,
    pub(crate) offer: Offer,
    pub(crate) resources: Vec<Resource>,
    /// The transports that have no resource, and why.
    pub(crate) left_out: Vec<String>,
    pub(crate) targets: Targets,
}

/// A resource's place in its context, and so in its workers' addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ResourceId(pub(crate) u8);

impl ResourceId {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    /// Pairs each of `items`, which has a place for each resource, with its id.
    pub(crate) fn present<T>(items: &[Option<T>]) -> impl Iterator<Item = (Self, &T)> {
        let numbered = (0..=u8::MAX).map(Self).zip(items);
        numbered.filter_map(|(id, item)| Some((id, item.as_ref()?)))
    }
}

/// One transport on one device.
pub(crate) struct Resource {
    pub(crate) md: Md,
    /// Whether it only introduces peers whose transports cannot introduce themselves.
    pub(crate) auxiliary: bool,
    /// Whether it is a further device of a transport that the kernel routes. Connections are made on the best
    /// device, and this is only a rail for them.
    pub(crate) is_further: bool,
    /// For a network device, how far it is from the thread that opened it.
    pub(crate) distance: (bool, usize),
}

impl Resource {
    fn new(md: Md) -> Self {
        let mut resource = Self {
            md,
            auxiliary: false,
            is_further: false,
            distance: (false, 0),
        };
        if resource.md.device().is_network {
            resource.distance =
                distance_to_device(&resource.md.device().name, resource.is_rdma_device());
        }
        resource
    }

    pub(crate) fn has(&self, capabilities: Capabilities) -> bool {
        self.md.attributes().capabilities.contains(capabilities)
    }

    pub(crate) fn carries_messages(&self) -> bool {
        self.md.attributes().am.max_bcopy >= wire::MIN_PACKET
    }

    /// Whether an interface's address is enough to send it a first message.
    pub(crate) fn introduces(&self) -> bool {
        self.carries_messages() && self.has(Capabilities::CONNECT_TO_IFACE)
    }

    /// Whether it is a network device that moves memory by itself, and so pins what it registers.
    pub(crate) fn is_rdma_device(&self) -> bool {
        self.has(Capabilities::ONE_SIDED) && self.md.device().is_network && !self.is_for_device()
    }

    /// How long a short message takes, by the transport's own figures.
    pub(crate) fn cost(&self) -> Duration {
        self.md.attributes().latency + self.md.attributes().overhead
    }

    /// In bytes per second.
    pub(crate) fn bandwidth(&self) -> u64 {
        self.md.attributes().bandwidth as u64
    }

    /// Whether it exists for a device's memory, and is never a path to a peer's host memory.
    pub(crate) fn is_for_device(&self) -> bool {
        self.md.device().memory_type != MemoryType::Host
    }

    /// Whether it copies between this process's host memory and such memory.
    pub(crate) fn stages(&self, memory_type: MemoryType) -> bool {
        self.md.device().memory_type == memory_type
            && self.has(Capabilities::LISTS)
            && !self.has(Capabilities::INTER_PROCESS)
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.md.transport(), self.md.device().name)
    }
}

impl Context {
    /// Opens every transport that the settings allow, for host memory.
    pub fn new(transports: &uct::Context) -> Result<Self, SetupError> {
        Self::with_hints(transports, &Hints::default())
    }

    /// Opens the best configuration that meets `hints`.
    pub fn with_hints(transports: &uct::Context, hints: &Hints) -> Result<Self, SetupError> {
        let settings = transports.config().read()?;
        let opened = open_resources(transports, &settings, hints)?;
        Self::assemble(transports, settings, opened, hints)
    }

    /// Opens a configuration from [`query`](crate::query).
    ///
    /// # Errors
    ///
    /// If the offer was changed to name a device that is not allowed, or to promise more than its
    /// devices provide.
    pub fn open(transports: &uct::Context, offer: &Offer) -> Result<Self, SetupError> {
        let settings = transports.config().read()?;
        let mut opened = open_resources(transports, &settings, &offer.provides)?;
        let resources = &mut opened.resources;
        let is = |it: &Resource, (transport, device): &(String, String)| {
            !it.auxiliary && it.md.transport() == transport && it.md.device().name == *device
        };
        let is_missing = |wanted: &&(String, String)| !resources.iter().any(|it| is(it, wanted));
        if let Some((transport, device)) = offer.devices.iter().find(is_missing) {
            let message = format!(
                "the offer names {transport:?} on {device:?}, which is not available; query again"
            );
            return Err(SetupError::new(Error::NoDevice, message));
        }
        resources.retain(|it| offer.devices.iter().any(|wanted| is(it, wanted)));
        Self::assemble(transports, settings, opened, &offer.provides)
    }

    fn assemble(
        transports: &uct::Context,
        settings: Settings,
        Opened {
            mut resources,
            left_out,
        }: Opened,
        hints: &Hints,
    ) -> Result<Self, SetupError> {
        let offer = query::offer(&resources.iter().collect::<Vec<_>>(), hints)?;
        let introduces = |it: &Resource| it.introduces() && reaches_far(it);
        let needs_help = |it: &Resource| it.carries_messages() && !it.introduces();
        if resources.iter().any(needs_help) && !resources.iter().any(introduces) {
            resources.extend(open_auxiliary(transports, &settings, &resources));
        }
        Ok(Self(Arc::new(Contents {
            transports: transports.clone(),
            strict: transports.is_strict(),
            settings,
            offer,
            resources,
            left_out,
            targets: Targets::default(),
        })))
    }

    /// Opens a worker's interface on each resource. Unless `STRICT` is set, one that fails is left
    /// out, as long as another carries messages.
    pub(crate) fn open_ifaces(
        &self,
        worker: &uct::Worker,
    ) -> Result<Vec<Option<uct::Iface>>, SetupError> {
        let resources = &self.0.resources;
        let opened = resources.iter().map(|it| worker.open_iface(&it.md));
        let opened: Vec<_> = opened.collect();
        let can_do_without = (resources.iter().zip(&opened)).any(|(it, iface)| {
            iface.is_ok() && !(it.auxiliary || it.is_further) && it.carries_messages()
        });
        let judge = |(resource, iface): (&Resource, _)| match iface {
            Ok(iface) => Ok(Some(iface)),
            Err(error) if self.0.strict || !can_do_without => Err(error),
            Err(error) => {
                warn_of_skip(resource, &error);
                Ok(None)
            }
        };
        resources.iter().zip(opened).map(judge).collect()
    }

    /// The configuration that is open.
    pub fn offer(&self) -> &Offer {
        &self.0.offer
    }

    /// The transport layer's context that this one was opened on.
    pub fn transports(&self) -> &uct::Context {
        &self.0.transports
    }

    /// The most bytes that an `inject` call takes, on any path.
    pub fn max_inject(&self) -> usize {
        let carriers = self.0.resources.iter().filter(|it| it.carries_messages());
        let room = carriers.map(|it| it.md.attributes().am.max_bcopy - wire::MAX_HEAD);
        room.fold(wire::MAX_INJECT, usize::min)
    }
}

fn reaches_far(resource: &Resource) -> bool {
    resource.has(Capabilities::INTER_PROCESS) && resource.md.device().is_network
}

/// Says that a device is left out. `error` names the cause and its fix.
fn warn_of_skip(resource: &dyn fmt::Display, error: &SetupError) {
    warn_once(format_args!(
        "{resource} is left out: {error}. To do without it quietly, exclude it in TLS or NET_DEVICES"
    ));
}

pub(crate) struct Opened {
    pub(crate) resources: Vec<Resource>,
    /// The transports that have none, and why.
    left_out: Vec<String>,
}

/// Opens what `TLS`, `NET_DEVICES` and the hinted memory types allow.
pub(crate) fn open_resources(
    transports: &uct::Context,
    settings: &Settings,
    hints: &Hints,
) -> Result<Opened, SetupError> {
    let discovered = transports.discover();
    let selection = Selection::new(settings, &discovered);
    selection.warn_of_unknown_names();
    let (mut resources, mut problems) = (Vec::new(), Vec::new());
    for found in discovered.iter().filter(|found| selection.lists(found)) {
        let devices = found.devices.as_ref().map_or(&[][..], Vec::as_slice);
        let name = found.transport;
        problems.extend(found.devices.iter().all(Vec::is_empty).then(|| {
            let why = found.devices.as_ref().err().map(ToString::to_string);
            format!("{name}: {}", why.unwrap_or_default())
        }));
        let is_wanted = |device: &&Device| {
            let kind = device.memory_type;
            selection.allows(device)
                && (kind == MemoryType::Host || hints.memory_types.contains(&kind))
        };
        if !devices.is_empty() && !devices.iter().any(|it| selection.allows(it) || it.emulated) {
            problems.push(format!("{name}: NET_DEVICES allows none of its devices"));
        }
        let mut devices = devices.iter().filter(is_wanted);
        for device in &mut devices {
            let supersedes = |it: &Resource| {
                Some(it.md.transport()) == found.superseded_by && it.md.device() == device
            };
            if resources.iter().any(supersedes) && !selection.singles_out(found) {
                continue;
            }
            let md = match transports.open_md(name, &device.name) {
                Ok(md) => md,
                Err(error) if transports.is_strict() => return Err(error),
                Err(error) => {
                    warn_of_skip(&format!("{name}/{}", device.name), &error);
                    problems.push(format!("{name}: {error}"));
                    continue;
                }
            };
            let resource = Resource::new(md);
            // The kernel routes such a transport, so its best device reaches what the others do.
            let is_routed = !resource.has(Capabilities::ONE_SIDED);
            resources.push(resource);
            if is_routed && settings.net_devices.excludes() {
                break;
            }
        }
        let further = devices.filter_map(|it| transports.open_further_md(name, &it.name).ok());
        resources.extend(further.take(MAX_FURTHER_DEVICES).map(|md| Resource {
            is_further: true,
            ..Resource::new(md)
        }));
    }
    resources.truncate(MAX_RESOURCES);
    if !resources.iter().any(Resource::carries_messages) {
        problems.push("`ucrux info` lists the transports and their devices".into());
        let message = format!(
            "TLS and NET_DEVICES leave no transport that carries messages; {}",
            problems.join("; ")
        );
        return Err(SetupError::new(Error::NoDevice, message));
    }
    let unlisted = discovered
        .iter()
        .filter(|it| !selection.lists(it))
        .map(|it| it.transport);
    let unlisted = unlisted.collect::<Vec<_>>().join(", ");
    problems.extend((!unlisted.is_empty()).then(|| format!("{unlisted}: not in TLS")));
    Ok(Opened {
        resources,
        left_out: problems,
    })
}

/// A transport that `TLS` does not exclude, on a device that `NET_DEVICES` allows, or else on the
/// network interface of a port that it names.
fn open_auxiliary(
    transports: &uct::Context,
    settings: &Settings,
    resources: &[Resource],
) -> Vec<Resource> {
    let discovered = transports.discover();
    let selection = Selection::new(settings, &discovered);
    let named = resources
        .iter()
        .filter(|_| !settings.net_devices.excludes());
    let on_named: Vec<_> =
        (named.flat_map(|it| interfaces_of_port(&it.md.device().name))).collect();
    let spare = (discovered.iter()).filter(|it| !settings.tls.excludes() || selection.lists(it));
    let mut candidates: Vec<_> = spare
        .flat_map(|it| (it.devices.iter().flatten()).map(move |device| (it, device)))
        .filter(|(_, device)| device.memory_type == MemoryType::Host)
        .filter(|(it, device)| match selection.allows(device) {
            true => !selection.lists(it),
            false => on_named.contains(&device.name),
        })
        .collect();
    candidates.sort_by_key(|(_, device)| !selection.allows(device));
    let mut usable = candidates.into_iter().filter_map(|(found, device)| {
        let md = transports.open_md(found.transport, &device.name).ok()?;
        Some(Resource {
            auxiliary: true,
            ..Resource::new(md)
        })
        .filter(|it| it.introduces() && reaches_far(it))
    });
    let mut opened = Vec::from_iter(usable.next());
    // A port is of no help once it is down, so each has its own.
    if let Some(first) = opened.first().filter(|it| it.is_rdma_device()) {
        let transport = first.md.transport();
        opened.extend(usable.take_while(|it| it.md.transport() == transport));
    }
    if opened.is_empty() {
        warn_once(
            "TLS and NET_DEVICES leave nothing that can introduce workers on different hosts; \
             allow tcp, and one of its devices",
        );
    }
    opened
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(self.offer()).finish()
    }
}
