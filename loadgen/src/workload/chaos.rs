//! Draws a schedule of faults from a seed.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{Acks, Driver, Fault, FaultKind, Harm, Target, Workload};

/// The first fault of any schedule fits in the shortest.
const DURATIONS: RangeInclusive<Duration> = Duration::from_secs(12)..=Duration::from_secs(24 * 3600);
/// Two faults that overlap last up to 17 s together. A record that outlives this has met a cluster that was stuck.
const SHORTEST_DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);
/// Calm at the start and at the end.
const MARGIN: Duration = Duration::from_secs(1);
/// From a heal to the next fault, in tenths of a second.
const PAUSE: RangeInclusive<u32> = 20..=50;
/// One in so many of the faults that allow it gets a second while it lasts.
const OVERLAP_ODDS: u32 = 3;

/// What the schedule must not ask too much of.
struct Setup<'a> {
    workload: &'a Workload,
    brokers: usize,
    /// The brokers', as `key=value`.
    settings: &'a [String],
}

/// Kinds come like cards from a deck, so that each has its turn before any has a second. With transactions a
/// `kill-mid-commit` lies on top, so that even the shortest run has one.
pub(crate) fn draw(seed: u64, workload: &Workload, brokers: usize, settings: &[String]) -> Result<Vec<Fault>> {
    let setup = Setup { workload, brokers, settings };
    setup.check()?;
    let kinds: Vec<_> = FaultKind::value_variants().iter().copied().filter(|&kind| setup.allows(kind)).collect();
    // Whichever broker is harmed already, one of three replicas is still a follower.
    let is_second = |kind: &FaultKind| can_overlap(*kind) && kind.target() == Some(Target::Follower);
    let seconds: Vec<_> = kinds.iter().copied().filter(is_second).filter(|_| setup.replicas() >= 3).collect();

    let mut random = fastrand::Rng::with_seed(seed);
    let mut deck = Vec::from_iter(kinds.iter().copied().find(|&kind| kind == FaultKind::KillMidCommit));
    let (mut schedule, mut at) = (Vec::new(), MARGIN);
    loop {
        let Some(kind) = deck.pop() else {
            deck.clone_from(&kinds);
            random.shuffle(&mut deck);
            continue;
        };
        let first = Fault { kind, at, length: length(kind, &mut random) };
        let second = random.choice(&seconds).filter(|_| can_overlap(kind) && random.u32(..OVERLAP_ODDS) == 0);
        let second = second.map(|&kind| {
            let delay = first.length * random.u32(..10) / 10;
            Fault { kind, at: at + delay, length: length(kind, &mut random) }
        });
        at = second.map_or(first.end(), |second| second.end().max(first.end())) + tenths(PAUSE, &mut random);
        for fault in [first].into_iter().chain(second) {
            if fault.end() + MARGIN > workload.duration {
                return Ok(schedule);
            }
            schedule.push(fault);
        }
    }
}

/// The others need a particular broker unharmed, or all of them.
fn can_overlap(kind: FaultKind) -> bool {
    matches!(kind.target(), Some(Target::Leader | Target::Follower)) && !kind.goes_alone() && kind != FaultKind::CutLink
}

/// On both sides of the default timeouts: 1.5 s for a session, and 5 s for a follower's lag or a write.
fn length(kind: FaultKind, random: &mut fastrand::Rng) -> Duration {
    let range = match kind.harm() {
        Harm::Kill | Harm::Stop | Harm::Wipe => 1..=40,
        Harm::Freeze | Harm::Cut => 3..=70,
        Harm::Stall => 30..=90,
    };
    tenths(range, random)
}

fn tenths(range: RangeInclusive<u32>, random: &mut fastrand::Rng) -> Duration {
    Duration::from_millis(100) * random.u32(range)
}

