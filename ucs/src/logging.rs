//! The settings of the log, and a subscriber that obeys them.
//!
//! The library only emits [`tracing`] events. A Rust program shows them with a subscriber of its
//! own; `init`, behind the feature `subscriber`, is for programs that have none.

use std::{collections::BTreeSet, fmt::Display, sync::Mutex};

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
        tracing::warn!("{message}");
    }
}

#[cfg(feature = "subscriber")]
pub use subscriber::init;

#[cfg(feature = "subscriber")]
mod subscriber {
    use std::{fs, io, process};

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
            .with_max_level(level)
            .with_writer(writer);
        let _ = tracing::subscriber::set_global_default(subscriber.finish());
        if let Some(error) = failure {
            super::warn_once(format_args!("{error}; logging to standard error"));
        }
        Ok(())
    }

    fn open(name: &str) -> Result<BoxMakeWriter, SetupError> {
        match name {
            "" | "stderr" => return Ok(BoxMakeWriter::new(io::stderr)),
            "stdout" => return Ok(BoxMakeWriter::new(io::stdout)),
            _ => {}
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let path = (name.strip_prefix("file:").unwrap_or(name))
            .replace("%p", &process::id().to_string())
            .replace("%h", host.trim());
        let file = fs::File::options().create(true).append(true).open(&path);
        file.map(BoxMakeWriter::new)
            .map_err(|error| SetupError::os(format_args!("open {path:?}, the LOG_FILE"), error))
    }
}
