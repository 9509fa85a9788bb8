//! Sizes as people write them, in settings and on the command line.

/// Bytes, or a number with a unit. A letter alone is binary, as with Java and Docker. Too large a size saturates.
pub fn parse(text: &str) -> Option<u64> {
    let text = text.trim();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let power = |prefix| Some("kmgt".find(prefix)? as i32 + 1);
    let scale = match unit.split_at_checked(1) {
        _ if unit.is_empty() || unit == "b" => 1.0,
        Some((prefix, "" | "i" | "ib")) => 1024f64.powi(power(prefix)?),
        Some((prefix, "b")) => 1000f64.powi(power(prefix)?),
        _ => return None,
    };
    Some((digits.parse::<f64>().ok()? * scale) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_binary_unless_they_are_kb_mb_gb_or_tb() {
        let spellings: [(&[&str], u64); 6] = [
            (&["100", "100b", " 100 B ", "0.1kB"], 100),
            (&["1k", "1K", "1Ki", "1kib", "1 KiB"], 1 << 10),
            (&["1.5MB", ".0015gb"], 1_500_000),
            (&["2g", "2Gi", "2048m", "2GiB"], 2 << 30),
            (&["1t", "1TiB"], 1 << 40),
            (&["1TB"], 1_000_000_000_000),
        ];
        for (texts, bytes) in spellings {
            texts.iter().for_each(|text| assert_eq!(parse(text), Some(bytes), "{text}"));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "k", "-1", "1.2.3", "1,5G", "1 ton", "1e3", "1é", "1bb", "NaN"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
