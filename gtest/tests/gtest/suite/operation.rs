//! Every operation on remote memory behind one call, so that a case can try them all.

use std::task::Poll;

use ucrux::uct::{
    Access, AtomicOp, Attributes, Capabilities, Completion, EndpointRef, Md, Memory, Region,
    Remote, Result,
};
use ucrux_gtest::{Pair, Progress, contents, skip};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    PutShort,
    PutBcopy,
    PutZcopy,
    GetShort,
    GetBcopy,
    GetZcopy,
    Add,
    FetchAdd,
}

use Operation::*;

impl Operation {
    pub(crate) const ALL: [Self; 8] = [
        PutShort, PutBcopy, PutZcopy, GetShort, GetBcopy, GetZcopy, Add, FetchAdd,
    ];

    /// Those among `capabilities`, which may be none.
    pub(crate) fn among(capabilities: Capabilities) -> impl Iterator<Item = Self> + Clone {
        Self::ALL
            .into_iter()
            .filter(move |operation| capabilities.contains(operation.capability()))
    }

    /// Those that `md` has. Skips the case if there are none.
    pub(crate) fn of(md: &Md) -> impl Iterator<Item = Self> + use<> {
        let operations = Self::among(md.attributes().capabilities);
        if operations.clone().count() == 0 {
            skip("the transport has no operation on remote memory");
        }
        operations
    }

    pub(crate) fn capability(self) -> Capabilities {
        match self {
            PutShort => Capabilities::PUT_SHORT,
            PutBcopy => Capabilities::PUT_BCOPY,
            PutZcopy => Capabilities::PUT_ZCOPY,
            GetShort => Capabilities::GET_SHORT,
            GetBcopy => Capabilities::GET_BCOPY,
            GetZcopy => Capabilities::GET_ZCOPY,
            Add | FetchAdd => Capabilities::ADD64,
        }
    }

    pub(crate) fn right(self) -> Access {
        match self {
            PutShort | PutBcopy | PutZcopy => Access::WRITE,
            GetShort | GetBcopy | GetZcopy => Access::READ,
            Add | FetchAdd => Access::ATOMIC,
        }
    }

    pub(crate) fn limit(self, attributes: &Attributes) -> usize {
        match self {
            PutShort => attributes.put.max_short,
            PutBcopy => attributes.put.max_bcopy,
            PutZcopy => attributes.put.max_zcopy,
            GetShort => attributes.get.max_short,
            GetBcopy => attributes.get.max_bcopy,
            GetZcopy => attributes.get.max_zcopy,
            Add | FetchAdd => 8,
        }
    }

    /// Tries once to move all of `local` to or from `remote`. An atomic adds one.
    pub(crate) fn start(
        self,
        endpoint: &EndpointRef,
        local: &Region,
        remote: Remote<'_>,
        done: &Completion,
    ) -> Result<Poll<()>> {
        let (pieces, ready) = ([local.iov(..)?], Poll::Ready(()));
        match self {
            PutShort => endpoint.put_short(&contents(local), remote).map(|()| ready),
            PutBcopy => {
                let packed = endpoint.put_bcopy(|writer| writer.put_span(pieces[0].span()), remote);
                assert_eq!(packed?, local.len());
                Ok(ready)
            }
            PutZcopy => endpoint.put_zcopy(&pieces, remote, Some(done)),
            GetShort => {
                let mut bytes = contents(local);
                let started = endpoint.get_short(&mut bytes, remote, done)?;
                local.write(0, &bytes).map(|()| started)
            }
            GetBcopy => endpoint.get_bcopy(local, .., remote, Some(done)),
            GetZcopy => endpoint.get_zcopy(&pieces, remote, Some(done)),
            Add => endpoint.atomic(AtomicOp::Add(1u64), remote).map(|()| ready),
            FetchAdd => Ok(endpoint
                .atomic_fetch(AtomicOp::Add(1u64), remote, done)?
                .map(drop)),
        }
    }

    /// Does it, and waits until it has taken effect or was refused. A get leaves its bytes in `local`.
    #[track_caller]
    pub(crate) fn perform(
        self,
        parties: &impl Progress,
        endpoint: &EndpointRef,
        local: &Region,
        remote: Remote<'_>,
    ) -> Result<()> {
        let mut late = None;
        parties.complete(|done| {
            let started = self.start(endpoint, local, remote, done)?;
            late = started.is_pending().then(|| done.clone());
            Ok(started)
        })?;
        if let (GetShort, Some(done)) = (self, late) {
            local.write(0, &done.reply()[..local.len()])?;
        }
        parties.flush(endpoint)
    }

    /// Performs it on eight bytes. If that fails, checks that no byte changed on either side.
    #[track_caller]
    pub(crate) fn attempt(self, pair: &Pair, remote: Remote<'_>, target: &Memory) -> Result<()> {
        let local = pair.sender.buffer(99, 8);
        let before = (contents(&local), contents(target));
        let outcome = self.perform(pair, &pair.endpoint, &local, remote);
        if outcome.is_err() {
            let unchanged = (contents(&local), contents(target)) == before;
            assert!(unchanged, "{self:?} gave {outcome:?} and changed bytes");
        }
        outcome
    }
}
