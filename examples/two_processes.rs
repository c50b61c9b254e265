//! Two processes exchange active messages through shared memory: `cargo run --example two_processes`.

use std::{
    env,
    error::Error,
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::Command,
    sync::mpsc::{self, Receiver},
};

use ucrux::uct::{self, Address, AmId, Endpoint, Iface, OwnedMessage, Worker};

const TEXT: AmId = AmId::new(0);

fn main() -> Result<(), Box<dyn Error>> {
    if env::var_os("ECHO_CHILD").is_some() {
        return echo(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new(env::current_exe()?)
        .env("ECHO_CHILD", "1")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;

    let peer = Peer::connect(ours)?;
    for word in ["one", "two", "three"] {
        peer.send(word.as_bytes())?;
        let reply = peer.receive()?;
        println!("{word} -> {}", str::from_utf8(&reply)?);
        assert_eq!(*reply, *word.to_uppercase().as_bytes());
    }
    drop(peer);
    assert!(child.wait()?.success());
    Ok(())
}

/// Answers each message in upper case, until the parent closes its end.
fn echo(socket: UnixStream) -> Result<(), Box<dyn Error>> {
    let peer = Peer::connect(socket)?;
    loop {
        match peer.receive() {
            Ok(message) => peer.send(&message.to_ascii_uppercase())?,
            Err(uct::Error::PeerClosed) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

struct Peer {
    endpoint: Endpoint,
    _iface: Iface,
    worker: Worker,
    inbox: Receiver<OwnedMessage>,
}

impl Peer {
    /// Addresses are bytes, and any channel can carry them. Here it is `socket`.
    fn connect(mut socket: UnixStream) -> Result<Self, Box<dyn Error>> {
        let context = ucrux::builder().build()?;
        let worker = Worker::new(&context)?;
        let iface = worker.open_iface(&context.open_md("shm", "memory")?)?;
        let (arrived, inbox) = mpsc::channel();
        iface.set_am_handler(TEXT, move |message| drop(arrived.send(message.keep())));

        socket.write_all(iface.address().as_bytes())?;
        socket.shutdown(Shutdown::Write)?;
        let mut address = Vec::new();
        socket.read_to_end(&mut address)?;
        let endpoint = iface.connect(&Address::from_bytes(&address)?)?;
        Ok(Self {
            endpoint,
            _iface: iface,
            worker,
            inbox,
        })
    }

    fn send(&self, bytes: &[u8]) -> uct::Result<()> {
        loop {
            match self.endpoint.am_bcopy(TEXT, |buffer| buffer.put(bytes)) {
                Err(uct::Error::NoResource) => self.worker.progress(),
                sent => return sent.map(drop),
            };
        }
    }

    /// Sleeps until a message comes, or the peer closes or dies.
    fn receive(&self) -> uct::Result<OwnedMessage> {
        loop {
            self.worker.progress();
            if let Ok(message) = self.inbox.try_recv() {
                return Ok(message);
            }
            self.endpoint.check()?;
            self.worker.wait(None)?;
        }
    }
}
