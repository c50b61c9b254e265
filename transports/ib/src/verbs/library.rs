//! Finding devices, in the system's libraries and in the software adapter alike.

use std::{
    ffi::CStr,
    io,
    ptr::NonNull,
    sync::{Arc, atomic::AtomicBool},
};

use ucrux_config::{Config, Ternary};
use ucrux_mlx5_sys::Mlx5dv;
use ucrux_rdma_core_sys::{IBV_PORT_ACTIVE, IBV_TRANSPORT_IB, Verbs, ibv_device};
use ucrux_ucs::{logging::warn_once, sys::lockable_memory};
use ucrux_uct::{Device, Error, SetupError, transport::Setup};

use super::{Context, ForkGuard, ForkSafety, Port, openings::Openings};
use crate::{Emulator, emulator::LockableMemory, mlx5::try_dc, settings::DeviceSettings};

/// What a transport needs of a device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    Verbs,
    Mlx5,
    /// An mlx5 card that can make a DC target.
    Dc,
}

/// The function tables behind a device: all that tells a card from the software adapter.
#[derive(Clone, Copy)]
pub(crate) struct Library {
    pub(crate) verbs: &'static Verbs,
    /// Present if the transport needs it.
    pub(crate) mlx5: Option<&'static Mlx5dv>,
    pub(super) lockable_memory: LockableMemory,
}

impl Library {
    fn system(needs: Needs) -> Result<Self, SetupError> {
        let missing = |reason| SetupError::new(Error::NoDevice, reason);
        let verbs = Verbs::system().map_err(missing)?;
        let mlx5 = (needs != Needs::Verbs).then(Mlx5dv::system);
        let mlx5 = mlx5.transpose().map_err(missing)?;
        Ok(Self {
            verbs,
            mlx5,
            lockable_memory: |_| lockable_memory(),
        })
    }

    fn emulated(needs: Needs, emulator: &Emulator) -> Self {
        Self {
            verbs: emulator.verbs,
            mlx5: (needs != Needs::Verbs).then_some(emulator.mlx5),
            lockable_memory: emulator.lockable_memory,
        }
    }

    /// Opens each suitable device whose name is `wanted`.
    fn open(
        self,
        wanted: impl Fn(&str) -> bool,
    ) -> Vec<(String, Result<Arc<Context>, SetupError>)> {
        let mut count = 0;
        // SAFETY: the list holds `count` live devices until it is freed; names end in NUL.
        unsafe {
            let list = (self.verbs.get_device_list)(&mut count);
            if list.is_null() {
                return Vec::new();
            }
            let opened = (std::slice::from_raw_parts(list, count as usize)
                .iter()
                .copied())
            // Others, such as iWARP, connect only through a connection manager.
            .filter(|&device| (*device).transport_type == IBV_TRANSPORT_IB)
            .filter(|&device| self.mlx5.is_none_or(|mlx5| (mlx5.is_supported)(device)))
            .map(|device| (device, CStr::from_ptr((*device).name.as_ptr())))
            .map(|(device, name)| (device, name.to_string_lossy().into_owned()))
            .filter(|(_, name)| wanted(name))
            .map(|(device, name)| (name, self.open_device(device)))
            .collect();
            (self.verbs.free_device_list)(list);
            opened
        }
    }

    /// # Safety
    ///
    /// `device` is a live device of this library.
    unsafe fn open_device(self, device: *mut ibv_device) -> Result<Arc<Context>, SetupError> {
        // SAFETY: the caller vouches for the device.
        let raw = NonNull::new(unsafe { (self.verbs.open_device)(device) });
        let raw =
            raw.ok_or_else(|| SetupError::os("open the RDMA device", io::Error::last_os_error()))?;
        let (verbs, wedged) = (self.verbs, AtomicBool::new(false));
        // SAFETY: the context is live, and drops the guard before it closes the device.
        let fork_guard = unsafe { ForkGuard::new(raw.as_ref().cmd_fd) };
        Ok(Arc::new(Context {
            verbs,
            raw,
            wedged,
            fork_guard,
        }))
    }
}

