//! The other process of a comparison, and the notes that pass between the two.

use std::{
    env, io,
    io::{Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Child, Command},
    time::Duration,
};

use ucrux::uct::Context;
use zerocopy::{FromBytes, IntoBytes};

use crate::{Failure, Result};

const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// What the peer can be asked to do. It is told which by the index.
const ROLES: &[Role] = &[
    super::transports::offer_memory,
    super::protocols::keep_sending,
];

type Role = fn(&Context, &Link) -> Result<()>;

pub(super) struct Link(UnixStream);

impl Link {
    pub(super) fn send(&self, note: &[u8]) -> Result<()> {
        let len = u16::try_from(note.len()).expect("notes are short");
        let sent = (&self.0).write_all(&[len.as_bytes(), note].concat());
        sent.map_err(lost)
    }

    pub(super) fn receive(&self) -> Result<Vec<u8>> {
        let mut len = 0_u16;
        (&self.0).read_exact(len.as_mut_bytes()).map_err(lost)?;
        let mut note = vec![0; len.into()];
        (&self.0).read_exact(&mut note).map_err(lost)?;
        Ok(note)
    }

    pub(super) fn send_words(&self, words: &[u64]) -> Result<()> {
        self.send(words.as_bytes())
    }

    pub(super) fn receive_words<const N: usize>(&self) -> Result<[u64; N]> {
        FromBytes::read_from_bytes(&self.receive()?)
            .map_err(|_| lost(io::ErrorKind::InvalidData.into()))
    }
}

fn lost(error: io::Error) -> Failure {
    Failure::os("talk to the other process", error)
}

/// This program again, as `ucrux gpu-peer`. It is killed when dropped, and ends with its link.
pub(super) struct Peer {
    pub(super) link: Link,
    process: Child,
}

impl Peer {
    pub(super) fn start(role: u64) -> Result<Self> {
        let start = || {
            let (near, far) = UnixStream::pair()?;
            near.set_read_timeout(Some(READ_TIMEOUT))?;
            let mut command = Command::new(env::current_exe()?);
            let process = command.arg("gpu-peer").stdin(OwnedFd::from(far)).spawn()?;
            io::Result::Ok(Self {
                link: Link(near),
                process,
            })
        };
        let peer = start().map_err(|error| Failure::os("start the other process", error))?;
        peer.link.send_words(&[role]).map(|()| peer)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Plays the other process, whose standard input is its link.
pub fn serve(context: &Context) -> Result<()> {
    let link = Link(
        io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .map_err(lost)?
            .into(),
    );
    let [role] = link.receive_words()?;
    let role = ROLES.get(role as usize);
    role.ok_or_else(|| Failure::usage("only `ucrux bench` runs this"))?(context, &link)
}
