//! What the Raft leader does for brokers: it proposes their requests, times their sessions, confirms their reads and
//! feeds the non-voters. All of this state belongs to one term, so a new leader starts every timer afresh.

mod members;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use millrace_wire::quorum::{
    Command, CommittedEntries, EndSession, OpenSession, QuorumMessage, SessionConfirm, SessionHeartbeat, SessionId,
    SessionState, TreeWrite,
};
use millrace_wire::{BrokerId, Incarnation, Revision};

use super::member::{MAX_MESSAGE_BYTES, Member, SNAPSHOT_PATIENCE};
use super::{Context, LinkEvent, raft_log};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Alive,
    /// Probed until it answers or is found dead.
    Suspect,
    /// The end of the session is still to be proposed, for this reason.
    Dead(&'static str),
    Ending,
}

struct Timer {
    session: SessionId,
    health: Health,
    heard_at: Instant,
    /// Counts ticks, so that a pause of this process does not count against the broker.
    silent_for: Duration,
    /// The sequence after the last write in this leader's log.
    next_sequence: u64,
    warned_of_twin: bool,
}

impl Timer {
    fn is_running(&self) -> bool {
        matches!(self.health, Health::Alive | Health::Suspect)
    }
}

#[derive(Default)]
pub(super) struct Leader {
    pub term: u64,
    timers: BTreeMap<BrokerId, Timer>,
    /// A session has newly come under suspicion.
    pub wants_probe: bool,
    /// Answers for the round of reads that is under way, and for the next.
    confirming: BTreeMap<BrokerId, SessionConfirm>,
    unconfirmed: BTreeMap<BrokerId, SessionConfirm>,
    round: u64,
    watches: BTreeMap<BrokerId, Revision>,
    /// The revision that each non-voter last said it had.
    watched: BTreeMap<BrokerId, Revision>,
    snapshots_sent: BTreeMap<BrokerId, Instant>,
    /// The voter that was last called on to take over, and when.
    heir: Option<(BrokerId, Instant)>,
    strays_at: Option<Instant>,
}

impl Leader {
    /// The mirror must have reached an entry of this term, so that it shows every earlier leader's decisions.
    pub fn new(term: u64, context: &mut Context) -> Self {
        let owners: Vec<_> =
            context.mirror.sessions.values().map(|it| (it.opened_by.broker, it.opened_by.incarnation)).collect();
        for (broker, incarnation) in owners {
            announce(term, broker, incarnation, context);
        }
        let mut leader = Self { term, ..Self::default() };
        leader.track_sessions(context);
        leader
    }

