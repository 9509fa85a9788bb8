//! When a log is compacted, how far, and when its tombstones go. No I/O.

use std::ops::Range;

use millrace_wire::Offset;

use crate::log::bounds::{Bounds, Tombstones};
use crate::log::elapsed;
use crate::log::segment::{Extent, MAX_SPAN, Segment};
use crate::log::state::State;

/// Fifty active segments of this size, with their preallocated space, take under 7 MiB.
const EAGER_ROLL_BYTES: u64 = 64 << 10;
const MAX_TOMBSTONE_RANGES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The records whose keys displace earlier ones. It starts at the cleaned offset, and may be empty.
    pub dirty: Range<Offset>,
    /// Where the last segment ends whose transactions are all decided. After a cut, `dirty` can lie beyond it.
    pub cleanable_to: Offset,
    /// Tombstones below this go.
    pub horizon: Offset,
    pub dirty_ratio: f64,
}

impl Plan {
    /// The segments that start below this are rewritten.
    pub fn end(&self) -> Offset {
        self.dirty.end.min(self.cleanable_to)
    }
}

impl State {
    /// The last segment is never compacted, so it must be sealed even if nothing more is written. With `eager`, for
    /// logs that are read only for their latest values, that is as soon as it is worth compacting.
    pub fn compaction_needs_roll(&self, now_ms: i64, eager: bool) -> bool {
        let Some(Extent { length, started_ms, .. }) = self.segments.last().map(|last| last.extent) else {
            return false;
        };
        let overdue = elapsed(started_ms, now_ms) >= self.settings.segment_age.min(self.settings.max_compaction_lag);
        let worthwhile =
            || length >= EAGER_ROLL_BYTES && self.dirty_ratio(&self.segments) > self.settings.min_cleanable_dirty_ratio;
        self.truncating.is_none() && length > 0 && (overdue || (eager && worthwhile()))
    }

    pub fn plan_compaction(&self, now_ms: i64) -> Option<Plan> {
        let (settings, cleaned) = (&self.settings, self.cleaned_offset());
        if !settings.cleanup.compact || self.truncating.is_some() {
            return None;
        }
        let cleanable = |segment: &&Segment| {
            let end = segment.extent.next_offset;
            let ripe = || end <= self.stable_below() && segment.age(now_ms) >= settings.min_compaction_lag;
            segment.base.offset < self.sealed_to && (end <= cleaned || ripe())
        };
        let segments = &self.segments[..self.segments.iter().take_while(cleanable).count()];
        let end = segments.last()?.extent.next_offset;
        let first_dirty = segments.iter().find(|segment| segment.extent.next_offset > cleaned);
        let overdue =
            first_dirty.is_some_and(|first| elapsed(first.extent.started_ms, now_ms) >= settings.max_compaction_lag);

        let ranges = &self.bounds.tombstones;
        let expired = ranges.iter().take_while(|range| elapsed(range.since_ms, now_ms) >= settings.delete_retention);
        let horizon = expired.last().map_or(Offset(0), |range| range.below).min(self.cleaned_everywhere).min(end);
        let has_expired = ranges.first().is_some_and(|range| range.from < horizon);

        let dirty_ratio = self.dirty_ratio(segments);
        let due = overdue || has_expired || dirty_ratio > settings.min_cleanable_dirty_ratio;
        due.then_some(Plan { dirty: cleaned..end.max(cleaned), cleanable_to: end, horizon, dirty_ratio })
    }

    fn dirty_ratio(&self, segments: &[Segment]) -> f64 {
        let bytes_after = |offset| {
            let later = segments.iter().filter(|segment| segment.extent.next_offset > offset);
            later.map(|segment| segment.extent.length).sum::<u64>()
        };
        bytes_after(self.cleaned_offset()) as f64 / bytes_after(self.bounds.start).max(1) as f64
    }

    /// Whether what is left of `next` joins `output`. How much that is shows only afterwards, so a small output takes
    /// a segment that may not fit.
    pub fn may_merge(&self, output: &Segment, next: &Extent) -> bool {
        let (settings, Extent { length, started_ms, .. }) = (&self.settings, output.extent);
        // Retention goes by a segment's latest record, so old ones would never expire if new ones kept joining them.
        let span = settings.segment_age.min(settings.retention.unwrap_or(settings.segment_age));
        let outlives = settings.cleanup.delete && elapsed(started_ms, next.started_ms) >= span;
        (length + next.length <= settings.segment_bytes || length < settings.segment_bytes / 4)
            && length + next.length <= MAX_SPAN
            && next.next_offset - output.base.offset <= MAX_SPAN as i64
            && !outlives
    }
}

impl Bounds {
    /// A pass has cleaned up to `cleaned`, removed the tombstones below `horizon`, and passed those in `kept` for the
    /// first time.
    pub fn handle_pass(&mut self, cleaned: Offset, horizon: Offset, kept: Option<Range<Offset>>, now_ms: i64) {
        self.cleaned = cleaned;
        let ranges = &mut self.tombstones;
        ranges.retain_mut(|range| {
            range.from = range.from.max(horizon);
            range.from < range.below
        });
        ranges.extend(kept.map(|kept| Tombstones { from: kept.start, below: kept.end, since_ms: now_ms }));
        // Joining neighbours makes the earlier one wait for the later. Those that span the least time lose least.
        let span_ms = |&later: &usize| ranges[later].since_ms.saturating_sub(ranges[later - 2].since_ms);
        if let Some(later) = (2..ranges.len()).min_by_key(span_ms).filter(|_| ranges.len() > MAX_TOMBSTONE_RANGES) {
            let earlier = ranges.remove(later - 1);
            let joined = &mut ranges[later - 1];
            (joined.from, joined.since_ms) = (earlier.from, joined.since_ms.max(earlier.since_ms));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_passes_keep_few_ranges_and_no_tombstone_looks_older_or_much_younger_than_it_is() {
        let mut bounds = Bounds::default();
        for pass in 0..5000 {
            bounds.handle_pass(Offset(pass + 1), Offset(0), Some(Offset(pass)..Offset(pass + 1)), pass);
        }
        assert_eq!(bounds.tombstones.len(), MAX_TOMBSTONE_RANGES);
        for pass in 0..5000 {
            let range = bounds.tombstones.iter().find(|range| (range.from..range.below).contains(&Offset(pass)));
            assert!((pass..pass + 250).contains(&range.unwrap().since_ms), "{pass} is in {range:?}");
        }
    }
}
