//! `ucrux check`: tries each transport and device against another process, and says what to fix.

mod control;
mod server;
mod system;
mod trial;

use std::{
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Command,
    time::Duration,
};

use control::{Control, Device};
pub(crate) use server::serve_parent;
use trial::Trial;
use ucrux::{
    config::{AllowList, Config, Value},
    ucp::{self, Error, MemoryType, SetupError},
    uct::{Capabilities, Context},
};
use ucrux_bench::{Failure, Result};
use ucrux_ucs::sys::resolve_host;

use crate::output::{print, print_line};

/// The devices share this time, and each gets at most the second.
const WHOLE_TIME: Duration = Duration::from_secs(40);
const DEVICE_TIME: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A second host, on which `ucrux check --listen` runs. Without it, check this host alone
    #[arg(conflicts_with = "listen")]
    host: Option<String>,
    /// Be the second host for one check, at all addresses or at this one
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Option<String>>,
    /// The second host's TCP port; given 0, it picks a free one
    #[arg(short, long, default_value_t = 13338)]
    port: u16,
}

ucrux::config::settings! {
    /// What `ucrux check` shares with the protocol layer.
    struct Choice in [""] {
        /// The transports to check.
tls: AllowList = "all";
/// The network devices to check.
        net_devices: AllowList = "all";
    }
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let context = crate::context()?;
        match (&self.listen, &self.host) {
            (Some(address), _) => server::serve(&context, &self.accept(address.as_deref())?),
            (None, Some(host)) => check(&context, &self.dial(host)?, true),
            (None, None) => check_alone(&context),
        }
    }

    fn accept(&self, host: Option<&str>) -> Result<Control> {
        let address = match host {
            Some(host) => resolve_host(host, self.port)?,
            None => (Ipv4Addr::UNSPECIFIED, self.port).into(),
        };
        let failed = |error| Failure::os(format_args!("listen at {address}"), error);
        let listener = TcpListener::bind(address).map_err(failed)?;
        print_line(format_args!(
            "Waiting for `ucrux check HOST` on {}",
            listener.local_addr().map_err(failed)?
        ))?;
        Control::new(listener.accept().map_err(failed)?.0)
    }

    fn dial(&self, host: &str) -> Result<Control> {
        let address = resolve_host(host, self.port)?;
        Control::new(
            TcpStream::connect_timeout(&address, DEVICE_TIME).map_err(|error| {
                Failure::new(format_args!(
                    "cannot connect to {address}: {error}; run `ucrux check --listen` there, \
                 and open that port"
                ))
            })?,
        )
    }
}

fn check_alone(context: &Context) -> Result<()> {
    let failed = |error| Failure::os("start the other process", error);
    let (ours, theirs) = UnixStream::pair().map_err(failed)?;
    let control = Control::new(ours)?;
    let mut peer = (Command::new(std::env::current_exe().map_err(failed)?))
        .arg("check-peer")
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .map_err(failed)?;
    let checked = check(context, &control, false);
    let _ = peer.kill().and_then(|()| peer.wait());
    checked
}

fn check(context: &Context, control: &Control, is_remote: bool) -> Result<()> {
    let devices = devices(context, is_remote)?;
    let time = DEVICE_TIME.min(WHOLE_TIME / devices.len() as u32);
    let mut lines = missing_devices(context)?;
    let (mut failures, count) = (lines.len(), lines.len() + devices.len());
    lines.iter().try_for_each(print_line)?;
    for (device, is_emulated) in &devices {
        let label = format!("{device}{}", if *is_emulated { " (emulated)" } else { "" });
        lines.push(match Trial::run(context.config(), device, control, time) {
            Ok(passed) => format!("ok      {label}: {passed}"),
            Err((step, error)) => {
                failures += 1;
                let fix = likely_fix(&device.transport, error.kind());
                format!("FAILED  {label}: {step}: {error}\n        likely fix: {fix}")
            }
        });
        print_line(&lines[lines.len() - 1])?;
    }
    let against = if is_remote {
        "against a second host"
    } else {
        "alone"
    };
    print(format_args!(
        "\nFor a bug report, paste this:\n```\nucrux {}, checked {against}\n{}{}\n```\n",
        env!("CARGO_PKG_VERSION"),
        system::describe(context),
        lines.join("\n")
    ))?;
    match failures {
        0 => Ok(()),
        _ => Err(Failure::new(format_args!(
            "{failures} of {count} checks have failed"
        ))),
    }
}

