//! Runs a card on a thread of its own, from the first open context to the last.

mod links;
mod process;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use self::links::Links;
pub(crate) use self::process::devices;
pub use self::process::violations;
use crate::card::{Card, Injected};
use crate::device::Device;
use crate::lock;
use crate::os::{self, Errno, PollFd, errno_of};

/// Doorbells are plain stores, so the thread must poll for them. It sleeps for a fraction of the
/// time that it has been idle, within these bounds; a packet from another process wakes it at once.
const SHORTEST_SLEEP: Duration = Duration::from_micros(15);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const IDLE_FRACTION: u32 = 8;
/// How often the thread looks for the file that takes the port down.
const PORT_CHECK_PERIOD: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(crate) struct Service {
    generation: u32,
    /// The port is down while this file exists.
    down_file: Option<PathBuf>,
    running: Mutex<Option<Running>>,
}

#[derive(Debug)]
struct Running {
    contexts: usize,
    stop: Arc<File>,
    thread: JoinHandle<()>,
}

impl Service {
    fn new(down_file: Option<PathBuf>) -> Self {
        Self {
            down_file,
            generation: process::generation(),
            running: Mutex::new(None),
        }
    }

    /// Whether this process is a fork of the one that the device belongs to.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != process::generation()
    }

    fn update_port(&self, card: &mut Card) {
        if let Some(file) = &self.down_file {
            card.set_port_down(file.exists());
        }
    }

    /// Counts a new context. The first gives the port a fresh address and starts the thread.
    pub(crate) fn acquire(&self, device: &Arc<Device>) -> Result<(), Errno> {
        let mut running = lock(&self.running);
        if let Some(running) = running.as_mut() {
            running.contexts += 1;
            return Ok(());
        }
        let stop = Arc::new(os::semaphore()?);
        let links = Links::claim_node_id(&mut device.card()?.shared).map_err(errno_of)?;
        self.update_port(&mut *device.card()?);
        let (device, stopped) = (device.clone(), stop.clone());
        let builder = thread::Builder::new().name("softnic".into());
        let thread = os::without_signals(|| builder.spawn(move || run(&device, links, &stopped)));
        *running = Some(Running {
            contexts: 1,
            stop,
            thread: thread.map_err(errno_of)?,
        });
        Ok(())
    }

    pub(crate) fn release(&self) {
        let mut running = lock(&self.running);
        let is_last = |running: &mut Running| {
            running.contexts -= 1;
            running.contexts == 0
        };
        if let Some(Running { stop, thread, .. }) = running.take_if(is_last)
            && (&*stop).write(&1u64.to_ne_bytes()).is_ok()
        {
            // A panic there has already been printed.
            let _ = thread.join();
        }
    }
}

fn run(device: &Device, mut links: Links, stop: &File) {
    os::prefer_prompt_wakeups();
    let started = Instant::now();
    let (mut last_work, mut sleep) = (Duration::ZERO, Duration::ZERO);
    let (mut poll_fds, mut next_port_check) = (Vec::new(), Duration::ZERO);
    loop {
        poll_fds.clear();
        poll_fds.push(PollFd::new(stop.as_raw_fd(), false));
        links.watch(&mut poll_fds);
        os::poll(&mut poll_fds, sleep);

        // Replies leave before the lock is released, so that a program which sees a message and
        // closes the device at once has still acknowledged it.
        let mut card = device.card_to_run();
        let (now, progress_count) = (started.elapsed(), card.shared.progress_count);
        card.shared.now = now;
        if let Some(service) = device.service.as_ref().filter(|_| now >= next_port_check) {
            next_port_check = now + PORT_CHECK_PERIOD;
            service.update_port(&mut card);
        }
        links.receive(&poll_fds[1..], &mut card);
        card.advance(|| false);
        let mut worked_locally = false;
        while !card.shared.outbox.is_empty() {
            for packet in std::mem::take(&mut card.shared.outbox) {
                if packet.to == card.shared.port.node_id {
                    worked_locally = true;
                    card.receive(packet, Injected::Nothing);
                } else {
                    last_work = now;
                    links.send(&packet, &mut card);
                }
            }
        }
        links.flush();
        if poll_fds[0].is_readable() {
            return;
        }

        let progress = card.shared.progress_count != progress_count;
        if progress {
            last_work = now;
        }
        let until_timer = card
            .next_timer()
            .map_or(LONGEST_SLEEP, |time| time.saturating_sub(now));
        sleep = match progress && worked_locally && !device.is_card_wanted() {
            true => Duration::ZERO,
            false => ((now - last_work) / IDLE_FRACTION)
                .min(until_timer)
                .clamp(SHORTEST_SLEEP, LONGEST_SLEEP),
        };
    }
}
