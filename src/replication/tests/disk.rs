//! Full disks and damaged logs.

use super::*;

#[test]
fn a_full_leader_refuses_batches_retriably_until_it_has_room() {
    let mut trio = Trio::new();
    trio.nodes[0].handle_disk_full(true);
    let refused = trio.produce(0);
    assert!(trio.answer(refused).unwrap().unwrap_err().is_retriable());
    trio.nodes[0].handle_disk_full(false);
    let taken = trio.produce(0);
    assert_eq!(trio.answer(taken), Some(Ok(0)));
}

#[test]
fn a_full_follower_stores_nothing_but_deletes_in_step_and_then_catches_up() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.nodes[2].handle_disk_full(true);
    let token = trio.produce(0);
    trio.tick(LAG_TICKS + 10);
    assert_eq!((trio.proposed(), trio.answer(token)), (vec![vec![0, 1]], None));
    trio.set_isr(&[0, 1]);

    trio.nodes[0].handle_delete_records(ID, Offset(1), trio.now).unwrap();
    trio.run();
    assert_eq!((trio.logs[2].start_offset(), trio.logs[2].end_offset()), (Offset(1), Offset(1)));
    trio.nodes[2].handle_disk_full(false);
    trio.run();
    trio.assert_logs_match(2);
}

#[test]
fn a_damaged_replica_gives_up_records_only_in_a_new_epoch_in_which_it_cannot_be_elected() {
    let mut trio = Trio::new();
    (0..3).for_each(|_| _ = trio.produce(0));
    trio.logs[2].damage(Offset(1));
    trio.nodes[2].handle_damaged(ID);
    trio.run();
    assert_eq!(trio.proposed(), [[0; 0]]);

    trio.elect(1, &[0, 1, 2]);
    trio.set_isr(&[0, 1]);
    trio.state.elr = ids(&[2]);
    trio.elect(1, &[1]);
    assert!(trio.logs[2].is_damaged());
    trio.state.elr.clear();
    trio.elect(1, &[0, 1]);
    assert!(!trio.logs[2].is_damaged());
    trio.assert_logs_match(3);
    assert_eq!(trio.logs[2].high_watermark(), Offset(3), "which ends the repair, although nothing more is written");
}

#[test]
fn the_last_replica_in_sync_serves_on_with_its_damage() {
    let mut trio = Trio::new();
    trio.cut_off.extend([1, 2]);
    trio.elect(0, &[0]);
    trio.logs[0].damage(Offset(0));
    trio.nodes[0].handle_damaged(ID);
    trio.elect(0, &[0]);
    assert!(trio.proposals.is_empty() && trio.nodes[0].led_log(ID, LeaderEpoch::NONE).is_ok());
}
