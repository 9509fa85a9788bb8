//! The order of each partition's replicas: the first leads, and the second takes over when that one dies.

use super::level::{Item, level};

/// One partition's replicas.
pub struct Order {
    pub brokers: Vec<usize>,
    /// False if its leader has left, so that any choice is a change.
    pub has_leader: bool,
    pub is_fixed: bool,
}

impl Order {
    fn promote(&mut self, broker: usize, rank: usize) {
        let from = self.brokers.iter().position(|&known| known == broker).expect("it was chosen among the replicas");
        self.brokers[rank..=from].rotate_right(1);
    }
}

pub fn level_leaders(orders: &mut [Order], brokers: usize) {
    level_rank(&mut orders.iter_mut().collect::<Vec<_>>(), 0, brokers);
}

/// Spreads the successors of each broker over the others. It copies nothing, and each broker leads as many as before.
pub fn stagger(orders: &mut [Order], brokers: usize) {
    loop {
        let mut led: Vec<Vec<&mut Order>> = (0..brokers).map(|_| Vec::new()).collect();
        for order in orders.iter_mut().filter(|order| order.brokers.len() > 1) {
            led[order.brokers[0]].push(order);
        }
        led.iter_mut().for_each(|orders| level_rank(orders, 1, brokers));
        if !swap_around_rings(orders, brokers) {
            return;
        }
    }
}

/// Evens out which brokers stand at `rank`, choosing among those that stand there or later.
fn level_rank(orders: &mut [&mut Order], rank: usize, brokers: usize) {
    let item = |order: &&mut Order| {
        let at = vec![order.brokers[rank]];
        Item { home: if rank > 0 || order.has_leader { at.clone() } else { Vec::new() }, at }
    };
    let mut items: Vec<_> = orders.iter().map(item).collect();
    level(&mut items, &vec![0; brokers], |index, _: &[usize], _, to| {
        !orders[index].is_fixed && orders[index].brokers[rank..].contains(&to)
    });
    orders.iter_mut().zip(items).for_each(|(order, item)| order.promote(item.at[0], rank));
}

/// Where a's partitions fail over to b far more than b's do to a, one of them swaps its first two replicas. It is done
/// only around a ring of such brokers, each of which then gives one leadership and gets one. Tells whether any was.
fn swap_around_rings(orders: &mut [Order], brokers: usize) -> bool {
    let (mut pairs, mut free) = (vec![vec![0; brokers]; brokers], vec![vec![Vec::new(); brokers]; brokers]);
    for (index, order) in orders.iter().enumerate() {
        if let [leader, successor, ..] = order.brokers[..] {
            pairs[leader][successor] += 1;
            free[leader][successor].extend((!order.is_fixed).then_some(index));
        }
    }
    let mut swapped = false;
    while let Some(ring) = find_ring(brokers, |a, b| pairs[a][b] >= pairs[b][a] + 2 && !free[a][b].is_empty()) {
        for (&a, &b) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            let index = free[a][b].pop().expect("the ring has only pairs with one");
            orders[index].brokers.swap(0, 1);
            pairs[a][b] -= 1;
            pairs[b][a] += 1;
        }
        swapped = true;
    }
    swapped
}

fn find_ring(brokers: usize, is_link: impl Fn(usize, usize) -> bool) -> Option<Vec<usize>> {
    let (mut is_dead_end, mut path) = (vec![false; brokers], Vec::new());
    loop {
        let follows = |next: usize| !is_dead_end[next] && path.last().is_none_or(|&last| is_link(last, next));
        match (0..brokers).find(|&next| follows(next)) {
            Some(next) => match path.iter().position(|&seen| seen == next) {
                Some(start) => return Some(path.split_off(start)),
                None => path.push(next),
            },
            None => is_dead_end[path.pop()?] = true,
        }
    }
}
