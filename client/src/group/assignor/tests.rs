use fastrand::Rng;

use super::*;

fn sizes(sizes: &[usize]) -> Sizes {
    sizes.iter().enumerate().map(|(number, &size)| (format!("t{number}").into(), size)).collect()
}

fn member(id: &str, instance_id: Option<&str>, topics: &[&str]) -> JoinedMember {
    let subscription = Subscription { topics: topics.iter().map(|&it| it.into()).collect(), ..Default::default() };
    JoinedMember { member_id: id.into(), instance_id: instance_id.map(Into::into), subscription: subscription.encode() }
}

fn show(assignor: Assignor, members: &[JoinedMember], topics: &[usize]) -> Vec<String> {
    let members = assignor.candidates(members);
    let line = |(member, share): (&Candidate, Partitions)| {
        share.iter().fold(format!("{}:", member.member_id), |line, partition| format!("{line} {partition}"))
    };
    members.iter().zip(assignor.assign(&members, &sizes(topics))).map(line).collect()
}

/// The cases are those in the documentation of Java's assignors.
#[test]
fn range_and_round_robin_give_what_javas_give() {
    let pair = [member("c1", None, &["t0", "t1"]), member("c0", None, &["t0", "t1"])];
    assert_eq!(show(Assignor::Range, &pair, &[3, 3]), ["c0: t0-0 t0-1 t1-0 t1-1", "c1: t0-2 t1-2"]);
    assert_eq!(show(Assignor::RoundRobin, &pair, &[3, 3]), ["c0: t0-0 t0-2 t1-1", "c1: t0-1 t1-0 t1-2"]);
    let uneven =
        [member("c0", None, &["t0"]), member("c1", None, &["t0", "t1"]), member("c2", None, &["t0", "t1", "t2"])];
    assert_eq!(show(Assignor::RoundRobin, &uneven, &[1, 2, 3]), ["c0: t0-0", "c1: t1-0", "c2: t1-1 t2-0 t2-1 t2-2"]);
    assert_eq!(show(Assignor::Sticky, &uneven, &[1, 2, 3]), ["c0: t0-0", "c1: t1-0 t1-1", "c2: t2-0 t2-1 t2-2"]);
}

#[test]
fn static_members_come_first_in_the_order_of_their_instances() {
    let members = [member("a", None, &["t0"]), member("b", Some("i2"), &["t0"]), member("c", Some("i1"), &["t0"])];
    assert_eq!(show(Assignor::Range, &members, &[4]), ["c: t0-0 t0-1", "b: t0-2", "a: t0-3"]);
    assert_eq!(show(Assignor::RoundRobin, &members, &[4]), ["c: t0-0 t0-3", "b: t0-1", "a: t0-2"]);
}

#[test]
fn a_member_whose_subscription_is_garbage_gets_nothing() {
    let garbled = JoinedMember { subscription: b"\0"[..].into(), ..member("a", None, &[]) };
    for assignor in Assignor::ALL {
        assert_eq!(show(assignor, &[garbled.clone(), member("b", None, &["t0", "gone"])], &[1]), ["a:", "b: t0-0"]);
    }
}

#[test]
fn claims_are_read_from_where_each_assignor_puts_them() {
    let held = Partitions::from([TopicPartition::new("t0", 1)]);
    let read = |assignor: Assignor, subscription| {
        let candidate = assignor.candidate(&JoinedMember { subscription, ..Default::default() });
        assert_eq!((candidate.claims, candidate.generation), (held.clone(), 7));
    };
    read(Assignor::Sticky, Assignor::Sticky.subscription(&[], &Partitions::new(), &held, 7));
    let current = Assignor::CooperativeSticky.subscription(&[], &held, &held, 7);
    read(
        Assignor::CooperativeSticky,
        millrace_wire::kafka::encode_versioned(1, &Subscription::decode(&current).unwrap()),
    );
    read(Assignor::CooperativeSticky, current);
}

/// Members with random subscriptions, between whom most partitions are already shared out, not always to a subscriber.
fn random_group(rng: &mut Rng, max_members: usize, max_topics: usize, max_size: usize) -> (Vec<Candidate>, Sizes) {
    let sizes = sizes(&Vec::from_iter((0..rng.usize(1..=max_topics)).map(|_| rng.usize(1..=max_size))));
    let is_uniform = rng.u8(..3) == 0;
    let mut members = vec![Candidate::default(); rng.usize(1..=max_members)];
    for member in &mut members {
        member.topics = sizes.keys().filter(|_| is_uniform || rng.u8(..3) > 0).map(|it| it.to_string()).collect();
    }
    for partition in sizes.iter().flat_map(|(topic, &size)| partitions_of(topic, size)) {
        let owner = rng.usize(..=members.len());
        members.get_mut(owner).map(|member| member.claims.insert(partition));
    }
    (members, sizes)
}

fn wanted(members: &[Candidate], sizes: &Sizes) -> Vec<TopicPartition> {
    let topics = sizes.iter().filter(|(topic, _)| !subscribers(members, topic).is_empty());
    topics.flat_map(|(topic, &size)| partitions_of(topic, size)).collect()
}

#[track_caller]
fn assert_one_subscriber_each(members: &[Candidate], sizes: &Sizes, shares: &[Partitions], seed: u64) {
    let mut given: Vec<_> = shares.iter().flatten().cloned().collect();
    given.sort();
    assert_eq!(given, wanted(members, sizes), "seed {seed}");
    for (member, share) in members.iter().zip(shares) {
        assert!(share.iter().all(|it| member.topics.contains(&*it.topic)), "seed {seed}");
    }
}

