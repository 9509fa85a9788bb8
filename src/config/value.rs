//! The kinds of value that a setting can have.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use millrace_wire::{BrokerId, Endpoint};

use super::{Cleanup, Cpus, Durability, is_wildcard};

/// The error says what to write instead.
pub(super) type Parsed<T> = Result<T, String>;

fn in_range(text: &str, range: RangeInclusive<u64>, what: &str) -> Parsed<u64> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("give {what} from {} to {}, in digits alone", range.start(), range.end()))
}

pub(super) fn number<T: TryFrom<u64>>(text: &str, range: RangeInclusive<u64>) -> Parsed<T> {
    T::try_from(in_range(text, range, "a whole number")?).map_err(|_| "give a smaller number".to_owned())
}

pub(super) fn milliseconds(text: &str, range: RangeInclusive<u64>) -> Parsed<Duration> {
    in_range(text, range, "a number of milliseconds").map(Duration::from_millis)
}

pub(super) fn seconds(text: &str, range: RangeInclusive<u64>) -> Parsed<Duration> {
    in_range(text, range, "a number of seconds").map(Duration::from_secs)
}

pub(super) fn minutes(text: &str, range: RangeInclusive<u64>) -> Parsed<Duration> {
    in_range(text, range, "a number of minutes").map(Duration::from_mins)
}

pub(super) fn hours(text: &str, range: RangeInclusive<u64>) -> Parsed<Duration> {
    in_range(text, range, "a number of hours").map(Duration::from_hours)
}

pub(super) fn size(text: &str) -> Parsed<usize> {
    let bytes = millrace_wire::size::parse(text).filter(|&bytes| bytes <= 1 << 50).map(|bytes| bytes as usize);
    bytes.ok_or_else(|| "give a number of bytes, or a size such as 512MiB or 1.5GiB".to_owned())
}

/// -1 is no limit.
pub(super) fn limit<T>(text: &str, parse: fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    if text == "-1" { Ok(None) } else { parse(text).map(Some).map_err(|fix| fix + ", or -1 for no limit") }
}

pub(super) fn ratio(text: &str) -> Parsed<f64> {
    text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).ok_or_else(|| "give a number from 0 to 1".to_owned())
}

/// Kafka writes no limit as the largest double.
pub(super) fn rate(text: &str) -> Parsed<Option<u64>> {
    match text.parse::<f64>() {
        Ok(rate) if rate >= 1.0 => Ok((rate < i64::MAX as f64).then_some(rate as u64)),
        _ => Err("give a number of bytes a second, at least 1".to_owned()),
    }
}

pub(super) fn broker_id(text: &str) -> Parsed<BrokerId> {
    number(text, 0..=i32::MAX as u64).map(BrokerId)
}

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    text.to_ascii_lowercase().parse().map_err(|_| "give true or false".to_owned())
}

pub(super) fn flag(text: &str) -> Parsed<()> {
    boolean(text).map(drop)
}

pub(super) fn integer(text: &str) -> Parsed<()> {
    text.parse::<i64>().map(drop).map_err(|_| "give a whole number".to_owned())
}

pub(super) fn only(text: &str, value: &str, advice: &str) -> Parsed<()> {
    if text.eq_ignore_ascii_case(value) { Ok(()) } else { Err(format!("give {value}, {advice}")) }
}

pub(super) fn durability(text: &str) -> Parsed<Durability> {
    match text.to_ascii_lowercase().as_str() {
        "fsync" => Ok(Durability::Fsync),
        "written" => Ok(Durability::Written),
        _ => Err("give fsync or written".to_owned()),
    }
}

pub(super) fn cleanup(text: &str) -> Parsed<Cleanup> {
    let policies = list(text);
    if policies.iter().any(|policy| !["delete", "compact"].contains(policy)) {
        return Err("give delete, compact, or compact,delete".to_owned());
    }
    Ok(Cleanup { delete: policies.contains(&"delete"), compact: policies.contains(&"compact") })
}

pub(super) fn is_log_append_time(text: &str) -> Parsed<bool> {
    match text {
        "CreateTime" => Ok(false),
        "LogAppendTime" => Ok(true),
        _ => Err("give CreateTime or LogAppendTime".to_owned()),
    }
}

