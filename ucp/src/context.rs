//! The transports that a program's workers use.

use std::{fmt, sync::Arc};

use ucrux_uct::{self as uct, Capabilities, Device, Discovery, Error, Md, MemoryType, SetupError};

use crate::{Hints, Offer, query, region::Targets, settings::Settings, wire};

/// Resources are numbered with a byte on the wire.
pub(crate) const MAX_RESOURCES: usize = 63;

/// The open transports and the registered memory that workers share. Clones are cheap.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Contents>);

pub(crate) struct Contents {
    pub(crate) transports: uct::Context,
    pub(crate) settings: Settings,
    pub(crate) strict: bool,
    pub(crate) offer: Offer,
    pub(crate) resources: Vec<Resource>,
    pub(crate) targets: Targets,
}

/// A resource's place in its context, and so in its workers' addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ResourceId(pub(crate) u8);

impl ResourceId {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    /// Pairs each of `items`, of which there is one for each resource, with its id.
    pub(crate) fn number<T>(items: &[T]) -> impl Iterator<Item = (Self, &T)> {
        (0..=u8::MAX).map(Self).zip(items)
    }
}

/// One transport on one device.
pub(crate) struct Resource {
    pub(crate) md: Md,
    /// Whether it only introduces peers whose transports cannot introduce themselves.
    pub(crate) auxiliary: bool,
}

impl Resource {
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
        let resources = open_resources(transports, &settings, hints)?;
        Self::assemble(transports, settings, resources, hints)
    }

    /// Opens a configuration from [`query`](crate::query).
    ///
    /// # Errors
    ///
    /// If the offer was changed to name a device that is not allowed, or to promise more than its
    /// devices provide.
    pub fn open(transports: &uct::Context, offer: &Offer) -> Result<Self, SetupError> {
        let settings = transports.config().read()?;
        let mut resources = open_resources(transports, &settings, &offer.provides)?;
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
        Self::assemble(transports, settings, resources, &offer.provides)
    }

    fn assemble(
        transports: &uct::Context,
        settings: Settings,
        mut resources: Vec<Resource>,
        hints: &Hints,
    ) -> Result<Self, SetupError> {
        let offer = query::offer(&resources.iter().collect::<Vec<_>>(), hints)?;
        let introduces = |it: &Resource| it.introduces() && reaches_far(it);
        let needs_help = |it: &Resource| it.carries_messages() && !it.introduces();
        if resources.iter().any(needs_help) && !resources.iter().any(introduces) {
            resources.extend(open_auxiliary(transports, &settings));
        }
        Ok(Self(Arc::new(Contents {
            transports: transports.clone(),
            strict: transports.is_strict(),
            settings,
            offer,
            resources,
            targets: Targets::default(),
        })))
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

fn is_listed(settings: &Settings, found: &Discovery) -> bool {
    (settings.tls).allows_any(&[&[found.transport], found.aliases].concat())
}

fn is_allowed(settings: &Settings, device: &Device) -> bool {
    match device.emulated {
        true => settings.net_devices.requests(&device.name),
        false if !device.is_network || device.memory_type != MemoryType::Host => true,
        false => settings.net_devices.allows(&device.name),
    }
}

/// Opens what `TLS`, `NET_DEVICES` and the hinted memory types allow.
pub(crate) fn open_resources(
    transports: &uct::Context,
    settings: &Settings,
    hints: &Hints,
) -> Result<Vec<Resource>, SetupError> {
    let discovered = transports.discover();
    warn_of_unknown_names(settings, &discovered);
    let (mut resources, mut problems) = (Vec::new(), Vec::new());
    for found in discovered.iter().filter(|found| is_listed(settings, found)) {
        let devices = found.devices.as_ref().map_or(&[][..], Vec::as_slice);
        let name = found.transport;
        problems.extend(found.devices.iter().all(Vec::is_empty).then(|| {
            let why = found.devices.as_ref().err().map(ToString::to_string);
            format!("{name}: {}", why.unwrap_or_default())
        }));
        let is_wanted = |device: &&Device| {
            let kind = device.memory_type;
            is_allowed(settings, device)
                && (kind == MemoryType::Host || hints.memory_types.contains(&kind))
        };
        for device in devices.iter().filter(is_wanted) {
            let md = match transports.open_md(name, &device.name) {
                Ok(md) => md,
                Err(error) if transports.is_strict() => return Err(error),
                Err(error) => {
                    tracing::warn!("cannot use {name} on {:?}: {error}", device.name);
                    problems.push(format!("{name}: {error}"));
                    continue;
                }
            };
            let auxiliary = false;
            let resource = Resource { md, auxiliary };
            // The kernel routes such a transport, so its best device reaches what the others do.
            let is_routed = !resource.has(Capabilities::ONE_SIDED);
            resources.push(resource);
            if is_routed && settings.net_devices.excludes() {
                break;
            }
        }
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
    Ok(resources)
}

/// Warns of names that select nothing. They are no error, since a cluster's environment may list
/// transports and devices that only some hosts, or only UCX, have.
fn warn_of_unknown_names(settings: &Settings, discovered: &[Discovery]) {
    for name in settings.tls.names().filter(|_| !settings.tls.excludes()) {
        let goes_by = |found: &Discovery| {
            let mut names = found.aliases.iter().chain([&found.transport]);
            names.any(|known| known.eq_ignore_ascii_case(name))
        };
        if !discovered.iter().any(goes_by) {
            tracing::warn!("TLS names {name:?}, which is no transport; `ucrux info` lists them");
        }
    }
    let list = &settings.net_devices;
    for name in list.names().filter(|_| !list.excludes()) {
        let mut devices = discovered.iter().flat_map(|it| it.devices.iter().flatten());
        if !devices.any(|device| device.name.eq_ignore_ascii_case(name)) {
            tracing::warn!("NET_DEVICES names {name:?}, which is no device here");
        }
    }
}

/// A transport that `TLS` neither lists nor excludes, preferably on an allowed device.
fn open_auxiliary(transports: &uct::Context, settings: &Settings) -> Option<Resource> {
    let discovered = transports.discover();
    let spare =
        (discovered.iter()).filter(|it| !settings.tls.excludes() && !is_listed(settings, it));
    let mut candidates: Vec<_> = spare
        .flat_map(|it| (it.devices.iter().flatten()).map(|device| (it.transport, device)))
        .filter(|(_, device)| device.memory_type == MemoryType::Host)
        .filter(|(_, device)| !device.emulated || is_allowed(settings, device))
        .collect();
    candidates.sort_by_key(|(_, device)| !is_allowed(settings, device));
    candidates.into_iter().find_map(|(transport, device)| {
        let md = transports.open_md(transport, &device.name).ok()?;
        let auxiliary = true;
        Some(Resource { md, auxiliary }).filter(|it| it.introduces() && reaches_far(it))
    })
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(self.offer()).finish()
    }
}