    pub fn suspects(&self) -> impl Iterator<Item = BrokerId> + '_ {
        self.timers.iter().filter(|(_, timer)| timer.health == Health::Suspect).map(|(broker, _)| *broker)
    }

    pub fn handle_message(
        &mut self,
        from: BrokerId,
        message: QuorumMessage,
        member: &mut Member,
        context: &mut Context,
    ) {
        match message {
            // A restarted non-voter has to find the leader before it can replace its old session.
            QuorumMessage::Heartbeat(SessionHeartbeat { incarnation, .. }) if is_twin(from, incarnation, context) => {
                announce(self.term, from, incarnation, context);
            }
            QuorumMessage::Heartbeat(heartbeat) => self.handle_heartbeat(from, heartbeat, context.now),
            QuorumMessage::Watch(watch) if !is_twin(from, watch.incarnation, context) => {
                self.watches.insert(from, watch.after);
                self.watched.insert(from, watch.after);
            }
            QuorumMessage::Voters(change) if context.mirror.allows(change) => {
                member.propose(&Command::Voters(change));
            }
            QuorumMessage::AskProgress(_) => context.send(from, self.progress(member, context)),
            QuorumMessage::Open(open) if open.broker == from => self.handle_open(open, member, context),
            QuorumMessage::Write(write) if write.broker == from => self.handle_write(write, member),
            QuorumMessage::End(end) if end.broker == from => {
                if let Some(timer) = self.timer(from, end.session).filter(|timer| timer.is_running()) {
                    timer.health = Health::Dead("it asked for that");
                }
            }
            _ => {}
        }
    }

    fn timer(&mut self, broker: BrokerId, session: SessionId) -> Option<&mut Timer> {
        self.timers.get_mut(&broker).filter(|timer| timer.session == session)
    }

    fn handle_heartbeat(&mut self, from: BrokerId, heartbeat: SessionHeartbeat, now: Instant) {
        let SessionHeartbeat { incarnation, mut session, token } = heartbeat;
        match self.timer(from, session).filter(|timer| timer.is_running()) {
            Some(timer) => (timer.heard_at, timer.silent_for) = (now, Duration::ZERO),
            None => session = SessionId::NONE,
        }
        // A later heartbeat's confirmation stands for the earlier ones too.
        self.unconfirmed
            .insert(from, SessionConfirm { term: self.term, incarnation, token, session, revision: Revision(0) });
    }

    fn handle_open(&mut self, open: OpenSession, member: &mut Member, context: &Context) {
        if context.mirror.admits(&open) {
            member.propose(&Command::Open(open));
        } else if let Some((old, timer)) =
            context.mirror.sessions.get(&open.broker).zip(self.timers.get_mut(&open.broker))
            && old.opened_by.directory != open.directory
            && timer.health == Health::Alive
            && !std::mem::replace(&mut timer.warned_of_twin, true)
        {
            let (id, new, old) = (open.broker, &open.endpoint, &old.opened_by.endpoint);
            tracing::warn!(
                "the broker at {new} must wait: broker.id={id} is in use at {old}, from another data directory"
            );
        }
    }

    fn handle_write(&mut self, write: TreeWrite, member: &mut Member) {
        if let Some(timer) = self.timer(write.broker, write.session)
            && timer.next_sequence == write.sequence
            && member.propose(&Command::Write(write))
        {
            timer.next_sequence += 1;
        }
    }

    pub fn handle_link(&mut self, peer: BrokerId, event: &LinkEvent, context: &Context) {
        if matches!(event, LinkEvent::Up { .. }) && context.mirror.strays.contains_key(&peer) {
            self.send_state(peer);
        }
        let Some((timer, session)) = self.timers.get_mut(&peer).zip(context.mirror.sessions.get(&peer)) else { return };
        let owner = &session.opened_by;
        timer.health = match (timer.health, event) {
            (Health::Alive, LinkEvent::Reset | LinkEvent::Refused) => {
                self.wants_probe = true;
                Health::Suspect
            }
            (Health::Suspect, LinkEvent::Refused) => Health::Dead("its peer port refuses connections"),
            (Health::Suspect, LinkEvent::Up { incarnation, .. }) if *incarnation == owner.incarnation => Health::Alive,
            (Health::Suspect, LinkEvent::Up { endpoint, .. }) if *endpoint == owner.endpoint => {
                Health::Dead("another process has taken its place")
            }
            (health, _) => health,
        };
    }

    pub fn tick(&mut self, tick: Duration, member: &mut Member, context: &mut Context) {
        for (broker, timer) in &mut self.timers {
            let Some(session) = context.mirror.sessions.get(broker) else { continue };
            let timeout = Duration::from_millis(session.opened_by.timeout_ms.into());
            timer.silent_for += tick;
            // The first tick may have come at once, and the broker's lease counts on the whole timeout.
            if timer.is_running() && timer.silent_for >= timeout && context.now >= timer.heard_at + timeout {
                timer.health = Health::Dead("no heartbeat came within broker.session.timeout.ms");
            }
        }
        self.snapshots_sent.retain(|_, sent| context.now < *sent + SNAPSHOT_PATIENCE);
        self.watched.retain(|broker, _| context.mirror.sessions.contains_key(broker));
        self.tend_members(member, context);
    }

    pub fn settle(&mut self, member: &mut Member, context: &mut Context) {
        self.track_sessions(context);
        for (broker, timer) in &mut self.timers {
            if let Health::Dead(cause) = timer.health
                && member.propose(&Command::End(EndSession { broker: *broker, session: timer.session }))
            {
                tracing::info!("ending the session of broker {broker}: {cause}");
                timer.health = Health::Ending;
            }
        }
        self.confirm_reads(member, context);
        self.feed_watches(member, context);
    }

    /// A new session is probed once: its process may have died while no link to it was being watched.
    fn track_sessions(&mut self, context: &Context) {
        let sessions = &context.mirror.sessions;
        self.timers.retain(|broker, timer| sessions.get(broker).is_some_and(|session| session.id == timer.session));
        for (broker, session) in sessions {
            self.timers.entry(*broker).or_insert_with(|| {
                self.wants_probe = true;
                new_timer(session, context)
            });
        }
    }

    /// A lease or a read is only good if this broker still led when it was asked, so each waits for a majority.
    fn confirm_reads(&mut self, member: &mut Member, context: &mut Context) {
        if let Some((_, index)) = member.confirmed_reads.drain(..).find(|(round, _)| *round == self.round) {
            for (broker, confirm) in std::mem::take(&mut self.confirming) {
                context.send(broker, SessionConfirm { revision: Revision(index), ..confirm });
            }
        }
        if self.confirming.is_empty() && !self.unconfirmed.is_empty() {
            self.confirming = std::mem::take(&mut self.unconfirmed);
            self.round += 1;
            member.node.read_index(self.round.to_le_bytes().to_vec());
        }
    }

    fn feed_watches(&mut self, member: &Member, context: &mut Context) {
        let revision = context.mirror.tree.revision();
        for (broker, after) in self.watches.extract_if(.., |_, after| *after < revision) {
            let mut answer = CommittedEntries { after, ..CommittedEntries::default() };
            if let Some(entries) = member.node.store().after(after.0) {
                let applied = entries.take((revision.0 - after.0) as usize);
                answer.entries = raft_log::limit(applied, MAX_MESSAGE_BYTES).cloned().collect();
                self.snapshots_sent.remove(&broker);
            } else if let Entry::Vacant(unsent) = self.snapshots_sent.entry(broker) {
                unsent.insert(context.now);
                answer.snapshot = Some(context.mirror.to_snapshot());
            } else {
                continue;
            }
            context.send(broker, answer);
        }
    }
}

fn announce(term: u64, to: BrokerId, incarnation: Incarnation, context: &mut Context) {
    context.send(to, SessionConfirm { term, incarnation, ..SessionConfirm::default() });
}

fn new_timer(session: &SessionState, context: &Context) -> Timer {
    let health = match &session.opened_by {
        owner if owner.broker != context.settings.broker => Health::Suspect,
        owner if owner.incarnation == context.settings.incarnation => Health::Alive,
        _ => Health::Dead("it has restarted"),
    };
    Timer {
        session: session.id,
        health,
        heard_at: context.now,
        silent_for: Duration::ZERO,
        next_sequence: session.next_sequence,
        warned_of_twin: false,
    }
}

/// Whether another process holds this broker id's session. Answers would go to that one.
fn is_twin(broker: BrokerId, incarnation: Incarnation, context: &Context) -> bool {
    context.mirror.sessions.get(&broker).is_some_and(|session| session.opened_by.incarnation != incarnation)
}
