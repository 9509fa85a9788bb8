//! Transactions at a partition, with the test as their coordinator.

use millrace_wire::batch::Marker;

use super::*;
use crate::replication::verification::{MAX_PARKED_BATCHES, MAX_WAIT};

const PRODUCER: ProducerId = ProducerId(9);

type Answer = Option<Result<i64, ErrorCode>>;

fn transactional(epoch: i16, base_sequence: i32) -> bytes::BytesMut {
    let mut batch = BatchBuilder::new();
    batch.push(0, None, Some(b"x"), &[]);
    batch.set_transactional();
    batch.finish(
        Compression::None,
        Origin { producer_id: PRODUCER, producer_epoch: ProducerEpoch(epoch), base_sequence },
    )
}

fn marker(epoch: i16, committed: bool) -> Marker {
    Marker {
        producer_id: PRODUCER,
        producer_epoch: ProducerEpoch(epoch),
        coordinator_epoch: CoordinatorEpoch(5),
        committed,
    }
}

impl Trio {
    fn leading(&self) -> usize {
        self.state.leader.0 as usize
    }

    fn offer(&mut self, add: bool, epoch: i16, sequence: i32) -> u64 {
        self.send_as(Writer::of_client(Some("id"), add), self.leading(), Acks::All, transactional(epoch, sequence))
    }

    /// Answers the one question that is waiting.
    fn vouch(&mut self, answer: Result<(), ErrorCode>) {
        let [asked] = &std::mem::take(&mut self.verifications)[..] else { panic!("not exactly one question") };
        let (leader, now) = (self.leading(), self.now);
        self.nodes[leader].handle_verified(asked, answer.map_err(|code| code.because("no")), now);
        self.run();
    }

    fn begin(&mut self, epoch: i16, sequence: i32) -> i64 {
        let token = self.offer(true, epoch, sequence);
        self.vouch(Ok(()));
        self.answer(token).unwrap().unwrap()
    }

    fn end(&mut self, marker: Marker, bumped: bool) -> Answer {
        self.tokens += 1;
        let (token, leader, now) = (self.tokens, self.leading(), self.now);
        self.nodes[leader].handle_marker(token, Ending { partition: ID, marker, bumped }, now + MAX_WAIT, 0, now);
        self.run();
        self.answer(token)
    }

    fn stable(&mut self) -> Vec<i64> {
        self.tick(1);
        self.logs.iter().map(|log| log.last_stable_offset().0).collect()
    }

    fn aborted(&self) -> Vec<Vec<i64>> {
        let firsts = |log: &MemoryLog| log.aborted(Offset(0), Offset(99)).iter().map(|it| it.first_offset.0).collect();
        self.logs.iter().map(firsts).collect()
    }
}

#[test]
fn only_the_first_batch_is_verified_and_pipelined_ones_keep_their_order() {
    let mut trio = Trio::new();
    let tokens = [0, 1, 2].map(|sequence| trio.offer(false, 0, sequence));
    let other = trio.produce(0);
    assert_eq!((tokens.map(|token| trio.answer(token)), trio.answer(other)), ([None; 3], Some(Ok(0))));
    trio.vouch(Ok(()));
    let later = trio.offer(false, 0, 3);
    assert_eq!(
        (tokens.map(|token| trio.answer(token)), trio.answer(later)),
        ([1, 2, 3].map(|it| Some(Ok(it))), Some(Ok(4)))
    );
    assert_eq!((trio.stable(), trio.verifications.len()), (vec![1; 3], 0));
}

#[test]
fn a_late_write_cannot_follow_its_marker_and_pin_the_last_stable_offset() {
    for add in [false, true] {
        let mut trio = Trio::new();
        let late = trio.offer(add, 0, 0);
        // The coordinator has said yes, and then aborts, and its marker overtakes its answer.
        assert_eq!(trio.end(marker(0, false), false), Some(Ok(0)));
        trio.vouch(Ok(()));
        assert_eq!(trio.answer(late), None);
        trio.vouch(Err(ErrorCode::INVALID_TXN_STATE));
        assert_eq!(trio.answer(late), Some(Err(ErrorCode::INVALID_TXN_STATE)));
        trio.produce(0);
        assert_eq!(trio.stable(), [2; 3]);
    }
}

