//! A report as text for people.

use std::fmt::{self, Display, Formatter};

use super::{Oldest, Peer, Report, Tally, WorkerName};

/// Shows a report with each peer's rates since an earlier one.
#[derive(Clone, Copy, Debug)]
pub struct Rates<'a> {
    report: &'a Report,
    earlier: Option<&'a Report>,
}

impl Report {
    /// Shows it with the rates since `earlier`, which is of the same worker.
    pub fn with_rates<'a>(&'a self, earlier: &'a Self) -> Rates<'a> {
        let earlier = Some(earlier).filter(|it| it.time_ms < self.time_ms);
        Rates {
            report: self,
            earlier,
        }
    }

    fn name_of(&self, id: u64) -> String {
        let peer = self.peers.iter().chain(&self.ended).find(|it| it.id == id);
        (peer.and_then(|it| it.worker.as_ref()))
            .map_or("a peer that has gone".into(), ToString::to_string)
    }
}

impl Display for WorkerName {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "worker {}", self.id)?;
        match (self.process, &self.host) {
            (Some(process), Some(host)) => write!(f, " (process {process} on {host})"),
            _ => Ok(()),
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Rates {
            report: self,
            earlier: None,
        }
        .fmt(f)
    }
}

impl Display for Rates<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.report;
        writeln!(f, "{}", report.worker)?;
        writeln!(f, "  devices: {}", report.devices.join(", "))?;

        let counters = report.counters.iter().filter(|it| *it.1 > 0);
        let counters: Vec<_> = counters
            .map(|(name, value)| format!("{name} {value}"))
            .collect();
        if !counters.is_empty() {
            writeln!(f, "  counters: {}", counters.join(", "))?;
        }
        for peer in report.peers.iter().chain(&report.ended) {
            self.write_peer(peer, f)?;
        }
        write_list(
            f,
            "  ",
            "receives that no message has matched",
            &report.receives,
            |it| {
                let mask = it
                    .mask
                    .as_ref()
                    .map_or(String::new(), |it| format!(" under mask {it}"));
                let source = it.source.map_or("any peer".into(), |it| report.name_of(it));
                format!(
                    "{}{mask}, up to {} bytes, from {source}",
                    tag(&it.tag),
                    it.len
                )
            },
        )?;
        write_list(
            f,
            "  ",
            "messages that no receive has matched",
            &report.unexpected,
            |it| {
                format!(
                    "{}, {} bytes, from {}",
                    tag(&it.tag),
                    it.len,
                    report.name_of(it.source)
                )
            },
        )?;
        (report.left_out.iter()).try_for_each(|reason| writeln!(f, "  left out: {reason}"))
    }
}

impl Rates<'_> {
    fn write_peer(&self, peer: &Peer, f: &mut Formatter<'_>) -> fmt::Result {
        let name = peer
            .worker
            .as_ref()
            .map_or("a listener".into(), ToString::to_string);
        writeln!(f, "  peer {name}: {}", peer.state)?;
        if let Some(failure) = &peer.failure {
            writeln!(f, "    {failure}")?;
        }
        for lane in &peer.lanes {
            let bytes = lane
                .bytes
                .map_or(String::new(), |it| format!(", {it} bytes"));
            writeln!(f, "    lane {}: {}{bytes}", lane.name, lane.state)?;
        }
        self.write_tally(("sent", "messages"), peer, |it| it.sent, f)?;
        self.write_tally(("received", "messages"), peer, |it| it.received, f)?;
        self.write_tally(
            ("made", "puts, gets and atomics"),
            peer,
            |it| it.accesses,
            f,
        )?;
        for reason in &peer.fallbacks {
            writeln!(f, "    fall-back: {reason}")?;
        }
        for reason in &peer.waits {
            writeln!(f, "    waiting: {reason}")?;
        }
        write_list(f, "    ", "unfinished operations", &peer.operations, |it| {
            let tag = it
                .tag
                .as_ref()
                .map_or(String::new(), |it| format!(" with tag {it}"));
            format!(
                "{} of {} bytes{tag} waits for {}",
                it.kind, it.len, it.waits_for
            )
        })
    }

    fn write_tally(
        &self,
        (verb, things): (&str, &str),
        peer: &Peer,
        tally_of: fn(&Peer) -> Tally,
        f: &mut Formatter<'_>,
    ) -> fmt::Result {
        let Tally { count, bytes } = tally_of(peer);
        if count == 0 {
            return Ok(());
        }
        write!(f, "    {verb} {count} {things}, {bytes} bytes")?;
        if let Some(earlier) = self.earlier {
            let before = earlier
                .peers
                .iter()
                .find(|it| it.id == peer.id)
                .map(tally_of);
            let before = before.unwrap_or_default();
            let seconds = (self.report.time_ms - earlier.time_ms) as f64 / 1e3;
            let rate = |now: u64, then| now.saturating_sub(then) as f64 / seconds;
            let (count, bytes) = (rate(count, before.count), rate(bytes, before.bytes));
            write!(
                f,
                " ({count:.0}/s, {:.1} MiB/s)",
                bytes / f64::from(1 << 20)
            )?;
        }
        writeln!(f)
    }
}

fn tag(tag: &Option<String>) -> String {
    tag.as_ref()
        .map_or("no tag".into(), |it| format!("tag {it}"))
}

fn write_list<T>(
    f: &mut Formatter<'_>,
    indent: &str,
    title: &str,
    list: &Oldest<T>,
    describe: impl Fn(&T) -> String,
) -> fmt::Result {
    if list.count > 0 {
        let part = if list.count > list.entries.len() {
            ", the oldest of them"
        } else {
            ""
        };
        writeln!(f, "{indent}{title}: {}{part}", list.count)?;
    }
    (list.entries.iter()).try_for_each(|it| writeln!(f, "{indent}  {}", describe(it)))
}
