//! Idempotent producers.

use super::*;

const OUT_OF_ORDER: Option<Result<i64, ErrorCode>> = Some(Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));

impl Trio {
    fn sequenced(&mut self, broker: usize, epoch: i16, base_sequence: i32) -> Option<Result<i64, ErrorCode>> {
        let origin = Origin { producer_id: ProducerId(9), producer_epoch: ProducerEpoch(epoch), base_sequence };
        let token = self.send(broker, Acks::All, origin, b"x");
        self.answer(token)
    }
}

#[test]
fn a_new_leader_recognises_the_last_five_batches() {
    let mut trio = Trio::new();
    for sequence in 0..6 {
        trio.sequenced(0, 0, sequence);
    }
    trio.elect(1, &[0, 1, 2]);
    assert_eq!(trio.sequenced(1, 0, 0), OUT_OF_ORDER);
    for sequence in 1..7 {
        assert_eq!(trio.sequenced(1, 0, sequence), Some(Ok(sequence.into())));
    }
    assert_eq!(trio.sequenced(1, 0, 8), OUT_OF_ORDER);
    trio.assert_logs_match(7);
}

#[test]
fn a_retry_is_answered_only_once_the_original_commits() {
    let mut trio = Trio::new();
    trio.slow_disks.insert(1);
    assert_eq!((trio.sequenced(0, 0, 0), trio.sequenced(0, 0, 0)), (None, None));
    trio.slow_disks.clear();
    trio.run();
    assert_eq!((trio.answer(1), trio.answer(2)), (Some(Ok(0)), Some(Ok(0))));
    trio.assert_logs_match(1);
}

#[test]
fn a_new_epoch_starts_at_zero_and_fences_the_old_one() {
    let mut trio = Trio::new();
    trio.sequenced(0, 0, 0);
    assert_eq!(trio.sequenced(0, 1, 1), OUT_OF_ORDER);
    assert_eq!(trio.sequenced(0, 1, 0), Some(Ok(1)));
    assert_eq!(trio.sequenced(0, 0, 1), Some(Err(ErrorCode::INVALID_PRODUCER_EPOCH)));
}

#[test]
fn an_unknown_producer_may_start_anywhere_except_in_an_empty_log() {
    let mut trio = Trio::new();
    assert_eq!(trio.sequenced(0, 0, 40), OUT_OF_ORDER);
    trio.produce(0);
    assert_eq!(trio.sequenced(0, 0, 40), Some(Ok(1)));
}

#[test]
fn a_pipelined_batch_cannot_overtake_one_that_reached_no_shard() {
    let mut trio = Trio::new();
    trio.produce(0);
    let (first, _) = trio.logs[0].batches()[0];
    let first =
        batch::BatchHeader { producer_id: ProducerId(9), producer_epoch: ProducerEpoch(0), base_sequence: 0, ..first };
    trio.nodes[0].handle_unrouted(ID, &first);
    assert_eq!((trio.sequenced(0, 0, 1), trio.sequenced(0, 0, 0)), (OUT_OF_ORDER, Some(Ok(1))));
}

#[test]
fn a_pipelined_batch_cannot_overtake_one_that_was_refused() {
    let mut trio = Trio::new();
    trio.produce(0);
    assert_eq!(trio.sequenced(1, 0, 0), Some(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)));
    trio.elect(1, &[0, 1, 2]);
    assert_eq!(trio.sequenced(1, 0, 1), OUT_OF_ORDER);
    assert_eq!((trio.sequenced(1, 0, 0), trio.sequenced(1, 0, 1)), (Some(Ok(1)), Some(Ok(2))));
}

#[test]
fn a_pipelined_batch_cannot_overtake_one_that_was_stored_and_then_cut() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.cut_off.insert(0);
    assert_eq!(trio.sequenced(0, 0, 0), None);
    trio.elect(1, &[1, 2]);
    trio.cut_off.clear();
    trio.set_isr(&[1, 2]);
    trio.assert_logs_match(1);
    trio.elect(0, &[0, 1, 2]);
    assert_eq!(trio.sequenced(0, 0, 1), OUT_OF_ORDER);
    assert_eq!((trio.sequenced(0, 0, 0), trio.sequenced(0, 0, 1)), (Some(Ok(1)), Some(Ok(2))));
}