#[test]
fn late_offsets_cannot_follow_their_marker() {
    let mut trio = Trio::new();
    let guard = |trio: &Trio, epoch| trio.nodes[0].guard(ID, PRODUCER, ProducerEpoch(epoch)).map_err(|it| it.code);
    let commit = |trio: &mut Trio, guard| {
        let token = trio.send_as(Writer::Guarded(guard), 0, Acks::All, transactional(1, -1));
        trio.answer(token)
    };
    let first = guard(&trio, 1).unwrap();
    assert_eq!(
        (first.is_open(), commit(&mut trio, first), commit(&mut trio, first)),
        (false, Some(Ok(0)), Some(Ok(1)))
    );
    let late = guard(&trio, 1).unwrap();
    trio.end(marker(1, true), false);
    assert_eq!((late.is_open(), commit(&mut trio, late)), (true, Some(Err(ErrorCode::INVALID_TXN_STATE))));
    assert_eq!((guard(&trio, 0), trio.stable()), (Err(ErrorCode::INVALID_PRODUCER_EPOCH), vec![3; 3]));
}

#[test]
fn the_next_transaction_waits_for_the_last_ones_marker_and_is_asked_about_once() {
    for marker_first in [false, true] {
        let mut trio = Trio::new();
        trio.begin(0, 0);
        let next = trio.offer(true, 1, 0);
        for is_marker in [marker_first, !marker_first] {
            assert_eq!(trio.answer(next), None);
            if is_marker { _ = trio.end(marker(1, false), true) } else { trio.vouch(Ok(())) }
        }
        assert_eq!((trio.answer(next), trio.stable(), trio.aborted()), (Some(Ok(2)), vec![2; 3], vec![vec![0]; 3]));
    }
}

#[test]
fn a_stale_marker_cannot_end_a_later_transaction_and_a_repeat_passes_while_none_is_open() {
    let mut trio = Trio::new();
    trio.begin(0, 0);
    assert_eq!([(); 2].map(|()| trio.end(marker(1, true), true)), [Some(Ok(1)), Some(Ok(2))]);
    assert_eq!(trio.begin(1, 0), 3);
    trio.elect(1, &[0, 1, 2]);
    let fenced = Some(Err(ErrorCode::INVALID_PRODUCER_EPOCH));
    assert_eq!((trio.end(marker(1, true), true), trio.end(marker(0, true), false)), (fenced, fenced));
    let deposed = Marker { coordinator_epoch: CoordinatorEpoch(4), ..marker(2, true) };
    assert_eq!(trio.end(deposed, true), Some(Err(ErrorCode::TRANSACTION_COORDINATOR_FENCED)));
    assert_eq!(trio.stable(), [3; 3]);
    trio.assert_logs_match(4);
}

#[test]
fn a_transaction_is_unstable_until_its_marker_is_committed_and_reopens_if_that_is_cut() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.begin(0, 0);
    trio.cut_off.insert(0);
    assert_eq!(trio.end(marker(1, false), true), None);
    assert_eq!((trio.logs[0].high_watermark(), trio.stable()[0]), (Offset(2), 1));
    trio.elect(1, &[1, 2]);
    trio.cut_off.clear();
    trio.set_isr(&[1, 2]);
    assert_eq!((trio.stable(), trio.aborted()), (vec![1; 3], vec![vec![]; 3]));
    trio.elect(0, &[0, 1, 2]);
    assert_eq!((trio.end(marker(1, true), true), trio.stable()), (Some(Ok(2)), vec![3; 3]));
}

#[test]
fn a_retry_after_a_failover_and_a_restart_gets_its_offset_with_no_second_verification() {
    let mut trio = Trio::new();
    trio.begin(0, 0);
    (1..5).for_each(|sequence| _ = trio.offer(true, 0, sequence));
    trio.restart(1);
    trio.elect(1, &[0, 1, 2]);
    for sequence in 0..6 {
        let token = trio.offer(true, 0, sequence);
        assert_eq!(trio.answer(token), Some(Ok(sequence.into())));
    }
    trio.assert_logs_match(6);
}

