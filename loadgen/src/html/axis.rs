//! Where a value lies along an axis, and where the axis is labelled.

/// Figures come from files, so they are held to a range in which the arithmetic stays finite.
const LARGEST: f64 = 1e12;
/// The histograms count microseconds.
const SHORTEST_MS: f64 = 1e-3;

pub struct Axis {
    low: f64,
    high: f64,
    is_log: bool,
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From 0 to a round number at or above every value.
    pub fn amount(values: impl Iterator<Item = f64>) -> Self {
        let (_, most) = range(values, 1.0, 1.0);
        let step = round_step(most / 4.0).max(1.0);
        Self::linear(0.0, (most / step).ceil() * step, step, short)
    }

    pub fn seconds(values: impl Iterator<Item = f64>) -> Self {
        let (first, last) = range(values, 0.0, 1.0);
        let step = round_step((last - first) / 7.0);
        Self::linear(first, last, step, |seconds| format!("{} s", trimmed(seconds)))
    }

    /// Whole decades of milliseconds, and at least two.
    pub fn latency(values: impl Iterator<Item = f64>) -> Self {
        let (least, most) = range(values.map(|ms| ms.max(SHORTEST_MS)), f64::MAX, f64::MIN);
        let (least, most) = if least > most { (1.0, 1.0) } else { (least, most) };
        let first = least.log10().floor() as i32;
        let last = (most.log10().ceil() as i32).max(first + 2);
        let tick = |decade| {
            let ms = 10f64.powi(decade);
            (ms, if decade < 3 { format!("{} ms", trimmed(ms)) } else { format!("{} s", short(ms / 1000.0)) })
        };
        Self { low: first.into(), high: last.into(), is_log: true, ticks: (first..=last).map(tick).collect() }
    }

    /// Of values given by `nines`.
    pub fn percentile(values: impl Iterator<Item = f64>) -> Self {
        let (_, most) = range(values, 0.0, 2.0);
        Self::linear(0.0, most, (most / 5.0).ceil(), |nines| match nines as usize {
            0 => "p0".to_owned(),
            count => format!("p{:.*}", count.saturating_sub(2), 100.0 - 10f64.powf(2.0 - nines)),
        })
    }

    fn linear(low: f64, high: f64, step: f64, label: impl Fn(f64) -> String) -> Self {
        let steps = (low / step).ceil() as i64..=(high / step + 1e-9).floor() as i64;
        let ticks = steps.map(|index| index as f64 * step).map(|value| (value, label(value))).collect();
        Self { low, high, is_log: false, ticks }
    }

    /// From 0 to 100.
    pub fn percent(&self, value: f64) -> f64 {
        let value = if self.is_log { value.max(SHORTEST_MS).log10() } else { value };
        ((value - self.low) / (self.high - self.low) * 100.0).clamp(0.0, 100.0)
    }
}

/// 1 for p90, 2 for p99 and so on. Of `count` samples, the last is the maximum.
pub fn nines(percentile: f64, count: u64) -> f64 {
    -(1.0 - percentile / 100.0).clamp(1.0 / count.max(1) as f64, 1.0).log10()
}

fn range(values: impl Iterator<Item = f64>, least: f64, most: f64) -> (f64, f64) {
    let values = values.map(|value| value.clamp(-LARGEST, LARGEST));
    values.fold((least, most), |(least, most), value| (least.min(value), most.max(value)))
}

/// The smallest of 1, 2 and 5 times a power of ten that is at least `rough`.
fn round_step(rough: f64) -> f64 {
    let decade = 10f64.powf(rough.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade).find(|step| *step >= rough).unwrap_or(10.0 * decade)
}

fn trimmed(value: f64) -> String {
    format!("{}", (value * 1000.0).round() / 1000.0)
}

fn short(value: f64) -> String {
    match value {
        ..1e3 => trimmed(value),
        ..1e6 => format!("{}k", trimmed(value / 1e3)),
        _ => format!("{}M", trimmed(value / 1e6)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> Vec<&str> {
        axis.ticks.iter().map(|(_, label)| label.as_str()).collect()
    }

    #[test]
    fn ticks_are_round_and_cover_the_values() {
        assert_eq!(labels(&Axis::amount([52_000.0].into_iter())), ["0", "20k", "40k", "60k"]);
        assert_eq!(labels(&Axis::seconds([-1.0, 20.1].into_iter())), ["0 s", "5 s", "10 s", "15 s", "20 s"]);
        assert_eq!(labels(&Axis::percentile([4.3].into_iter())), ["p0", "p90", "p99", "p99.9", "p99.99"]);
    }

    #[test]
    fn each_decade_of_latency_takes_the_same_room() {
        let axis = Axis::latency([0.3, 800.0].into_iter());
        assert_eq!(labels(&axis), ["0.1 ms", "1 ms", "10 ms", "100 ms", "1 s"]);
        assert_eq!([0.0, 1.0, 10.0, 1000.0].map(|ms| axis.percent(ms)), [0.0, 25.0, 50.0, 100.0]);
    }

    #[test]
    fn the_maximum_lies_where_the_samples_run_out() {
        assert_eq!([0.0, 99.0, 100.0].map(|percentile| nines(percentile, 10_000).round()), [0.0, 2.0, 4.0]);
    }
}
