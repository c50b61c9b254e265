//! The settings and transports of a program.

use std::{fmt, sync::Arc};

use ucrux_config::{Config, Group, Settings};
use ucrux_ucs::logging::{LogSettings, warn_once};

use crate::{
    Device, Error, Md, SetupError,
    transport::{ContextState, Setup, Transport, envelope::Format},
};

ucrux_config::settings! {
    /// Every transport.
    struct CoreSettings in [""] {
        /// Fail instead of taking a slower path.
        strict: bool = "n";
    }
}

/// The settings and the transports. It opens nothing by itself, and clones are cheap.
#[derive(Clone)]
pub struct Context(Arc<Contents>);

struct Contents {
    config: Config,
    transports: Vec<Box<dyn Transport>>,
    groups: Vec<&'static Group>,
    state: ContextState,
}

/// Collects what a [`Context`] is made of.
#[derive(Default)]
#[must_use]
pub struct ContextBuilder {
    config: Option<Config>,
    transports: Vec<Box<dyn Transport>>,
    groups: Vec<&'static Group>,
}

impl ContextBuilder {
    /// Uses `config` instead of reading the environment.
    pub fn config(mut self, config: Config) -> Self {
        self.config = Some(config);
        self
    }

    /// Adds a transport, in place of an earlier one of the same name.
    pub fn transport(mut self, transport: impl Transport) -> Self {
        self.transports.retain(|old| old.name() != transport.name());
        self.transports.push(Box::new(transport));
        self
    }

    /// Makes a higher layer's settings known, so that they are checked and listed with the rest.
    pub fn settings(mut self, group: &'static Group) -> Self {
        self.groups.push(group);
        self
    }

    /// Checks every setting and builds the context. Unknown names, and values that are not used as
    /// written, are logged as warnings.
    ///
    /// # Errors
    ///
    /// `InvalidArgument`, naming the variable, if a value or the configuration file is bad. A bad
    /// value for a transport that has no device here is only a warning.
    pub fn build(self) -> Result<Context, SetupError> {
        let config = self.config.map_or_else(Config::from_env, Ok)?;
        let mut groups = vec![CoreSettings::GROUP, LogSettings::GROUP];
        groups.extend(self.groups);
        let general = groups.clone();
        for transport in &self.transports {
            groups.extend(transport.settings());
        }
        let is_needed = |group: &Group| {
            let is_among = |groups: &[&Group]| groups.iter().any(|it| it.is(group));
            let mut transports = self.transports.iter();
            is_among(&general) || transports.any(|it| is_among(&it.settings()) && has_device(&**it))
        };
        for warning in config.check_where(&groups, is_needed)? {
            warn_once(warning);
        }
        Ok(Context(Arc::new(Contents {
            config,
            transports: self.transports,
            groups,
            state: ContextState::default(),
        })))
    }
}

/// Whether it finds a real device under the default settings, which no bad value can hide.
fn has_device(transport: &dyn Transport) -> bool {
    let devices = transport.devices(&Config::default());
    devices.iter().flatten().any(|device| !device.emulated)
}

/// What one transport finds on this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Discovery {
    /// The transport's name.
    pub transport: &'static str,
    /// Its other names, which it may share with transports of its family.
    pub aliases: &'static [&'static str],
    /// Its devices, best first; or why it has none, and what would fix that.
    pub devices: Result<Vec<Device>, SetupError>,
    #[doc(hidden)]
    pub superseded_by: Option<&'static str>,
}

impl Context {
    /// A builder with no transports. The `ucrux` crate offers one that has them all.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// The settings' values.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The declarations of every setting that this context knows.
    pub fn settings(&self) -> &[&'static Group] {
        &self.0.groups
    }

    /// Whether `STRICT` forbids slower paths.
    pub fn is_strict(&self) -> bool {
        let settings = self.config().read::<CoreSettings>();
        settings.is_ok_and(|settings| settings.strict)
    }

    /// Asks each transport for its devices.
    pub fn discover(&self) -> Vec<Discovery> {
        let discover = |transport: &dyn Transport| Discovery {
            transport: transport.name(),
            aliases: transport.aliases(),
            devices: transport.devices(self.config()),
            superseded_by: transport.superseded_by(),
        };
        self.transports().map(discover).collect()
    }

    /// Opens a transport, by its name or an alias, on one of its devices.
    ///
    /// # Errors
    ///
    /// `NoDevice`, listing what there is, if either name is unknown.
    pub fn open_md(&self, transport: &str, device: &str) -> Result<Md, SetupError> {
        self.open(transport, device, false)
    }

    /// Like [`open_md`](Self::open_md), for a [further device](Setup::is_further_device).
    #[doc(hidden)]
    pub fn open_further_md(&self, transport: &str, device: &str) -> Result<Md, SetupError> {
        self.open(transport, device, true)
    }

    fn open(&self, transport: &str, device: &str, is_further: bool) -> Result<Md, SetupError> {
        let is_wanted =
            |t: &&dyn Transport| t.name() == transport || t.aliases().contains(&transport);
        let Some(transport) = self.transports().find(is_wanted) else {
            let known = self.transports().map(Transport::name);
            return Err(unknown(
                format_args!("there is no transport {transport:?}"),
                known,
            ));
        };
        let format = Format {
            transport: transport.name(),
            version: transport.format_version(),
        };
        let devices = transport.devices(self.config())?;
        let Some(device) = devices.iter().find(|known| known.name == device) else {
            let known = devices.iter().map(|known| known.name.as_str());
            let name = format.transport;
            return Err(unknown(
                format_args!("{name} has no device {device:?}"),
                known,
            ));
        };
        let state = Arc::clone(&self.0.state);
        let setup = Setup::new(self.config().clone(), self.is_strict(), is_further, state);
        let driver = transport.open(device, &setup)?;
        tracing::debug!(transport = format.transport, device = ?device.name, "opened");
        Ok(Md::new(driver, format, device.clone(), setup))
    }

    fn transports(&self) -> impl Iterator<Item = &dyn Transport> {
        self.0.transports.iter().map(Box::as_ref)
    }
}

fn unknown<'a>(problem: fmt::Arguments<'_>, known: impl Iterator<Item = &'a str>) -> SetupError {
    let known = known.collect::<Vec<_>>().join(", ");
    let message = format!("{problem}; choose from: {known}");
    SetupError::new(Error::NoDevice, message)
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.transports().map(Transport::name).collect();
        f.debug_tuple("Context").field(&names).finish()
    }
}

impl fmt::Debug for ContextBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextBuilder").finish_non_exhaustive()
    }
}
