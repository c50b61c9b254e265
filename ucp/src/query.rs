//! Asking for what a program needs, and the configurations that provide it.

use ucrux_uct::{self as uct, Capabilities, Error, MemoryType, SetupError};

use crate::{
    Level,
    context::{Resource, open_resources},
    settings::Settings,
};

/// The newest version of this API. Behaviour that a later version adds is kept from callers who
/// ask for an earlier one.
pub const API_VERSION: u32 = 1;

bitflags::bitflags! {
    /// What a configuration can do.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Features: u32 {
        /// Tagged and untagged messages.
        const TAG = 1 << 0;
        /// Active messages.
        const AM = 1 << 1;
        /// Puts and gets.
        const RMA = 1 << 2;
        /// Atomics.
        const ATOMICS = 1 << 3;
        /// Other processes can be reached.
        const INTER_PROCESS = 1 << 8;
        /// Other hosts can be reached.
        const INTER_HOST = 1 << 9;
        /// Other processes can use allocated regions without their owner calling progress.
        const ONE_SIDED = 1 << 10;
    }
}

impl Features {
    /// Every kind of operation. All configurations have them, emulated where need be.
    pub const OPERATIONS: Self = Self::from_bits_retain(0xf);
}

/// How threads may use a context's workers. The context and its regions serve any thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Threading {
    /// Each worker has one thread of the program's, and this layer starts none. So it refuses a
    /// `WorkerHandle` and `Idle::Thread`.
    Single,
    /// Threads may also share a worker, through a `WorkerHandle`.
    #[default]
    Multiple,
}

/// What a program needs. The default asks for every operation on host memory, from any thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hints {
    /// What must work.
    pub features: Features,
    /// The kinds of memory that buffers may be in. No other kind is offered.
    pub memory_types: Vec<MemoryType>,
    /// Whether threads may share a worker. No more is offered than is asked for.
    pub threading: Threading,
    /// The level of operations whose [`Notify`](crate::Notify) names none.
    pub level: Level,
    /// The version of this API that the program was written for.
    pub api_version: u32,
    /// How many peers a worker will have, if known. `NUM_EPS` overrides it.
    pub expected_peers: usize,
}

impl Default for Hints {
    fn default() -> Self {
        Self {
            features: Features::OPERATIONS,
            memory_types: vec![MemoryType::Host],
            threading: Threading::default(),
            level: Level::default(),
            api_version: API_VERSION,
            expected_peers: 0,
        }
    }
}

/// One configuration that meets some hints, for [`Context::open`](crate::Context::open).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// The hints, with the features widened to all that the configuration has.
    pub provides: Hints,
    /// The transports and devices that it uses.
    pub devices: Vec<(String, String)>,
}

/// The configurations that meet `hints`, best first: every allowed transport together, and then
/// each one that reaches other processes by itself.
///
/// # Errors
///
/// Names the hint that nothing met.
pub fn query(transports: &uct::Context, hints: &Hints) -> Result<Vec<Offer>, SetupError> {
    let settings: Settings = transports.config().read()?;
    let resources = open_resources(transports, &settings, hints)?.resources;
    let all: Vec<_> = resources.iter().filter(|it| !it.auxiliary).collect();
    let mut offers = vec![offer(&all, hints)?];
    let is_link = |it: &Resource| it.carries_messages() && it.has(Capabilities::INTER_PROCESS);
    for link in all.iter().filter(|it| is_link(it)) {
        let stays = |it: &&Resource| !is_link(it) || it.md.transport() == link.md.transport();
        let subset: Vec<_> = all.iter().copied().filter(stays).collect();
        offers.extend(offer(&subset, hints).ok().filter(|it| !offers.contains(it)));
    }
    Ok(offers)
}

/// What `resources` offer together, if that meets `hints`.
pub(crate) fn offer(resources: &[&Resource], hints: &Hints) -> Result<Offer, SetupError> {
    let names = |it: &&Resource| (it.md.transport().to_owned(), it.md.device().name.clone());
    let devices: Vec<_> = resources.iter().map(names).collect();
    let unmet = |hint: std::fmt::Arguments<'_>| {
        let names: Vec<_> = resources.iter().map(|it| it.to_string()).collect();
        let message = format!(
            "no configuration meets the hint {hint}; the usable transports are {}; \
             `ucrux info` says why others are missing, and TLS and NET_DEVICES limit them",
            names.join(", ")
        );
        Err(SetupError::new(Error::Unsupported, message))
    };
    if !(1..=API_VERSION).contains(&hints.api_version) {
        let message = format!(
            "no configuration meets the hint api_version = {}; ask for 1 to {API_VERSION}",
            hints.api_version
        );
        return Err(SetupError::new(Error::VersionMismatch, message));
    }
    let features = resources.iter().map(|it| features_of(it)).collect();
    let missing = hints.features.difference(features);
    if !missing.is_empty() {
        return unmet(format_args!("features = {missing:?}"));
    }
    for kind in &hints.memory_types {
        let takes = |it: &&Resource| *kind == MemoryType::Host || it.stages(*kind);
        if !resources.iter().any(takes) {
            let fix = "it needs a driver and a device, and for CUDA, `cuda_copy` in TLS and CUDA_ENABLE=y";
            return unmet(format_args!("memory_types = {kind} ({fix})"));
        }
    }
    let mut provides = hints.clone();
    provides.features = features;
    if !provides.memory_types.contains(&MemoryType::Host) {
        provides.memory_types.insert(0, MemoryType::Host);
    }
    Ok(Offer { provides, devices })
}

fn features_of(resource: &Resource) -> Features {
    if !resource.carries_messages() {
        return Features::empty();
    }
    let mut features = Features::OPERATIONS;
    for (feature, needs) in [
        (Features::INTER_PROCESS, Capabilities::INTER_PROCESS),
        (Features::INTER_HOST, Capabilities::INTER_HOST),
        (
            Features::ONE_SIDED,
            Capabilities::INTER_PROCESS | Capabilities::ONE_SIDED,
        ),
    ] {
        features.set(feature, resource.has(needs));
    }
    features
}