pub(super) fn holds_partitions(text: &str) -> Parsed<bool> {
    let roles = list(text);
    if roles.is_empty() || roles.iter().any(|role| !["broker", "controller"].contains(role)) {
        return Err("give broker, controller, or broker,controller".to_owned());
    }
    Ok(roles.contains(&"broker"))
}

pub(super) fn replicas(text: &str) -> Parsed<()> {
    let is_pair = |item: &str| item.split_once(':').is_some_and(|(a, b)| broker_id(a).and(broker_id(b)).is_ok());
    if text == "*" || list(text).into_iter().all(is_pair) {
        Ok(())
    } else {
        Err("give PARTITION:BROKER,... or *".into())
    }
}

pub(super) fn list(text: &str) -> Vec<&str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// Refuses what a shell would have read differently, rather than use a path with a surprising name.
pub(super) fn file(path: &str) -> Parsed<PathBuf> {
    match path {
        _ if path.starts_with(['"', '\'', '“', '‘']) => Err("leave out the quotes".to_owned()),
        _ if path.starts_with(['~', '$']) => Err("write the path out, since nothing in it is expanded".to_owned()),
        _ if path.contains(" # ") => Err("put the comment on a line of its own".to_owned()),
        _ => Ok(path.into()),
    }
}

pub(super) fn directory(text: &str) -> Parsed<PathBuf> {
    match list(text)[..] {
        [path] => file(path),
        _ => Err("give one directory; to use several disks, join them with RAID 0".to_owned()),
    }
}

pub(super) fn endpoint(text: &str) -> Option<Endpoint> {
    let is_host = |host: &str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:%".contains(&byte));
    text.parse().ok().filter(|endpoint: &Endpoint| endpoint.port != 0 && is_host(&endpoint.host))
}

pub(super) fn http_address(text: &str) -> Parsed<Endpoint> {
    let address = endpoint(text.strip_prefix("http://").unwrap_or(text));
    address.ok_or_else(|| "give HOST:PORT, with a port from 1 to 65535".to_owned())
}

pub(super) fn endpoints(text: &str) -> Parsed<Vec<Endpoint>> {
    let dialable = |item| endpoint(item).filter(|address| !is_wildcard(address));
    let parse =
        |item| dialable(item).ok_or_else(|| format!("write {item:?} as HOST:PORT, with a host that can be dialled"));
    list(text).into_iter().map(parse).collect()
}

pub(super) fn voters(text: &str) -> Parsed<Vec<(BrokerId, Endpoint)>> {
    let mut voters: Vec<(BrokerId, Endpoint)> = Vec::new();
    for item in list(text) {
        let voter = item.split_once('@').and_then(|(id, address)| broker_id(id).ok().zip(endpoint(address)));
        let Some((id, address)) = voter.filter(|(_, address)| !is_wildcard(address)) else {
            return Err(format!("write {item:?} as ID@HOST:PORT, with a host that the other brokers can dial"));
        };
        if voters.iter().any(|earlier| earlier.0 == id || earlier.1 == address) {
            return Err(format!("give {item:?} an id and an address of its own"));
        }
        voters.push((id, address));
    }
    voters.sort();
    match voters.len() {
        1 | 3 | 5 => Ok(voters),
        count => Err(format!("list 1, 3 or 5 voters, not {count}; other brokers join by setting peer.listener")),
    }
}

pub(super) fn cpus(text: &str) -> Parsed<Cpus> {
    let span = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let first = number(first, 0..=1023).ok()?;
        Some(first..=number(last, first as u64..=1023).ok()?)
    };
    match text.to_ascii_lowercase().as_str() {
        "auto" => return Ok(Cpus::Auto),
        "none" => return Ok(Cpus::Unpinned),
        _ => {}
    }
    let spans: Option<Vec<RangeInclusive<usize>>> = list(text).into_iter().map(span).collect();
    let mut cpus: Vec<_> = spans.into_iter().flatten().flatten().collect();
    cpus.sort_unstable();
    cpus.dedup();
    if cpus.is_empty() { Err("give auto, none, or CPU numbers such as 0-3,8".to_owned()) } else { Ok(Cpus::List(cpus)) }
}
