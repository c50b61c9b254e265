//! What only `cuda_ipc` does: exporting memory to other processes, and getting it back.
#![allow(unsafe_code)]

use std::{fs, os::unix::fs::MetadataExt, task::Poll};

use ucrux::uct::{
    Access, Address, Completion, EndpointState, Error,
    MemoryType::{Cuda, Host},
    Piece,
};
use ucrux_cuda::plain::Plain;
use ucrux_gtest::{Entity, Link, Log, Progress, Sleeping, Target, contents, payload};

use super::{READ_WRITE, TYPES, driver, filled};

pub(crate) fn host_is_not_exported(target: &Target) {
    let refused = target
        .entity()
        .md
        .allocate_as(Host, 8, Access::READ)
        .unwrap_err();
    assert_eq!(refused.kind(), Error::Unsupported);
    assert!(refused.to_string().contains("use `shm`"), "{refused}");
}

/// Version 2 of the address and the key, as later releases must read them.
pub(crate) fn golden_formats(target: &Target) {
    let words = |words: &[u64]| words.iter().flat_map(|it| it.to_le_bytes()).collect();
    let address = |body: Vec<u8>| [&b"ui\x02\x08cuda_ipc\x38\0"[..], &body].concat();
    // Its address and length; READ, in CUDA memory, allocated; its label and secret.
    let key = |start: u64, secret: u64| {
        let (head, label): (Vec<u8>, Vec<u8>) = (words(&[start, 99]), words(&[1, secret]));
        [&b"uk\x02\x08cuda_ipc\x23\0"[..], &head, &[1, 1, 1], &label].concat()
    };
    let word = |bytes: &[u8], at: usize| u64::from_le_bytes(*bytes[at..].first_chunk().unwrap());

    let entity = target.entity();
    let own = entity.iface.address().as_bytes();
    let [boot, descriptor, ledger, secret] = [14, 38, 46, 62].map(|at| word(own, at));
    let namespace = fs::metadata("/proc/self/ns/pid").unwrap().ino();
    let pid = std::process::id().into();
    let fields = [boot, namespace, pid, descriptor, ledger, 0, secret];
    assert_eq!(own, address(words(&fields)));
    let file = fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap();
    let expected = format!("/memfd:ucrux-cuda-{ledger:016x} (deleted)");
    assert_eq!(file.as_os_str(), &*expected);
    let foreign = Address::from_bytes(&address(words(&[1, 2, 3, 4, 5, 6, 7]))).unwrap();
    let refused = entity.iface.check_reachable(&foreign).unwrap_err();
    assert!(refused.to_string().contains("another host"), "{refused}");

    let region = entity.md.allocate(99, Access::READ).unwrap();
    let own = region.pack_key();
    assert_eq!(own, key(region.as_ptr().addr() as u64, word(&own, 41)));
    let read = entity.md.unpack_key(&key(0x7000, 5)).unwrap();
    assert_eq!(
        (
            read.address(),
            read.len(),
            read.access(),
            read.memory_type()
        ),
        (0x7000, 99, Access::READ, Cuda)
    );
    assert_eq!(read.at(0).key_words(), [1, 5]);

    let mut old = key(0x7000, 5);
    old[2] = 1;
    let refused = entity.md.unpack_key(&old).unwrap_err();
    assert_eq!(refused.kind(), Error::VersionMismatch);
}

pub(crate) fn processes_in_every_pairing(target: &Target) {
    const LEN: usize = 105 * 20_000;
    fn play(target: &Target, link: &Link) {
        let entity = target.entity();
        let (md, endpoint) = (&entity.md, entity.connect_over(link));
        // A part of an allocation, as a tensor is.
        let whole = md.allocate(LEN + 512, Access::empty()).unwrap();
        // SAFETY: the whole outlives the part and the peer's use of it.
        let part =
            unsafe { driver(target).memory_from_raw(whole.as_ptr().addr() as u64 + 256, LEN) };
        let region = md.register(part.unwrap(), READ_WRITE).unwrap();
        link.send(&region.pack_key());
        let key = md.unpack_key(&link.receive(&entity)).unwrap();
        let pages = (0..105).map(|page| Piece {
            local: page * 20_000,
            remote: page * 20_000,
            len: 20_000,
        });
        let pages: Vec<_> = pages.collect();
        for (seed, memory_type) in (1..).zip(TYPES) {
            let [source, sink] =
                [seed, 0].map(|seed| filled(md, memory_type, seed, LEN, Access::empty()));
            let (from, into) = (source.iov(..).unwrap(), sink.iov(..).unwrap());
            entity
                .complete(|done| endpoint.put_zcopy(&[from], key.at(0), Some(done)))
                .unwrap();
            entity
                .complete(|done| endpoint.get_list(into, key.at(0), &pages, Some(done)))
                .unwrap();
            link.meet(&entity);
            assert!(contents(&sink) == payload(seed, LEN));
            assert!(contents(&whole) == [vec![0; 256], payload(seed, LEN), vec![0; 256]].concat());
            link.meet(&entity);
        }
        assert_eq!(entity.counter("mappings_opened"), 1);
        drop(endpoint);
        link.meet(&entity);
    }
    let peer = target.process(play);
    play(target, &peer);
    peer.join(&());
}

