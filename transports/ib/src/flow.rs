//! Flow control: each endpoint spends a window of active messages, which its peer refills.

use crate::path::Path;

/// What an endpoint without a window tells an operator.
pub(crate) const CLOSED_WINDOW: &str =
    "its flow-control window is closed until the peer calls progress";

/// The window's size and thresholds, which an interface's endpoints share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) enabled: bool,
    pub(crate) size: i16,
    /// What is left of the window when the sender asks for a grant in passing. RC only.
    pub(crate) soft: i16,
    /// What is left when it asks for one at once.
    pub(crate) hard: i16,
}

impl Flow {
    pub(crate) const DISABLED: Self = Self {
        enabled: false,
        size: i16::MAX,
        soft: 0,
        hard: 0,
    };

    pub(crate) fn new(path: &Path, soft_share: Option<f64>) -> Self {
        if !path.reliable.fc_enable {
            return Self::DISABLED;
        }
        let size = path.reliable.fc_wnd_size.min(path.ib.receive_buffers()) as i16;
        let threshold = |share: f64| ((f64::from(size) * share) as i16).max(1);
        Self {
            enabled: true,
            size,
            soft: soft_share.map_or(0, threshold),
            hard: threshold(path.reliable.fc_hard_thresh),
        }
    }

    /// Whether an endpoint with `window` left may send a message.
    #[inline]
    pub(crate) fn is_open(&self, window: i16) -> bool {
        window > 0 || !self.enabled
    }

    /// Like [`is_open`](Self::is_open), for a message about to be sent. Without flow control the
    /// window is still spent, which spares the fast path a branch, so it is refilled here.
    pub(crate) fn admit(&self, window: &mut i16) -> bool {
        if !self.enabled && *window <= self.hard {
            *window = i16::MAX;
        }
        *window > 0
    }
}
