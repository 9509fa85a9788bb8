//! Follows each partition's last stable offset, which must never go back, and never stay behind the high watermark.

use std::time::Duration;

use millrace_wire::Offset;

use crate::report::TransactionFindings;

pub(crate) struct Stability {
    limit: Duration,
    partitions: Vec<Seen>,
    pub findings: TransactionFindings,
}

#[derive(Clone, Default)]
struct Seen {
    stable: Offset,
    /// When it was first seen at this offset with records behind it.
    held_since: Option<Duration>,
    is_stuck: bool,
}

impl Stability {
    pub fn new(partitions: usize, limit: Duration) -> Self {
        Self { limit, partitions: vec![Seen::default(); partitions], findings: TransactionFindings::default() }
    }

    /// `ends` are the high watermarks, from before `stable` was asked for.
    pub fn observe(&mut self, ends: &[Offset], stable: &[Offset], now: Duration) {
        let Self { limit, partitions, findings } = self;
        for (number, (seen, (&end, &stable))) in partitions.iter_mut().zip(ends.iter().zip(stable)).enumerate() {
            if stable < seen.stable {
                findings.gone_back += 1;
                findings.note(|| {
                    format!("partition {number}: the last stable offset fell from {} to {stable}", seen.stable)
                });
            }
            if stable != seen.stable || stable >= end {
                *seen = Seen { stable, held_since: None, is_stuck: false };
            }
            if stable < end {
                let held = now - *seen.held_since.get_or_insert(now);
                findings.longest_hold_ms = findings.longest_hold_ms.max(held.as_secs_f64() * 1e3);
                if held > *limit && !std::mem::replace(&mut seen.is_stuck, true) {
                    findings.stuck += 1;
                    findings.note(|| {
                        format!("partition {number}: the last stable offset stayed at {stable} of {end} for {limit:?}")
                    });
                }
            }
        }
    }

    /// Whether each has caught up, or been found stuck.
    pub fn is_settled(&self) -> bool {
        self.partitions.iter().all(|seen| seen.held_since.is_none() || seen.is_stuck)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is the second, the high watermark and the last stable offset. Gives stuck, gone back and settled.
    fn watch(looks: &[(u64, i64, i64)]) -> (u64, u64, bool) {
        let mut stability = Stability::new(1, Duration::from_secs(10));
        for &(second, end, stable) in looks {
            stability.observe(&[Offset(end)], &[Offset(stable)], Duration::from_secs(second));
        }
        let TransactionFindings { stuck, gone_back, .. } = stability.findings;
        assert_eq!(stability.findings.is_clean(), stuck + gone_back == 0);
        (stuck, gone_back, stability.is_settled())
    }

    #[test]
    fn one_that_moves_on_or_has_nothing_behind_it_is_in_order() {
        assert_eq!(watch(&[(0, 5, 0), (9, 9, 4), (18, 12, 8)]), (0, 0, false));
        assert_eq!(watch(&[(0, 5, 5), (99, 5, 5), (100, 9, 5), (101, 9, 9)]), (0, 0, true));
    }

    #[test]
    fn one_that_stands_still_or_goes_back_is_found() {
        assert_eq!(watch(&[(0, 5, 3), (11, 9, 3), (12, 9, 3)]), (1, 0, true));
        assert_eq!(watch(&[(0, 5, 5), (1, 5, 3), (2, 5, 5)]), (0, 1, true));
    }
}
