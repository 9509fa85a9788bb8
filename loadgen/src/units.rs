//! Quantities as people write them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// The time in a record's stamp has room for eight years.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

fn number_and_unit(text: &str) -> Result<(f64, &str)> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Ok((number.parse().ok().with_context(|| format!("{text:?} does not start with a number"))?, unit.trim()))
}

pub fn duration(text: &str) -> Result<Duration> {
    let (number, unit) = number_and_unit(text)?;
    let seconds = match unit {
        "us" => number / 1e6,
        "ms" => number / 1e3,
        "s" => number,
        "m" => number * 60.0,
        "h" => number * 3600.0,
        "" if number == 0.0 => 0.0,
        _ => bail!("{text:?} needs a unit of us, ms, s, m or h, as in 20s"),
    };
    let duration = Duration::try_from_secs_f64(seconds).ok().filter(|duration| *duration <= LONGEST);
    duration.with_context(|| format!("{text:?} is longer than a year"))
}

pub fn bytes(text: &str) -> Result<u64> {
    millrace_wire::size::parse(text).with_context(|| format!("{text:?} is not a size such as 100, 64KiB or 2GB"))
}

/// `0.1` or `10%`.
pub fn fraction(text: &str) -> Result<f64> {
    let (number, unit) = number_and_unit(text)?;
    ensure!(matches!(unit, "" | "%"), "{text:?} is not a fraction such as 0.1 or 10%");
    Ok(if unit == "%" { number / 100.0 } else { number })
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

pub fn show_bytes(bytes: u64) -> String {
    match bytes {
        ..1_000 => format!("{bytes} B"),
        1_000..1_000_000 => format!("{:.1} kB", bytes as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.2} GB", bytes as f64 / 1e9),
    }
}

/// A `Duration` as a number of seconds, for `#[serde(with)]`.
pub mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(duration.as_micros() as f64 / 1e6)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_take_their_usual_units() {
        let times = ["250us", "1.5ms", "20s", "2m", "0"].map(|text| duration(text).unwrap().as_micros());
        assert_eq!(times, [250, 1_500, 20_000_000, 120_000_000, 0]);
        assert_eq!(["100", "1KiB", "1.5MB", "2g"].map(|text| bytes(text).unwrap()), [100, 1024, 1_500_000, 2 << 30]);
        assert_eq!(["10%", "0.5"].map(|text| fraction(text).unwrap()), [0.1, 0.5]);
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "20", "-1s", "s", "1.2.3s", "NaNs", "99999999999999999999999h", "5 days"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert!(bytes("1 ton").is_err() && fraction("1x").is_err());
    }
}
