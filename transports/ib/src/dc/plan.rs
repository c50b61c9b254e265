//! The DCIs that the settings ask for, as far as the card has them.

use ucrux_ucs::logging::warn_once;

use crate::{
    mlx5::Streams,
    settings::{DcSettings, Policy},
    verbs::Port,
};

#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) policy: Policy,
    /// DCIs that many endpoints use at once.
    pub(super) shared: u16,
    /// The stream channels of those.
    pub(super) streams: Option<Streams>,
    /// The most DCIs that endpoints take in turns.
    pub(super) exclusive: u16,
}

impl Plan {
    pub(super) fn new(port: &Port, settings: &DcSettings) -> Self {
        let (mut policy, mut streams) = (settings.tx_policy, None);
        if matches!(policy, Policy::HwDcs | Policy::DcsHybrid) && settings.num_dci_channels > 1 {
            streams = Streams::fit(port, settings.num_dci_channels);
            if streams.is_none() {
                // On a single channel, one slow peer would stop the traffic to all others.
                warn_once(format_args!(
                    "{} has no DCI stream channels for DC_TX_POLICY={policy}; using dcs_quota",
                    port.name
                ));
                policy = Policy::DcsQuota;
            }
        }
        let (shared, exclusive) = match policy {
            Policy::Dcs | Policy::DcsQuota => (0, settings.num_dci),
            Policy::DcsHybrid => (1, settings.num_dci),
            Policy::Random => (settings.num_dci, 0),
            Policy::HwDcs => (1, 0),
        };
        Self {
            policy,
            shared,
            streams,
            exclusive,
        }
    }

    pub(super) fn max_dcis(self) -> u16 {
        self.shared + self.exclusive
    }
}