/// The active ports of the system's devices, and then the software adapter, which is not opened.
pub(crate) fn discover(
    config: &Config,
    needs: Needs,
    emulator: Option<&Emulator>,
) -> Result<Vec<Device>, SetupError> {
    let settings: DeviceSettings = config.read()?;
    if needs != Needs::Verbs && settings.mlx5_dv == Ternary::No {
        let message = "direct verbs are turned off; unset IB_MLX5_DV";
        return Err(SetupError::new(Error::NoDevice, message));
    }
    let (mut names, mut without_dc) = (Vec::new(), Vec::new());
    match Library::system(needs) {
        Ok(library) => {
            ForkSafety::prepare(library.verbs, settings.fork_init)?;
            let cache = config.read()?;
            for (name, context) in library.open(|_| true) {
                let lacks_dc = |context: &Arc<Context>, port: &str, number| {
                    let port = super::Device::new(Arc::clone(context), &name, &cache)
                        .and_then(|device| Port::open(library, device, (port, number), &settings));
                    let trial = port.and_then(|port| try_dc(&port));
                    trial.is_err_and(|error| error.kind() == Error::Unsupported)
                };
                match context.and_then(|context| Ok((active_ports(&context)?, context))) {
                    Ok((numbers, context)) => {
                        for number in numbers {
                            let port = format!("{name}:{number}");
                            if needs == Needs::Dc && lacks_dc(&context, &port, number) {
                                tracing::debug!("{port} has no DC");
                                without_dc.push(port);
                            } else {
                                names.push(port);
                            }
                        }
                    }
                    Err(error) => warn_once(format_args!("{name:?} is left out: {error}")),
                }
            }
        }
        Err(error) if emulator.is_none() => return Err(error),
        Err(error) if needs != Needs::Verbs && settings.mlx5_dv == Ternary::Yes => {
            return Err(error);
        }
        Err(error) => tracing::debug!("no RDMA cards: {error}"),
    }
    let mut emulated = emulator.map_or(Ok(Vec::new()), |it| (it.ports)(config))?;
    // The system's libraries list them too if they are the emulator's drop-ins.
    emulated.retain(|name| !without_dc.contains(name));
    names.retain(|name| !emulated.contains(name));
    names.extend_from_slice(&emulated);
    if names.is_empty() && !without_dc.is_empty() {
        let message = format!("there is no DC on {}; use rc_mlx5", without_dc.join(", "));
        return Err(SetupError::new(Error::NoDevice, message));
    }
    if names.is_empty() {
        let message = "no suitable RDMA device has an active port; see `ibv_devinfo`";
        return Err(SetupError::new(Error::NoDevice, message));
    }
    let describe = |name: String| {
        let mut device = Device::new(name);
        device.emulated = emulated.contains(&device.name);
        device
    };
    Ok(names.into_iter().map(describe).collect())
}

fn active_ports(context: &Context) -> Result<Vec<u8>, SetupError> {
    let (device, mut active) = (context.query_device()?, Vec::new());
    if device.max_srq == 0 {
        let message = "the device has no shared receive queues; use tcp on it";
        return Err(SetupError::new(Error::Unsupported, message));
    }
    for number in 1..=device.phys_port_cnt {
        if context.query_port(number)?.state == IBV_PORT_ACTIVE {
            active.push(number);
        }
    }
    Ok(active)
}

/// Opens `device:port`. The system's libraries come first, so a preloaded adapter is used like a card.
pub(crate) fn open_port(
    setup: &Setup,
    needs: Needs,
    emulator: Option<&Emulator>,
    name: &str,
) -> Result<Port, SetupError> {
    let config = setup.config();
    let absent = || {
        let message = format!("there is no RDMA port {name:?}; `ucrux info` lists them");
        SetupError::new(Error::NoDevice, message)
    };
    let (device, number) = name.rsplit_once(':').ok_or_else(absent)?;
    let number = number.parse().map_err(|_| absent())?;
    if let Some(emulator) = emulator {
        (emulator.configure)(config)?;
    }
    let libraries = Library::system(needs).into_iter();
    for library in libraries.chain(emulator.map(|it| Library::emulated(needs, it))) {
        if let Some((_, context)) = library.open(|name| name == device).pop() {
            let openings = setup.of_context::<Openings>();
            let device = openings.join(context?, device, (needs, number), &config.read()?)?;
            return Port::open(library, device, (name, number), &config.read()?);
        }
    }
    Err(absent())
}
