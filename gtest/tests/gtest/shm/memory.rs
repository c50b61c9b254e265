//! Access to a peer's memory without the peer's help.
#![allow(unsafe_code)]

use std::{num::NonZeroUsize, os::fd::AsFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use ucrux::ucp::{Access, AtomicOp, Error, Level, Memory, Method, Operation, Page, RemoteKey};
use ucrux_gtest::{Progress, Target, contents, payload};

use super::containers::forbid;
use crate::ucp::fixture::{Duo, Node};

/// More than one system call copies.
const LEN: usize = (9 << 20) + 3;

fn of_a_file(len: usize) -> Memory {
    let file = memfd_create("pool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, len as u64 + 5000).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    Memory::map_file(file.as_fd(), 5000, len).unwrap()
}

/// The next completion, with no progress at the target.
fn alone(duo: &Duo) -> Result<Vec<u8>, Error> {
    duo.sender.wait_for(|| duo.sent.pop()).into_vec()
}

fn assert_one_sided(duo: &Duo, memory: Memory) {
    let (context, endpoint) = (&duo.receiver.context, &duo.endpoint);
    let region = context
        .register(memory, Access::READ | Access::WRITE)
        .unwrap();
    let key = endpoint.unpack_key(&region.pack_key()).unwrap();
    let notify = || duo.sent.notify(0).at(Level::Delivered);
    for len in [1, 100, 10_000, LEN - 1] {
        endpoint
            .put(payload(len as u64, len), key.at(1), notify())
            .unwrap();
        alone(duo).unwrap();
        endpoint.get(vec![0; len], key.at(1), notify()).unwrap();
        assert!(alone(duo).unwrap() == payload(len as u64, len));
        assert!(contents(&region)[1..][..len] == payload(len as u64, len));
    }

    let pages = || {
        (0..2500)
            .map(|at| Page::new(at * 3000, (2499 - at as u64) * 3001, 3000))
            .collect::<Vec<_>>()
    };
    let bytes = payload(2, 2500 * 3000);
    endpoint
        .put_pages(bytes.clone(), key.at(0), pages(), None, notify())
        .unwrap();
    alone(duo).unwrap();
    endpoint
        .get_pages(vec![0; bytes.len()], key.at(0), pages(), None, notify())
        .unwrap();
    assert!(alone(duo).unwrap() == bytes && contents(&region)[..3000] == bytes[2499 * 3000..]);

    // The owner's record counts, whatever a key claims.
    let readable = context
        .register(Memory::clone(&region), Access::READ)
        .unwrap();
    let mut forged = readable.pack_key();
    let rights = forged
        .windows(9)
        .rposition(|it| it == [&LEN.to_le_bytes()[..], &[1]].concat());
    (forged[4], forged[rights.unwrap() + 8]) = (3, 3);
    let forged = endpoint.unpack_key(&forged).unwrap();
    assert_eq!(
        endpoint.put_inject(b"x", forged.at(0)),
        Err(Error::AccessDenied)
    );

    let memory = region.revoke().unwrap();
    let before = contents(&memory);
    assert_eq!(
        endpoint.put_inject(&[!before[0]], key.at(0)),
        Err(Error::InvalidKey)
    );
    endpoint.get(vec![0; 8], key.at(0), notify()).unwrap();
    assert_eq!(alone(duo), Err(Error::InvalidKey));
    assert!(contents(&memory) == before);
    assert_eq!(duo.sender.count("emulated"), 0);
}

pub(super) fn registered_memory_is_one_sided(target: &Target) {
    assert_one_sided(&Duo::new(target), vec![0; LEN].into());
}

pub(super) fn a_file_is_one_sided(target: &Target) {
    let duo = Duo::new(&target.with("SHM_SINGLE_COPY", "n"));
    assert_one_sided(&duo, of_a_file(LEN));
    let region = duo
        .receiver
        .context
        .register(of_a_file(8), Access::ATOMIC)
        .unwrap();
    let key = duo.endpoint.unpack_key(&region.pack_key()).unwrap();
    duo.endpoint
        .atomic_inject(AtomicOp::Add(7u64), key.at(0))
        .unwrap();
    assert_eq!(contents(&region), 7u64.to_ne_bytes());
}

pub(super) fn a_refusal_is_named_and_emulated(target: &Target) {
    target.isolated(|target, _| {
        forbid(libc::SYS_process_vm_writev);
        let duo = Duo::new(target);
        let (region, key) = duo.window(8, false);
        duo.endpoint.put_inject(b"emulated", key.at(0)).unwrap();
        duo.flushed().unwrap();
        assert_eq!(contents(&region), b"emulated");
        let path = duo.endpoint.path_to(&key, Operation::Put).unwrap();
        assert_eq!(path.method, Method::Packets);
        assert!(path.reason.unwrap().contains("the system refuses it"));
    });
}

pub(super) fn a_region_that_cannot_be_mapped_is_emulated(target: &Target) {
    target.isolated(|target, _| {
        let duo = Duo::new(target);
        let (region, key) = duo.window(8, true);
        forbid(libc::SYS_openat);
        #[cfg(target_arch = "x86_64")]
        forbid(libc::SYS_open);
        duo.endpoint.put_inject(b"emulated", key.at(0)).unwrap();
        duo.flushed().unwrap();
        assert_eq!(contents(&region), b"emulated");
        let path = duo.endpoint.path_to(&key, Operation::Put).unwrap();
        assert!(path.reason.unwrap().contains("SHM_USE_PROC_LINK"));
    });
}

pub(super) fn a_key_gives_a_pointer(target: &Target) {
    let node = Node::new(target);
    let owner = target.process(|target, link| {
        let node = Node::new(target);
        let (_endpoint, access) = (node.connect_over(link), Access::READ | Access::WRITE);
        let regions = [
            node.context.allocate(5, access),
            node.context.register(of_a_file(5), access),
            node.context.register(vec![0; 5].into(), access),
            node.context.allocate(5, Access::WRITE),
        ];
        let regions = regions.map(Result::unwrap);
        for region in &regions {
            region.write(0, b"owner").unwrap();
            link.send(&region.pack_key());
        }
        link.meet(&());
        assert_eq!(
            regions.map(|it| contents(&it)),
            [b"peers", b"peers", b"owner", b"owner"]
        );
    });
    let endpoint = node.connect_over(&owner);
    for refusal in [
        None,
        None,
        Some(Error::Unsupported),
        Some(Error::AccessDenied),
    ] {
        let key = endpoint.unpack_key(&owner.receive(&node)).unwrap();
        // SAFETY: the owner keeps the region, and leaves it alone, until the two meet.
        let bytes = unsafe { endpoint.key_pointer(&key).map(|it| &mut *it) };
        assert_eq!(bytes.as_ref().err().map(|it| it.kind()), refusal);
        if let Ok(bytes) = bytes {
            assert_eq!(bytes, b"owner");
            bytes.copy_from_slice(b"peers");
        }
    }
    owner.meet(&node);
    owner.join(&node);
}

pub(super) fn a_region_can_have_a_fixed_address(target: &Target) {
    target.isolated(|target, _| {
        let duo = Duo::new(target);
        let free = Memory::new(1 << 20).unwrap().as_ptr().addr();
        let allocate = |at| {
            (duo.receiver.context).allocate_at(NonZeroUsize::new(at).unwrap(), 5, Access::WRITE)
        };
        let region = allocate(free).unwrap();
        assert_eq!(allocate(free).unwrap_err().kind(), Error::Busy);
        assert_eq!(
            allocate(free + (1 << 19) + 1).unwrap_err().kind(),
            Error::InvalidArgument
        );

        let key = duo.endpoint.unpack_key(&region.pack_key()).unwrap();
        duo.endpoint.put_inject(b"fixed", key.at(0)).unwrap();
        let memory = region.revoke().unwrap();
        assert_eq!(
            (memory.as_ptr().addr(), contents(&memory)),
            (free, b"fixed".to_vec())
        );
    });
}

pub(super) fn a_dead_owner_is_not_taken_for_a_revocation(target: &Target) {
    let node = Node::new(target);
    let mut owner = target.process(|target, link| {
        let node = Node::new(target);
        let _endpoint = node.connect_over(link);
        let allocated = node.context.allocate(8, Access::READ).unwrap();
        let registered = node.context.register(vec![0; 8].into(), Access::READ);
        link.send(&registered.as_ref().unwrap().pack_key());
        link.send(&allocated.pack_key());
        link.meet(&node);
    });
    let endpoint = node.connect_over(&owner);
    let keys = [(); 2].map(|()| endpoint.unpack_key(&owner.receive(&node)).unwrap());
    let get = |key: &RemoteKey| {
        endpoint.get(vec![0; 8], key.at(0), node.notify(0))?;
        node.wait_for(|| node.queue.pop()).result
    };
    get(&keys[0]).unwrap();
    owner.kill();
    assert_eq!(keys.each_ref().map(get), [Err(Error::ConnectionReset); 2]);
}

pub(super) fn a_paused_writer_cannot_outlast_a_revocation(target: &Target) {
    let node = Node::new(target);
    let writer = target.process(|target, link| {
        let node = Node::new(target);
        let endpoint = node.connect_over(link);
        let key = endpoint.unpack_key(&link.receive(&node)).unwrap();
        let put = || {
            endpoint
                .put(vec![1; LEN], key.at(0), node.notify(0))
                .unwrap();
            node.wait_for(|| node.queue.pop()).result
        };
        assert_eq!(
            std::iter::repeat_with(put).find_map(Result::err),
            Some(Error::InvalidKey)
        );
        link.meet(&node);
    });
    let _endpoint = node.connect_over(&writer);
    let region = node
        .context
        .register(vec![0; LEN].into(), Access::WRITE)
        .unwrap();
    writer.send(&region.pack_key());
    node.wait_until(|| contents(&region)[0] == 1);
    writer.pause();
    let memory = region.revoke().unwrap();
    memory.write(0, &vec![0; LEN]).unwrap();
    writer.resume();
    writer.meet(&node);
    assert!(contents(&memory) == vec![0; LEN]);
    writer.join(&node);
}
