use fastrand::Rng;

use super::*;

fn hosts(racks: &[Option<u8>]) -> Vec<Host> {
    racks.iter().zip(0..).map(|(rack, id)| Host { id: BrokerId(id), rack: rack.map(|it| it.to_string()) }).collect()
}

fn placed(topic: &str, partition: i32, replicas: impl IntoIterator<Item = i32>) -> Placed {
    let replicas: Vec<_> = replicas.into_iter().map(BrokerId).collect();
    Placed { topic: topic.into(), partition, copies: replicas.len(), replicas }
}

/// As the controller places a new topic.
fn by_formula(topic: &str, brokers: i32, partitions: i32, copies: i32) -> Vec<Placed> {
    (0..partitions).map(|index| placed(topic, index, (index..index + copies).map(|id| id % brokers))).collect()
}

/// Some replicas are on one broker more than the hosts, and some partitions want another number of them.
fn scattered(random: &mut Rng, hosts: usize, partitions: usize, copies: Option<usize>) -> Vec<Placed> {
    let mut one = |index| {
        let copies = copies.unwrap_or_else(|| random.usize(1..=hosts.min(4)));
        let mut ids: Vec<_> = (0..=random.i32(copies as i32 - 1..=hosts as i32)).collect();
        random.shuffle(&mut ids);
        ids.truncate(if random.u8(..8) == 0 { random.usize(1..=4) } else { copies });
        Placed { copies, ..placed("t", index, ids) }
    };
    (0..partitions as i32).map(&mut one).collect()
}

fn some_hosts(random: &mut Rng, most: usize) -> Vec<Host> {
    let racks = random.u8(..4);
    hosts(&(0..random.usize(2..=most)).map(|_| (racks > 0).then(|| random.u8(..=racks))).collect::<Vec<_>>())
}

/// The partitions after the plan, and how many replicas it copies.
fn apply(hosts: &[Host], before: &[Placed], goal: Goal) -> (Vec<Placed>, usize) {
    let moves = plan(hosts, before, goal).unwrap();
    let by_name: BTreeMap<_, _> = moves.iter().map(|it| ((&it.topic, it.partition), &it.to)).collect();
    let after = before.iter().map(|placed| {
        let replicas = by_name.get(&(&placed.topic, placed.partition)).copied().unwrap_or(&placed.replicas).clone();
        let on_hosts = hosts.iter().filter(|host| replicas.contains(&host.id)).count();
        assert!(on_hosts == placed.copies && replicas.len() == placed.copies, "{placed:?} became {replicas:?}");
        Placed { replicas, ..placed.clone() }
    });
    (after.collect(), moves.iter().map(|it| it.added().count()).sum())
}

fn tally(hosts: &[Host], ids: impl Iterator<Item = BrokerId> + Clone) -> Vec<usize> {
    hosts.iter().map(|host| ids.clone().filter(|&id| id == host.id).count()).collect()
}

fn replicas(hosts: &[Host], partitions: &[Placed]) -> Vec<usize> {
    tally(hosts, partitions.iter().flat_map(|placed| placed.replicas.iter().copied()))
}

fn leaders(hosts: &[Host], partitions: &[Placed]) -> Vec<usize> {
    tally(hosts, partitions.iter().map(|placed| placed.replicas[0]))
}

fn successors(hosts: &[Host], partitions: &[Placed], leader: i32) -> Vec<usize> {
    tally(hosts, partitions.iter().filter(|it| it.replicas[0].0 == leader).map(|placed| placed.replicas[1]))
}

fn spread(loads: &[usize]) -> usize {
    loads.iter().max().unwrap() - loads.iter().min().unwrap()
}

/// Pairs of replicas that share a rack, unevenness of replicas, and copies made.
fn score(hosts: &[Host], before: &[Placed], after: &[Placed]) -> [usize; 3] {
    let rack = |id: &BrokerId| hosts[id.0 as usize].rack.as_ref();
    let shared = |placed: &Placed| {
        let pairs = placed.replicas.iter().flat_map(|a| placed.replicas.iter().map(move |b| (a, b)));
        pairs.filter(|(a, b)| a < b && rack(a).is_some() && rack(a) == rack(b)).count()
    };
    let copied = |(old, new): (&Placed, &Placed)| new.replicas.iter().filter(|id| !old.replicas.contains(id)).count();
    [
        after.iter().map(shared).sum(),
        replicas(hosts, after).iter().map(|load| load * load).sum(),
        before.iter().zip(after).map(copied).sum(),
    ]
}

fn best_score(hosts: &[Host], before: &[Placed], chosen: &mut Vec<Placed>) -> [usize; 3] {
    let Some(next) = before.get(chosen.len()) else { return score(hosts, before, chosen) };
    let sets = (0..1u32 << hosts.len()).filter(|set| set.count_ones() as usize == next.copies);
    let scores = sets.map(|set| {
        chosen.push(placed("t", 0, (0..32).filter(|id| set >> id & 1 == 1)));
        let score = best_score(hosts, before, chosen);
        chosen.pop();
        score
    });
    scores.min().unwrap()
}

#[test]
fn no_assignment_is_as_even_with_fewer_copies() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let hosts = some_hosts(random, 4);
        let (partitions, copies) = (random.usize(1..=4), random.usize(1..=hosts.len()));
        let before = scattered(random, hosts.len(), partitions, Some(copies));
        let (after, _) = apply(&hosts, &before, Goal::Balance);
        assert_eq!(score(&hosts, &before, &after), best_score(&hosts, &before, &mut Vec::new()), "seed {seed}");
    }
}

