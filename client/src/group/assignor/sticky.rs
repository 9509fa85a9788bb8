//! The most even assignment that the subscriptions allow, and among those one that moves the fewest partitions.
//!
//! Partitions with the same subscribers are interchangeable, so the search is over counts: how many of each such pool
//! each member holds. That is a minimum-cost flow. It starts from everyone keeping what they have, which moves least,
//! and passes one partition at a time along the cheapest chain of members that improves it.

use std::collections::{BTreeMap, VecDeque};

use super::{Candidate, Partitions, Sizes, TopicPartition, partitions_of, subscribers};

pub(super) fn assign(members: &[Candidate], sizes: &Sizes) -> Vec<Partitions> {
    let mut flow = Flow::new(members, sizes);
    flow.deal_unowned();
    while flow.improve() {}
    flow.into_shares()
}

/// Holds back what someone else still consumes. That member gives it up and joins again, and the next round hands it out.
pub(super) fn assign_cooperatively(members: &[Candidate], sizes: &Sizes) -> Vec<Partitions> {
    let (mut shares, owners) = (assign(members, sizes), owners(members));
    for (member, share) in shares.iter_mut().enumerate() {
        share.retain(|partition| owners.get(partition).is_none_or(|owner| owner.member == Some(member)));
    }
    shares
}

struct Owner {
    generation: i32,
    /// None if two claim it from the same generation.
    member: Option<usize>,
}

/// Of each claimed partition. A member that missed a rebalance claims what has since been given to another.
fn owners(members: &[Candidate]) -> BTreeMap<&TopicPartition, Owner> {
    let mut owners = BTreeMap::<_, Owner>::new();
    for (member, &Candidate { ref claims, generation, .. }) in members.iter().enumerate() {
        for partition in claims {
            match owners.get_mut(partition) {
                Some(rival) if rival.generation > generation => {}
                Some(rival) if rival.generation == generation => rival.member = None,
                _ => _ = owners.insert(partition, Owner { generation, member: Some(member) }),
            }
        }
    }
    owners
}

/// One member's part in one pool.
struct Stake {
    member: usize,
    pool: usize,
    owned: Vec<TopicPartition>,
    /// How many it is to have. Each beyond `owned` is a move.
    held: usize,
}

#[derive(Default)]
struct Pool {
    stakes: Vec<usize>,
    unowned: Vec<TopicPartition>,
}

/// The best chain found that ends with a member being handed a partition.
#[derive(Clone, Copy)]
struct Chain {
    /// The load of the member that it starts at, negated, and the moves that it adds. Less is better.
    cost: (isize, isize),
    /// The stakes that give and take in its last link. None where it starts.
    link: Option<(usize, usize)>,
}

struct Flow {
    pools: Vec<Pool>,
    stakes: Vec<Stake>,
    /// By member, as is `loads`.
    stakes_of: Vec<Vec<usize>>,
    loads: Vec<usize>,
}

impl Flow {
    fn new(members: &[Candidate], sizes: &Sizes) -> Self {
        let mut audiences = BTreeMap::<_, Vec<_>>::new();
        for (topic, &size) in sizes {
            audiences.entry(subscribers(members, topic)).or_default().extend(partitions_of(topic, size));
        }
        let (owners, count) = (owners(members), members.len());
        let mut flow = Self { pools: vec![], stakes: vec![], stakes_of: vec![vec![]; count], loads: vec![0; count] };
        for (takers, partitions) in audiences.into_iter().filter(|(takers, _)| !takers.is_empty()) {
            let mut pool = Pool::default();
            for &member in &takers {
                pool.stakes.push(flow.stakes.len());
                flow.stakes_of[member].push(flow.stakes.len());
                flow.stakes.push(Stake { member, pool: flow.pools.len(), owned: Vec::new(), held: 0 });
            }
            for partition in partitions {
                match owners.get(&partition).and_then(|owner| takers.binary_search(&owner.member?).ok()) {
                    Some(rank) => {
                        flow.stakes[pool.stakes[rank]].owned.push(partition);
                        flow.add(pool.stakes[rank], 1);
                    }
                    None => pool.unowned.push(partition),
                }
            }
            flow.pools.push(pool);
        }
        flow
    }

