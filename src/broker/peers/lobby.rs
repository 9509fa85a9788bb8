//! Which unfinished handshake gives way when there are too many.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// A broker with many shards dials more at once than may fit. If its redials displaced handshakes younger than this,
/// none might ever finish.
const GRACE: Duration = Duration::from_millis(500);

pub(super) struct Lobby<T> {
    places: usize,
    last_number: u64,
    /// Each address's, in their order of arrival. None is empty.
    waiting: BTreeMap<IpAddr, BTreeMap<u64, (Instant, T)>>,
}

#[derive(Clone, Copy)]
pub(super) struct Ticket(IpAddr, u64);

impl<T> Lobby<T> {
    pub fn new(places: usize) -> Self {
        Self { places, last_number: 0, waiting: BTreeMap::new() }
    }

    /// Also returns the one that must go, which may be the newcomer.
    pub fn enter(&mut self, address: IpAddr, guest: T, now: Instant) -> (Ticket, Option<T>) {
        self.last_number += 1;
        self.waiting.entry(address).or_default().insert(self.last_number, (now, guest));
        let is_over = self.waiting.values().map(BTreeMap::len).sum::<usize>() > self.places;
        let displaced = is_over.then(|| self.least_deserving(now)).flatten();
        (Ticket(address, self.last_number), displaced.and_then(|ticket| self.leave(ticket)))
    }

    /// None if it was displaced.
    pub fn leave(&mut self, Ticket(address, number): Ticket) -> Option<T> {
        let guests = self.waiting.get_mut(&address)?;
        let (_, guest) = guests.remove(&number)?;
        if guests.is_empty() {
            self.waiting.remove(&address);
        }
        Some(guest)
    }

    /// The busiest address's oldest, or its newest while that one has its grace.
    fn least_deserving(&self, now: Instant) -> Option<Ticket> {
        let (&address, guests) =
            self.waiting.iter().max_by_key(|(_, guests)| (guests.len(), std::cmp::Reverse(guests.keys().next())))?;
        let ((&oldest, (since, _)), (&newest, _)) = (guests.first_key_value()?, guests.last_key_value()?);
        Some(Ticket(address, if now >= *since + GRACE { oldest } else { newest }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(number: u8) -> IpAddr {
        [10, 0, 0, number].into()
    }

    #[test]
    fn a_crowd_from_one_address_displaces_only_its_own() {
        let (mut lobby, now) = (Lobby::new(3), Instant::now());
        let (broker, _) = lobby.enter(host(1), 0, now);
        let displaced = [1, 2, 3, 4].map(|guest| lobby.enter(host(2), guest, now + GRACE * guest).1);
        assert_eq!(displaced, [None, None, Some(1), Some(2)]);
        assert_eq!(lobby.leave(broker), Some(0));
    }

    #[test]
    fn a_burst_of_dials_does_not_displace_the_handshakes_that_it_began() {
        let (mut lobby, now) = (Lobby::new(2), Instant::now());
        let entered = [0, 1, 2, 3].map(|guest| lobby.enter(host(1), guest, now));
        assert_eq!(entered.map(|(_, displaced)| displaced), [None, None, Some(2), Some(3)]);
        assert_eq!(lobby.enter(host(2), 4, now).1, Some(1));
        assert_eq!(entered.map(|(ticket, _)| lobby.leave(ticket)), [Some(0), None, None, None]);
        assert_eq!(lobby.enter(host(1), 2, now).1, None);
    }
}
