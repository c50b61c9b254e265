//! The transports, as a context sees them.

use std::sync::Arc;

use ucrux_config::{Config, Group, Settings};
use ucrux_ucs::block_pool::BlockPoolSettings;
use ucrux_uct::{
    Device, SetupError,
    transport::{MdDriver, Setup, Transport},
};

use crate::{
    dc::Dc,
    domain::Domain,
    driver::Scheme,
    gpu_direct,
    mlx5::Mlx5,
    path::Path,
    plain::{self, Plain},
    rc::{self, Rc},
    settings::*,
    verbs::{Needs, discover, open_port},
};

/// The transport `dc_mlx5`: any number of endpoints share a few send queues of an mlx5 card.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DcMlx5;

impl DcMlx5 {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for DcMlx5 {
    fn name(&self) -> &'static str {
        "dc_mlx5"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["dc", "dc_x", "ib"]
    }

    fn settings(&self) -> Vec<&'static Group> {
        groups([DcIb::GROUP, DcReliable::GROUP, DcSettings::GROUP])
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        discover(config, Needs::Mlx5)
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let config = setup.config();
        let (DcIb(ib), DcReliable(reliable)) = (config.read()?, config.read()?);
        open::<Dc>(Needs::Mlx5, device, setup, (ib, reliable, config.read()?))
    }
}

/// The transport `rc_mlx5`: each pair of endpoints has a reliable connection of an mlx5 card.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RcMlx5;

impl RcMlx5 {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for RcMlx5 {
    fn name(&self) -> &'static str {
        "rc_mlx5"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["rc", "rc_x", "ib"]
    }

    fn settings(&self) -> Vec<&'static Group> {
        groups([RcMlx5Ib::GROUP, RcMlx5Reliable::GROUP, RcMlx5Rc::GROUP])
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        discover(config, Needs::Mlx5)
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let settings = rc::read_settings::<RcMlx5Ib, RcMlx5Reliable, RcMlx5Rc>(setup.config())?;
        open::<Rc<Mlx5>>(Needs::Mlx5, device, setup, settings)
    }
}

/// The transport `rc_verbs`: each pair of endpoints has a reliable connection, on any vendor's card.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RcVerbs;

impl RcVerbs {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for RcVerbs {
    fn name(&self) -> &'static str {
        "rc_verbs"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["rc", "rc_v", "ib"]
    }

    fn settings(&self) -> Vec<&'static Group> {
        groups([RcVerbsIb::GROUP, RcVerbsReliable::GROUP, RcVerbsRc::GROUP])
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        discover(config, Needs::Verbs)
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let settings = rc::read_settings::<RcVerbsIb, RcVerbsReliable, RcVerbsRc>(setup.config())?;
        open::<Rc<Plain>>(Needs::Verbs, device, setup, settings)
    }
}

/// The groups that all transports here read, and then one's `own`.
fn groups(own: [&'static Group; 3]) -> Vec<&'static Group> {
    let shared = [
        BlockPoolSettings::GROUP,
        DeviceSettings::GROUP,
        IbSettings::GROUP,
        ReliableSettings::GROUP,
        RcSettings::GROUP,
        ucrux_softnic::Settings::GROUP,
    ];
    shared.into_iter().chain(own).collect()
}

fn open<S: Scheme>(
    needs: Needs,
    device: &Device,
    setup: &Setup,
    (ib, reliable, settings): (IbSettings, ReliableSettings, S::Settings),
) -> Result<Box<dyn MdDriver>, SetupError> {
    let port = open_port(setup.config(), needs, &device.name)?;
    let memory_types = gpu_direct::memory_types(device, ib.gpu_direct_rdma);
    let mut path = Path::new(port, ib, reliable, setup)?;
    if needs == Needs::Verbs {
        path.max_inline = plain::find_inline_limit(&path)?;
    }
    Ok(Box::new(Domain::<S> {
        path: Arc::new(path),
        settings,
        memory_types,
    }))
}
