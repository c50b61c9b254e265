//! One side's connection to the other.

use std::{cell::OnceCell, rc::Rc, task::Poll};

use ucrux::uct::{
    Address, Capabilities, Completion, Endpoint, EndpointState, Error, Iface, Md, Worker,
};

use crate::{
    Failure, Result,
    perf::session::{Engine, Role, Session},
};

/// Where callbacks leave the first thing that went wrong.
#[derive(Clone, Default)]
pub(super) struct Alarm(Rc<OnceCell<Failure>>);

impl Alarm {
    pub(super) fn raise(&self, failure: Failure) {
        let _ = self.0.set(failure);
    }

    pub(super) fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

pub(super) struct Link<'a> {
    pub(super) session: &'a Session<'a>,
    pub(super) endpoint: Endpoint,
    /// The far end of a pair of endpoints in loopback.
    _partner: Option<Endpoint>,
    pub(super) iface: Iface,
    worker: Worker,
    /// Counts the operations that are under way.
    pub(super) done: Completion,
    pub(super) alarm: Alarm,
}

impl<'a> Link<'a> {
    /// Both sides open an endpoint, even one that never sends, so that both learn of a death.
    pub(super) fn connect(session: &'a Session<'a>, md: &Md) -> Result<Self> {
        let worker = Worker::new(session.context)?;
        let iface = worker.open_iface(md)?;
        let (alarm, transport) = (Alarm::default(), md.transport());
        let (on_error, on_close) = (alarm.clone(), alarm.clone());
        iface.set_error_handler(move |_, cause| on_error.raise(ended(transport, cause)));
        iface.set_peer_closed_handler(move |_| on_close.raise(ended(transport, Error::PeerClosed)));
        let (endpoint, _partner) = open_endpoint(session, &iface)?;
        Ok(Self {
            session,
            endpoint,
            _partner,
            iface,
            worker,
            done: Completion::new(),
            alarm,
        })
    }

    #[inline(always)]
    pub(super) fn wait(&self, is_done: impl FnMut() -> bool) -> Result<()> {
        self.session.wait(self, is_done)
    }

    /// Waits until every operation has finished.
    pub(super) fn flush(&self) -> Result<()> {
        let mut flushed = Ok(Poll::Pending);
        self.wait(|| {
            flushed = self.iface.flush();
            !matches!(flushed, Ok(Poll::Pending) | Err(Error::NoResource))
        })?;
        match (flushed, self.done.status()) {
            (Err(error), _) | (_, Poll::Ready(Err(error))) => Err(self.explain(error)),
            _ => self.alarm.check(),
        }
    }

    /// The reason for an operation's `error`. If the endpoint has ended, the error handler has
    /// recorded it.
    #[cold]
    pub(super) fn explain(&self, error: Error) -> Failure {
        self.worker.progress();
        let transport = self.iface.md().transport();
        match (self.alarm.check(), self.endpoint.state()) {
            (Err(failure), _) => failure,
            (_, EndpointState::Failed(cause)) => ended(transport, cause),
            _ => Failure::new(format_args!("an operation on {transport} failed: {error}")),
        }
    }
}

impl Engine for Link<'_> {
    #[inline(always)]
    fn progress(&self) -> usize {
        self.worker.progress()
    }

    fn check(&self) -> Result<()> {
        self.alarm.check()
    }

    fn probe(&self) {
        let _ = self.endpoint.check();
    }
}

fn open_endpoint(session: &Session<'_>, iface: &Iface) -> Result<(Endpoint, Option<Endpoint>)> {
    let trade = |ours: &Address| -> Result<Address> {
        Ok(Address::from_bytes(&session.exchange(ours.as_bytes())?)?)
    };
    if (iface.attributes().capabilities).contains(Capabilities::CONNECT_TO_IFACE) {
        return Ok((iface.connect(&trade(iface.address())?)?, None));
    }
    let (endpoint, address) = iface.create_endpoint()?;
    if session.role != Role::Loopback {
        endpoint.connect_to(&trade(&address)?)?;
        return Ok((endpoint, None));
    }
    let (partner, partner_address) = iface.create_endpoint()?;
    endpoint.connect_to(&partner_address)?;
    partner.connect_to(&address)?;
    Ok((endpoint, Some(partner)))
}

fn ended(transport: &str, cause: Error) -> Failure {
    Failure::lost_peer(format_args!("{transport} reports that {cause}"))
}
