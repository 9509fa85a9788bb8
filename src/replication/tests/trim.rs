use super::*;

impl Trio {
    fn produce_many(&mut self, broker: usize, count: usize) {
        (0..count).for_each(|_| _ = self.produce(broker));
    }

    fn delete_records(&mut self, broker: usize, offset: i64) -> Result<Offset, ErrorCode> {
        let result = self.nodes[broker].handle_delete_records(ID, Offset(offset), self.now);
        self.run();
        result
    }

    fn ranges(&self) -> Vec<(i64, i64)> {
        self.logs.iter().map(|log| (log.start_offset().0, log.end_offset().0)).collect()
    }

    fn leave_out(&mut self, broker: i32) {
        self.cut_off.insert(broker as usize);
        self.set_isr(&[0, 1, 2].into_iter().filter(|&other| other != broker).collect::<Vec<_>>());
    }

    fn bring_back(&mut self, broker: usize) {
        self.cut_off.remove(&broker);
        self.tell(broker);
        self.run();
        self.tick(2);
    }
}

#[test]
fn a_deletion_is_done_only_once_every_replica_in_sync_has_stored_the_new_start() {
    let mut trio = Trio::new();
    trio.produce_many(0, 10);
    trio.slow_disks.insert(2);
    assert_eq!(trio.delete_records(0, 4), Ok(Offset(4)));
    assert_eq!(trio.nodes[0].low_watermark(ID), Ok(Offset(0)));
    trio.slow_disks.clear();
    trio.run();
    assert_eq!(trio.nodes[0].low_watermark(ID), Ok(Offset(4)));
    assert_eq!(trio.ranges(), [(4, 10); 3]);
}

