//! The thread behind `FI_PROGRESS_AUTO`. It sleeps until an endpoint has work.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::JoinHandle,
};

use super::{Blocking, ProgressSet};
use crate::{
    base::{Error, Result},
    os::{
        fork::{OwnThread, Owner},
        process,
    },
};

pub struct ProgressThread {
    progress_set: Arc<ProgressSet>,
    stop: Arc<AtomicBool>,
    thread: Option<(JoinHandle<()>, OwnThread)>,
    owner: Owner,
}

fn run(progress_set: &ProgressSet, stop: &AtomicBool) {
    let mut blocking = Blocking::new(None);
    loop {
        let working = OwnThread::hold_off_forks();
        let turn = blocking.turn(progress_set, || {
            progress_set.progress(|| false);
            stop.load(SeqCst).then_some(())
        });
        if matches!(turn, std::task::Poll::Ready(Ok(()))) {
            return;
        } else if turn.is_ready() {
            // It takes none of the application's signals, but libc has some of its own, as for `setuid`.
            blocking = Blocking::new(None);
        }
        drop(working);
        blocking.sleep();
    }
}

impl ProgressThread {
    pub fn start(progress_set: Arc<ProgressSet>) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let (driven, stopped) = (progress_set.clone(), stop.clone());
        let thread = process::spawn_quietly("weft-progress", move || run(&driven, &stopped)).map_err(|error| {
            log::warn!("cannot start the thread for automatic progress: {error}; see RLIMIT_NPROC (ulimit -u)");
            Error::FI_ENOMEM
        })?;
        Ok(Self { progress_set, stop, thread: Some((thread, OwnThread::count())), owner: Owner::current() })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let Some((thread, counted)) = self.thread.take() else { return };
        if self.owner.is_inherited() {
            // A forked child has no such thread.
            return std::mem::forget((thread, counted));
        }
        drop(counted);
        self.stop.store(true, SeqCst);
        self.progress_set.wake();
        if thread.join().is_err() {
            log::warn!("the thread for automatic progress had failed");
        }
    }
}
