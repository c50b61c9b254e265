//! The handle to a listener of a shared worker.

use std::{
    collections::VecDeque,
    fmt,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use slab::Slab;
use ucrux_ucp::{Endpoint, ListenerOptions, SetupError};

use super::{EndpointHandle, WorkerHandle, access::Access};
use crate::{
    backlog::Backlog,
    event::{Abandon, Event, Home, Trigger},
};

/// Keeps clients waiting until they are accepted. Clones are the same listener. Dropping the last turns
/// the waiting clients away, completes unanswered accepts as `Canceled`, and leaves connections open.
#[derive(Clone)]
pub struct ListenerHandle(Arc<Owner>);

struct Owner {
    worker: WorkerHandle,
    key: u64,
    address: SocketAddr,
    accepts: Home<EndpointHandle>,
}

/// A listener as the host keeps it.
pub(super) struct Reception {
    worker: WorkerHandle,
    clients: Backlog,
    /// Clients whose accepts were dropped. They come before the others.
    returned: VecDeque<EndpointHandle>,
    accepts: VecDeque<Trigger<EndpointHandle>>,
}

impl Reception {
    /// Gives waiting clients to waiting accepts.
    pub(super) fn pair(&mut self, endpoints: &mut Slab<Endpoint>) {
        while !self.accepts.is_empty()
            && let Some(client) = self.next_client(endpoints)
        {
            let accept = self.accepts.pop_front().expect("not empty");
            if let Some(unwanted) = accept.offer(Ok(()), client) {
                self.returned.push_front(unwanted);
            }
        }
    }

    /// One client's failure is no reason for a server to stop, so it is only logged.
    fn next_client(&mut self, endpoints: &mut Slab<Endpoint>) -> Option<EndpointHandle> {
        self.returned.pop_front().or_else(|| {
            let endpoint = std::iter::from_fn(|| self.clients.pop()).find_map(|request| {
                let client = request.client();
                let report = |error| tracing::warn!("cannot accept the client {client}: {error}");
                request.accept().map_err(report).ok()
            })?;
            Some(EndpointHandle::owning(
                self.worker.clone(),
                endpoint,
                endpoints,
            ))
        })
    }
}

/// Takes the dropped accepts of the listener with this key.
struct DroppedAccepts(Arc<Access>, u64);

impl Abandon<EndpointHandle> for DroppedAccepts {
    fn abandon(&self, id: u64, client: Option<EndpointHandle>) {
        let key = self.1;
        self.0.post(move |host| {
            if let Some(listener) = host.listeners.get_mut(&key) {
                listener.accepts.retain(|it| it.id() != id);
                client
                    .into_iter()
                    .for_each(|it| listener.returned.push_front(it));
                listener.pair(&mut host.endpoints);
            }
        });
    }
}

impl WorkerHandle {
    /// Listens at `address`, as [`Worker::listen`](ucrux_ucp::Worker::listen) does. It fails also as
    /// [`connect`](Self::connect) does.
    pub fn listen(
        &self,
        address: SocketAddr,
        options: &ListenerOptions,
    ) -> Result<ListenerHandle, SetupError> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        let (key, worker, options) = (
            NEXT_KEY.fetch_add(1, Relaxed),
            self.clone(),
            options.clone(),
        );
        let address = self.ask(move |host| {
            let clients = Backlog::open(&host.worker, address, &options)?;
            let address = clients.address();
            let reception = Reception {
                worker,
                clients,
                returned: VecDeque::new(),
                accepts: VecDeque::new(),
            };
            host.listeners.insert(key, reception);
            Ok::<_, SetupError>(address)
        })??;
        let mut accepts = self.home();
        accepts.on_abandon = Some(Arc::new(DroppedAccepts(Arc::clone(self.access()), key)));
        Ok(ListenerHandle(Arc::new(Owner {
            worker: self.clone(),
            key,
            address,
            accepts,
        })))
    }
}

impl ListenerHandle {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Takes the next client, whose [address](EndpointHandle::remote_address) the endpoint has. Dropping
    /// the event loses no client.
    pub fn accept(&self) -> Event<EndpointHandle> {
        let key = self.0.key;
        self.0
            .worker
            .command(&self.0.accepts, move |host, trigger| {
                if let Some(listener) = host.listeners.get_mut(&key) {
                    listener.accepts.push_back(trigger);
                    listener.pair(&mut host.endpoints);
                }
            })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let key = self.key;
        (self.worker).post(move |host| drop(host.listeners.remove(&key)));
    }
}

impl fmt::Debug for ListenerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ListenerHandle")
            .field(&self.address())
            .finish()
    }
}
