//! A set of sequence numbers whose size follows its gaps, not its members.

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Ranges {
    /// Sorted, and neither empty nor touching.
    runs: Vec<Range<u64>>,
}

impl Ranges {
    /// Returns false if it was there already.
    pub fn insert(&mut self, number: u64) -> bool {
        if let Some(last) = self.runs.last_mut().filter(|last| last.end == number) {
            last.end += 1;
            return true;
        }
        let at = self.runs.partition_point(|run| run.end < number);
        match self.runs.get_mut(at) {
            Some(run) if run.contains(&number) => return false,
            Some(run) if run.start == number + 1 => run.start = number,
            Some(run) if run.end == number => {
                run.end += 1;
                if self.runs[at + 1].start == number + 1 {
                    self.runs[at].end = self.runs.remove(at + 1).end;
                }
            }
            _ => self.runs.insert(at, number..number + 1),
        }
        true
    }

    pub fn contains(&self, number: u64) -> bool {
        self.runs.get(self.runs.partition_point(|run| run.end <= number)).is_some_and(|run| run.start <= number)
    }

    /// One more than the largest member.
    pub fn end(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.end)
    }

    pub fn count(&self) -> u64 {
        self.runs.iter().map(|run| run.end - run.start).sum()
    }

    pub fn with(&self, other: &Self) -> Self {
        let mut runs = [&self.runs[..], &other.runs].concat();
        runs.sort_by_key(|run| run.start);
        runs.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self { runs }
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut runs = Vec::new();
        for run in &self.runs {
            let mut start = run.start;
            let overlapping = &other.runs[other.runs.partition_point(|hole| hole.end <= run.start)..];
            for hole in overlapping.iter().take_while(|hole| hole.start < run.end) {
                runs.push(start..hole.start);
                start = hole.end;
            }
            runs.push(start..run.end);
        }
        runs.retain(|run| !run.is_empty());
        Self { runs }
    }

    pub fn first_run(&self) -> Option<&Range<u64>> {
        self.runs.first()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let [(first, first_set), (second, second_set)] = [(); 2].map(|()| {
                let (mut ranges, mut set) = (Ranges::default(), BTreeSet::new());
                for _ in 0..random.usize(..60) {
                    let number = random.u64(..30);
                    assert_eq!(ranges.insert(number), set.insert(number));
                }
                assert!(ranges.runs.windows(2).all(|pair| pair[0].end < pair[1].start));
                (ranges, set)
            });
            assert_eq!(first.with(&second).count(), (&first_set | &second_set).len() as u64);
            let (rest, rest_set) = (first.without(&second), &first_set - &second_set);
            assert_eq!(rest.count(), rest_set.len() as u64);
            assert!((0..31).all(|number| rest.contains(number) == rest_set.contains(&number)));
        }
    }

    #[test]
    fn an_unbroken_sequence_is_one_run_however_long() {
        let mut ranges = Ranges::default();
        assert!((0..100_000).all(|number| ranges.insert(number)));
        assert_eq!((ranges.runs.len(), ranges.end()), (1, 100_000));
    }
}
