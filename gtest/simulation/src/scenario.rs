//! What a seed decides before the first step.

use fastrand::Rng;

use crate::{Links, MemoryAccess, Profile, actions::ACTIONS};

/// The least `EAGER_WINDOW` that there is, which every worker has.
pub(crate) const WINDOW: usize = 64 << 10;
/// The ticks after which a worker that [times out](NodeOptions::times_out) does so.
pub(crate) const CONNECT_TIMEOUT: u32 = 30;
/// No receive queue is shorter.
pub(crate) const MIN_RECEIVE_QUEUE: usize = 4;

#[derive(Debug)]
pub(crate) struct Scenario {
    pub(crate) profile: Profile,
    pub(crate) nodes: Vec<NodeOptions>,
    pub(crate) steps: usize,
    /// Of [`ACTIONS`]. Many are zero, so that the others meet often, and so that many runs have no
    /// fault that would excuse a failure.
    pub(crate) weights: Vec<u32>,
    /// How many in a hundred steps are progress calls, and how many payloads are long.
    pub(crate) progress_share: u8,
    pub(crate) long_share: u8,
    /// How many in a hundred steps change a link's condition.
    pub(crate) cut_share: u8,
    /// A link that may go silent, and never breaks. Without one, any connection could fail.
    pub(crate) sound_link: Option<usize>,
    pub(crate) has_deaths: bool,
    pub(crate) datatypes_fail: bool,
}

#[derive(Debug)]
pub(crate) struct NodeOptions {
    pub(crate) settings: String,
    /// The length of its send queue and its receive queue, if they are short.
    pub(crate) queues: Option<usize>,
    pub(crate) has_callbacks: bool,
    pub(crate) times_out: bool,
    /// How often it calls progress, against the others.
    pub(crate) speed: u32,
}

/// One of `choices`.
pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// True once in `times`.
pub(crate) fn one_in(rng: &mut Rng, times: u8) -> bool {
    rng.u8(..times) == 0
}

/// An index of `weights`, which are not all zero.
pub(crate) fn weighted(rng: &mut Rng, mut weights: impl Iterator<Item = u32> + Clone) -> usize {
    let mut left = rng.u32(..weights.clone().sum::<u32>());
    let found = weights.position(|weight| left.checked_sub(weight).map(|it| left = it).is_none());
    found.expect("it is below the sum")
}

impl Scenario {
    pub(crate) fn new(rng: &mut Rng) -> Self {
        let accesses = [MemoryAccess::None, MemoryAccess::Rdma, MemoryAccess::Loans];
        let mut weights: Vec<_> = (ACTIONS.iter())
            .map(|(weight, _)| weight * pick(rng, &[0, 0, 1, 1, 3]))
            .collect();
        weights[0] = weights[0].max(1);
        let several = [
            Links::Alike(2),
            Links::Alike(3),
            Links::PairedAndSlow(1),
            Links::PairedAndSlow(2),
        ];
        let links = if one_in(rng, 2) {
            Links::One
        } else {
            pick(rng, &several)
        };
        let profile = Profile {
            links,
            memory_access: pick(rng, &accesses[..if links == Links::One { 3 } else { 2 }]),
            max_packet: pick(rng, &[1024, 4096, 8192]),
            send_queue: pick(rng, &[1, 2, 8, 64]),
            max_delay: pick(rng, &[0, 3, 20]),
            refuses_copies: one_in(rng, 4),
            is_inter_host: links != Links::One || one_in(rng, 2),
        };
        Self {
            profile,
            nodes: (0..rng.usize(2..=4))
                .map(|_| NodeOptions::new(rng))
                .collect(),
            steps: pick(rng, &[30, 150, 400]),
            weights,
            progress_share: pick(rng, &[30, 60, 85]),
            long_share: pick(rng, &[5, 30, 70]),
            cut_share: match links {
                Links::One if profile.is_connectionless() => pick(rng, &[0, 2]),
                Links::One => 0,
                _ => pick(rng, &[0, 2, 10]),
            },
            // Pairs cannot be connected without the slow link.
            sound_link: match links {
                Links::One => None,
                Links::PairedAndSlow(slow) => Some(slow),
                _ => Some(rng.usize(..links.count())),
            },
            has_deaths: one_in(rng, 3),
            datatypes_fail: one_in(rng, 6),
        }
    }

    /// Whether a peer's only link may break.
    pub(crate) fn has_outages(&self) -> bool {
        self.cut_share > 0 && self.sound_link.is_none()
    }

    /// Whether a card's atomic may be lost with its link.
    pub(crate) fn loses_atomics(&self) -> bool {
        self.cut_share > 0 && self.profile.memory_access == MemoryAccess::Rdma
    }
}

impl NodeOptions {
    fn new(rng: &mut Rng) -> Self {
        let times_out = one_in(rng, 16);
        let settings = format!(
            "EAGER_WINDOW={WINDOW} UNEXPECTED_BUDGET={} MAX_UNMATCHED={} RNDV_THRESH={} \
             ZCOPY_THRESH={} CONNECT_TIMEOUT={}",
            pick(rng, &["0", "0", "20k", "64m"]),
            pick(rng, &[1, 3, 1000]),
            pick(rng, &["1", "3k", "auto", "auto"]),
            pick(rng, &["1k", "auto"]),
            if times_out {
                format!("{CONNECT_TIMEOUT}us")
            } else {
                "inf".into()
            },
        );
        Self {
            settings,
            queues: one_in(rng, 5).then(|| MIN_RECEIVE_QUEUE + rng.usize(..4)),
            has_callbacks: rng.bool(),
            times_out,
            speed: pick(rng, &[1, 8, 8]),
        }
    }
}
