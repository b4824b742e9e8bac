//! The thread behind `FI_PROGRESS_AUTO`. It sleeps until an endpoint has work.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::JoinHandle,
};

use super::{WaitKind, Watch};
use crate::{
    base::{Error, Result},
    mem::Threading,
    os::process,
};

pub struct ProgressThread {
    watch: Arc<Watch>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    owner: u32,
}

impl ProgressThread {
    pub fn start() -> Result<Self> {
        let watch = Arc::new(Watch::new(Threading::CONCURRENT, WaitKind::Sleep)?);
        let stop = Arc::new(AtomicBool::new(false));
        let (driven, stopped) = (watch.clone(), stop.clone());
        let thread = process::spawn_quietly("weft-progress", move || {
            driven.wait(None, || {
                driven.progress(|| false);
                stopped.load(SeqCst).then_some(())
            });
        });
        let thread = thread.map_err(|error| {
            log::warn!("cannot start the thread for automatic progress: {error}; see RLIMIT_NPROC (ulimit -u)");
            Error::NO_MEMORY
        })?;
        Ok(Self { watch, stop, thread: Some(thread), owner: std::process::id() })
    }

    pub fn watch(&self) -> Arc<Watch> {
        self.watch.clone()
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.owner != std::process::id() {
            // A forked child has no such thread.
            return std::mem::forget(thread);
        }
        self.stop.store(true, SeqCst);
        self.watch.wake();
        if thread.is_some_and(|thread| thread.join().is_err()) {
            log::warn!("the thread for automatic progress had failed");
        }
    }
}