/// Far more than other tests on the same GPU hold meanwhile.
const HUGE: usize = 4 << 30;

/// Writes to the region that it is sent, and then does as it is told.
fn importer(target: &Target, link: &Link) {
    let entity = target.entity();
    let endpoint = entity.connect_over(link);
    let key = entity.md.unpack_key(&link.receive(&entity)).unwrap();
    endpoint.put_short(&[1; 8], key.at(HUGE - 8)).unwrap();
    entity.flush(&endpoint).unwrap();
    link.send(b"mapped");
    match &link.receive(&())[..] {
        b"release the key" => drop(key),
        b"close" => drop(endpoint),
        b"start a copy" => {
            endpoint.put_short(&[2; 8], key.at(0)).unwrap();
            link.send(b"started");
            link.receive(&());
        }
        _ => {}
    }
    entity.wait_until(|| entity.counter("mappings") == 0);
    link.meet(&entity);
}

/// Free memory is the whole GPU's, so the cases that watch it take turns, each in its own process.
fn watching_free_memory(target: &Target, role: ucrux_gtest::Role) {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    target.with("CUDA_IPC_CACHE_LINGER", "50ms").isolated(role);
}

fn wait_for_free(entity: &Entity, plain: &Plain, while_held: usize) {
    entity.wait_until(|| plain.free_bytes().unwrap() > while_held + HUGE * 3 / 4);
}

pub(crate) fn freed_after_importer_lets_go(target: &Target) {
    watching_free_memory(target, |target, _| {
        let (entity, plain) = (target.entity(), Plain::new(driver(target)).unwrap());
        for order in ["release the key", "close", "notice the revocation"] {
            let peer = target.process(importer);
            let _endpoint = entity.connect_over(&peer);
            let region = entity.md.allocate(HUGE, Access::WRITE).unwrap();
            peer.send(&region.pack_key());
            peer.receive(&entity);
            let while_held = plain.free_bytes().unwrap();
            let mut region = Some(region);
            if order != "release the key" {
                region = None;
                (0..3).for_each(|_| entity.settle());
                assert!(plain.free_bytes().unwrap() < while_held + HUGE * 3 / 4);
            }
            peer.send(order.as_bytes());
            peer.meet(&entity);
            drop(region);
            wait_for_free(&entity, &plain, while_held);
            peer.join(&entity);
        }
    });
}

pub(crate) fn freed_after_importer_is_killed(target: &Target) {
    watching_free_memory(target, |target, _| {
        let (entity, plain) = (target.entity(), Plain::new(driver(target)).unwrap());
        let mut peer = target.process(importer);
        let _endpoint = entity.connect_over(&peer);
        let region = entity.md.allocate(HUGE, Access::WRITE).unwrap();
        peer.send(&region.pack_key());
        peer.receive(&entity);
        peer.send(b"start a copy");
        peer.receive(&entity);
        drop(region.revoke().expect_err("the peer's copy is in flight"));
        let while_held = plain.free_bytes().unwrap();
        peer.kill();
        wait_for_free(&entity, &plain, while_held);
    });
}

