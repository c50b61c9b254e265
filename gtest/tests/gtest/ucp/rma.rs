//! Puts, gets, atomics and lists of pages.

use ucrux::ucp::{
    Access, AtomicOp, AtomicWord, Buffer, Envelope, Error, Level, Memory, Notify, Page, Region,
    RegionOptions, Remote, Selector, WorkerOptions,
};
use ucrux_gtest::{Log, Progress, Target, contents, payload};

use super::fixture::{Duo, only};

/// Calls `case` with an allocated region, a registered one, and one that is named by its id.
fn each_window(
    duo: &Duo,
    len: usize,
    case: impl Fn(&Region, &dyn Fn(u64) -> Remote<'static>, Option<&ucrux::ucp::RemoteKey>),
) {
    for (allocated, by_id) in [(true, false), (false, false), (false, true)] {
        let (region, key) = duo.window(len, allocated);
        case(
            &region,
            &|offset| Remote::by_id(region.id(), offset),
            (!by_id).then_some(&key),
        );
    }
    duo.assert_at_rest();
}

pub(crate) fn puts_and_gets_of_every_size_on_every_kind_of_memory(target: &Target) {
    let duo = Duo::new(target);
    let local = duo
        .sender
        .context
        .allocate(2 << 20, Access::empty())
        .unwrap();
    each_window(&duo, 2 << 20, |region, by_id, key| {
        let at = key.map_or(by_id(3), |key| key.at(3));
        for (turn, len) in duo.sizes(target).into_iter().enumerate() {
            let bytes = payload(len as u64, len);
            let buffer = |bytes: &[u8]| match turn % 3 {
                0 => bytes.to_vec().into(),
                1 => Buffer::list(bytes.chunks(len / 2 + 1).map(|part| part.to_vec().into())),
                _ => {
                    local.write(1, bytes).unwrap();
                    local.buffer(1..1 + len).unwrap()
                }
            };
            let notify = duo.sent.notify(0).at(Level::Delivered);
            duo.endpoint.put(buffer(&bytes), at, notify).unwrap();
            assert_eq!(duo.next_sent().result, Ok(()));
            let mut written = vec![0; len + 1];
            region.read(3, &mut written).unwrap();
            assert!(written[..len] == bytes && written[len] == 0, "{len} bytes");
            duo.endpoint
                .get(buffer(&vec![0; len]), at, duo.sent.notify(0))
                .unwrap();
            assert!(duo.next_sent().into_vec().unwrap() == bytes, "{len} bytes");
        }
        duo.retry(|| duo.endpoint.put_inject(b"injected", at))
            .unwrap();
        duo.flushed().unwrap();
        assert_eq!(&contents(region)[3..11], b"injected");
    });
}

pub(crate) fn every_atomic_at_both_widths(target: &Target) {
    fn check<T: AtomicWord + From<u32>>(duo: &Duo, region: &Region, at: Remote<'_>, offset: usize) {
        let swap = |expected: u32, new: u32| AtomicOp::CompareSwap {
            expected: expected.into(),
            new: new.into(),
        };
        for (op, old) in [
            (AtomicOp::Add(T::from(12)), 0),
            (AtomicOp::And(10.into()), 12),
            (AtomicOp::Or(3.into()), 8),
            (AtomicOp::Xor(5.into()), 11),
            (AtomicOp::Swap(20.into()), 14),
            (swap(19, 1), 20),
            (swap(20, 2), 20),
        ] {
            duo.endpoint.atomic(op, at, duo.sent.notify(0)).unwrap();
            let done = duo.next_sent();
            assert_eq!((done.result, done.fetched), (Ok(()), old));
        }
        duo.retry(|| duo.endpoint.atomic_inject(AtomicOp::Add(T::from(5)), at))
            .unwrap();
        duo.flushed().unwrap();
        assert_eq!(
            region
                .atomic(offset, AtomicOp::Add(T::from(0)))
                .unwrap()
                .into(),
            7
        );
    }

    for mode in ["cpu", "device"] {
        let duo = Duo::new(&target.with("ATOMIC_MODE", mode));
        each_window(&duo, 64, |region, by_id, key| {
            let at = |offset| key.map_or(by_id(offset), |key| key.at(offset));
            check::<u64>(&duo, region, at(8), 8);
            check::<u32>(&duo, region, at(20), 20);
            duo.endpoint
                .atomic(AtomicOp::Add(1u64), at(4), duo.sent.notify(0))
                .unwrap();
            assert_eq!(duo.next_sent().result, Err(Error::Misaligned));
        });
    }
}

pub(crate) fn keys_refuse_what_they_rule_out(target: &Target) {
    let duo = Duo::new(target);
    let mut options = RegionOptions::from(Access::READ);
    options.origin = 1000;
    let region = duo
        .receiver
        .context
        .register(payload(1, 64).into(), options)
        .unwrap();
    let packed = region.pack_key();
    let key = duo.endpoint.unpack_key(&packed).unwrap();
    let get = |offset| {
        duo.endpoint
            .get(vec![0; 8], key.at(offset), duo.sent.notify(0))
            .map_err(Error::from)
    };
    for offset in [0, 999, 1057, u64::MAX] {
        assert_eq!(get(offset), Err(Error::OutOfRange));
    }
    assert_eq!(
        duo.endpoint.put_inject(b"x", key.at(1000)),
        Err(Error::AccessDenied)
    );
    assert_eq!(
        duo.endpoint
            .atomic_inject(AtomicOp::Add(1u64), key.at(1000)),
        Err(Error::AccessDenied)
    );
    get(1056).unwrap();
    assert_eq!(duo.next_sent().into_vec().unwrap(), payload(1, 64)[56..]);
    for len in 0..packed.len() {
        assert_eq!(
            duo.endpoint.unpack_key(&packed[..len]).unwrap_err().kind(),
            Error::InvalidKey
        );
    }
    let stranger = Duo::new(target);
    let refused = stranger
        .endpoint
        .get(vec![0; 8], key.at(1000), Notify::none())
        .unwrap_err();
    assert_eq!(
        (refused.error, refused.buffer.len()),
        (Error::InvalidKey, 8)
    );
}

pub(crate) fn the_target_refuses_by_id_and_changes_no_byte(target: &Target) {
    let (duo, len) = (Duo::new(target), 200_000);
    let register = |access, id| {
        let mut options = RegionOptions::default();
        (options.access, options.id) = (access, Some(id));
        duo.receiver
            .context
            .register(Memory::new(len).unwrap(), options)
    };
    let (open, sealed) = (
        register(Access::all(), 1).unwrap(),
        register(Access::empty(), 2).unwrap(),
    );
    assert_eq!(register(Access::all(), 1).unwrap_err().kind(), Error::Busy);
    let revoked = register(Access::all(), 3).unwrap().revoke().unwrap();
    for (id, offset, error) in [
        (1, 1, Error::OutOfRange),
        (2, 0, Error::AccessDenied),
        (3, 0, Error::InvalidKey),
    ] {
        let at = Remote::by_id(id, offset);
        duo.endpoint.put(vec![1; len], at, Notify::none()).unwrap();
        assert_eq!(duo.flushed(), Err(error));
        assert_eq!(duo.flushed(), Ok(()));
        duo.endpoint
            .get(vec![1; len], at, duo.sent.notify(0))
            .unwrap();
        assert_eq!(duo.next_sent().result, Err(error));
        duo.endpoint
            .put_pages(
                vec![1; len],
                at,
                [Page::new(0, 0, len)],
                Some(9.into()),
                duo.sent.notify(0),
            )
            .unwrap();
        assert_eq!(duo.next_sent().result, Err(error));
    }
    assert!(
        [&*open, &*sealed, &revoked]
            .iter()
            .all(|memory| contents(memory) == vec![0; len])
    );
    duo.flushed().unwrap();
    duo.assert_at_rest();
}

pub(crate) fn pages_arrive_before_their_notice(target: &Target) {
    const COUNT: usize = 3000;
    const PAGE: usize = 96;
    let duo = Duo::new(target);
    let bytes = payload(5, COUNT * PAGE);
    let place = |page: usize| (page * 7 % COUNT) * 2 * PAGE;
    let pages: Vec<_> = (0..COUNT)
        .map(|page| Page::new(page * PAGE, place(page) as u64, PAGE))
        .collect();
    let mut expected = vec![0; 2 * COUNT * PAGE];
    for (page, bytes) in bytes.chunks(PAGE).enumerate() {
        expected[place(page)..][..PAGE].copy_from_slice(bytes);
    }
    each_window(&duo, expected.len(), |region, by_id, key| {
        let (at, notice) = (
            key.map_or(by_id(0), |key| key.at(0)),
            Envelope::tagged(9).with_data(4),
        );
        let (seen, memory) = (Log::new(), Memory::clone(region));
        let log = seen.clone();
        let look =
            Notify::once(move |done| log.push((done.message.unwrap().envelope, contents(&memory))));
        duo.receiver.recv(9, Buffer::default(), look).unwrap();
        duo.endpoint
            .put_pages(bytes.clone(), at, &*pages, Some(notice), duo.sent.notify(0))
            .unwrap();
        assert_eq!(duo.next_sent().len, bytes.len());
        duo.wait_until(|| !seen.is_empty());
        assert!(seen.take() == [(notice, expected.clone())]);

        duo.endpoint
            .get_pages(
                vec![0; bytes.len()],
                at,
                &*pages,
                Some(notice),
                duo.sent.notify(0),
            )
            .unwrap();
        assert!(duo.next_sent().into_vec().unwrap() == bytes);
        drop(duo.wait_for(|| duo.receiver.claim(9)));

        let outside =
            duo.endpoint
                .put_pages(vec![0; 8], at, [Page::new(1, 0, 8)], None, Notify::none());
        assert_eq!(outside.unwrap_err().error, Error::OutOfRange);
    });
}

pub(crate) fn a_fence_orders_a_put_before_a_message(target: &Target) {
    let (duo, len) = (Duo::new(target), 300_000);
    each_window(&duo, len, |region, by_id, key| {
        let at = key.map_or(by_id(0), |key| key.at(0));
        duo.endpoint
            .put(payload(6, len), at, Notify::none())
            .unwrap();
        duo.endpoint.fence().unwrap();
        duo.endpoint
            .put(vec![7; 8], Remote::by_id(region.id(), 0), Notify::none())
            .unwrap();
        duo.endpoint.fence().unwrap();
        duo.endpoint
            .send(1, Buffer::default(), Notify::none())
            .unwrap();
        drop(duo.wait_for(|| duo.receiver.claim(1)));
        let seen = contents(region);
        assert!(seen[..8] == [7; 8] && seen[8..] == payload(6, len)[8..]);
    });
}

pub(crate) fn a_refusal_is_blamed_on_its_own_put(target: &Target) {
    let duo = Duo::new(target);
    let (region, _) = duo.window(8, false);
    let [good, outside] = [0, 1].map(|offset| Remote::by_id(region.id(), offset));
    let deliver = |to| {
        let notify = duo.sent.notify(0).at(Level::Delivered);
        duo.endpoint.put(vec![1; 8], to, notify).unwrap();
        duo.next_sent().result
    };
    let unknown = Remote::by_id(!region.id(), 0);
    duo.endpoint
        .put(vec![1; 8], unknown, Notify::none())
        .unwrap();
    assert_eq!(deliver(good), Ok(()));
    assert_eq!(deliver(outside), Err(Error::OutOfRange));
    assert_eq!(deliver(good), Ok(()));
    assert_eq!(duo.flushed(), Err(Error::InvalidKey));
    assert_eq!(duo.flushed(), Ok(()));
}

pub(crate) fn a_fence_orders_a_notice(target: &Target) {
    let (duo, len) = (Duo::new(target), 300_000);
    each_window(&duo, len, |_, by_id, key| {
        let (at, pages) = (
            key.map_or(by_id(0), |key| key.at(0)),
            [Page::new(0, 0, len)],
        );
        let (endpoint, none) = (&duo.endpoint, Notify::none);
        endpoint
            .put_pages(vec![1; len], at, pages, Some(1.into()), none())
            .unwrap();
        endpoint.fence().unwrap();
        endpoint
            .get_pages(vec![1; len], at, pages, Some(2.into()), none())
            .unwrap();
        endpoint.fence().unwrap();
        endpoint.send(3, vec![], none()).unwrap();
        for tag in 1..=3 {
            let next = duo.wait_for(|| duo.receiver.claim(Selector::masked(0, 0)));
            assert_eq!(next.message().envelope.tag(), tag);
        }
    });
}

pub(crate) fn a_fence_waits_for_a_notice_that_is_held_up(target: &Target) {
    let target = target
        .with("UNEXPECTED_BUDGET", 0)
        .with("EAGER_WINDOW", "64k");
    let duo = Duo::new(&target.with("MAX_UNMATCHED", 1));
    let (endpoint, none, pages) = (&duo.endpoint, Notify::none, [Page::new(0, 0, 8)]);
    let (noticed, receiver) = (Log::new(), duo.receiver.handle());
    let mut note = noticed.sink();
    duo.receiver
        .set_am_handler(0, move |_| note(receiver.peek(3).is_some()));
    each_window(&duo, 8, |region, by_id, key| {
        // Once throttled, a notice needs the one place for an announcement. Active messages do not.
        (0..10).for_each(|_| duo.retry(|| endpoint.inject(1, &[0; 4000])).unwrap());
        let delivered = duo.sent.notify(0).at(Level::Delivered);
        endpoint
            .put(vec![0], Remote::by_id(region.id(), 0), delivered)
            .unwrap();
        duo.next_sent().result.unwrap();
        for is_put in [true, false] {
            let at = key.map_or(by_id(0), |key| key.at(0));
            endpoint.send(2, vec![], none()).unwrap();
            let started = match is_put {
                true => endpoint.put_pages(vec![1; 8], at, pages, Some(3.into()), none()),
                false => endpoint.get_pages(vec![1; 8], at, pages, Some(3.into()), none()),
            };
            started.unwrap();
            endpoint.fence().unwrap();
            endpoint.am_send(0, 0, vec![], none()).unwrap();
            duo.settle();
            assert_eq!(duo.receiver.peek(3), None, "the notice is held up");
            drop(duo.wait_for(|| duo.receiver.claim(2)));
            assert!(duo.wait_for(|| noticed.take().pop()), "it was overtaken");
            drop(duo.receiver.claim(3).unwrap());
        }
        (0..10).for_each(|_| drop(duo.receiver.claim(1).unwrap()));
    });
}

#[test]
fn a_fence_waits_for_a_notice_that_has_no_credit() {
    let duo = Duo::new(&only("shm", "memory").with("EAGER_WINDOW", "64k"));
    let (endpoint, (region, key)) = (&duo.endpoint, duo.window(2, true));
    duo.retry(|| endpoint.put_inject(&[0], key.at(0))).unwrap();
    while endpoint.inject(1, &[]).is_ok() {}
    let (pages, notice) = ([Page::new(0, 0, 1)], Some(2.into()));
    endpoint
        .put_pages(vec![1], key.at(0), pages, notice, Notify::none())
        .unwrap();
    endpoint.fence().unwrap();
    endpoint
        .put(vec![2], key.at(1), duo.sent.notify(0))
        .unwrap();
    duo.sender.settle();
    assert_eq!(contents(&region), [1, 0]);
    duo.next_sent().result.unwrap();
    assert_eq!(contents(&region), [1, 2]);
}

pub(crate) fn a_fence_orders_the_bytes_of_a_matched_rendezvous(target: &Target) {
    let (duo, len) = (Duo::new(target), 2 << 20);
    for tag in [1, 3] {
        duo.receiver
            .recv(tag, vec![0; len], duo.receiver.notify(tag))
            .unwrap();
    }
    // No receive is posted for the second, and the fence must not wait for one.
    for tag in [1, 2] {
        duo.endpoint
            .send(tag, vec![1; len], Notify::none())
            .unwrap();
    }
    duo.endpoint.fence().unwrap();
    duo.endpoint.send(3, vec![3], Notify::none()).unwrap();
    assert_eq!([(); 2].map(|()| duo.next_received().context), [1, 3]);
    drop(duo.receiver.claim(2).unwrap());
    duo.assert_at_rest();
}

#[test]
fn a_region_is_registered_once_however_often_it_is_used() {
    let (duo, len) = (Duo::new(&only("rc_mlx5", "softnic0:1")), 512 << 10);
    let (source, sink) = (&duo.sender.context, &duo.receiver.context);
    let source = source.register(vec![1; len].into(), Access::READ).unwrap();
    let sink = sink.register(vec![0; len].into(), Access::empty()).unwrap();
    let registrations = |from: Buffer, into: Buffer| {
        duo.receiver.recv(1, into, duo.receiver.notify(0)).unwrap();
        duo.endpoint.send(1, from, duo.sent.notify(0)).unwrap();
        duo.next_received()
            .result
            .and(duo.next_sent().result)
            .unwrap();
        [&duo.sender, &duo.receiver].map(|node| node.count("registrations"))
    };
    for _ in 0..2 {
        let [from, into] = [&source, &sink].map(|it| it.buffer(..).unwrap());
        assert_eq!(registrations(from, into), [0, 0]);
    }
    assert_eq!(
        registrations(vec![1; len].into(), vec![0; len].into()),
        [1, 1]
    );
}

pub(crate) fn a_barrier_waits_for_the_receive_of_a_long_message(target: &Target) {
    let duo = Duo::new(target);
    let [short, _, long] = duo.one_size_of_each_kind();
    for (tag, len) in [(0, long), (1, long), (2, short)] {
        duo.endpoint.barrier().unwrap();
        duo.endpoint
            .send(tag, payload(tag, len), duo.sent.notify(tag))
            .unwrap();
    }
    for tag in 0..3 {
        duo.wait_until(|| duo.receiver.peek(tag).is_some());
        (0..100).for_each(|_| _ = duo.progress());
        assert!(duo.receiver.peek(tag + 1).is_none());
        duo.receiver
            .recv(tag, Buffer::up_to(long), duo.receiver.notify(0))
            .unwrap();
        assert_eq!(duo.next_received().result, Ok(()));
        assert_eq!(duo.next_sent().context, tag);
    }
    duo.assert_at_rest();
}

pub(crate) fn a_handler_hears_only_of_puts_that_took_effect(target: &Target) {
    let duo = Duo::new(target);
    let (region, _) = duo.window(8, false);
    let heard = Log::new();
    let (injected, put) = (heard.clone(), heard.clone());
    duo.receiver.set_am_handler(0, move |it| {
        injected.push((it.header(), it.follows_refused_put()))
    });
    duo.receiver.set_am_handler(1, move |it| {
        assert_eq!(it.header_bytes(), 8u64.to_le_bytes());
        put.push((it.header(), false));
    });
    for (word, offset, result) in [(1, 1, Err(Error::OutOfRange)), (2, 0, Ok(()))] {
        let at = Remote::by_id(region.id(), offset);
        duo.retry(|| duo.endpoint.put_inject(&[1; 8], at)).unwrap();
        duo.retry(|| duo.endpoint.am_inject(0, word, &[])).unwrap();
        assert_eq!(duo.flushed(), result);
        let notify = duo.sent.notify(0).at(Level::Delivered);
        duo.endpoint
            .put_with_am(vec![2; 8].into(), at, (1, !word), notify)
            .unwrap();
        assert_eq!(duo.next_sent().result, result);
    }
    assert_eq!(heard.take(), [(1, true), (2, false), (!2, false)]);
    assert_eq!(contents(&region), [2; 8]);
}

pub(crate) fn guarded_memory_is_only_for_trusted_peers(target: &Target) {
    let (mut options, mut exposure) = (WorkerOptions::default(), RegionOptions::default());
    (options.guards_memory, exposure.by_id_only) = (true, true);
    exposure.access = Access::READ_WRITE_ATOMIC;
    let duo = Duo::with_options(target, &options);
    let region = duo
        .receiver
        .context
        .register(Memory::new(8).unwrap(), exposure)
        .unwrap();
    let at = Remote::by_id(region.id(), 0);
    let back = duo.receiver.connect(&duo.sender.address()).unwrap();
    for (result, byte) in [(Err(Error::AccessDenied), 0), (Ok(()), 3)] {
        let notify = || duo.sent.notify(0).at(Level::Delivered);
        duo.endpoint.put(vec![1], at, notify()).unwrap();
        duo.endpoint
            .atomic(AtomicOp::Add(2u64), at, notify())
            .unwrap();
        duo.endpoint.get(vec![0], at, notify()).unwrap();
        assert_eq!([(); 3].map(|()| duo.next_sent().result), [result; 3]);
        assert_eq!(contents(&region)[0], byte);
        back.set_trusted(true);
    }
}

#[test]
fn accesses_within_their_calls_keep_to_bounds_rights_and_revocation() {
    let duo = Duo::new(&super::fixture::only("shm", "memory"));
    let (region, key) = duo.window(16, true);
    let read_only = duo.receiver.context.allocate(16, Access::READ).unwrap();
    let weak_key = duo.endpoint.unpack_key(&read_only.pack_key()).unwrap();
    for key in [&key, &weak_key] {
        (duo.endpoint.get(vec![0], key.at(0), duo.sent.notify(0))).unwrap();
        duo.next_sent().result.unwrap();
    }
    let (endpoint, mut word) = (&duo.endpoint, [0; 8]);
    assert!(endpoint.try_put(&5u64.to_ne_bytes(), key.at(8)));
    assert_eq!(endpoint.try_atomic(AtomicOp::Add(2u64), key.at(8)), Some(5));
    assert!(endpoint.try_get(&mut word, key.at(8)) && word == 7u64.to_ne_bytes());

    assert!(!endpoint.try_put(&word, key.at(9)) && !endpoint.try_put(&word, key.at(u64::MAX)));
    assert_eq!(endpoint.try_atomic(AtomicOp::Add(2u64), key.at(4)), None);
    assert!(
        endpoint.try_get(&mut word, weak_key.at(0)) && !endpoint.try_put(&word, weak_key.at(0))
    );
    region.revoke().unwrap();
    assert!(!endpoint.try_put(&word, key.at(0)) && !endpoint.try_get(&mut word, key.at(0)));
}
