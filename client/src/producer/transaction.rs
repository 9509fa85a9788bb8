//! Where a producer stands in its transaction, and so what it may do next. No I/O happens here.
//!
//! Each step that waits is noted before it begins, so a call that is dropped halfway leaves a state that is true.

use millrace_wire::ErrorCode;

use super::lane::Identity;
use crate::{Error, TransactionError};

#[derive(Debug)]
enum Phase {
    Idle,
    Open,
    /// A commit waits for the records' outcomes.
    Flushing,
    /// Only an abort can follow.
    Failed(Error),
    /// The coordinator may have the decision, so only the same one can follow.
    Ending {
        commit: bool,
    },
    Fatal(Error),
}

#[derive(Debug)]
pub(super) struct Transaction {
    /// Each transaction has its own epoch, so that nothing late from one can join or end the next.
    identity: Identity,
    phase: Phase,
    /// Brokers may have heard of the transaction.
    has_contents: bool,
    /// Offsets were sent, and no answer has been seen.
    are_offsets_in_doubt: bool,
}

fn misuse(text: &str) -> TransactionError {
    TransactionError::Misuse(Error::Invalid(text.into()))
}

impl Transaction {
    pub fn new(identity: Identity) -> Self {
        Self { identity, phase: Phase::Idle, has_contents: false, are_offsets_in_doubt: false }
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn is_under_way(&self) -> bool {
        !matches!(self.phase, Phase::Idle | Phase::Fatal(_))
    }

    /// Why the records that have no outcome yet need not be sent.
    pub fn doom(&self) -> Option<Error> {
        let Phase::Failed(cause) = &self.phase else { return None };
        Some(ErrorCode::TRANSACTION_ABORTABLE.because(format!("its transaction will not commit: {cause}")).into())
    }

    pub fn begin(&mut self) -> Result<(), TransactionError> {
        let Phase::Idle = self.phase else { return Err(self.obstacle()) };
        *self = Self { phase: Phase::Open, ..Self::new(self.identity) };
        Ok(())
    }

    pub fn admits_records(&self) -> Result<(), Error> {
        self.check_open().map_err(|obstacle| self.doom().unwrap_or_else(|| obstacle.cause().clone()))
    }

    pub fn note_batch(&mut self) {
        self.has_contents = true;
    }

    pub fn add_offsets(&mut self) -> Result<Identity, TransactionError> {
        self.fail_if_in_doubt();
        self.check_open()?;
        (self.has_contents, self.are_offsets_in_doubt) = (true, true);
        Ok(self.identity)
    }

    pub fn handle_offsets(&mut self, result: Result<(), Error>) -> Result<(), TransactionError> {
        self.are_offsets_in_doubt = false;
        result.inspect_err(|cause| self.fail(cause)).map_err(TransactionError::Abortable)
    }

    /// A record or offsets that were meant for the transaction may not be in it.
    pub fn fail(&mut self, cause: &Error) {
        if let Phase::Open | Phase::Flushing = self.phase {
            self.phase = Phase::Failed(cause.clone());
        }
    }

    /// Takes no more records. `decide` follows once all have their outcomes.
    pub fn close(&mut self, commit: bool) -> Result<(), TransactionError> {
        self.fail_if_in_doubt();
        match (&self.phase, commit) {
            (Phase::Open | Phase::Flushing, true) => self.phase = Phase::Flushing,
            (Phase::Open | Phase::Flushing, false) => self.fail(&Error::Invalid("it was aborted".into())),
            (Phase::Idle | Phase::Failed(_), false) => {}
            (Phase::Ending { commit: decided }, _) if *decided == commit => {}
            _ => return Err(self.obstacle()),
        }
        Ok(())
    }

    /// The identity under which to tell the coordinator. None ends a transaction that no broker has heard of.
    pub fn decide(&mut self, commit: bool) -> Result<Option<Identity>, TransactionError> {
        self.close(commit)?;
        self.phase = if self.has_contents { Phase::Ending { commit } } else { Phase::Idle };
        Ok(self.has_contents.then_some(self.identity))
    }

    /// The coordinator's answer has the identity for the next transaction.
    pub fn handle_end(&mut self, commit: bool, answer: Result<Identity, Error>) -> Result<(), TransactionError> {
        // As after the transaction's timeout. The abort then tells whether the id is still ours.
        let is_aborted = |code| {
            [ErrorCode::INVALID_TXN_STATE, ErrorCode::INVALID_PRODUCER_EPOCH, ErrorCode::TRANSACTION_ABORTABLE]
                .contains(&code)
        };
        match answer {
            Ok(identity) => {
                *self = Self::new(identity);
                return Ok(());
            }
            Err(cause @ Error::TimedOut(_)) => return Err(TransactionError::Unknown(cause)),
            Err(cause) if commit && cause.code().is_some_and(is_aborted) => self.phase = Phase::Failed(cause),
            Err(cause) => self.phase = Phase::Fatal(cause),
        }
        Err(self.obstacle())
    }

    fn check_open(&self) -> Result<(), TransactionError> {
        if let Phase::Open = self.phase { Ok(()) } else { Err(self.obstacle()) }
    }

    fn fail_if_in_doubt(&mut self) {
        if self.are_offsets_in_doubt {
            self.fail(&Error::Invalid("a call of send_offsets was dropped before its answer".into()));
        }
    }

    /// For a call that this phase does not allow.
    fn obstacle(&self) -> TransactionError {
        match &self.phase {
            Phase::Idle => misuse("no transaction is open: call begin_transaction first"),
            Phase::Open => misuse("a transaction is open already: commit or abort it first"),
            Phase::Flushing | Phase::Ending { commit: true } => {
                misuse("a commit is under way: call commit_transaction until it gives an outcome")
            }
            Phase::Ending { commit: false } => {
                misuse("an abort is under way: call abort_transaction until it gives an outcome")
            }
            Phase::Failed(cause) => TransactionError::Abortable(cause.clone()),
            Phase::Fatal(cause) => TransactionError::Fatal(cause.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::{ProducerEpoch, ProducerId};

    use super::*;
    use crate::TransactionError::{Abortable, Fatal, Misuse, Unknown};

    fn epoch(epoch: i16) -> Identity {
        (ProducerId(7), ProducerEpoch(epoch))
    }

    fn written() -> Transaction {
        let mut transaction = Transaction::new(epoch(0));
        transaction.begin().unwrap();
        transaction.note_batch();
        transaction
    }

    fn refusal(code: ErrorCode) -> Error {
        code.because("").into()
    }

    #[test]
    fn a_transaction_with_nothing_in_it_ends_without_the_coordinator() {
        let mut transaction = Transaction::new(epoch(0));
        assert!(transaction.admits_records().is_err() && matches!(transaction.decide(true), Err(Misuse(_))));
        for commit in [true, false] {
            transaction.begin().unwrap();
            assert!(matches!(transaction.begin(), Err(Misuse(_))));
            assert_eq!(transaction.decide(commit), Ok(None));
        }
    }

    #[test]
    fn a_record_that_fails_while_the_commit_waits_for_it_leaves_only_an_abort() {
        let mut transaction = written();
        transaction.close(true).unwrap();
        transaction.fail(&refusal(ErrorCode::MESSAGE_TOO_LARGE));
        assert_eq!(transaction.decide(true), Err(Abortable(refusal(ErrorCode::MESSAGE_TOO_LARGE))));
        assert_eq!(transaction.decide(false), Ok(Some(epoch(0))));
        transaction.handle_end(false, Ok(epoch(1))).unwrap();
        assert_eq!((transaction.begin(), transaction.identity()), (Ok(()), epoch(1)));
    }

    #[test]
    fn offsets_whose_answer_was_never_seen_cannot_be_committed() {
        let mut transaction = written();
        transaction.add_offsets().unwrap();
        assert!(matches!(transaction.decide(true), Err(Abortable(_))));
    }

    #[test]
    fn a_commit_that_may_have_been_sent_can_only_be_repeated() {
        let mut transaction = written();
        transaction.decide(true).unwrap();
        assert!(matches!(transaction.handle_end(true, Err(Error::TimedOut(String::new()))), Err(Unknown(_))));
        assert!(transaction.admits_records().is_err());
        transaction.fail(&Error::Closed);
        assert!(matches!((transaction.decide(false), transaction.begin()), (Err(Misuse(_)), Err(Misuse(_)))));
        assert_eq!(transaction.decide(true), Ok(Some(epoch(0))));
    }

    #[test]
    fn a_refused_commit_can_be_aborted_unless_the_producer_is_fenced() {
        let mut transaction = written();
        transaction.decide(true).unwrap();
        assert!(matches!(transaction.handle_end(true, Err(refusal(ErrorCode::INVALID_TXN_STATE))), Err(Abortable(_))));
        transaction.decide(false).unwrap();
        let fenced = Err(Fatal(refusal(ErrorCode::PRODUCER_FENCED)));
        assert_eq!(transaction.handle_end(false, Err(refusal(ErrorCode::PRODUCER_FENCED))), fenced);
        assert_eq!((transaction.begin(), transaction.close(false)), (fenced.clone(), fenced));
    }
}
