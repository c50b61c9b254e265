//! `ucrux info`.

use serde_json::{Value, json};
use ucrux::uct::{
    Attributes, Capabilities, Context, Device, Discovery, Limits, Md, SetupError, Worker,
};
use ucrux_bench::Result;

use crate::{
    config::print_settings,
    output::{print_json, print_line, print_table, quantity},
};

const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// List transports and devices, as is done without any flag
    #[arg(short = 'd')]
    devices: bool,
    /// List the settings, as `ucrux config` does; with -d, after the devices
    #[arg(short = 'c', conflicts_with = "json")]
    config: bool,
    /// With -c, add each setting's description, type and default
    #[arg(short = 'f', requires = "config")]
    doc: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let context = crate::context()?;
        if self.devices || !self.config {
            self.print_devices(&context)?;
        }
        match self.config {
            true => print_settings(&context, self.doc),
            false => Ok(()),
        }
    }

    fn print_devices(&self, context: &Context) -> Result<()> {
        let (found, version) = (context.discover(), env!("CARGO_PKG_VERSION"));
        if self.json {
            let transports: Vec<_> = found.iter().map(|t| json_transport(context, t)).collect();
            let document =
                json!({ "format": JSON_VERSION, "version": version, "transports": transports });
            return print_json(&document);
        }
        print_line(format_args!("ucrux {version}"))?;
        found
            .iter()
            .try_for_each(|transport| print_transport(context, transport))
    }
}

/// Some failures and fallbacks show only when an interface opens. One that other hosts could reach
/// is left closed, so that looking exposes nothing.
fn open(context: &Context, transport: &str, device: &Device) -> Result<Md, SetupError> {
    let md = context.open_md(transport, &device.name)?;
    if !md
        .attributes()
        .capabilities
        .contains(Capabilities::INTER_HOST)
    {
        Worker::new(context)?.open_iface(&md)?;
    }
    Ok(md)
}

fn print_transport(context: &Context, found: &Discovery) -> Result<()> {
    let transport = found.transport;
    let devices = match &found.devices {
        Ok(devices) if devices.is_empty() => {
            return print_line(format_args!("\n{transport}: no devices"));
        }
        Ok(devices) => devices,
        Err(reason) => return print_line(format_args!("\n{transport} is missing: {reason}")),
    };
    devices.iter().try_for_each(|device| {
        let note = if device.emulated { " (emulated)" } else { "" };
        print_line(format_args!(
            "\n{transport} on {}{note}",
            device.name.escape_debug()
        ))?;
        let facts = match open(context, transport, device) {
            Ok(md) => facts(&md),
            Err(reason) => vec![("does not open", reason.to_string())],
        };
        let rows = facts
            .into_iter()
            .map(|(label, fact)| vec![String::new(), label.into(), fact]);
        print_table(&rows.collect::<Vec<_>>(), 0..0)
    })
}

fn facts(md: &Md) -> Vec<(&'static str, String)> {
    let attributes = md.attributes();
    let can = attributes.capabilities;
    let list = |names: Vec<String>| {
        if names.is_empty() {
            "none".into()
        } else {
            names.join(", ")
        }
    };
    let mut messages = describe_limits(attributes.am);
    if can.contains(Capabilities::AM_ZCOPY) {
        messages += &format!(
            " with a header of {}",
            describe_size(attributes.max_am_header)
        );
    }
    let on_registered = match attributes.on_registered_memory {
        all if all == can & Capabilities::REMOTE_MEMORY && !all.is_empty() => {
            "all of the above".into()
        }
        some => list(names(some)),
    };
    let estimates = format!(
        "latency {}, overhead {}, bandwidth {}",
        quantity(attributes.latency.as_secs_f64(), "s"),
        quantity(attributes.overhead.as_secs_f64(), "s"),
        quantity(attributes.bandwidth, "B/s"),
    );
    let mut facts = vec![
        (
            "traits",
            list(names(can - Capabilities::AM - Capabilities::REMOTE_MEMORY)),
        ),
        ("messages", messages),
        ("put", describe_limits(attributes.put)),
        ("get", describe_limits(attributes.get)),
        ("atomics", list(names(can & Capabilities::ATOMICS))),
        ("on registered memory", on_registered),
        ("memory types", list(memory_types(attributes))),
        ("estimates", estimates),
    ];
    facts.extend(
        md.fallbacks()
            .into_iter()
            .map(|reason| ("slower path", reason)),
    );
    facts
}

fn describe_limits(limits: Limits) -> String {
    let layouts = [
        ("short", limits.max_short),
        ("bcopy", limits.max_bcopy),
        ("zcopy", limits.max_zcopy),
    ];
    let text = layouts
        .map(|(layout, limit)| format!("{layout} {}", describe_size(limit)))
        .join(", ");
    match limits.max_zcopy {
        0 => text,
        _ => format!("{text} in {} pieces", limits.max_iov),
    }
}

fn describe_size(limit: usize) -> String {
    match limit {
        0 => "none".into(),
        usize::MAX => "unlimited".into(),
        bytes => format!("{bytes} B"),
    }
}

fn names(capabilities: Capabilities) -> Vec<String> {
    capabilities
        .iter_names()
        .map(|(name, _)| name.to_lowercase())
        .collect()
}

fn memory_types(attributes: &Attributes) -> Vec<String> {
    let types = attributes.memory_types.iter();
    types
        .map(|kind| format!("{kind:?}").to_lowercase())
        .collect()
}

fn json_transport(context: &Context, found: &Discovery) -> Value {
    let json_device = |device: &Device| {
        let mut value = match open(context, found.transport, device) {
            Ok(md) => json_attributes(&md),
            Err(reason) => json!({ "error": reason.to_string() }),
        };
        value["name"] = device.name.as_str().into();
        value["emulated"] = device.emulated.into();
        value
    };
    json!({
        "name": found.transport,
        "devices": found.devices.iter().flatten().map(json_device).collect::<Vec<_>>(),
        "missing": found.devices.as_ref().err().map(ToString::to_string),
    })
}

fn json_attributes(md: &Md) -> Value {
    let attributes = md.attributes();
    // Many readers of JSON would round the largest integer, so no limit is null.
    let size = |limit: usize| (limit != usize::MAX).then_some(limit);
    let limits = |limits: Limits| {
        json!({
            "max_short": size(limits.max_short),
            "max_bcopy": size(limits.max_bcopy),
            "max_zcopy": size(limits.max_zcopy),
            "max_iov": size(limits.max_iov),
        })
    };
    json!({
        "capabilities": names(attributes.capabilities),
        "on_registered_memory": names(attributes.on_registered_memory),
        "memory_types": memory_types(attributes),
        "am": limits(attributes.am),
        "max_am_header": size(attributes.max_am_header),
        "put": limits(attributes.put),
        "get": limits(attributes.get),
        "latency_seconds": attributes.latency.as_secs_f64(),
        "overhead_seconds": attributes.overhead.as_secs_f64(),
        "bytes_per_second": attributes.bandwidth,
        "fallbacks": md.fallbacks(),
    })
}