#[test]
fn a_coordinators_passing_troubles_become_an_error_that_old_clients_retry() {
    use ErrorCode as E;
    for (add, said, told) in [
        (false, E::CONCURRENT_TRANSACTIONS, E::NOT_ENOUGH_REPLICAS),
        (true, E::CONCURRENT_TRANSACTIONS, E::CONCURRENT_TRANSACTIONS),
        (true, E::NOT_COORDINATOR, E::NOT_ENOUGH_REPLICAS),
        (false, E::COORDINATOR_LOAD_IN_PROGRESS, E::NOT_ENOUGH_REPLICAS),
        (true, E::PRODUCER_FENCED, E::INVALID_PRODUCER_EPOCH),
        (true, E::INVALID_PRODUCER_ID_MAPPING, E::INVALID_PRODUCER_ID_MAPPING),
    ] {
        let mut trio = Trio::new();
        let tokens = [0, 1].map(|sequence| trio.offer(add, 0, sequence));
        trio.vouch(Err(said));
        assert_eq!(tokens.map(|token| trio.answer(token)), [Some(Err(told)); 2]);
        trio.assert_logs_match(0);
    }
}

#[test]
fn a_pipelined_batch_cannot_overtake_one_whose_verification_failed_expired_or_lost_its_leader() {
    let failures: [(fn(&mut Trio), _); 3] = [
        (|trio| trio.vouch(Err(ErrorCode::NOT_COORDINATOR)), ErrorCode::NOT_ENOUGH_REPLICAS),
        (|trio| trio.tick(MAX_WAIT.div_duration_f32(TICK) as u32 + 1), ErrorCode::NOT_ENOUGH_REPLICAS),
        (|trio| trio.elect(0, &[0, 1, 2]), ErrorCode::NOT_LEADER_OR_FOLLOWER),
    ];
    for (fail, code) in failures {
        let mut trio = Trio::new();
        trio.produce(0);
        let first = trio.offer(true, 0, 0);
        let asked = trio.verifications[0].clone();
        fail(&mut trio);
        trio.verifications.clear();
        let second = trio.offer(true, 0, 1);
        assert_eq!(
            [first, second].map(|it| trio.answer(it)),
            [code, ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER].map(|it| Some(Err(it)))
        );
        let again = trio.offer(true, 0, 0);
        trio.nodes[0].handle_verified(&asked, Ok(()), trio.now);
        trio.run();
        assert_eq!(trio.answer(again), None, "an old answer counted");
        trio.vouch(Ok(()));
        assert_eq!(trio.answer(again), Some(Ok(1)));
    }
}

#[test]
fn only_so_many_batches_wait_for_one_verification() {
    let mut trio = Trio::new();
    let tokens: Vec<_> = (0..=MAX_PARKED_BATCHES).map(|sequence| trio.offer(true, 0, sequence as i32)).collect();
    assert_eq!(trio.answer(tokens[MAX_PARKED_BATCHES]), Some(Err(ErrorCode::NOT_ENOUGH_REPLICAS)));
    trio.vouch(Ok(()));
    trio.assert_logs_match(MAX_PARKED_BATCHES as i64);
}

#[test]
fn clients_cannot_write_markers_nor_step_outside_their_transaction() {
    let mut trio = Trio::new();
    trio.begin(0, 0);
    let mut plain = BatchBuilder::new();
    plain.push(0, None, Some(b"x"), &[]);
    let plain = plain.finish(
        Compression::None,
        Origin { producer_id: PRODUCER, producer_epoch: ProducerEpoch(0), base_sequence: 1 },
    );
    let named = || Writer::of_client(Some("id"), true);
    for (writer, acks, batch, code) in [
        (named(), Acks::All, marker(0, true).batch(0), ErrorCode::INVALID_RECORD),
        (Writer::Client, Acks::All, marker(0, true).batch(0), ErrorCode::INVALID_RECORD),
        (named(), Acks::All, plain.clone(), ErrorCode::INVALID_TXN_STATE),
        (Writer::Client, Acks::All, plain, ErrorCode::INVALID_TXN_STATE),
        (Writer::Client, Acks::All, transactional(0, 1), ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
        (named(), Acks::Leader, transactional(0, 1), ErrorCode::INVALID_REQUIRED_ACKS),
        (named(), Acks::All, transactional(0, -1), ErrorCode::INVALID_RECORD),
    ] {
        let token = trio.send_as(writer, 0, acks, batch);
        assert_eq!(trio.answer(token), Some(Err(code)));
    }
    trio.assert_logs_match(1);
}

#[test]
fn a_producer_known_only_by_a_marker_may_go_on_anywhere_but_a_raised_epoch_starts_at_zero() {
    let mut trio = Trio::new();
    trio.end(marker(0, true), false);
    assert_eq!(trio.begin(0, 57), 1);
    trio.end(marker(1, true), true);
    let token = trio.offer(true, 1, 58);
    assert_eq!((trio.answer(token), trio.begin(1, 0)), (Some(Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)), 3));
}

