//! The server's wait for a client, among whoever else connects.

use std::{
    collections::VecDeque,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};
use ucrux::uct::Context;

use super::{
    Params,
    control::{Channel, Frame},
    session::{Role, Session},
};
use crate::{Failure, Result};

/// How many connections may be silent at once. One more pushes the oldest out.
const MAX_SILENT_CLIENTS: usize = 32;

/// The side that is told which test to run.
#[derive(Debug)]
pub struct Server(TcpListener);

impl Server {
    /// Listens on `port`, or on a free one for zero; at `address`, or at all of this host's.
    pub fn listen(address: Option<SocketAddr>, port: u16) -> Result<Self> {
        let listener = match address {
            Some(address) => bind(address, port),
            None => bind((Ipv6Addr::UNSPECIFIED, 0).into(), port)
                .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into(), port)),
        };
        listener.map(Self).map_err(|error| {
            Failure::new(format_args!(
                "cannot listen on port {port}: {error}; check -p and --listen"
            ))
        })
    }

    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr> {
        let address = self.0.local_addr();
        address.map_err(|error| Failure::os("read the listening address", error))
    }

    /// Waits for a client, has `adapt` fill in this side's own parameters, and runs that test. It goes on
    /// for as long as the client's batch does.
    pub fn serve(
        self,
        context: &Context,
        mut adapt: impl FnMut(&mut Params) -> Result<()>,
    ) -> Result<()> {
        let mut listening = Some(self);
        while let Some(server) = &listening {
            let (channel, mut params) = server.accept()?;
            listening.take_if(|_| !params.has_next);
            adapt(&mut params)?;
            Session::new(context, &params, Role::Server, Some(channel))?.run(&mut |_| Ok(()))?;
        }
        Ok(())
    }

    fn accept(&self) -> Result<(Channel, Params)> {
        let mut clients = VecDeque::<Channel>::new();
        loop {
            let mut watched = vec![PollFd::new(&self.0, PollFlags::IN)];
            watched.extend(clients.iter().map(|c| PollFd::new(c, PollFlags::IN)));
            if let Err(error) = poll(&mut watched, None)
                && error != Errno::INTR
            {
                return Err(Failure::os("wait for a client", error));
            }
            for client in std::mem::take(&mut clients) {
                match request_of(&client) {
                    Ok(Some(params)) => return Ok((client, params)),
                    Ok(None) => clients.push_back(client),
                    Err(reason) => {
                        tracing::info!("turned a connection away: {reason}");
                        let _ = client.send(&Frame::Failed(reason.to_string()));
                    }
                }
            }
            match self.0.accept() {
                Ok((stream, _)) => clients.extend(Channel::new(stream)),
                // Out of descriptors, the listener stays readable: make room, or give up.
                Err(error) if is_exhaustion(&error) && clients.pop_front().is_none() => {
                    return Err(Failure::os("accept a client", error));
                }
                Err(_) => {}
            }
            if clients.len() > MAX_SILENT_CLIENTS {
                clients.pop_front();
            }
        }
    }
}

fn request_of(client: &Channel) -> Result<Option<Params>> {
    match client.try_receive()? {
        Some(Frame::Hello(params)) => params.validate().map(|_| Some(params)),
        Some(_) => Err(Failure::new("the first control message must name a test")),
        None => Ok(None),
    }
}

fn is_exhaustion(error: &io::Error) -> bool {
    let exhausted = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM];
    Errno::from_io_error(error).is_some_and(|errno| exhausted.contains(&errno))
}

/// Unlike the standard library's, an IPv6 listener takes IPv4 too, whatever the system's default.
fn bind(mut address: SocketAddr, port: u16) -> io::Result<TcpListener> {
    address.set_port(port);
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, &address)?;
    net::listen(&socket, 128)?;
    Ok(socket.into())
}
