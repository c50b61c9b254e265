//! What a client asks for.

use std::{fmt, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{MemoryTypes, Test};
use crate::{Failure, Result};

/// One run of one test. The letters are the flags of `ucrux perf`, which also has the defaults.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Params {
    /// `-t`: the name of a test in [`TESTS`](super::TESTS).
    pub test: String,
    /// `-x`: the transport.
    pub transport: Option<String>,
    /// `-d`: the device.
    pub device: Option<String>,
    /// `-s`: the lengths of a message's pieces, with its header.
    pub sizes: Vec<usize>,
    /// `-n`: how many iterations are measured; zero for no end.
    pub iterations: u64,
    /// `-w`: how many iterations come first, unmeasured.
    pub warmup: u64,
    /// `-D`: how the data is handed over.
    pub layout: Layout,
    /// `-W`: how many active messages may be unacknowledged.
    pub window: u32,
    /// `-H`: the length of an active message's header, if not the test's default.
    pub header: Option<usize>,
    /// `-O`: how many operations may be unfinished; zero for the test's default.
    pub outstanding: usize,
    /// `-m`: where the bytes live, if not in the transport's own kind of memory.
    pub memory: Option<MemoryTypes>,
    /// `-C`: whether receives take any tag.
    pub wildcard: bool,
    /// `-E`: whether a test of the protocol layer sleeps when it has to wait.
    pub sleep: bool,
    /// `-U`: whether a receive is posted only once its message has come.
    pub probe: bool,
    /// `-y`: whether a handler copies each active message.
    pub copies_active: bool,
    /// `-z`: whether the local buffers are registered.
    pub registered: bool,
    /// `-i`: the distance between the starts of a message's pieces; zero for no gaps.
    pub stride: usize,
    /// `-b`: whether another test follows on the same server.
    pub has_next: bool,
    /// `--verify`: whether the data is checked.
    pub verify: bool,
    /// `--inject`: whether a test of the protocol layer moves short messages with the calls that
    /// have no completion.
    pub inject: bool,
    /// `--libucp`: the UCX to run an application's test on, instead of ucrux. Each side has its own:
    /// a client must not choose what a server loads.
    #[serde(skip)]
    pub libucp: Option<PathBuf>,
}

impl Params {
    /// The most pieces that a message may have.
    pub const MAX_PIECES: usize = 1024;
    /// The longest message, which bounds what a client can make a server allocate.
    pub const MAX_SIZE: usize = 1 << 31;

    /// The length of a whole message.
    pub fn size(&self) -> usize {
        let sizes = self.sizes.iter().copied();
        sizes.fold(0, usize::saturating_add)
    }

    /// Refuses what could run on no machine, and otherwise gives the test.
    pub fn validate(&self) -> Result<&'static Test> {
        let test = Test::named(&self.test)?;
        if self.sizes.len() > Self::MAX_PIECES || self.size() > Self::MAX_SIZE {
            let (pieces, size) = (Self::MAX_PIECES, Self::MAX_SIZE);
            return Err(Failure::usage(format_args!(
                "-s allows at most {size} bytes in {pieces} pieces"
            )));
        }
        test.validate(self)?;
        Ok(test)
    }
}

/// How an operation takes its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Layout {
    /// From a slice, in the call.
    #[default]
    Short,
    /// Through the transport's buffer.
    Bcopy,
    /// From registered memory, in place.
    Zcopy,
}

impl FromStr for Layout {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "short" | "shortiov" => Ok(Self::Short),
            "bcopy" => Ok(Self::Bcopy),
            "zcopy" => Ok(Self::Zcopy),
            // In the protocol layer's tests, several sizes make a list.
            _ if name.split(',').all(|it| matches!(it, "contig" | "iov")) => Ok(Self::Short),
            _ => Err("choose from: short, bcopy, zcopy, shortiov, contig, iov"),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Short => "short",
            Self::Bcopy => "bcopy",
            Self::Zcopy => "zcopy",
        })
    }
}