impl Setup<'_> {
    fn check(&self) -> Result<()> {
        let Workload { duration, acks, driver, delivery_timeout, .. } = self.workload;
        ensure!(DURATIONS.contains(duration), "--chaos needs a --duration of 12s to 24h");
        ensure!(
            *delivery_timeout >= SHORTEST_DELIVERY_TIMEOUT,
            "--chaos needs a --delivery-timeout of {SHORTEST_DELIVERY_TIMEOUT:?} or more, to outlast its faults"
        );
        ensure!(*driver == Driver::Native, "--chaos needs the native driver");
        ensure!(*acks == Acks::All, "--chaos needs --acks all: no other promises to survive a change of leader");
        let unclean = self.setting("unclean.leader.election.enable");
        ensure!(
            !unclean.is_some_and(|value| value.eq_ignore_ascii_case("true")),
            "--chaos needs unclean.leader.election.enable=false: an unclean election may lose acknowledged records"
        );
        Ok(())
    }

    fn replicas(&self) -> usize {
        self.workload.replicas.map_or(self.brokers.min(3), usize::from)
    }

    /// The topics' own, or else the brokers'.
    fn setting(&self, name: &str) -> Option<&str> {
        let mut of_brokers = self.settings.iter().filter_map(|text| crate::split_setting(text).ok());
        let of_brokers = of_brokers.rfind(|(key, _)| *key == name).map(|(_, value)| value);
        self.workload.topic_settings.get(name).map(String::as_str).or(of_brokers)
    }

    fn allows(&self, kind: FaultKind) -> bool {
        let is_below = |name, least: usize| self.setting(name).and_then(|it| it.parse().ok()).unwrap_or(least) < least;
        let has_one_copy_at_times = self.replicas() < 3
            || is_below("min.insync.replicas", 2)
            || is_below("offsets.topic.replication.factor", 3)
            || is_below("transaction.state.log.replication.factor", 3)
            || is_below("transaction.state.log.min.isr", 2);
        self.brokers >= kind.fewest_brokers()
            && (self.workload.groups || !kind.needs_groups())
            && (self.workload.transactional > 0 || kind != FaultKind::KillMidCommit)
            && (self.replicas() > 1 || kind.target() != Some(Target::Follower))
            && !(has_one_copy_at_times && kind.harm() == Harm::Wipe)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn long() -> Workload {
        Workload { duration: Duration::from_secs(1800), ..Workload::default() }
    }

    fn kinds(workload: &Workload, brokers: usize, setting: &str) -> BTreeSet<String> {
        draw(1, workload, brokers, &[setting.to_owned()]).unwrap().iter().map(|it| it.kind.to_string()).collect()
    }

    #[test]
    fn a_seed_stands_for_one_schedule_which_a_longer_run_continues() {
        let schedule =
            |seed, seconds| draw(seed, &Workload { duration: Duration::from_secs(seconds), ..long() }, 3, &[]).unwrap();
        assert_ne!(schedule(7, 600), schedule(8, 600));
        assert!(schedule(7, 1800).starts_with(&schedule(7, 600)));
        assert!((0..1000).all(|seed| !schedule(seed, DURATIONS.start().as_secs()).is_empty()));
    }

    #[test]
    fn at_most_two_faults_meet_and_never_with_a_wipe() {
        for seed in 0..20 {
            let (schedule, mut pairs) = (draw(seed, &long(), 3, &[]).unwrap(), 0);
            for (index, fault) in schedule.iter().enumerate() {
                match schedule[fault.predecessors(&schedule[..index], true)..index] {
                    [] => assert!(schedule[..index].iter().all(|earlier| earlier.end() < fault.at)),
                    [other] if other.kind.harm() != Harm::Wipe && fault.kind.harm() != Harm::Wipe => pairs += 1,
                    ref others => panic!("{fault} meets {others:?}"),
                }
            }
            assert!(pairs > 10 && schedule.is_sorted_by_key(|fault| fault.at), "{pairs}");
            assert!((1770..1800).contains(&schedule.last().unwrap().end().as_secs()));
        }
    }

    #[test]
    fn every_kind_is_drawn_that_the_setup_can_survive() {
        let all = FaultKind::value_variants().len();
        assert_eq!(kinds(&Workload { groups: true, transactional: 1, ..long() }, 3, "shards=1").len(), all);
        assert_eq!(kinds(&long(), 3, "shards=1").len(), all - 3);
        let alone = ["freeze-leader", "kill-all", "kill-controller", "kill-leader", "restart", "stall-leader"];
        assert_eq!(Vec::from_iter(kinds(&long(), 1, "shards=1")), alone);

        let lax = Workload { topic_settings: [("min.insync.replicas".into(), "1".into())].into(), ..long() };
        for (workload, brokers, setting) in [
            (Workload { replicas: Some(2), ..long() }, 3, "shards=1"),
            (long(), 2, "shards=1"),
            (long(), 3, "min.insync.replicas=1"),
            (long(), 3, "offsets.topic.replication.factor=1"),
            (lax, 3, "min.insync.replicas=2"),
        ] {
            assert!(!kinds(&workload, brokers, setting).iter().any(|kind| kind.starts_with("wipe")), "{setting}");
        }
    }

    #[test]
    fn even_the_shortest_run_with_transactions_has_a_kill_in_mid_commit() {
        let workload = Workload { transactional: 1, duration: *DURATIONS.start(), ..long() };
        assert!((0..100).all(|seed| draw(seed, &workload, 3, &[]).unwrap()[0].kind == FaultKind::KillMidCommit));
    }

    #[test]
    fn a_setup_that_promises_nothing_is_refused() {
        for (workload, setting, expected) in [
            (Workload { acks: Acks::Leader, ..long() }, "shards=1", "--acks all"),
            (Workload { duration: Duration::from_secs(5), ..long() }, "shards=1", "12s to 24h"),
            (Workload { delivery_timeout: Duration::from_secs(5), ..long() }, "shards=1", "30s or more"),
            (long(), "unclean.leader.election.enable=true", "unclean election"),
        ] {
            let message = draw(1, &workload, 3, &[setting.to_owned()]).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
