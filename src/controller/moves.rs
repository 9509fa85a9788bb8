//! The steps by which a partition goes to other brokers. A pure function of its state and its target.
//!
//! The new replicas are added first, and the old ones go only once every replica of the target is in the ISR. To cancel
//! is to make the original replicas the target.

use millrace_wire::BrokerId;

use super::election::{Cause, Decision, Rules, Standing};
use super::nodes::{MoveNode, StateNode};
use crate::config::TopicSettings;

/// The next state, unless the move must wait. It is the last if it has no replica left to add or remove.
pub fn advance(
    MoveNode { original, target }: &MoveNode,
    old: &StateNode,
    settings: &TopicSettings,
    standing: impl Fn(BrokerId) -> Standing,
) -> Option<Decision> {
    let in_sync = |id: &BrokerId| old.isr.contains(id) && standing(*id) == Standing::Live;
    let wanted = |id: &BrokerId| original.contains(id) || target.contains(id);
    let caught_up = target.iter().all(in_sync);
    let others_suffice = old.isr.iter().filter(|id| wanted(id) && in_sync(id)).count() >= old.min_isr.max(1) as usize;
    // A replica that only an earlier target had may by now hold one of the few copies.
    let needed = |id: &BrokerId| old.has_no_candidate() || old.is_electable(*id) && !others_suffice;
    let stays = |id: &BrokerId| !caught_up && !target.contains(id) && (wanted(id) || needed(id));

    let removing: Vec<_> = old.replicas.iter().copied().filter(stays).collect();
    let adding = target.iter().copied().filter(|id| !caught_up && !original.contains(id)).collect();
    let replicas = [&target[..], &removing].concat();
    let min_isr = settings.min_isr(if caught_up { target.len() } else { original.len() });
    let rules = Rules { replicas: &replicas, min_isr };
    let isr = rules.replicas_where(|id| old.isr.contains(id));
    let dropped = |id: &BrokerId| old.replicas.contains(id) && !replicas.contains(id);
    let leader = if dropped(&old.leader) { isr.iter().copied().find(in_sync)? } else { old.leader };

    let mut state = StateNode { adding, removing, ..rules.succeed(old, leader, isr) };
    if old.replicas.iter().any(dropped) {
        // What the leader knows of a replica's log is void from here, even if it next hears that the replica is back.
        state.leader_epoch = old.leader_epoch.next();
    }
    let same = (&state.replicas, &state.adding, &state.removing) == (&old.replicas, &old.adding, &old.removing);
    match state.is_moving() {
        true if same => None,
        true => Some(Decision { state, cause: Cause::Moving }),
        false => Some(Decision { state, cause: Cause::Moved }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::election::tests::{ids, state};

    /// The leader, the replicas, those being added and removed, the minimum and the leader epoch.
    fn step(original: &[i32], target: &[i32], replicas: &[i32], old: StateNode) -> Option<String> {
        let plan = MoveNode { original: ids(original), target: ids(target) };
        let (settings, old) = (TopicSettings::default(), StateNode { replicas: ids(replicas), ..old });
        let old = StateNode { min_isr: settings.min_isr(original.len()) as u32, ..old };
        let state = advance(&plan, &old, &settings, |_| Standing::Live)?.state;
        assert!(state.is_moving() || state.replicas == plan.target);
        assert!(!state.is_moving() || advance(&plan, &state, &settings, |_| Standing::Live).is_none());
        let [replicas, adding, removing] =
            [&state.replicas, &state.adding, &state.removing].map(|ids| Vec::from_iter(ids.iter().map(|id| id.0)));
        Some(format!(
            "{} {replicas:?} +{adding:?} -{removing:?} {} {}",
            state.leader, state.min_isr, state.leader_epoch
        ))
    }

    #[test]
    fn old_replicas_stay_until_every_one_of_the_target_is_in_sync() {
        let step = |replicas: &[i32], isr: &[i32]| step(&[0, 1, 2], &[3, 1, 2], replicas, state(0, isr, &[])).unwrap();
        assert_eq!(step(&[0, 1, 2], &[0, 1, 2]), "0 [3, 1, 2, 0] +[3] -[0] 2 5");
        assert_eq!(step(&[3, 1, 2, 0], &[3, 1, 0]), "0 [3, 1, 2, 0] +[3] -[0] 2 5");
        assert_eq!(step(&[3, 1, 2, 0], &[3, 1, 2, 0]), "3 [3, 1, 2] +[] -[] 2 6");
    }

    #[test]
    fn the_minimum_follows_the_replication_factor_only_at_the_end() {
        assert_eq!(step(&[0], &[0, 1, 2], &[0], state(0, &[0], &[])).unwrap(), "0 [0, 1, 2] +[1, 2] -[] 1 5");
        assert_eq!(step(&[0], &[0, 1, 2], &[0, 1, 2], state(0, &[0, 1, 2], &[])).unwrap(), "0 [0, 1, 2] +[] -[] 2 5");
        assert_eq!(step(&[0, 1, 2], &[0], &[0, 1, 2], state(0, &[0], &[1])).unwrap(), "0 [0] +[] -[] 1 6");
    }

    #[test]
    fn a_new_order_takes_effect_at_once_and_keeps_the_leader() {
        assert_eq!(step(&[0, 1], &[1, 0], &[0, 1], state(0, &[0], &[])).unwrap(), "0 [1, 0] +[] -[] 1 5");
    }

    #[test]
    fn a_cancelled_move_drops_its_new_replica_unless_too_few_others_are_in_sync() {
        let cancel = |old| step(&[0, 1, 2], &[0, 1, 2], &[3, 1, 2, 0], old).unwrap();
        assert_eq!(cancel(state(0, &[0], &[1])), "0 [0, 1, 2] +[] -[] 2 6");
        assert_eq!(cancel(state(3, &[3, 1, 0], &[])), "0 [0, 1, 2] +[] -[] 2 6");
        assert_eq!(cancel(state(3, &[3, 1], &[])), "3 [0, 1, 2, 3] +[] -[3] 2 5");
        assert_eq!(cancel(state(-1, &[], &[3, 1])), "-1 [0, 1, 2, 3] +[] -[3] 2 5");
        assert_eq!(cancel(state(-1, &[], &[])), "-1 [0, 1, 2, 3] +[] -[3] 2 5");
    }

    #[test]
    fn a_new_target_drops_the_last_ones_replica_and_keeps_the_original() {
        assert_eq!(step(&[0], &[2], &[1, 0], state(0, &[0], &[])).unwrap(), "0 [2, 0] +[2] -[0] 1 6");
    }
}