#[test]
fn replicas_and_leaders_differ_by_at_most_one() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let hosts = hosts(&vec![None; random.usize(1..=8)]);
        let (partitions, copies) = (random.usize(..60), random.usize(1..=hosts.len().min(4)));
        let (after, _) = apply(&hosts, &scattered(random, hosts.len(), partitions, Some(copies)), Goal::Balance);
        assert!(spread(&replicas(&hosts, &after)) <= 1 && spread(&leaders(&hosts, &after)) <= 1, "seed {seed}");
    }
}

#[test]
fn a_plan_spans_every_rack_that_it_can_and_leaves_nothing_to_do() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let (hosts, partitions) = (some_hosts(random, 8), random.usize(..60));
        let (after, _) = apply(&hosts, &scattered(random, hosts.len(), partitions, None), Goal::Balance);
        let racks = |ids: Vec<BrokerId>| {
            ids.iter().map(|id| hosts[id.0 as usize].rack.clone().ok_or(*id)).collect::<BTreeSet<_>>().len()
        };
        let all = racks(hosts.iter().map(|host| host.id).collect());
        assert!(after.iter().all(|it| racks(it.replicas.clone()) == all.min(it.copies)), "seed {seed}");
        assert_eq!(plan(&hosts, &after, Goal::Balance), Ok(Vec::new()), "seed {seed}");
    }
}

#[test]
fn a_new_broker_takes_its_share_of_each_topic_and_nothing_else_is_copied() {
    let (hosts, before) = (hosts(&[None; 4]), [by_formula("a", 3, 12, 3), by_formula("b", 3, 48, 3)].concat());
    let (after, copied) = apply(&hosts, &before, Goal::Balance);
    assert_eq!((replicas(&hosts, &after), leaders(&hosts, &after), copied), (vec![45; 4], vec![15; 4], 45));
    assert_eq!(replicas(&hosts, &after[..12])[3], 9);
}

#[test]
fn a_dead_brokers_leaderships_spread_without_any_copying() {
    for (brokers, copies, expected) in [(3, 3, &[0, 6, 6][..]), (3, 2, &[0, 6, 6]), (5, 3, &[0, 3, 3, 3, 3])] {
        let (hosts, before) =
            (hosts(&vec![None; brokers]), by_formula("t", brokers as i32, brokers as i32 * 12, copies));
        assert_eq!(successors(&hosts, &before, 0)[1], 12);
        let (after, copied) = apply(&hosts, &before, Goal::Balance);
        assert_eq!((successors(&hosts, &after, 0), copied), (expected.to_vec(), 0));
        assert_eq!(leaders(&hosts, &after), vec![12; brokers]);
    }
}

#[test]
fn replicas_are_copied_if_leaders_cannot_be_even_otherwise() {
    let hosts = hosts(&[None; 3]);
    let before: Vec<_> = (0..9).flat_map(|index| [placed("one", index, [0]), placed("two", index, [1, 2])]).collect();
    let (after, _) = apply(&hosts, &before, Goal::Balance);
    assert_eq!((replicas(&hosts, &after), leaders(&hosts, &after)), (vec![9; 3], vec![6; 3]));
}

#[test]
fn a_drain_changes_only_the_partitions_of_the_leaving_broker() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let (hosts, partitions) = (some_hosts(random, 6), random.usize(..40));
        let mut before = scattered(random, hosts.len(), partitions, None);
        before.retain(|placed| placed.replicas.len() == placed.copies);
        let leaving = BrokerId(hosts.len() as i32);
        let held = before.iter().filter(|placed| placed.replicas.contains(&leaving)).count();
        let (_, copied) = apply(&hosts, &before, Goal::Drain);
        assert_eq!((plan(&hosts, &before, Goal::Drain).unwrap().len(), copied), (held, held), "seed {seed}");
    }
    let hosts = hosts(&[None; 3]);
    let (after, _) = apply(&hosts, &by_formula("t", 4, 24, 2), Goal::Drain);
    assert_eq!((replicas(&hosts, &after), leaders(&hosts, &after)), (vec![16; 3], vec![8; 3]));
}

#[test]
fn a_partition_that_loses_a_replica_stays_in_both_racks() {
    let before = [Placed { copies: 2, ..placed("t", 0, [0, 1, 2]) }];
    let (after, _) = apply(&hosts(&[Some(0), Some(0), Some(1)]), &before, Goal::Drain);
    assert_eq!(after[0].replicas, [BrokerId(0), BrokerId(2)]);
}

#[test]
fn more_replicas_than_brokers_are_refused() {
    let error = plan(&hosts(&[None; 2]), &by_formula("t", 3, 1, 3), Goal::Drain).unwrap_err();
    assert!(error.to_string().starts_with("t-0 needs 3 replicas, but only 2 brokers"), "{error}");
}

#[test]
fn ten_thousand_partitions_are_planned() {
    let hosts = hosts(&[None; 6]);
    let (after, copied) = apply(&hosts, &by_formula("t", 5, 10_000, 3), Goal::Balance);
    assert_eq!((replicas(&hosts, &after), copied), (vec![5000; 6], 5000));
}
