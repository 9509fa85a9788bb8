//! This broker's session: opening it, its heartbeats and lease, its writes and reads, and a non-voter's watch.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use millrace_wire::quorum::{
    EndSession, OpenSession, QuorumMessage, SessionConfirm, SessionHeartbeat, SessionId, SessionState, TreeOp,
    TreeWrite, WatchLog,
};
use millrace_wire::{BrokerId, Revision};

use super::{Context, Op, OpError, Output, RequestId, WriteError};

const HEARTBEATS_PER_TIMEOUT: u32 = 6;
/// Heartbeats also repair lost reads and watches, so a long session timeout must not make them rare.
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// A backstop: a new leader or a new connection causes a resend at once.
const RESEND_AFTER: Duration = Duration::from_millis(500);
/// A non-voter that has heard nothing for this long no longer says that there is a leader.
const LEADER_SILENCE: Duration = Duration::from_secs(1);
/// For each of writes, reads and heartbeats.
const MAX_WAITING: usize = 4096;
const MAX_WRITE_BYTES: usize = 16 << 20;

struct Session {
    id: SessionId,
    lease_until: Instant,
    closing: bool,
    /// The sequence of the first of `writes`.
    first_sequence: u64,
    writes: VecDeque<(RequestId, Vec<TreeOp>)>,
}

struct Barrier {
    request: RequestId,
    /// The first heartbeat sent after the read began.
    token: u64,
    revision: Option<Revision>,
}

pub(super) struct Client {
    wanted: bool,
    attempt: u64,
    attempt_began: Instant,
    session: Option<Session>,
    term: u64,
    leader: Option<BrokerId>,
    confirmed_at: Instant,
    last_request: u64,
    last_token: u64,
    /// Unconfirmed heartbeats, and when each was sent.
    heartbeats: VecDeque<(u64, Instant)>,
    barriers: VecDeque<Barrier>,
    heartbeat_at: Instant,
    resend_at: Option<Instant>,
    last_synced: RequestId,
}

impl Client {
    pub fn new(now: Instant) -> Self {
        Self {
            wanted: true,
            attempt: 0,
            attempt_began: now,
            session: None,
            term: 0,
            leader: None,
            confirmed_at: now,
            last_request: 0,
            last_token: 0,
            heartbeats: VecDeque::new(),
            barriers: VecDeque::new(),
            heartbeat_at: now,
            resend_at: None,
            last_synced: RequestId(0),
        }
    }

    pub fn session(&self) -> Option<SessionId> {
        self.session.as_ref().map(|session| session.id)
    }

    pub fn lease_until(&self) -> Option<Instant> {
        self.session.as_ref().filter(|session| !session.closing).map(|session| session.lease_until)
    }

    pub fn leader(&self, context: &Context) -> (u64, Option<BrokerId>) {
        (self.term, self.leader.filter(|_| context.now < self.confirmed_at + LEADER_SILENCE))
    }

    pub fn next_deadline(&self) -> Instant {
        self.resend_at.map_or(self.heartbeat_at, |at| at.min(self.heartbeat_at))
    }

    pub fn is_synced(&self, barrier: RequestId) -> bool {
        barrier <= self.last_synced
    }

    pub fn handle_tick(&mut self, context: &mut Context) {
        if self.heartbeat_at <= context.now {
            self.heartbeat(context);
        }
        if self.resend_at.is_some_and(|at| at <= context.now) {
            self.resend(context);
        }
    }

    pub fn handle_link_up(&mut self, peer: BrokerId, context: &mut Context) {
        if self.leader == Some(peer) {
            self.heartbeat(context);
            self.resend(context);
        }
    }

    pub fn follow(&mut self, term: u64, leader: BrokerId, context: &mut Context) {
        if term > self.term {
            (self.term, self.leader) = (term, Some(leader));
            self.heartbeat(context);
            self.resend(context);
        }
    }

    pub fn want_session(&mut self, wanted: bool, context: &mut Context) {
        self.wanted = wanted;
        if let Some(session) = &mut self.session {
            session.closing |= !wanted;
        }
        self.resend(context);
    }

    pub fn write(&mut self, ops: Vec<Op>, context: &mut Context) -> RequestId {
        let request = self.new_request();
        let ops: Vec<TreeOp> = ops.into_iter().map(TreeOp::from).collect();
        let bytes: usize = ops.iter().map(|op| size_of::<TreeOp>() + op.path.len() + op.value.len()).sum();
        let error = match &mut self.session {
            None => WriteError::SessionEnded,
            Some(session) if bytes > MAX_WRITE_BYTES || session.writes.len() == MAX_WAITING => WriteError::Overloaded,
            Some(session) => {
                session.writes.push_back((request, ops));
                if let Some(leader) = self.leader {
                    context.send(leader, session.request(session.writes.len() - 1, context));
                }
                self.resend_at.get_or_insert(context.now + RESEND_AFTER);
                return request;
            }
        };
        context.outputs.push_back(Output::Written { request, result: Err(error) });
        request
    }

    pub fn read_barrier(&mut self, context: &mut Context) -> RequestId {
        let request = self.new_request();
        self.heartbeat(context);
        push_bounded(&mut self.barriers, Barrier { request, token: self.last_token, revision: None });
        request
    }

    pub fn handle_confirm(&mut self, from: BrokerId, confirm: SessionConfirm, context: &mut Context) {
        if confirm.incarnation != context.settings.incarnation {
            return;
        }
        self.confirmed_at = context.now;
        while let Some((token, sent)) = self.heartbeats.pop_front_if(|(token, _)| *token <= confirm.token) {
            if let Some(session) = self.session.as_mut().filter(|it| it.id == confirm.session && token == confirm.token)
            {
                session.lease_until = session.lease_until.max(sent + lease(context.settings.session_timeout));
            }
        }
        for barrier in self.barriers.iter_mut().take_while(|barrier| barrier.token <= confirm.token) {
            barrier.revision.get_or_insert(confirm.revision);
        }
        self.follow(confirm.term, from, context);
    }