fn spread(loads: impl Iterator<Item = usize> + Clone) -> usize {
    loads.clone().max().unwrap_or(0) - loads.min().unwrap_or(0)
}

/// How uneven the shares are, and how many partitions are new to their members.
fn score(members: &[Candidate], shares: &[Partitions]) -> (usize, usize) {
    let moves = members.iter().zip(shares).map(|(member, share)| share.difference(&member.claims).count());
    (shares.iter().map(|share| share.len().pow(2)).sum(), moves.sum())
}

fn adopt(members: &mut [Candidate], shares: &[Partitions]) {
    members.iter_mut().zip(shares).for_each(|(member, share)| member.claims.clone_from(share));
}

#[test]
fn every_partition_goes_to_one_subscriber_and_the_shares_are_as_even_as_promised() {
    for seed in 0..300 {
        let (members, sizes) = random_group(&mut Rng::with_seed(seed), 8, 5, 20);
        for assignor in [Assignor::Range, Assignor::RoundRobin, Assignor::Sticky] {
            let shares = assignor.assign(&members, &sizes);
            assert_one_subscriber_each(&members, &sizes, &shares, seed);
            if assignor != Assignor::Range && members.iter().all(|it| it.topics == members[0].topics) {
                assert!(spread(shares.iter().map(Partitions::len)) <= 1, "{assignor}, seed {seed}");
            }
            for topic in sizes.keys().filter(|_| assignor != Assignor::Sticky) {
                let count = |&taker: &usize| shares[taker].iter().filter(|it| it.topic == *topic).count();
                assert!(spread(subscribers(&members, topic).iter().map(count)) <= 1, "{assignor}, seed {seed}");
            }
        }
    }
}

/// The best score of all the ways to give out `rest`.
fn best_score(members: &[Candidate], rest: &[TopicPartition], loads: &mut [usize], moves: usize) -> (usize, usize) {
    let Some((partition, rest)) = rest.split_first() else { return (loads.iter().map(|it| it * it).sum(), moves) };
    let scores = subscribers(members, &partition.topic).into_iter().map(|taker| {
        loads[taker] += 1;
        let score = best_score(members, rest, loads, moves + usize::from(!members[taker].claims.contains(partition)));
        loads[taker] -= 1;
        score
    });
    scores.min().unwrap()
}

#[test]
fn no_assignment_is_more_even_than_stickys_or_as_even_with_fewer_moves() {
    for seed in 0..400 {
        let (members, sizes) = random_group(&mut Rng::with_seed(seed), 4, 4, 2);
        let best = best_score(&members, &wanted(&members, &sizes), &mut vec![0; members.len()], 0);
        assert_eq!(score(&members, &Assignor::Sticky.assign(&members, &sizes)), best, "seed {seed}");
    }
}

#[test]
fn a_cooperative_rebalance_gives_nobody_what_another_holds_and_ends_in_its_second_round() {
    for seed in 0..300 {
        let (mut members, sizes) = random_group(&mut Rng::with_seed(seed), 8, 5, 20);
        let (before, eager) = (members.clone(), Assignor::Sticky.assign(&members, &sizes));
        let first = Assignor::CooperativeSticky.assign(&members, &sizes);
        for (member, share) in members.iter().zip(&first) {
            let gained = share - &member.claims;
            assert!(members.iter().all(|other| other.claims.is_disjoint(&gained)), "seed {seed}");
        }
        adopt(&mut members, &first);
        let second = Assignor::CooperativeSticky.assign(&members, &sizes);
        assert_one_subscriber_each(&members, &sizes, &second, seed);
        assert!(first.iter().zip(&second).all(|(first, second)| first.is_subset(second)), "seed {seed}");
        assert_eq!(score(&before, &second), score(&before, &eager), "seed {seed}");
    }
}

#[test]
fn the_later_of_two_claims_wins_and_a_tie_waits_for_both_to_let_go() {
    let all = Partitions::from([TopicPartition::new("t0", 0)]);
    let assign = |generations: [i32; 2]| {
        let topics = BTreeSet::from(["t0".to_owned()]);
        let claimant = Candidate { topics, claims: all.clone(), ..Default::default() };
        let members = generations.map(|generation| Candidate { generation, ..claimant.clone() });
        Vec::from_iter(Assignor::CooperativeSticky.assign(&members, &sizes(&[1])).iter().map(Partitions::len))
    };
    assert_eq!([assign([3, 4]), assign([4, 3]), assign([4, 4])], [[0, 1], [1, 0], [0, 0]]);
}

#[test]
fn in_a_large_group_only_the_share_of_a_member_that_comes_or_goes_moves() {
    let sizes = sizes(&[100; 10]);
    let newcomer = Candidate { topics: sizes.keys().map(|it| it.to_string()).collect(), ..Default::default() };
    let mut members = vec![newcomer.clone(); 9];
    let fresh = Assignor::Sticky.assign(&members, &sizes);
    adopt(&mut members, &fresh);
    members.push(newcomer);
    let joined = Assignor::Sticky.assign(&members, &sizes);
    assert_eq!(score(&members, &joined), (10 * 100 * 100, 100));
    adopt(&mut members, &joined);
    members.remove(3);
    assert_eq!(score(&members, &Assignor::Sticky.assign(&members, &sizes)), (8 * 111 * 111 + 112 * 112, 100));
}
