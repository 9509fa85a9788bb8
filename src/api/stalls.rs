//! Taking memory back from clients that sit on it.
//!
//! One task for each shard looks at its connections, and only while a budget is short, so requests need no timers.
//! It counts its looks rather than the time, so that a pause of the shard is held against no client.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use crate::broker::shard::{Budgets, Shard};
use crate::runtime::{self, Budget};

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// A client has stalled if this many further looks find it in the same turn, and less than `PROGRESS_BYTES` on.
const PATIENCE_LOOKS: u8 = 4;
const PROGRESS_BYTES: u64 = 64 << 10;

thread_local!(static WATCHED: RefCell<Vec<Watched>> = const { RefCell::new(Vec::new()) });

/// What memory is held for. Each has a budget.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Arriving,
    ArrivingLarge,
    Working,
    Unsent,
}

impl Stage {
    const ALL: [Self; 4] = [Self::Arriving, Self::ArrivingLarge, Self::Working, Self::Unsent];

    pub fn budget(self, budgets: &Budgets) -> &Budget {
        match self {
            Self::Arriving => &budgets.arriving,
            Self::ArrivingLarge => &budgets.arriving_large,
            Self::Working => &budgets.working,
            Self::Unsent => &budgets.unsent,
        }
    }

    fn is_short(self, budgets: &Budgets) -> bool {
        let budget = self.budget(budgets);
        // Fetches shrink before they wait, and one of full size takes a quarter.
        budget.has_waiters() || self == Self::Unsent && budget.used() > budget.limit() / 4 * 3
    }

    fn complaint(self) -> &'static str {
        match self {
            Self::Arriving | Self::ArrivingLarge => "its frame stalled while memory was short",
            Self::Working => "it kept requests waiting while memory was short",
            Self::Unsent => "it left its responses unread while memory was short",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Hold {
    pub bytes: usize,
    /// Changes when what was held longest is given back.
    pub turn: u64,
    /// A count of the bytes that the client has moved.
    pub moved: u64,
}

pub trait Holder {
    /// None if it holds nothing, or if the wait is not its client's doing.
    fn hold(&self, stage: Stage) -> Option<Hold>;

    fn evict(&self, cause: &'static str);
}

struct Watched {
    holder: Weak<dyn Holder>,
    suspicions: [Suspicion; Stage::ALL.len()],
}

/// A hold as it was first seen, and the looks that have found it stuck since.
#[derive(Clone, Copy, Default)]
struct Suspicion(Option<(Hold, u8)>);

impl Suspicion {
    /// The bytes that are held, if their client has stalled.
    fn look(&mut self, now: Option<Hold>) -> Option<usize> {
        self.0 = now.map(|now| match self.0 {
            Some((then, looks)) if now.turn == then.turn && now.moved < then.moved + PROGRESS_BYTES => {
                (then, looks.saturating_add(1))
            }
            _ => (now, 0),
        });
        now.zip(self.0).filter(|&(_, (_, looks))| looks >= PATIENCE_LOOKS).map(|(now, _)| now.bytes)
    }
}

/// Those that hold about the average or more, so that an ordinary long poll outlasts a client that piles them up.
fn greediest<T>(mut stalled: Vec<(T, usize)>) -> impl Iterator<Item = T> {
    let average = stalled.iter().map(|(_, bytes)| bytes).sum::<usize>() / stalled.len().max(1);
    stalled.retain(|&(_, bytes)| bytes >= average - average / 8);
    stalled.into_iter().map(|(holder, _)| holder)
}

/// Watches `holder` for as long as it lives.
pub fn watch(shard: &Rc<Shard>, holder: Weak<dyn Holder>) {
    WATCHED.with_borrow_mut(|watched| {
        if watched.is_empty() {
            runtime::spawn(patrol(shard.clone()));
        }
        watched.push(Watched { holder, suspicions: Default::default() });
    });
}

/// Ends when it has nobody to watch.
async fn patrol(shard: Rc<Shard>) {
    while WATCHED.with_borrow_mut(|watched| look_at_all(watched, &shard.budgets)) {
        runtime::sleep(LOOK_INTERVAL).await;
    }
}

fn look_at_all(watched: &mut Vec<Watched>, budgets: &Budgets) -> bool {
    watched.retain(|watched| watched.holder.strong_count() > 0);
    for stage in Stage::ALL {
        let is_short = stage.is_short(budgets);
        let stalled = watched.iter_mut().filter_map(|Watched { holder, suspicions }| {
            let holder = is_short.then(|| holder.upgrade()).flatten();
            let bytes = suspicions[stage as usize].look(holder.as_ref().and_then(|holder| holder.hold(stage)));
            holder.zip(bytes)
        });
        greediest(stalled.collect()).for_each(|holder| holder.evict(stage.complaint()));
    }
    !watched.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_stalled(hold_at: impl Fn(u64) -> Option<(u64, u64)>) -> Option<u64> {
        let mut suspicion = Suspicion::default();
        (0..1000)
            .find(|&look| suspicion.look(hold_at(look).map(|(turn, moved)| Hold { bytes: 1, turn, moved })).is_some())
    }

    #[test]
    fn a_client_has_stalled_if_it_neither_moves_enough_nor_gives_anything_back() {
        assert_eq!(first_stalled(|_| Some((7, 0))), Some(4));
        assert_eq!(first_stalled(|look| Some((7, look * 16_000))), Some(4));
        assert_eq!(first_stalled(|look| Some((7, look * 17_000))), None);
        assert_eq!(first_stalled(|look| Some((look / 4, 0))), None);
        assert_eq!(first_stalled(|look| (look != 3).then_some((7, 0))), Some(8));
    }

    #[test]
    fn those_that_hold_little_are_spared_while_others_hold_more() {
        assert!(greediest(vec![("poll", 5_000), ("pile", 900_000), ("heap", 400_000)]).eq(["pile", "heap"]));
        assert!(greediest(vec![("one", 5_000), ("another", 5_010)]).eq(["one", "another"]));
    }
}
