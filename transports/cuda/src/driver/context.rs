//! The GPUs' primary contexts, which the program shares and may reset.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    sync::{Mutex, atomic::Ordering},
};

use super::{
    Runtime,
    api::{self, Api, Handle, Status, output},
    lock,
};

/// A GPU's primary context, until its next reset. That destroys all that was made in it: memory,
/// pins, mappings, streams, events and kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context {
    pub(crate) gpu: usize,
    pub(crate) handle: Handle,
    /// Unlike the handle, it is never used again.
    id: u64,
}

impl Runtime {
    /// Whether anything in this process has a context on `gpu`.
    pub(crate) fn is_active(&self, gpu: usize) -> bool {
        // SAFETY: the call stores two integers.
        let active = |active| unsafe { (self.api.primary_state)(gpu as i32, &mut 0, active) };
        output(active).is_ok_and(|active| active != 0)
    }

    /// A GPU that costs no new context, which takes hundreds of megabytes: the calling thread's
    /// current one if possible.
    pub(crate) fn active_gpu(&self) -> Option<usize> {
        let mut candidates = self.current_gpu().into_iter().chain(0..self.gpus().len());
        candidates.find(|&gpu| self.is_active(gpu))
    }

    /// Where to put what needs some GPU: the calling thread's current one, an active one, or the
    /// first.
    pub(crate) fn default_gpu(&self) -> usize {
        (self.current_gpu().or_else(|| self.active_gpu())).unwrap_or(0)
    }

    fn current_gpu(&self) -> Option<usize> {
        // SAFETY: the call stores one integer.
        let current = output(|gpu| unsafe { (self.api.current_device)(gpu) });
        current.ok().map(|gpu| gpu as usize)
    }

    fn identify(&self, gpu: usize, handle: Handle) -> Result<Context, Status> {
        // SAFETY: a retained handle stays valid through a reset, and the call stores one integer.
        let id = output(|id| unsafe { (self.api.context_id)(handle, id) })?;
        Ok(Context { gpu, handle, id })
    }

    /// The context of `gpu`, which is made if there is none.
    pub(crate) fn context(&self, gpu: usize) -> Result<Context, Status> {
        let retained = &self.start().or(Err(Status::NOT_INITIALIZED))?[gpu].retained;
        if let handle @ Handle(1..) = Handle(retained.load(Ordering::Acquire))
            && let Ok(context) = self.identify(gpu, handle)
        {
            return Ok(context);
        }
        // SAFETY: the call stores one handle.
        let handle = output(|it| unsafe { (self.api.retain_primary_context)(it, gpu as i32) })?;
        retained.store(handle.0, Ordering::Release);
        self.identify(gpu, handle)
    }

    /// Whether `context` has not been reset, nor left behind by a fork.
    pub(crate) fn is_alive(&self, context: Context) -> bool {
        !self.gpus().is_empty() && self.identify(context.gpu, context.handle) == Ok(context)
    }

    /// Makes `gpu` current on this thread until the result is dropped.
    pub(crate) fn enter(&self, gpu: usize) -> Result<Entered, Status> {
        self.push(self.context(gpu)?)
    }

    /// Enters `context` to release something of it; `None` if a reset has done that already.
    pub(crate) fn reenter(&self, context: Context) -> Option<Entered> {
        self.is_alive(context).then(|| self.push(context).ok())?
    }

    fn push(&self, context: Context) -> Result<Entered, Status> {
        // SAFETY: the handle is retained for ever.
        unsafe { (self.api.push_context)(context.handle) }.ok()?;
        let relaxed = self.relax();
        Ok(Entered { context, relaxed })
    }

    /// Keeps this thread's calls from spoiling a graph that the program is capturing meanwhile.
    pub(crate) fn relax(&self) -> Relaxed {
        let mut mode = api::CAPTURE_RELAXED;
        // SAFETY: the call swaps one integer.
        let _ = unsafe { (self.api.swap_capture_mode)(&raw mut mode) };
        Relaxed {
            api: self.api,
            earlier_mode: mode,
            _thread: PhantomData,
        }
    }
}

/// While it lives, a GPU's context is current on this thread.
pub(crate) struct Entered {
    pub(crate) context: Context,
    relaxed: Relaxed,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this pops what was pushed to make it.
        let _ = output(|context| unsafe { (self.relaxed.api.pop_context)(context) });
    }
}

/// See [`Runtime::relax`].
pub(crate) struct Relaxed {
    api: &'static Api,
    earlier_mode: u32,
    _thread: PhantomData<*const ()>,
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the call swaps one integer.
        let _ = unsafe { (self.api.swap_capture_mode)(&raw mut self.earlier_mode) };
    }
}

/// Something of one GPU that is made on first use, and again after a reset.
pub(crate) struct PerContext<T>(Mutex<Option<(Context, T)>>);

impl<T> Default for PerContext<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Copy> PerContext<T> {
    /// A failure is not remembered.
    pub(crate) fn get_or_make(
        &self,
        entered: &Entered,
        make: impl FnOnce() -> Result<T, Status>,
    ) -> Result<T, Status> {
        let mut kept = lock(&self.0);
        match *kept {
            Some((context, value)) if context == entered.context => Ok(value),
            _ => Ok(kept.insert((entered.context, make()?)).1),
        }
    }
}
