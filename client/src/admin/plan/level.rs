//! Evens out a load over brokers with the fewest changes. It serves for replicas, for leaders and for their successors.
//!
//! This is a minimum-cost flow, by successive shortest paths. A step takes one unit from a broker to a lighter one along
//! a chain of exchanges, which costs a change for each unit that leaves home and refunds one for each that returns.

/// A partition's places on brokers, which are numbered from 0.
pub struct Item {
    /// No set that is allowed may have more in common with `home`.
    pub at: Vec<usize>,
    pub home: Vec<usize>,
}

/// Whether the item with this index and these places may go from one broker to another.
pub trait Rule: Fn(usize, &[usize], usize, usize) -> bool {}

impl<F: Fn(usize, &[usize], usize, usize) -> bool> Rule for F {}

/// Makes the number of places on each broker as equal as `allows` permits, moving later items first. Where one broker
/// must have a place more than another, it is the one with less `other_load`.
pub fn level(items: &mut [Item], other_load: &[usize], allows: impl Rule) {
    let brokers = other_load.len();
    let mut load = count(brokers, items.iter().flat_map(|item| &item.at));
    let mut graph = Exchanges { items, allows, brokers, offers: vec![Default::default(); brokers * brokers] };
    (0..graph.items.len()).for_each(|index| graph.offer(index));
    loop {
        let mut heaviest_first: Vec<_> = (0..brokers).filter(|&broker| load[broker] > 0).collect();
        heaviest_first.sort_by_key(|&broker| std::cmp::Reverse((load[broker], other_load[broker])));
        let step = heaviest_first.into_iter().find_map(|from| {
            let chains = graph.cheapest_chains(from);
            let ends = (0..brokers).filter_map(|to| Some(((load[to], other_load[to], chains[to]?.cost), to)));
            let (after, to) = ends.min()?;
            (after < (load[from] - 1, other_load[from], 0)).then_some((from, to, chains))
        });
        let Some((from, mut to, chains)) = step else { return };
        load[from] -= 1;
        load[to] += 1;
        while let Some(Chain { last: Some((index, previous)), .. }) = chains[to] {
            graph.items[index].at.iter_mut().filter(|place| **place == previous).for_each(|place| *place = to);
            graph.offer(index);
            to = previous;
        }
    }
}

pub fn count<'a>(brokers: usize, places: impl IntoIterator<Item = &'a usize>) -> Vec<usize> {
    let mut load = vec![0; brokers];
    places.into_iter().for_each(|&broker| load[broker] += 1);
    load
}

#[derive(Clone, Copy)]
struct Chain {
    cost: isize,
    /// Among chains of one cost the shortest is taken: its exchanges are allowed together, even two of one item.
    length: usize,
    /// The item of its last exchange, and the broker which that leaves.
    last: Option<(usize, usize)>,
}

struct Exchanges<'a, F> {
    items: &'a mut [Item],
    allows: F,
    brokers: usize,
    /// By pair of brokers, and then by cost from -1 to 1: items that could once make that exchange.
    offers: Vec<[Vec<u32>; 3]>,
}

impl<F: Rule> Exchanges<'_, F> {
    fn cost(&self, index: usize, from: usize, to: usize) -> Option<isize> {
        let Item { at, home } = &self.items[index];
        let is_possible = at.contains(&from) && !at.contains(&to) && (self.allows)(index, at, from, to);
        is_possible.then(|| isize::from(home.contains(&from)) - isize::from(home.contains(&to)))
    }

    fn offer(&mut self, index: usize) {
        for &from in &self.items[index].at {
            for to in 0..self.brokers {
                if let Some(cost) = self.cost(index, from, to) {
                    self.offers[from * self.brokers + to][(cost + 1) as usize].push(index as u32);
                }
            }
        }
    }

    fn cheapest(&mut self, from: usize, to: usize) -> Option<(isize, usize)> {
        for (rank, cost) in [-1, 0, 1].into_iter().enumerate() {
            while let Some(&index) = self.offers[from * self.brokers + to][rank].last() {
                if self.cost(index as usize, from, to) == Some(cost) {
                    return Some((cost, index as usize));
                }
                self.offers[from * self.brokers + to][rank].pop();
            }
        }
        None
    }

    /// By the broker at which each ends. Every step is a cheapest one, so no cycle has a negative cost.
    fn cheapest_chains(&mut self, start: usize) -> Vec<Option<Chain>> {
        let mut chains = vec![None; self.brokers];
        chains[start] = Some(Chain { cost: 0, length: 0, last: None });
        let mut improved = std::collections::VecDeque::from([start]);
        while let Some(from) = improved.pop_front() {
            let so_far: Chain = chains[from].expect("only brokers that were reached are queued");
            assert!(so_far.length < self.brokers, "a cycle of exchanges has a negative cost");
            for (to, known) in chains.iter_mut().enumerate() {
                let Some((cost, index)) = self.cheapest(from, to) else { continue };
                let chain = Chain { cost: so_far.cost + cost, length: so_far.length + 1, last: Some((index, from)) };
                if known.is_none_or(|known| (chain.cost, chain.length) < (known.cost, known.length)) {
                    *known = Some(chain);
                    improved.push_back(to);
                }
            }
        }
        chains
    }
}
