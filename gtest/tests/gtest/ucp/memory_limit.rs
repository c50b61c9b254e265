//! Queues that grow until the process has no more memory.

use std::{fs, rc::Rc};

use rustix::process::{Resource, Rlimit, setrlimit};
use ucrux::ucp::{AmProtocol, Buffer, Error, MAX_AM_HEADER, Notify};
use ucrux_gtest::{Link, Progress, Target};

use super::fixture::{Duo, Node, only};

/// Leaves the process this much more address space than it has.
fn limit_memory_to(spare: u64) {
    let status = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = status.split(' ').next().unwrap().parse().unwrap();
    let current = Some(pages * rustix::param::page_size() as u64 + spare);
    let maximum = current;
    setrlimit(Resource::As, Rlimit { current, maximum }).unwrap();
}

fn limit_memory() {
    limit_memory_to(48 << 20);
}

/// Repeats `operation` until it fails for lack of memory, and returns how often it succeeded.
fn until_refused(mut operation: impl FnMut(u64) -> Result<(), Error>) -> u64 {
    let refused = (0..).find_map(|count| Some((count, operation(count).err()?)));
    let (count, error) = refused.unwrap();
    assert!(
        error == Error::OutOfMemory && count > 10_000,
        "{error} at {count}"
    );
    count
}

fn post_receives(target: &Target, _: &Link) {
    let duo = Duo::new(target);
    let receiver = &duo.receiver;
    limit_memory();
    let post = |tag| receiver.recv(tag, Buffer::default(), Notify::none());
    let count = until_refused(|tag| Ok(post(tag).map(drop)?));
    assert_eq!(receiver.count("receives"), count);
    duo.endpoint.inject(count - 1, &[]).unwrap();
    duo.wait_until(|| receiver.count("receives") == count - 1);
    post(0).unwrap();
}

#[test]
fn a_receive_is_refused_and_the_worker_goes_on() {
    only("shm", "memory").isolated(post_receives);
}

fn queue_sends(target: &Target, _: &Link) {
    let duo = Duo::new(target);
    limit_memory();
    let send = |tag| duo.endpoint.send(tag, Buffer::default(), Notify::none());
    let count = until_refused(|tag| Ok(send(tag)?));
    for tag in 0..count {
        drop(duo.wait_for(|| duo.receiver.claim(tag)));
    }
}

#[test]
fn a_send_is_refused_and_the_accepted_ones_arrive() {
    only("shm", "memory").isolated(queue_sends);
}

fn queue_long_headers(target: &Target, link: &Link) {
    let (duo, header) = (Duo::new(target), [0; MAX_AM_HEADER]);
    limit_memory_to(link.receive_number(&()));
    until_refused(|_| {
        let (body, protocol) = (Buffer::default(), AmProtocol::Eager);
        Ok((duo.endpoint).am_send_with(1, &header, body, protocol, Notify::none())?)
    });
}

/// The limits fall at different points between two steps of the send queue.
#[test]
fn an_active_message_is_refused_once_its_header_cannot_be_kept() {
    for spare in (250..300).step_by(5) {
        let peer = only("shm", "memory").process(queue_long_headers);
        peer.send_number(spare << 20);
        peer.join(&());
    }
}

fn queue_flushes(target: &Target, _: &Link) {
    let duo = Duo::new(target);
    (duo.endpoint.send(1, vec![0; 1 << 20], Notify::none())).unwrap();
    limit_memory();
    until_refused(|_| duo.sender.worker.flush(Notify::none()));
    drop(duo.wait_for(|| duo.receiver.claim(1)));
    duo.assert_at_rest();
}

#[test]
fn a_workers_flush_is_refused_and_the_accepted_ones_complete() {
    only("shm", "memory").isolated(queue_flushes);
}

fn leave_completions_unread(target: &Target, _: &Link) {
    let duo = Duo::new(target);
    limit_memory();
    let count = until_refused(|tag| {
        duo.endpoint
            .send(tag, Buffer::default(), duo.sent.notify(tag))?;
        drop(duo.wait_for(|| duo.receiver.claim(tag)));
        Ok(())
    });
    assert_eq!(duo.sent.len() as u64, count);
}

#[test]
fn an_operation_is_refused_once_its_completion_queue_cannot_grow() {
    only("shm", "memory").isolated(leave_completions_unread);
}

fn flood(target: &Target, _: &Link) {
    let duo = Duo::new(target);
    let other = Duo::of(Rc::new(Node::new(target)), Rc::clone(&duo.receiver));
    limit_memory();
    let mut tags = 0..;
    while duo.receiver.ended.is_empty() {
        let _ = duo.endpoint.inject(tags.next().unwrap(), &[0; 40]);
        duo.progress();
    }
    let [(peer, Error::OutOfMemory)] = duo.receiver.ended.take()[..] else {
        panic!("the flooding peer did not fail, alone, for lack of memory");
    };
    duo.wait_until(|| !duo.sender.ended.is_empty());
    // Looking for it builds an index of all the others.
    assert!(duo.receiver.peek(u64::MAX).is_none());
    assert!(duo.receiver.discard_from(peer) > 10_000);
    other.endpoint.inject(1, &[]).unwrap();
    other.wait_for(|| duo.receiver.peek(1));
}

#[test]
fn a_peer_whose_messages_cannot_be_kept_fails_alone() {
    let target = only("shm", "memory").with("UNEXPECTED_BUDGET", "1t");
    target.isolated(flood);
}
