//! The one error type of the tools.

use std::{fmt, io};

use ucrux::{config::ConfigError, ucp::Rejected, uct::SetupError};

/// The outcome of a step of a tool.
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why a tool stops, in words for its user. It is one pointer, so the loops return it in a register.
#[derive(Clone, Debug)]
pub struct Failure(Box<(Blame, String)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Blame {
    Usage,
    ThisSide,
    LostPeer,
}

impl Failure {
    /// Something went wrong.
    pub fn new(message: impl fmt::Display) -> Self {
        Self::blaming(Blame::ThisSide, message)
    }

    /// The arguments make no sense on any machine.
    pub fn usage(message: impl fmt::Display) -> Self {
        Self::blaming(Blame::Usage, message)
    }

    /// A system call failed. `action` completes "cannot ...".
    pub fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        SetupError::os(action, error).into()
    }

    pub(crate) fn lost_peer(cause: impl fmt::Display) -> Self {
        Self::blaming(Blame::LostPeer, format_args!("lost the peer: {cause}"))
    }

    /// Whether the arguments are at fault.
    pub fn is_usage(&self) -> bool {
        self.0.0 == Blame::Usage
    }

    pub(crate) fn is_lost_peer(&self) -> bool {
        self.0.0 == Blame::LostPeer
    }

    #[cold]
    fn blaming(blame: Blame, message: impl fmt::Display) -> Self {
        Self(Box::new((blame, message.to_string())))
    }
}

/// One line, with control characters escaped: parts of a message come from peers and children.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.1.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}

impl std::error::Error for Failure {}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        Self::new(error)
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::new(error)
    }
}

impl From<ucrux::uct::Error> for Failure {
    fn from(error: ucrux::uct::Error) -> Self {
        Self::new(error)
    }
}

impl From<Rejected> for Failure {
    fn from(rejected: Rejected) -> Self {
        Self::new(rejected)
    }
}
