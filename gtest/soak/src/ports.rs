//! Two ports of the software adapter, of which one at a time goes down.

use std::{fs, thread, time::Duration};

use tempfile::TempDir;

use crate::Outcome;

/// Every process notices a change of a port within this time.
const NOTICE: Duration = Duration::from_millis(50);

/// A port is down while the folder has a file with its device's name.
pub(crate) struct Ports(TempDir);

impl Ports {
    pub(crate) fn new() -> Outcome<Self> {
        Ok(Self(tempfile::tempdir()?))
    }

    pub(crate) fn settings(&self) -> [(&str, &str); 4] {
        [
            ("SOFTNIC_DEVICES", "cx5,cx5"),
            ("NET_DEVICES", "softnic0:1,softnic1:1"),
            (
                "SOFTNIC_DOWN_DIR",
                self.0.path().to_str().unwrap_or_default(),
            ),
            // Each fail-over is a warning.
            ("LOG_LEVEL", "error"),
        ]
    }

    pub(crate) fn bring_up(&self) -> Outcome {
        for file in fs::read_dir(&self.0)? {
            fs::remove_file(file?.path())?;
            thread::sleep(NOTICE);
        }
        Ok(())
    }

    /// Takes `port` down, and brings the other up.
    pub(crate) fn flap(&self, port: usize) -> Outcome {
        self.bring_up()?;
        Ok(fs::write(self.0.path().join(format!("softnic{port}")), "")?)
    }
}
