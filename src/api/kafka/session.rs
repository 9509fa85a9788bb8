//! Incremental fetch sessions, in which a client lists only the partitions that it has changed, and is told only of
//! those that have news.
//!
//! A session belongs to its connection, which has at most one. Clients start a new one when they reconnect, so none is
//! ever left behind to be evicted. When the shard's budget is spent, a client is declined and sends full requests.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_wire::kafka::{FetchPartition, FetchRequest, FetchedPartition, Records};
use millrace_wire::{ErrorCode, Offset, TopicId};

use crate::runtime::{Budget, Permit};

/// Values of a request's `session_epoch`. Both end the session that it names.
const NO_SESSION: i32 = -1;
const NEW_SESSION: i32 = 0;

/// What is charged for a partition besides its topic's name, and at least for a session.
const ENTRY_BYTES: usize = 160;
const MIN_SESSION_BYTES: usize = 16 << 10;
const MAX_SESSION_BYTES: usize = 16 << 20;
/// No topic has a longer name, and each partition's entry is compared by it.
const MAX_NAME_BYTES: usize = 255;

/// A request has one of the two, by its version.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Topic {
    pub id: TopicId,
    pub name: Rc<str>,
}

pub struct Entry {
    pub wanted: FetchPartition,
    /// Partitions are read in this order. One that had records goes last, so that limits starve none.
    turn: u64,
    /// The high watermark, last stable offset and start offset that the client has.
    told: Option<[Offset; 3]>,
}

/// The partitions of a fetch. Its id is 0 if it lasts for only one.
#[derive(Default)]
pub struct Session {
    pub id: i32,
    pub incremental: bool,
    next_epoch: i32,
    by_id: bool,
    entries: BTreeMap<(Topic, i32), Entry>,
    turns: u64,
    memory: Option<Permit>,
}

pub struct Sessions {
    budget: Budget,
    kept: Cell<Option<Session>>,
    last_id: Cell<i32>,
}

impl Sessions {
    pub fn new(budget: Budget) -> Self {
        // Ids differ between connections, so that one from an earlier connection is not taken for this one's.
        Self { budget, kept: Cell::new(None), last_id: Cell::new(fastrand::i32(1..)) }
    }

    /// The session with the request's changes, until `keep`. After an error the client starts a new one.
    pub fn open(&self, request: FetchRequest, by_id: bool) -> Result<Session, ErrorCode> {
        let FetchRequest { session_id, session_epoch, .. } = request;
        let kept = self.kept.take();
        let named = kept.as_ref().is_some_and(|kept| kept.id == session_id);
        let kept = if named { kept } else { self.kept.replace(kept) };
        let mut session = match (session_epoch, kept) {
            (NO_SESSION | NEW_SESSION, _) => Session { by_id, ..Default::default() },
            (_, None) => return Err(ErrorCode::FETCH_SESSION_ID_NOT_FOUND),
            (epoch, Some(kept)) if epoch != kept.next_epoch => return Err(ErrorCode::INVALID_FETCH_SESSION_EPOCH),
            (_, Some(kept)) if by_id != kept.by_id => return Err(ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR),
            (_, Some(kept)) => Session { incremental: true, ..kept },
        };
        session.update(request)?;
        if session_epoch == NO_SESSION {
            return Ok(session);
        }

        session.memory = None;
        session.memory = Some(session.bytes())
            .filter(|&bytes| bytes <= MAX_SESSION_BYTES)
            .and_then(|bytes| self.budget.try_acquire(bytes));
        session.next_epoch = successor(session_epoch);
        match (session.incremental, &session.memory) {
            (true, None) => return Err(ErrorCode::FETCH_SESSION_ID_NOT_FOUND),
            (false, Some(_)) => session.id = self.last_id.replace(successor(self.last_id.get())),
            _ => {}
        }
        Ok(session)
    }

    pub fn keep(&self, session: Session) {
        if session.id != 0 {
            self.kept.set(Some(session));
        }
    }
}

fn successor(number: i32) -> i32 {
    number.checked_add(1).unwrap_or(1)
}

impl Session {
    fn update(&mut self, request: FetchRequest) -> Result<(), ErrorCode> {
        let topic = |id, name: String| match name.len() {
            ..=MAX_NAME_BYTES => Ok(Topic { id, name: name.into() }),
            _ => Err(ErrorCode::INVALID_TOPIC_EXCEPTION),
        };
        for listed in request.topics {
            let topic = topic(listed.id, listed.name)?;
            for wanted in listed.partitions {
                self.turns += 1;
                let new = Entry { wanted, turn: self.turns, told: None };
                self.entries.entry((topic.clone(), wanted.index)).or_insert(new).wanted = wanted;
            }
        }
        for forgotten in request.forgotten.into_iter().filter(|_| self.incremental) {
            let topic = topic(forgotten.id, forgotten.name)?;
            forgotten.partitions.into_iter().for_each(|index| _ = self.entries.remove(&(topic.clone(), index)));
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.entries.keys().map(|(topic, _)| ENTRY_BYTES + topic.name.len()).sum::<usize>().max(MIN_SESSION_BYTES)
    }

    /// In the order in which to read them, and a turn that comes after them all.
    pub fn in_turn(&mut self) -> (Vec<(&Topic, &mut Entry)>, &mut u64) {
        let mut entries: Vec<_> = self.entries.iter_mut().map(|((topic, _), entry)| (topic, entry)).collect();
        entries.sort_by_key(|(_, entry)| entry.turn);
        (entries, &mut self.turns)
    }
}

impl Entry {
    /// Whether an incremental response must have this answer.
    pub fn is_news(&mut self, answer: &FetchedPartition, turns: &mut u64) -> bool {
        let has_records = answer.records != Records::Gap(0);
        if has_records {
            *turns += 1;
            self.turn = *turns;
        }
        // After an error, its end is news too.
        let state =
            answer.code.is_ok().then_some([answer.high_watermark, answer.last_stable_offset, answer.log_start_offset]);
        let changed = std::mem::replace(&mut self.told, state) != state || state.is_none();
        has_records || changed || answer.diverging_epoch != Default::default()
    }
}