/// Revoking does not unmap, so the program needs to be told when it may free its own memory.
pub(crate) fn exported_until_unmapped(target: &Target) {
    let peer = target.process(|target, link| {
        let entity = target.with("CUDA_IPC_CACHE_LINGER", "50ms").entity();
        let endpoint = entity.connect_over(link);
        let key = entity.md.unpack_key(&link.receive(&entity)).unwrap();
        endpoint.put_short(&[1; 8], key.at(0)).unwrap();
        entity.flush(&endpoint).unwrap();
        link.send(b"mapped");
        link.receive(&());
        link.receive(&entity);
    });
    let (cuda, entity) = (driver(target), target.entity());
    let (_endpoint, owner) = (entity.connect_over(&peer), cuda.allocate(0, 64).unwrap());
    let start = owner.as_ptr().addr() as u64;
    let [used, unused] = [8, 16].map(|offset| {
        // SAFETY: the owner outlives the parts and the peer's mapping.
        let part = unsafe { cuda.memory_from_raw(start + offset, 8) };
        entity.md.register(part.unwrap(), Access::WRITE).unwrap()
    });
    assert!(cuda.is_exported(start), "a peer could map it");
    peer.send(&used.pack_key());
    peer.receive(&entity);
    drop((used.revoke().unwrap(), unused));
    assert!(cuda.is_exported(start), "the peer has it mapped");
    peer.send(b"make progress");
    entity.wait_until(|| !cuda.is_exported(start));
    peer.send(b"end");
    peer.join(&entity);
}

/// Offers eight regions, each of which starts with its number.
fn exporter(target: &Target, link: &Link) {
    let entity = target.entity();
    let _endpoint = entity.connect_over(link);
    link.send(entity.iface.address().as_bytes());
    let offer = |number| {
        let region = filled(&entity.md, Cuda, number, 8, READ_WRITE);
        link.send(&region.pack_key());
        region
    };
    let _regions: Vec<_> = (0..8).map(offer).collect();
    link.receive(&entity);
}

pub(crate) fn exporter_dies_or_closes(target: &Target) {
    for dies in [true, false] {
        let (entity, mut peer) = (target.entity(), target.process(exporter));
        let endpoint = entity.connect_over(&peer);
        let address = Address::from_bytes(&peer.receive(&entity)).unwrap();
        let keys = [(); 8].map(|()| entity.md.unpack_key(&peer.receive(&entity)).unwrap());
        let (local, ends) = (entity.buffer(0, 8), Log::new());
        let log = ends.clone();
        let done = Completion::with_callback(move |end| log.push(end.result()));
        let started = endpoint.put_zcopy(&[local.iov(..).unwrap()], keys[0].at(0), Some(&done));
        assert_eq!(
            (started, entity.counter("mappings")),
            (Ok(Poll::Pending), 1)
        );
        let (end, failures) = if dies {
            peer.kill();
            (EndpointState::Failed(Error::ConnectionReset), 1)
        } else {
            entity.flush(&endpoint).unwrap();
            peer.send(b"close");
            (EndpointState::PeerClosed, 0)
        };
        Sleeping(&entity.worker).wait_until(|| !endpoint.state().is_alive() && !ends.is_empty());
        entity.settle();
        assert_eq!((endpoint.state(), entity.failures.len()), (end, failures));
        assert_eq!((ends.len(), entity.counter("mappings")), (1, 0));
        assert_eq!(
            entity.iface.connect(&address).unwrap_err().kind(),
            Error::Unreachable
        );
        // This process's use of the GPU is unharmed.
        assert_eq!(
            contents(&filled(&entity.md, Cuda, 1, 8, Access::READ)),
            payload(1, 8)
        );
    }
}

pub(crate) fn cache_is_bounded(target: &Target) {
    let entity = target.with("CUDA_IPC_CACHE_MAX_REGIONS", 3).entity();
    let peer = target.process(exporter);
    let endpoint = entity.connect_over(&peer);
    peer.receive(&entity);
    let keys = [(); 8].map(|()| entity.md.unpack_key(&peer.receive(&entity)).unwrap());
    let sink = filled(&entity.md, Cuda, 99, 8, Access::empty());
    // Region 0 is in use throughout, so it is never the oldest.
    for number in (1..8).flat_map(|number| [0, number]) {
        let (into, from) = ([sink.iov(..).unwrap()], keys[number].at(0));
        entity
            .complete(|done| endpoint.get_zcopy(&into, from, Some(done)))
            .unwrap();
        assert_eq!(contents(&sink), payload(number as u64, 8));
        assert!(entity.counter("mappings") <= 3);
    }
    assert_eq!(entity.counter("mappings_opened"), 8);
}
