//! A worker's last report, which goes to `STAT_FILE` when it closes or the process exits.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    fs,
    mem::{self, ManuallyDrop},
    rc::{Rc, Weak},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, SystemTime},
};

use ucrux_ucs::{ffi::guard, lock, logging, sys::Origin};

use super::{Report, of_worker};
use crate::{dispatch::Core, engine::Engine};

/// The open workers that have a `STAT_FILE`, by their ids.
static OPEN: Mutex<BTreeMap<u64, Open>> = Mutex::new(BTreeMap::new());

struct Open {
    file: String,
    origin: Origin,
    core: Weak<Core>,
    published: Arc<Mutex<Report>>,
}

// SAFETY: `core` is made and dropped in calls on its worker, and otherwise touched only while the
// process has one thread. `on_exit` never drops it.
unsafe impl Send for Open {}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
}

/// Sees that a new worker's report is written even if nothing closes it.
pub(crate) fn on_open(core: &Rc<Core>) {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    let engine = core.engine.borrow();
    let file = engine.shared.settings().stat_file.clone();
    if file.is_empty() {
        return;
    }
    let published = Arc::new(Mutex::new(of_worker(&engine)));
    if let Some(publisher) = &mut *core.publisher.borrow_mut() {
        publisher.copy_to(Arc::clone(&published));
    }
    let open = Open {
        file,
        origin: Origin::current(),
        core: Rc::downgrade(core),
        published,
    };
    lock(&OPEN).insert(engine.shared.address.worker_id(), open);
    if !IS_REGISTERED.swap(true, Relaxed) {
        atexit(on_exit);
    }
}

pub(crate) fn on_close(engine: &Engine) {
    let file = &engine.shared.settings().stat_file;
    let id = engine.shared.address.worker_id();
    if !file.is_empty() && lock(&OPEN).remove(&id).is_some() {
        write(file, &of_worker(engine).to_string());
    }
}

extern "C" fn on_exit() {
    // Taken out, since a later exit handler may yet close them.
    let Some(workers) = lock_briefly(&OPEN).map(|mut it| mem::take(&mut *it)) else {
        return;
    };
    let workers = ManuallyDrop::new(workers);
    for open in workers.values().filter(|it| !it.origin.is_inherited()) {
        // `exit` may be called from anywhere, even while a transport is borrowed.
        let current = guard(|| open.current(), || None);
        if let Some(text) = current.or_else(|| open.published()) {
            guard(|| write(&open.file, &text), || ());
        }
    }
}

impl Open {
    /// Workers move between threads and have no lock, so only a lone thread may look.
    fn current(&self) -> Option<String> {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        let core = (status.contains("\nThreads:\t1\n")).then(|| self.core.upgrade())??;
        let is_between_calls = core.engine.try_borrow_mut().is_ok();
        is_between_calls.then(|| of_worker(&core.engine.borrow()).to_string())
    }

    fn published(&self) -> Option<String> {
        let report = lock_briefly(&self.published)?;
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(report.time_ms);
        let age = time.elapsed().unwrap_or_default().as_millis();
        Some(format!(
            "{report}  as of {age} ms before the exit; close the worker to see later traffic\n"
        ))
    }
}

/// The holder may never let go: it may be the thread that exits, or one that a fork left behind.
fn lock_briefly<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    let pause = |_: &_| thread::sleep(Duration::from_millis(1));
    (0..100).find_map(|_| mutex.try_lock().inspect_err(pause).ok())
}

fn write(file: &str, text: &str) {
    if let Err(error) = logging::append(file, text) {
        tracing::warn!("{error}; see STAT_FILE");
    }
}