    /// Reports what the mirror now shows of this broker's session, writes and reads.
    pub fn observe(&mut self, context: &mut Context) {
        let settings = &context.settings;
        let ours = context.mirror.sessions.get(&settings.broker).filter(|state| {
            state.opened_by.incarnation == settings.incarnation && state.opened_by.attempt == self.attempt
        });
        match (&mut self.session, ours) {
            (None, None) => {}
            (None, Some(state)) => {
                let id = state.id;
                let lease_until = self.attempt_began + lease(settings.session_timeout);
                let closing = !self.wanted;
                self.session = Some(Session { id, lease_until, closing, first_sequence: 0, writes: VecDeque::new() });
                context.outputs.push_back(Output::SessionOpened(id));
                self.heartbeat(context);
                self.resend(context);
            }
            (Some(session), Some(state)) if session.id == state.id => {
                if session.finish_writes(state, &mut context.outputs) {
                    self.resend_at = Some(context.now + RESEND_AFTER);
                }
            }
            (Some(_), _) => self.end_session(context),
        }
        let reached = context.mirror.tree.revision();
        while let Some(barrier) = self.barriers.pop_front_if(|it| it.revision.is_some_and(|needed| needed <= reached)) {
            self.last_synced = barrier.request;
            context.outputs.push_back(Output::Synced { request: barrier.request });
        }
    }

    fn end_session(&mut self, context: &mut Context) {
        let Some(session) = self.session.take() else { return };
        if !session.closing {
            tracing::warn!("this broker's quorum session has expired; opening another");
        }
        // First, so that nobody retries a failed write in the belief that the session is still there.
        context.outputs.push_back(Output::SessionExpired);
        for (request, _) in session.writes {
            context.outputs.push_back(Output::Written { request, result: Err(WriteError::SessionEnded) });
        }
        self.attempt += 1;
        self.attempt_began = context.now;
        self.resend(context);
    }

    fn new_request(&mut self) -> RequestId {
        self.last_request += 1;
        RequestId(self.last_request)
    }

    /// A voter knows its leader. Any other broker asks every voter, and only the leader answers.
    pub fn heartbeat(&mut self, context: &mut Context) {
        let interval = context.settings.session_timeout / HEARTBEATS_PER_TIMEOUT;
        self.heartbeat_at = context.now + interval.clamp(Duration::from_millis(1), MAX_HEARTBEAT_INTERVAL);
        self.last_token += 1;
        push_bounded(&mut self.heartbeats, (self.last_token, context.now));
        let session = self.session.as_ref().filter(|session| !session.closing).map_or(SessionId::NONE, |it| it.id);
        let heartbeat = SessionHeartbeat { incarnation: context.settings.incarnation, session, token: self.last_token };
        if context.is_voter {
            self.send(heartbeat, context);
        } else {
            context.send_to_other_voters(heartbeat);
            self.watch(context);
        }
    }

    pub fn watch(&self, context: &mut Context) {
        self.send(
            WatchLog { incarnation: context.settings.incarnation, after: context.mirror.tree.revision() },
            context,
        );
    }

    /// Sends everything that the mirror does not show yet. All of it is safe to repeat.
    fn resend(&mut self, context: &mut Context) {
        let settings = &context.settings;
        let requests: Vec<QuorumMessage> = match &self.session {
            Some(session) => {
                let writes = (0..session.writes.len()).map(|position| session.request(position, context).into());
                let end = session.closing.then(|| EndSession { broker: settings.broker, session: session.id }.into());
                writes.chain(end).collect()
            }
            None if self.wanted => vec![QuorumMessage::Open(OpenSession {
                broker: settings.broker,
                incarnation: settings.incarnation,
                directory: settings.directory,
                attempt: self.attempt,
                endpoint: settings.endpoint.clone(),
                timeout_ms: u32::try_from(settings.session_timeout.as_millis()).unwrap_or(u32::MAX),
            })],
            None => Vec::new(),
        };
        self.resend_at = (!requests.is_empty()).then_some(context.now + RESEND_AFTER);
        for request in requests {
            self.send(request, context);
        }
    }

    pub fn send(&self, message: impl Into<QuorumMessage>, context: &mut Context) {
        if let Some(leader) = self.leader {
            context.send(leader, message);
        }
    }
}

impl Session {
    fn request(&self, position: usize, context: &Context) -> TreeWrite {
        TreeWrite {
            broker: context.settings.broker,
            session: self.id,
            sequence: self.first_sequence + position as u64,
            seen_below: self.first_sequence,
            ops: self.writes[position].1.clone(),
        }
    }

    /// Returns whether any finished.
    fn finish_writes(&mut self, state: &SessionState, outputs: &mut VecDeque<Output>) -> bool {
        let before = self.first_sequence;
        for outcome in state.outcomes.iter().filter(|outcome| outcome.sequence >= before) {
            let Some((request, _)) = self.writes.pop_front() else { break };
            self.first_sequence += 1;
            let failed =
                OpError::from_code(outcome.code).map(|error| WriteError::Failed { op: outcome.op as usize, error });
            outputs.push_back(Output::Written { request, result: failed.map_or(Ok(outcome.revision), Err) });
        }
        self.first_sequence > before
    }
}

/// The leader times the session by its own clock, which may run faster than this broker's.
fn lease(session_timeout: Duration) -> Duration {
    session_timeout - session_timeout / 16
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MAX_WAITING {
        queue.pop_front();
    }
    queue.push_back(item);
}
