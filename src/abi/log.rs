//! Forwards the `log` crate to `fi_log`, so that `FI_LOG_LEVEL` and `FI_LOG_PROV` work.

use std::ffi::{CString, c_int};

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::provider;
use crate::{os::cancel::Uncancellable, sys};

struct Forward;

fn fabric_level(level: Level) -> sys::fi_log_level {
    match level {
        Level::Error | Level::Warn => sys::FI_LOG_WARN,
        Level::Info => sys::FI_LOG_INFO,
        Level::Debug | Level::Trace => sys::FI_LOG_DEBUG,
    }
}

fn is_enabled(level: Level) -> bool {
    // SAFETY: the provider is static, and is filled in before `install`.
    unsafe { sys::fi_log_enabled(provider::raw(), fabric_level(level), sys::FI_LOG_CORE) != 0 }
}

impl Log for Forward {
    fn enabled(&self, metadata: &Metadata) -> bool {
        is_enabled(metadata.level())
    }

    fn log(&self, record: &Record) {
        let _uncancellable = Uncancellable::begin();
        if !self.enabled(record.metadata()) {
            return;
        }
        let to_c = |text: &str| CString::new(text.replace('\0', "\\0")).unwrap_or_default();
        let module = to_c(record.target().rsplit("::").next().unwrap_or_default());
        let text = to_c(&record.args().to_string());
        let (level, line, format) =
            (fabric_level(record.level()), record.line().unwrap_or(0) as c_int, c"%s\n".as_ptr());
        // SAFETY: the provider is static, and the format takes the one string that follows it.
        unsafe { sys::fi_log(provider::raw(), level, sys::FI_LOG_CORE, module.as_ptr(), line, format, text.as_ptr()) };
    }

    fn flush(&self) {}
}

pub fn install() {
    // It is there already if libfabric initialises the provider again.
    let _ = log::set_logger(&Forward);
    log::set_max_level(if is_enabled(Level::Debug) { LevelFilter::Debug } else { LevelFilter::Info });
}

/// Stops calling into a libfabric that is shutting down.
pub fn silence() {
    log::set_max_level(LevelFilter::Off);
}
