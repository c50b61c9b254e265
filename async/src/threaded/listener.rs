//! The handle to a listener of a worker that has its own thread.

use std::{collections::VecDeque, net::SocketAddr};

use slab::Slab;
use ucrux_ucp::{Endpoint, ListenerOptions, SetupError};

use super::{EndpointHandle, WorkerHandle};
use crate::{
    backlog::Backlog,
    event::{Event, Trigger},
};

/// Keeps up to 512 clients waiting until they are accepted. Dropping it rejects those, completes
/// unanswered accepts as `Canceled`, and leaves connections open.
#[derive(Debug)]
pub struct ListenerHandle {
    worker: WorkerHandle,
    key: usize,
    address: SocketAddr,
}

/// A listener as the progress thread keeps it.
pub(super) struct Reception {
    clients: Backlog,
    accepts: VecDeque<(WorkerHandle, Trigger<EndpointHandle>)>,
}

impl Reception {
    /// Gives waiting clients to waiting accepts.
    pub(super) fn pair(&mut self, endpoints: &mut Slab<Endpoint>) {
        while !self.accepts.is_empty()
            && let Some(client) = self.clients.pop()
        {
            let (worker, trigger) = self.accepts.pop_front().expect("not empty");
            match client.accept() {
                Ok(endpoint) => {
                    let (peer, key) = (endpoint.peer(), endpoints.insert(endpoint));
                    trigger.complete(Ok(()), EndpointHandle::new(worker, peer, Some(key)));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a client: {error}");
                    trigger.fail(error.kind());
                }
            }
        }
    }
}

impl WorkerHandle {
    /// Listens at `address`, as [`Worker::listen`](ucrux_ucp::Worker::listen) does. It waits for the
    /// progress thread, as [`connect`](Self::connect) does.
    pub fn listen(
        &self,
        address: SocketAddr,
        options: &ListenerOptions,
    ) -> Result<ListenerHandle, SetupError> {
        let options = options.clone();
        let (address, key) = self.ask(move |host| {
            let clients = Backlog::open(&host.worker, address, &options)?;
            let (address, accepts) = (clients.address(), VecDeque::new());
            Ok((
                address,
                host.listeners.insert(Reception { clients, accepts }),
            ))
        })?;
        let worker = self.clone();
        Ok(ListenerHandle {
            worker,
            key,
            address,
        })
    }
}

impl ListenerHandle {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes the next client. The event's value is the connection, which closes if nobody takes it.
    pub fn accept(&self) -> Event<EndpointHandle> {
        let (worker, key) = (self.worker.clone(), self.key);
        self.worker.start(move |host, trigger| {
            host.listeners[key].accepts.push_back((worker, trigger));
        })
    }
}

impl Drop for ListenerHandle {
    fn drop(&mut self) {
        let key = self.key;
        (self.worker).post(move |host| drop(host.listeners.remove(key)));
    }
}
