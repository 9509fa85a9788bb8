//! Scripted failures of group coordinators.

use millrace::replication::ReplicaLog;
use millrace_wire::client::Response;
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::{ErrorCode, Offset, PartitionId};

use super::events::ms;
use super::member::{commit, fetch, outsider};
use super::network::Route;
use super::operator;
use super::world::{World, new_topic};

const GROUP: &str = "b";

/// The group's partition is on brokers 3, 4 and 5, and its offset is 1.
fn cluster() -> (World, PartitionId) {
    let (mut world, _) = operator::cluster(&[]);
    world.set_controller_apart();
    world.create(new_topic(OFFSETS_TOPIC, 2, 3, &[]));
    let home = world.home_of(GROUP);
    world.await_state(home, 3, &[3, 4, 5], &[]);
    world.ask_coordinator(commit(outsider(GROUP), "t", &[0], 1)).unwrap();
    (world, home)
}

impl World {
    fn offset_at(&mut self, route: Route) -> Result<Offset, ErrorCode> {
        match self.ask_coordinator_at(route, fetch(GROUP)) {
            Ok(Response::OffsetFetch(response)) => Ok(response.topics[0].partitions[0].offset),
            other => Err(other.unwrap_err().code),
        }
    }

    fn commit_at(&mut self, route: Route, offset: u64) -> Result<(), ErrorCode> {
        let answer = self.ask_coordinator_at(route, commit(outsider(GROUP), "t", &[0], offset));
        answer.map(drop).map_err(|refusal| refusal.code)
    }
}

#[test]
fn a_new_coordinator_loads_past_its_stale_watermark_and_serves_only_once_that_is_committed() {
    let (mut world, home) = cluster();
    world.cut(4, 5);
    world.kill(3);
    world.await_state(home, 4, &[4, 5], &[]);
    world.run_for(ms(100));
    let log = &world.machines[4].disk.logs[&home];
    assert!(log.high_watermark() < log.end_offset(), "its watermark is not stale");
    let route = world.route_by(4, home).unwrap();
    assert_eq!(world.offset_at(route), Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS));
    world.repair(5);
    world.run_for(ms(200));
    assert_eq!(world.offset_at(route), Ok(Offset(1)));
}

#[test]
fn a_coordinator_that_is_cut_off_answers_nothing_once_another_may_have_taken_over() {
    let (mut world, home) = cluster();
    let old = world.route_by(3, home).unwrap();
    world.isolate(3);
    world.await_state(home, 4, &[4, 5], &[]);
    assert_eq!(world.offset_at(old), Err(ErrorCode::NOT_COORDINATOR));
}

#[test]
fn a_commit_that_the_log_refuses_or_is_slow_to_commit_is_stored_once_and_shown_only_then() {
    for is_refused in [true, false] {
        let (mut world, home) = cluster();
        let route = world.route_by(3, home).unwrap();
        [4, 5].into_iter().for_each(|follower| world.cut(3, follower));
        if is_refused {
            [4, 5].into_iter().for_each(|follower| world.kill(follower));
            world.run_until("the leader is alone", |world| world.state(home).isr.len() == 1);
            world.run_for(ms(100));
        }
        assert_eq!(world.commit_at(route, 2), Err(ErrorCode::COORDINATOR_NOT_AVAILABLE));
        assert_eq!(world.offset_at(route), Err(ErrorCode::COORDINATOR_NOT_AVAILABLE));
        assert_eq!(world.machines[3].disk.logs[&home].end_offset(), Offset(if is_refused { 1 } else { 2 }));
        world.heal();
        world.run_for(ms(300));
        assert_eq!(world.offset_at(route), Ok(Offset(2)));
        assert_eq!(world.machines[3].disk.logs[&home].end_offset(), Offset(2));
    }
}
