//! The settings of the log, and a subscriber that obeys them.
//!
//! The library only emits [`tracing`] events. A Rust program shows them with a subscriber of its
//! own; `init`, behind the feature `subscriber`, is for programs that have none.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    fmt::{self, Display},
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    panic::Location,
    process,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::SetupError;

ucrux_config::choices! {
    /// How much is logged. UCX's finer levels are aliases.
    #[non_exhaustive]
    pub enum LogLevel {
        /// Nothing: the library never ends a process.
        Fatal = "fatal",
        /// Failures.
        Error = "error",
        /// Also what a user should put right.
        Warn = "warn",
        /// Also what explains a choice or a refusal.
        Info = "info" | "diag",
        /// Also the lives of objects.
        Debug = "debug",
        /// Everything.
        Trace = "trace" | "req" | "data" | "async" | "func" | "poll",
    }
}

ucrux_config::settings! {
    /// Logging.
    ///
    /// These apply to the `ucrux` command. A Rust program gets the same events through its own
    /// `tracing` subscriber.
    pub struct LogSettings in ["LOG_"] {
        /// The least severe messages that are logged.
        level: LogLevel = "warn";
        /// The file to append to, or `stdout`; standard error if empty or `stderr`. In a file's
        /// name, `%p` stands for the process id and `%h` for the host's name.
        file: String = "";
    }
}

/// Logs a warning unless the process has logged the same before. It is for what a setting or a
/// device causes again in each context or worker.
pub fn warn_once(message: impl Display) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let message = message.to_string();
    if tracing::enabled!(tracing::Level::WARN) && crate::lock(&LOGGED).insert(message.clone()) {
        tracing::warn!(target: "ucrux", "{message}");
    }
}

/// Warnings that many peers may cause at once. Of those from one place in the code, the first few in a
/// minute are logged, and the rest are summarised.
#[derive(Debug, Default)]
pub struct Warnings {
    repeats: RefCell<BTreeMap<&'static Location<'static>, Repeats>>,
    /// When the minute began, and when the last summary was.
    times: Cell<Option<(Instant, Instant)>>,
}

#[derive(Debug, Default)]
struct Repeats {
    logged: u32,
    skipped: u64,
    last: String,
}

impl Warnings {
    const LOGGED: u32 = 8;

    /// Logs `message`, or keeps it for a summary.
    #[track_caller]
    pub fn warn(&self, message: fmt::Arguments<'_>) {
        let mut repeats = self.repeats.borrow_mut();
        let repeats = repeats.entry(Location::caller()).or_default();
        if repeats.logged < Self::LOGGED {
            repeats.logged += 1;
            tracing::warn!(target: "ucrux", "{message}");
        } else {
            (repeats.skipped, repeats.last) = (repeats.skipped + 1, message.to_string());
        }
    }

    /// Logs the last of each kind that was skipped, and how many were.
    pub fn summarise(&self) {
        for Repeats { skipped, last, .. } in self.repeats.borrow_mut().values_mut() {
            match std::mem::take(skipped) {
                0 => {}
                1 => tracing::warn!(target: "ucrux", "{last}"),
                count => tracing::warn!(target: "ucrux", "{last} (and {} more like it)", count - 1),
            }
        }
    }

    /// The same, at most once a second.
    pub fn summarise_if_due(&self, now: Instant) {
        let (mut start, mut last) = self.times.get().unwrap_or((now, now));
        if now >= last + Duration::from_secs(1) {
            self.summarise();
            last = now;
            if now >= start + Duration::from_secs(60) {
                self.repeats.borrow_mut().clear();
                start = now;
            }
        }
        self.times.set(Some((start, last)));
    }
}

/// Appends `text` to `stdout`, `stderr` or a file that is named as in `LOG_FILE`.
///
/// It takes no lock of the standard streams, which another thread may hold while this one exits.
pub fn append(name: &str, text: &str) -> Result<(), SetupError> {
    let file = match name {
        "stdout" => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        "stderr" => io::stderr().as_fd().try_clone_to_owned().map(File::from),
        _ => Ok(open_to_append(name)?),
    };
    let written = file.and_then(|mut file| file.write_all(text.as_bytes()));
    written.map_err(|error| SetupError::os(format_args!("write to {name:?}"), error))
}

fn open_to_append(name: &str) -> Result<File, SetupError> {
    let path = (name.strip_prefix("file:").unwrap_or(name))
        .replace("%p", &process::id().to_string())
        .replace("%h", &rustix::system::uname().nodename().to_string_lossy());
    let file = File::options().create(true).append(true).open(&path);
    file.map_err(|error| SetupError::os(format_args!("open {path:?}"), error))
}

#[cfg(feature = "subscriber")]
pub use subscriber::init;

#[cfg(feature = "subscriber")]
mod subscriber {
    use std::io;

    use tracing::level_filters::LevelFilter;
    use tracing_subscriber::fmt::writer::BoxMakeWriter;
    use ucrux_config::Config;

    use super::{LogLevel, LogSettings};
    use crate::SetupError;

    /// Sends the process's events where `config` says, unless it has a subscriber already.
    ///
    /// # Errors
    ///
    /// If a setting is bad. A file that cannot be opened gives way to standard error.
    pub fn init(config: &Config) -> Result<(), SetupError> {
        let settings: LogSettings = config.read()?;
        let level = match settings.level {
            LogLevel::Fatal => LevelFilter::OFF,
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
            LogLevel::Trace => LevelFilter::TRACE,
        };
        let (writer, failure) = match open(&settings.file) {
            Ok(writer) => (writer, None),
            Err(error) => (BoxMakeWriter::new(io::stderr), Some(error)),
        };
        // Reporting a failed write would go to standard error, and panic if that failed too.
        let subscriber = tracing_subscriber::fmt()
            .log_internal_errors(false)
            .with_ansi(false)
            .with_max_level(level)
            .with_writer(writer);
        let _ = tracing::subscriber::set_global_default(subscriber.finish());
        if let Some(error) = failure {
            super::warn_once(format_args!(
                "{error}; logging to standard error in place of the LOG_FILE"
            ));
        }
        Ok(())
    }

    fn open(name: &str) -> Result<BoxMakeWriter, SetupError> {
        match name {
            "" | "stderr" => return Ok(BoxMakeWriter::new(io::stderr)),
            "stdout" => return Ok(BoxMakeWriter::new(io::stdout)),
            _ => {}
        }
        super::open_to_append(name).map(BoxMakeWriter::new)
    }
}