#[test]
fn a_marker_is_taken_on_a_full_disk() {
    let mut trio = Trio::new();
    trio.begin(0, 0);
    trio.nodes[0].handle_disk_full(true);
    assert_eq!(trio.end(marker(1, true), true), Some(Ok(1)));
}

#[test]
fn retention_stops_at_an_open_transaction() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.begin(0, 0);
    trio.produce(0);
    trio.logs[0].expire(Offset(3));
    let retain = |trio: &mut Trio| {
        trio.nodes[0].handle_retention(0, trio.now);
        trio.logs[0].start_offset().0
    };
    assert_eq!(retain(&mut trio), 1);
    trio.end(marker(1, true), true);
    assert_eq!(retain(&mut trio), 3);
}

#[test]
fn a_follower_that_starts_afresh_inside_a_transaction_hides_the_rest_of_it() {
    let mut trio = Trio::new();
    trio.cut_off.insert(2);
    trio.set_isr(&[0, 1]);
    trio.begin(0, 0);
    (1..4).for_each(|sequence| _ = trio.offer(true, 0, sequence));
    trio.nodes[0].handle_delete_records(ID, Offset(2), trio.now).unwrap();
    trio.cut_off.clear();
    trio.set_isr(&[0, 1]);
    assert_eq!(trio.stable(), [2; 3]);
    trio.elect(2, &[0, 1, 2]);
    trio.end(marker(1, false), true);
    assert_eq!((trio.stable(), trio.aborted()), (vec![5; 3], vec![vec![0], vec![0], vec![2]]));
}

#[test]
fn markers_wait_again_for_a_replica_that_has_lost_its_log() {
    let mut trio = Trio::new();
    (0..4).for_each(|_| _ = trio.produce(0));
    for broker in 0..3 {
        trio.logs[broker].clean(Offset(4), |_| false);
        trio.nodes[broker].handle_durable(ID);
    }
    trio.tick(2);
    assert_eq!(trio.logs[1].cleaned_everywhere(), Offset(4));
    trio.logs[2] = MemoryLog::default();
    trio.restart(2);
    trio.set_isr(&[0, 1]);
    trio.tick(2);
    assert_eq!([0, 1].map(|broker| trio.logs[broker].cleaned_everywhere()), [Offset(0); 2]);
}

#[test]
fn an_operators_marker_needs_a_transaction_in_its_epoch_and_keeps_the_coordinators_epoch() {
    let mut trio = Trio::new();
    let by = |coordinator_epoch, epoch| Marker { coordinator_epoch, ..marker(epoch, false) };
    assert_eq!(trio.end(by(CoordinatorEpoch::NONE, 1), false), Some(Err(ErrorCode::INVALID_TXN_STATE)));
    trio.end(marker(1, false), false).unwrap().unwrap();
    trio.begin(1, 0);
    for epoch in [0, 2] {
        assert_eq!(trio.end(by(CoordinatorEpoch::NONE, epoch), false), Some(Err(ErrorCode::INVALID_PRODUCER_EPOCH)));
    }
    assert_eq!((trio.end(by(CoordinatorEpoch::NONE, 1), false), trio.stable()), (Some(Ok(2)), vec![3; 3]));
    assert_eq!(trio.end(by(CoordinatorEpoch(4), 1), false), Some(Err(ErrorCode::TRANSACTION_COORDINATOR_FENCED)));
    assert_eq!(trio.end(marker(1, false), false), Some(Ok(3)));
}
