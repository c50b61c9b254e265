//! What a case runs on.

use std::{env, fmt::Display, rc::Rc};

use ucrux::{
    config::Config,
    uct::{Attributes, Capabilities, Context, ContextBuilder, Md},
};

use crate::{Entity, Pair, run::skip_without_hardware, skip, skip_absent};

/// One transport on one device, with settings that override the environment's.
#[derive(Clone, Debug)]
#[must_use]
pub struct Target {
    pub(crate) transport: String,
    /// `None` stands for whatever real device there is.
    pub(crate) device: Option<String>,
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) builder: fn() -> ContextBuilder,
    pub(crate) paired: bool,
    pub(crate) wrapper: Vec<String>,
    pub(crate) launcher: Vec<String>,
    pub(crate) exceptions: Vec<(&'static str, &'static str)>,
}

impl Target {
    /// `transport` on `device`, which CI must have.
    pub fn new(transport: &str, device: &str) -> Self {
        let device = Some(device.to_owned());
        Self {
            device,
            ..Self::hardware(transport)
        }
    }

    /// `transport` on its first device that is not emulated, and skipped if there is none. The
    /// variable `GTEST_DEVICE` names another device, and makes its absence a failure.
    pub fn hardware(transport: &str) -> Self {
        Self {
            transport: transport.to_owned(),
            device: None,
            settings: Vec::new(),
            builder: ucrux::builder,
            paired: false,
            wrapper: Vec::new(),
            launcher: Vec::new(),
            exceptions: Vec::new(),
        }
    }

    /// The same with one setting changed.
    pub fn with(&self, name: &str, value: impl Display) -> Self {
        let mut target = self.clone();
        target.settings.push((name.to_owned(), value.to_string()));
        target
    }

    /// The same with contexts from `builder`, for a transport that is not built in.
    pub fn built_by(&self, builder: fn() -> ContextBuilder) -> Self {
        let same = self.clone();
        Self { builder, ..same }
    }

    /// The same with endpoints made in pairs, for a transport that connects both ways.
    pub fn paired(&self) -> Self {
        let (paired, same) = (true, self.clone());
        Self { paired, ..same }
    }

    /// The same with each [`Process`](crate::Process) started by `command`, such as
    /// `["unshare", "-Urpif"]`.
    pub fn peers_under(&self, command: &[&str]) -> Self {
        let wrapper = command.iter().map(ToString::to_string).collect();
        let same = self.clone();
        Self { wrapper, ..same }
    }

    /// The same with each case run in a new process that `command` starts, such as one in
    /// namespaces of its own.
    pub fn cases_under(&self, command: &[&str]) -> Self {
        let launcher = command.iter().map(ToString::to_string).collect();
        let same = self.clone();
        Self { launcher, ..same }
    }

    /// The same without one case, such as `"pending::fairness"`, that by design does not hold.
    pub fn except(&self, case: &'static str, reason: &'static str) -> Self {
        let mut target = self.clone();
        target.exceptions.push((case, reason));
        target
    }

    /// The transport's name.
    pub fn transport(&self) -> &str {
        &self.transport
    }

    /// The environment's settings, and then the target's.
    pub fn config(&self) -> Config {
        let mut config = Config::from_env().unwrap();
        for (name, value) in &self.settings {
            config.set(name, value);
        }
        config
    }

    /// A new context.
    pub fn context(&self) -> Context {
        (self.builder)().config(self.config()).build().unwrap()
    }

    /// The device's name. Skips the case if there is no such device.
    pub fn device(&self, context: &Context) -> String {
        if let (None, Ok(named)) = (&self.device, env::var("GTEST_DEVICE")) {
            return named;
        }
        let mut found = context.discover().into_iter();
        let found = found.find(|found| found.transport == self.transport);
        let devices = found.expect("the context has the transport").devices;
        match (&self.device, devices) {
            (Some(name), Ok(devices)) if devices.iter().any(|d| d.name == *name) => name.clone(),
            (Some(name), Ok(_)) => skip_absent(format_args!("there is no device {name}")),
            (Some(_), Err(why)) => skip_absent(why),
            (None, devices) => match devices.into_iter().flatten().find(|d| !d.emulated) {
                Some(device) => device.name,
                None => {
                    skip_without_hardware(format_args!("{} has no real device", self.transport))
                }
            },
        }
    }

    /// A new memory domain of `context`.
    pub fn open_md(&self, context: &Context) -> Md {
        let device = self.device(context);
        context.open_md(&self.transport, &device).unwrap()
    }

    /// What the transport can do.
    pub fn attributes(&self) -> Attributes {
        self.open_md(&self.context()).attributes().clone()
    }

    /// Skips the case unless the transport has all of `capabilities`.
    pub fn require(&self, capabilities: Capabilities) -> &Self {
        require(self.attributes().capabilities, capabilities);
        self
    }

    /// A new entity, which shares nothing with any other.
    pub fn entity(&self) -> Entity {
        let context = self.context();
        self.entity_on(&context, &self.open_md(&context))
    }

    /// A new entity on a memory domain that exists.
    pub fn entity_on(&self, context: &Context, md: &Md) -> Entity {
        Entity::new(md.clone(), context.clone(), self.paired)
    }

    /// An entity that can reach `other`: a new one, or `other` itself on a transport that reaches
    /// nothing else.
    pub fn neighbour(&self, other: &Rc<Entity>) -> Rc<Entity> {
        if other.has(Capabilities::INTER_PROCESS) {
            Rc::new(self.entity())
        } else {
            Rc::clone(other)
        }
    }

    /// A sender and a receiver, connected.
    pub fn pair(&self) -> Pair {
        let sender = Rc::new(self.entity());
        let receiver = self.neighbour(&sender);
        Pair::new(sender, receiver)
    }
}

pub(crate) fn require(present: Capabilities, wanted: Capabilities) {
    if !present.contains(wanted) {
        let missing = (wanted - present).iter_names().map(|(name, _)| name);
        let missing = missing.collect::<Vec<_>>().join(", ");
        skip(format_args!("the transport lacks {missing}"));
    }
}