/// A failure for each name in `NET_DEVICES` that is no device's.
fn missing_devices(context: &Context) -> Result<Vec<String>> {
    let Choice { net_devices, .. } = context.config().read()?;
    let devices: Vec<_> = context
        .discover()
        .into_iter()
        .flat_map(|it| it.devices)
        .flatten()
        .collect();
    let is_missing = |name: &&str| {
        AllowList::parse(name).is_some_and(|name| !devices.iter().any(|it| name.allows(&it.name)))
    };
    let missing = net_devices
        .names()
        .filter(|_| !net_devices.excludes())
        .filter(is_missing);
    let fix =
        "bring it up, load its driver, or correct NET_DEVICES; `ucrux info` lists the devices";
    Ok(missing
        .map(|it| {
            format!(
                "FAILED  {}: no such device is up\n        likely fix: {fix}",
                it.escape_debug()
            )
        })
        .collect())
}

/// Those that `TLS` and `NET_DEVICES` allow and that carry messages to such a peer, each with whether it is emulated.
fn devices(context: &Context, is_remote: bool) -> Result<Vec<(Device, bool)>> {
    let Choice { tls, net_devices } = context.config().read()?;
    let reach = if is_remote {
        Capabilities::INTER_HOST
    } else {
        Capabilities::INTER_PROCESS
    };
    let mut devices = Vec::new();
    for found in context
        .discover()
        .into_iter()
        .filter(|it| tls.allows_any(&[&[it.transport], it.aliases].concat()))
    {
        for it in found.devices.iter().flatten() {
            let is_allowed = match it.emulated {
                true => net_devices.requests(&it.name),
                false => !it.is_network || net_devices.allows(&it.name),
            };
            // One that does not open is checked, to show why.
            let reaches = || {
                (context.open_md(found.transport, &it.name).ok())
                    .is_none_or(|it| it.attributes().capabilities.contains(reach))
            };
            if is_allowed && it.memory_type == MemoryType::Host && reaches() {
                let (transport, name) = (
                    found.transport.into(),
                    it.is_network.then(|| it.name.clone()),
                );
                devices.push((Device { transport, name }, it.emulated));
            }
        }
    }
    match devices.is_empty() {
        true => Err(Failure::new(
            "no device that TLS and NET_DEVICES allow reaches such a peer; `ucrux info` lists them",
        )),
        false => Ok(devices),
    }
}

/// A worker that has only `device`. Its card applies atomics, and its close does not wait for a dead link.
fn open_worker(config: &Config, device: &Device) -> Result<ucp::Worker, SetupError> {
    let mut config = config.clone();
    config
        .set("TLS", &device.transport)
        .set("ATOMIC_MODE", "device");
    config.set("RC_LINGER", "200ms").set("TCP_LINGER", "200ms");
    if let Some(name) = &device.name {
        config.set("NET_DEVICES", name);
    }
    ucp::Worker::new(&ucp::Context::new(
        &ucrux::builder().config(config).build()?,
    )?)
}

fn likely_fix(transport: &str, error: Error) -> &'static str {
    match (error, transport) {
        (Error::LimitReached | Error::OutOfMemory, _) => {
            "raise `ulimit -l` and `ulimit -n` on both sides"
        }
        (Error::VersionMismatch, _) => "run the same release of ucrux on both sides",
        (Error::NoDevice | Error::Unsupported, _) => {
            "see what `ucrux info` says of it on both sides, or leave it out of TLS or NET_DEVICES"
        }
        (Error::Unreachable | Error::TimedOut, "tcp") => {
            "open the firewall for TCP_PORT_RANGE, add a route, or leave the device out of NET_DEVICES"
        }
        (Error::Unreachable | Error::TimedOut, "shm") => {
            "give both processes one user and one network namespace"
        }
        (Error::Unreachable | Error::TimedOut, _) => {
            "see that both ports are active on one fabric, and that IB_GID_INDEX and IB_PKEY suit it"
        }
        _ => {
            "this may be a fault in ucrux; report it, and leave the transport out of TLS meanwhile"
        }
    }
}
