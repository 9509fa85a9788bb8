//! Where replicas should be: a pure function of where they are, and of the brokers that may hold them.
//!
//! In order of priority: each partition spans as many racks as it can, brokers hold equally many replicas, they lead
//! equally many, and the fewest replicas are copied. Last, followers are ordered so that a dead broker's load spreads.

mod level;
mod order;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::BrokerId;

use self::level::{Item, count, level};
use self::order::Order;
use crate::Error;

/// A broker that may hold replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub id: BrokerId,
    pub rack: Option<String>,
}

/// A partition as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    pub topic: String,
    pub partition: i32,
    pub replicas: Vec<BrokerId>,
    /// How many replicas it should have.
    pub copies: usize,
}

/// A change of a partition's replicas, or only of their order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub topic: String,
    pub partition: i32,
    pub from: Vec<BrokerId>,
    pub to: Vec<BrokerId>,
}

impl Move {
    /// The brokers that must copy the partition.
    pub fn added(&self) -> impl Iterator<Item = BrokerId> {
        self.to.iter().copied().filter(|broker| !self.from.contains(broker))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Any replica may move.
    Balance,
    /// Only the replicas that are on no host move.
    Drain,
}

/// The moves, by topic and partition. Applying them leaves nothing to move.
pub fn plan(hosts: &[Host], partitions: &[Placed], goal: Goal) -> Result<Vec<Move>, Error> {
    if let Some(Placed { topic, partition, copies, .. }) =
        partitions.iter().find(|placed| !(1..=hosts.len()).contains(&placed.copies))
    {
        let hosts = hosts.len();
        return Err(Error::Invalid(format!(
            "{topic}-{partition} needs {copies} replicas, but only {hosts} brokers could hold them: \
             add a broker, or lower its replication factor first"
        )));
    }
    let problem = Problem::new(hosts, partitions, goal);
    let mut orders = problem.solve(|_| 0);
    // Replicas can be even while leaders cannot be, as when one broker has every partition that has no second replica.
    if goal == Goal::Balance {
        let (together, apart) = (problem.unevenness(&orders), problem.solve(|placed| placed.copies));
        if problem.unevenness(&apart) < together {
            orders = apart;
        }
    }
    order::stagger(&mut orders, hosts.len());

    let to_move = |(placed, order): (&&Placed, Order)| Move {
        topic: placed.topic.clone(),
        partition: placed.partition,
        from: placed.replicas.clone(),
        to: order.brokers.iter().map(|&broker| hosts[broker].id).collect(),
    };
    let mut moves: Vec<_> = problem.partitions.iter().zip(orders).map(to_move).filter(|it| it.from != it.to).collect();
    moves.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    Ok(moves)
}

/// Brokers are numbered by their place among the hosts.
struct Problem<'a> {
    numbers: BTreeMap<BrokerId, usize>,
    /// By broker. One without a rack is alone in its own.
    racks: Vec<usize>,
    partitions: Vec<&'a Placed>,
    goal: Goal,
}

impl<'a> Problem<'a> {
    fn new(hosts: &[Host], partitions: &'a [Placed], goal: Goal) -> Self {
        let rack = |(number, host): (usize, &Host)| {
            hosts.iter().position(|other| other.rack.is_some() && other.rack == host.rack).unwrap_or(number)
        };
        let mut sizes = BTreeMap::<&str, i64>::new();
        partitions.iter().for_each(|placed| *sizes.entry(&placed.topic).or_default() += 1);
        // Topics are interleaved, so that each gives its share of the moves.
        let mut partitions: Vec<_> = partitions.iter().collect();
        partitions.sort_by_key(|placed| ((2 * i64::from(placed.partition) + 1) << 20) / sizes[placed.topic.as_str()]);
        Self {
            numbers: hosts.iter().map(|host| host.id).zip(0..).collect(),
            racks: hosts.iter().enumerate().map(rack).collect(),
            partitions,
            goal,
        }
    }

    /// Each class of partitions is spread evenly by itself.
    fn solve(&self, class: impl Fn(&Placed) -> usize) -> Vec<Order> {
        let mut load = vec![0; self.racks.len()];
        let mut orders = BTreeMap::new();
        for wanted in self.partitions.iter().map(|placed| class(placed)).collect::<BTreeSet<_>>() {
            let members: Vec<_> = self.partitions.iter().zip(0..).filter(|(it, _)| class(it) == wanted).collect();
            let mut items: Vec<_> = members.iter().map(|(placed, _)| self.nearest(placed)).collect();
            let pinned: Vec<_> = items.iter().map(|item| self.pinned(&item.home).to_vec()).collect();
            level(&mut items, &load, |index: usize, at: &[usize], from, to| {
                let keeps_spread = self.racks[from] == self.racks[to] || self.in_rack(at, to) < self.in_rack(at, from);
                keeps_spread && !pinned[index].contains(&from)
            });
            for ((placed, index), item) in members.into_iter().zip(items) {
                item.at.iter().for_each(|&broker| load[broker] += 1);
                orders.insert(index as usize, self.order(placed, item));
            }
        }
        let mut orders: Vec<_> = orders.into_values().collect();
        order::level_leaders(&mut orders, self.racks.len());
        orders
    }

    fn pinned<'h>(&self, home: &'h [usize]) -> &'h [usize] {
        if self.goal == Goal::Drain { home } else { &[] }
    }

    /// How many of `brokers` share a rack with `broker`.
    fn in_rack(&self, brokers: &[usize], broker: usize) -> usize {
        brokers.iter().filter(|&&other| self.racks[other] == self.racks[broker]).count()
    }

    /// Of the sets that are spread best over racks, one that keeps the most replicas.
    fn nearest(&self, placed: &Placed) -> Item {
        let home: Vec<_> = placed.replicas.iter().filter_map(|id| self.numbers.get(id).copied()).collect();
        let mut at = Vec::new();
        while at.len() < placed.copies {
            let is_free = |broker: &usize| !at.contains(broker);
            let merit = |broker: &usize| (self.in_rack(&at, *broker), !home.contains(broker));
            let pinned = self.pinned(&home).iter().copied().filter(is_free).min_by_key(merit);
            let best = pinned.or_else(|| (0..self.racks.len()).filter(is_free).min_by_key(merit));
            at.push(best.expect("there are at least as many hosts as copies"));
        }
        Item { at, home }
    }

    /// Replicas that stay keep their order, ahead of the new ones.
    fn order(&self, placed: &Placed, Item { mut at, home }: Item) -> Order {
        at.sort_by_key(|broker| home.iter().position(|known| known == broker).unwrap_or(usize::MAX));
        Order {
            has_leader: placed.replicas.first().and_then(|id| self.numbers.get(id)) == at.first(),
            is_fixed: self.goal == Goal::Drain && at == home && home.len() == placed.replicas.len(),
            brokers: at,
        }
    }

    /// Of replicas, then of leaders. A sum of squares is least when its terms are equal.
    fn unevenness(&self, orders: &[Order]) -> [usize; 2] {
        let replicas = count(self.racks.len(), orders.iter().flat_map(|order| &order.brokers));
        let leaders = count(self.racks.len(), orders.iter().map(|order| &order.brokers[0]));
        [replicas, leaders].map(|loads| loads.iter().map(|load| load * load).sum())
    }
}