    fn add(&mut self, stake: usize, count: isize) {
        let Stake { member, held, .. } = &mut self.stakes[stake];
        *held = held.strict_add_signed(count);
        self.loads[*member] = self.loads[*member].strict_add_signed(count);
    }

    /// Any deal would do, but a good one leaves little to improve. The pools with the fewest takers go first.
    fn deal_unowned(&mut self) {
        let mut order = Vec::from_iter(0..self.pools.len());
        order.sort_by_key(|&pool| self.pools[pool].stakes.len());
        for pool in order {
            for _ in 0..self.pools[pool].unowned.len() {
                let stakes = self.pools[pool].stakes.iter().copied();
                let lightest = stakes.min_by_key(|&stake| self.loads[self.stakes[stake].member]);
                self.add(lightest.expect("a pool has takers"), 1);
            }
        }
    }

    /// Passes a partition along one chain, if any makes the loads more even, or as even with fewer moves.
    fn improve(&mut self) -> bool {
        let chains = self.cheapest_chains();
        let change = |member: usize| {
            let (giver_load, moves) = chains[member].cost;
            (giver_load + self.loads[member] as isize + 1, moves)
        };
        let best = (0..self.loads.len()).min_by_key(|&member| change(member));
        let Some(mut member) = best.filter(|&member| change(member) < (0, 0)) else { return false };
        while let Some((giver, taker)) = chains[member].link {
            self.add(giver, -1);
            self.add(taker, 1);
            member = self.stakes[giver].member;
        }
        true
    }

    /// Bellman-Ford from every member at once. Taking only cheapest chains keeps the graph free of negative cycles.
    fn cheapest_chains(&self) -> Vec<Chain> {
        let mut chains: Vec<_> =
            self.loads.iter().map(|&load| Chain { cost: (-(load as isize), 0), link: None }).collect();
        let mut offers = vec![(isize::MAX, 0); self.pools.len()];
        let mut changed = VecDeque::from_iter(0..self.loads.len());
        changed.make_contiguous().sort_by_key(|&member| chains[member].cost);
        let mut is_queued = vec![true; self.loads.len()];
        while let Some(member) = changed.pop_front() {
            is_queued[member] = false;
            let (load, moves) = chains[member].cost;
            for &giver in &self.stakes_of[member] {
                let Stake { pool, held, ref owned, .. } = self.stakes[giver];
                let moves = moves - isize::from(held > owned.len());
                if held == 0 || offers[pool] <= (load, moves) {
                    continue;
                }
                offers[pool] = (load, moves);
                for &taker in &self.pools[pool].stakes {
                    let Stake { member, held, ref owned, .. } = self.stakes[taker];
                    let cost = (load, moves + isize::from(held >= owned.len()));
                    if cost < chains[member].cost {
                        chains[member] = Chain { cost, link: Some((giver, taker)) };
                        changed.extend((!std::mem::replace(&mut is_queued[member], true)).then_some(member));
                    }
                }
            }
        }
        chains
    }

    /// Chooses the partitions, so that a member gives up and gains some of each topic rather than all of one.
    fn into_shares(mut self) -> Vec<Partitions> {
        let mut shares = vec![Partitions::new(); self.loads.len()];
        for Pool { stakes, unowned: mut free } in self.pools {
            let mut wants = VecDeque::new();
            for stake in stakes {
                let Stake { member, held, ref mut owned, .. } = self.stakes[stake];
                owned.sort_by_key(|it| it.partition);
                wants.extend((held > owned.len()).then(|| (member, held - owned.len())));
                free.extend(owned.drain(held.min(owned.len())..));
                shares[member].extend(owned.drain(..));
            }
            free.sort();
            for partition in free {
                let (member, wanted) = wants.pop_front().expect("the stakes add up to the pool");
                shares[member].insert(partition);
                wants.extend((wanted > 1).then_some((member, wanted - 1)));
            }
        }
        shares
    }
}
