//! Reading what the library logs.

use std::{
    io,
    sync::{Arc, Mutex},
};

#[derive(Clone, Default)]
struct Text(Arc<Mutex<Vec<u8>>>);

impl io::Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The warnings and errors that this thread logs during `action`. Call it in a process of its own:
/// `tracing` silences a line for good if another thread, which has no subscriber, reaches it first.
pub fn logged(action: impl FnOnce()) -> String {
    logged_from(tracing::Level::WARN, action)
}

/// Like [`logged`], from `level` up.
pub fn logged_from(level: tracing::Level, action: impl FnOnce()) -> String {
    let text = Text::default();
    let writer = text.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(move || writer.clone());
    tracing::subscriber::with_default(subscriber.finish(), action);
    String::from_utf8_lossy(&text.0.lock().unwrap()).into_owned()
}
