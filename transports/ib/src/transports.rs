//! The transports, as a context sees them.

use std::sync::Arc;

use ucrux_config::{Config, Group, Settings, Ternary};
use ucrux_ucs::block_pool::BlockPoolSettings;
use ucrux_uct::{
    Device, SetupError,
    transport::{MdDriver, Setup, Transport},
};

use crate::{
    Emulator,
    cache::{Methods, Windows},
    dc::Dc,
    domain::Domain,
    driver::Scheme,
    gpu_direct::GpuDirect,
    mlx5::{Mlx5, has_dc_odp, try_dc, try_masked_atomics},
    path::Path,
    plain::{self, Plain},
    rc::{self, Rc},
    settings::*,
    verbs::{ForkSafety, Needs, Port, discover, open_port},
    wire,
};

/// The transport `dc_mlx5`: any number of endpoints share a few send queues of an mlx5 card.
#[derive(Clone, Copy, Debug, Default)]
pub struct DcMlx5 {
    emulator: Option<&'static Emulator>,
}

impl DcMlx5 {
    /// The transport on the system's cards, to add to a context.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same, with the ports of `emulator` among its devices.
    pub fn with_emulator(emulator: &'static Emulator) -> Self {
        Self {
            emulator: Some(emulator),
        }
    }
}

impl Transport for DcMlx5 {
    fn name(&self) -> &'static str {
        "dc_mlx5"
    }

    fn format_version(&self) -> u8 {
        wire::VERSION
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["dc", "dc_x", "ib"]
    }

    fn settings(&self) -> Vec<&'static Group> {
        groups(
            self.emulator,
            [DcIb::GROUP, DcReliable::GROUP, DcSettings::GROUP],
        )
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        discover(config, Needs::Dc, self.emulator)
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let config = setup.config();
        let (DcIb(ib), DcReliable(reliable)) = (config.read()?, config.read()?);
        open::<Dc>(
            Needs::Dc,
            self.emulator,
            device,
            setup,
            (ib, reliable, config.read()?),
        )
    }
}

/// The transport `rc_mlx5`: each pair of endpoints has a reliable connection of an mlx5 card.
#[derive(Clone, Copy, Debug, Default)]
pub struct RcMlx5 {
    emulator: Option<&'static Emulator>,
}

impl RcMlx5 {
    /// The transport on the system's cards, to add to a context.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same, with the ports of `emulator` among its devices.
    pub fn with_emulator(emulator: &'static Emulator) -> Self {
        Self {
            emulator: Some(emulator),
        }
    }
}

impl Transport for RcMlx5 {
    fn name(&self) -> &'static str {
        "rc_mlx5"
    }

    fn format_version(&self) -> u8 {
        wire::VERSION
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["rc", "rc_x", "ib"]
    }

    fn settings(&self) -> Vec<&'static Group> {
        groups(
            self.emulator,
            [RcMlx5Ib::GROUP, RcMlx5Reliable::GROUP, RcMlx5Rc::GROUP],
        )
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        discover(config, Needs::Mlx5, self.emulator)
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let settings = rc::read_settings::<RcMlx5Ib, RcMlx5Reliable, RcMlx5Rc>(setup.config())?;
        open::<Rc<Mlx5>>(Needs::Mlx5, self.emulator, device, setup, settings)
    }
}

/// The transport `rc_verbs`: each pair of endpoints has a reliable connection, on any vendor's card.
#[derive(Clone, Copy, Debug, Default)]
pub struct RcVerbs {
    emulator: Option<&'static Emulator>,
}

impl RcVerbs {
    /// The transport on the system's cards, to add to a context.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same, with the ports of `emulator` among its devices.
    pub fn with_emulator(emulator: &'static Emulator) -> Self {
        Self {
            emulator: Some(emulator),
        }
    }
}

impl Transport for RcVerbs {
    fn name(&self) -> &'static str {
        "rc_verbs"
    }

    fn format_version(&self) -> u8 {
        wire::VERSION
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["rc", "rc_v", "ib"]
    }

    fn superseded_by(&self) -> Option<&'static str> {
        Some("rc_mlx5")
    }

    fn settings(&self) -> Vec<&'static Group> {
        groups(
            self.emulator,
            [RcVerbsIb::GROUP, RcVerbsReliable::GROUP, RcVerbsRc::GROUP],
        )
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        discover(config, Needs::Verbs, self.emulator)
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let settings = rc::read_settings::<RcVerbsIb, RcVerbsReliable, RcVerbsRc>(setup.config())?;
        open::<Rc<Plain>>(Needs::Verbs, self.emulator, device, setup, settings)
    }
}

/// The groups that all transports here read, and then one's `own`.
fn groups(emulator: Option<&Emulator>, own: [&'static Group; 3]) -> Vec<&'static Group> {
    let shared = [
        BlockPoolSettings::GROUP,
        DeviceSettings::GROUP,
        CacheSettings::GROUP,
        IbSettings::GROUP,
        ReliableSettings::GROUP,
        RcSettings::GROUP,
    ];
    let emulator = emulator.map(|it| it.settings);
    shared.into_iter().chain(emulator).chain(own).collect()
}

fn open<S: Scheme>(
    needs: Needs,
    emulator: Option<&Emulator>,
    device: &Device,
    setup: &Setup,
    (ib, reliable, settings): (IbSettings, ReliableSettings, S::Settings),
) -> Result<Box<dyn MdDriver>, SetupError> {
    let port = open_port(setup, needs, emulator, &device.name)?;
    if needs == Needs::Dc {
        try_dc(&port)?;
    }
    let gpu_direct = GpuDirect::new(device, &port, ib.gpu_direct_rdma != Ternary::No);
    let cache_methods = cache_methods(&port, needs, setup.config())?;
    let mut path = Path::new(port, ib, reliable, setup)?;
    if needs == Needs::Verbs {
        path.max_inline = plain::find_inline_limit(&path)?;
    }
    let path = Arc::new(path);
    Ok(Box::new(Domain::<S> {
        has_masked_atomics: S::shape(&path).masked_atomics && has_masked_atomics(&path, needs),
        windows: Windows::new(&path),
        path,
        settings,
        gpu_direct,
        cache_methods,
    }))
}

fn has_masked_atomics(path: &Path, needs: Needs) -> bool {
    match path.reliable.masked_atomics {
        Ternary::Try if path.port.has_atomics() => try_masked_atomics(path, needs == Needs::Dc)
            .inspect_err(|why| tracing::debug!("{} has no masked atomics: {why}", path.port.name))
            .is_ok(),
        wish => wish == Ternary::Yes,
    }
}

/// `None` if the cache is turned off.
fn cache_methods(
    port: &Port,
    needs: Needs,
    config: &Config,
) -> Result<Option<Methods>, SetupError> {
    let cache: CacheSettings = config.read()?;
    Ok((cache.rcache_enable != Ternary::No).then(|| {
        let has_odp = port.has_rc_odp() && (needs != Needs::Dc || has_dc_odp(port));
        let fork = ForkSafety::of(port.context.verbs);
        Methods::new(&cache.rcache_invalidation, fork, has_odp)
    }))
}