#[test]
fn neither_retention_nor_a_request_deletes_past_the_high_watermark() {
    let mut trio = Trio::new();
    trio.produce_many(0, 3);
    trio.slow_disks.insert(1);
    trio.produce_many(0, 2);
    assert_eq!(trio.delete_records(0, 4), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
    assert_eq!(trio.delete_records(0, -2), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
    assert_eq!(trio.delete_records(1, 1), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    trio.logs.iter().for_each(|log| log.expire(Offset(5)));
    trio.nodes.iter_mut().for_each(|node| node.handle_retention(0, trio.now));
    trio.run();
    assert_eq!(trio.ranges(), [(3, 5); 3]);
}

#[test]
fn a_follower_that_the_start_has_overtaken_begins_afresh_and_rejoins() {
    for restarted in [false, true] {
        let mut trio = Trio::new();
        trio.produce_many(0, 2);
        trio.leave_out(2);
        trio.produce_many(0, 8);
        trio.delete_records(0, 7).unwrap();
        if restarted {
            trio.restart(2);
        }
        trio.bring_back(2);
        assert_eq!(trio.ranges(), [(7, 10); 3]);
        assert_eq!(trio.logs[2].batches(), trio.logs[0].batches()[7..]);
        assert_eq!(trio.proposed(), [[0, 1, 2]]);
    }
}

#[test]
fn a_follower_begins_afresh_in_a_log_that_starts_inside_a_batch() {
    let mut trio = Trio::new();
    trio.leave_out(2);
    trio.produce_many(0, 2);
    let mut batch = BatchBuilder::new();
    (0..5).for_each(|_| batch.push(0, None, Some(b"v"), &[]));
    trio.send_batch(0, Acks::All, batch.finish(Compression::None, Origin::NONE));
    trio.delete_records(0, 4).unwrap();
    trio.bring_back(2);
    assert_eq!(trio.ranges(), [(4, 7); 3]);
    assert_eq!(trio.logs[2].batches(), trio.logs[0].batches()[2..]);
}

#[test]
fn replicas_with_and_without_a_history_follow_each_other() {
    let mut trio = Trio::new();
    trio.leave_out(2);
    trio.produce_many(0, 5);
    trio.delete_records(0, -1).unwrap();
    trio.bring_back(2);
    assert_eq!(trio.logs[2].last_epoch(), LeaderEpoch::NONE);
    for (leader, end) in [(2, 6), (1, 7), (0, 8)] {
        trio.elect(leader, &[0, 1, 2]);
        let token = trio.produce(leader as usize);
        assert_eq!(trio.answer(token), Some(Ok(end - 1)));
        assert_eq!(trio.ranges(), [(5, end); 3]);
    }
}

#[test]
fn an_empty_follower_in_sync_is_not_rewound_by_a_leader_that_starts_earlier() {
    let mut trio = Trio::new();
    trio.leave_out(2);
    trio.produce_many(0, 5);
    trio.tick(1);
    trio.cut_off = [1].into();
    trio.delete_records(0, 5).unwrap();
    trio.bring_back(2);
    trio.restart(0);
    trio.cut_off = [0].into();
    trio.elect(1, &[1, 2]);
    assert_eq!(trio.ranges()[1..], [(0, 5), (5, 5)]);
    let token = trio.produce(1);
    assert_eq!(trio.answer(token), Some(Ok(5)));
}

#[test]
fn a_follower_that_starts_past_the_end_of_an_uncleanly_elected_leader_goes_back() {
    let mut trio = Trio::new();
    trio.produce_many(0, 2);
    trio.leave_out(2);
    trio.produce_many(0, 8);
    trio.delete_records(0, 7).unwrap();
    trio.restart(0);
    trio.cut_off.clear();
    trio.elect(2, &[2]);
    trio.send(2, Acks::Leader, Origin::NONE, b"new");
    assert!(trio.logs.iter().all(|log| log.batches().last() == trio.logs[2].batches().last()));
    assert!(trio.logs.iter().all(|log| log.end_offset() == Offset(3)));
}

#[test]
fn tombstones_wait_for_a_replica_that_is_away_and_it_copies_across_the_gaps() {
    let mut trio = Trio::new();
    trio.produce_many(0, 2);
    trio.leave_out(2);
    trio.produce_many(0, 8);
    let clean = |trio: &mut Trio, broker: usize, below| {
        trio.logs[broker].clean(Offset(below), |offset| (1..6).contains(&offset.0));
        trio.nodes[broker].handle_durable(ID);
        trio.run();
        trio.tick(1);
        trio.logs.iter().map(|log| log.cleaned_everywhere().0).collect::<Vec<_>>()
    };
    clean(&mut trio, 0, 9);
    assert_eq!(clean(&mut trio, 1, 8), [0; 3]);
    trio.bring_back(2);
    assert_eq!(trio.logs[2].batches().iter().map(|(it, _)| it.base_offset.0).collect::<Vec<_>>(), [0, 1, 6, 7, 8, 9]);
    assert_eq!(clean(&mut trio, 2, 10), [8; 3]);
}

#[test]
fn the_throttle_slows_only_a_replica_that_is_being_added() {
    for from_disk in [false, true] {
        let mut trio = Trio::new();
        trio.state.adding = ids(&[2]);
        trio.leave_out(2);
        trio.nodes[0].handle_allowance(Some(0));
        trio.produce_many(0, 10);
        if from_disk {
            trio.logs[0].evict();
        }
        trio.bring_back(2);
        assert_eq!(trio.ranges(), [(0, 10), (0, 10), (0, 0)]);
        let batch_bytes = trio.logs[0].batches()[0].1.len() as u64;
        // Half a batch buys a whole one, and the other half is owed.
        for (bytes, end) in [(3 * batch_bytes, 3), (batch_bytes / 2, 4), (batch_bytes / 4, 4)] {
            assert!(trio.nodes[0].wants_allowance());
            trio.nodes[0].handle_allowance(Some(bytes));
            trio.run();
            assert_eq!(trio.ranges()[2], (0, end));
        }
        trio.nodes[0].handle_allowance(None);
        trio.run();
        trio.assert_logs_match(10);
    }
}

#[test]
fn shards_share_the_rate_and_a_pause_earns_no_burst() {
    let (throttle, start) = (Throttle::default(), Instant::now());
    let draw = |millis| throttle.draw(1000, start + Duration::from_millis(millis));
    assert_eq!([draw(0), draw(30), draw(100), draw(90), draw(60_000)], [100, 30, 70, 0, 200]);
}
