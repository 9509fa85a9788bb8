//! Durations, counted in fixed buckets.

use std::iter::Sum;
use std::time::Duration;

const BOUNDS_US: [u64; 18] = [
    50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000, 30_000_000,
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Histogram {
    /// The last is for what exceeds every bound.
    counts: [u64; BOUNDS_US.len() + 1],
    pub total: Duration,
}

impl Histogram {
    pub fn record(&mut self, duration: Duration) {
        let nanos = duration.as_nanos() as u64;
        self.counts[BOUNDS_US.iter().take_while(|&&bound| bound * 1000 < nanos).count()] += 1;
        self.total += duration;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bound, and how many durations were no longer.
    pub fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> {
        BOUNDS_US.into_iter().zip(self.counts).scan(0, |within, (bound, count)| {
            *within += count;
            Some((Duration::from_micros(bound), *within))
        })
    }
}

impl<'a> Sum<&'a Self> for Histogram {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            counts: std::array::from_fn(|bucket| sum.counts[bucket] + part.counts[bucket]),
            total: sum.total + part.total,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_counts_under_every_bound_that_it_does_not_exceed() {
        let mut parts = [Histogram::default(); 2];
        for (part, nanos) in [(0, 50_000), (1, 50_001), (0, 31_000_000_000)] {
            parts[part].record(Duration::from_nanos(nanos));
        }
        let sum: Histogram = parts.iter().sum();
        let within: Vec<_> = sum.cumulative().map(|(_, count)| count).collect();
        assert_eq!((&within[..3], within.last(), sum.count()), (&[1, 2, 2][..], Some(&2), 3));
        assert_eq!(sum.total, Duration::from_nanos(31_000_100_001));
    }
}
