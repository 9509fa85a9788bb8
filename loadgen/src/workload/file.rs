//! Workload files: the flat YAML that OpenMessaging Benchmark uses, with its field names, and lists.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::{Rate, Workload, choice};
use crate::units::{bytes, duration, fraction};

struct Draft {
    workload: Workload,
    /// OpenMessaging Benchmark's switch between random values and the payload file.
    randomized: Option<bool>,
}

type Setter = fn(&mut Workload, &str) -> Result<()>;

const RANDOMIZED: &str = "useRandomizedPayloads";
const LISTS: [&str; 2] = ["faults", "topicConfig"];
const FIELDS: &[(&str, Setter)] = &[
    ("name", |w, text| set(&mut w.name, Ok(text.to_owned()))),
    ("topics", |w, text| set(&mut w.topics, count(text))),
    ("partitionsPerTopic", |w, text| set(&mut w.partitions, count(text))),
    ("producersPerTopic", |w, text| set(&mut w.producers, count(text))),
    ("subscriptionsPerTopic", |w, text| set(&mut w.subscriptions, count(text))),
    ("consumerPerSubscription", |w, text| set(&mut w.consumers, count(text))),
    ("messageSize", |w, text| set(&mut w.size, bytes(text).map(|size| size as usize))),
    ("keyDistributor", |w, text| set(&mut w.keys, choice(text))),
    ("randomBytesRatio", |w, text| set(&mut w.random_ratio, fraction(text))),
    ("randomizedPayloadPoolSize", |w, text| set(&mut w.payload_pool, count(text).map(Some))),
    ("payloadFile", |w, text| set(&mut w.payload_file, Ok(Some(text.into())))),
    ("producerRate", |w, text| set(&mut w.rate, if text == "0" { Ok(Rate::Max) } else { text.parse() })),
    ("consumerBacklogSizeGB", |w, text| set(&mut w.backlog_bytes, bytes(&format!("{text}GiB")))),
    ("backlogDrainRatio", |w, text| set(&mut w.backlog_drain_ratio, fraction(text))),
    ("testDurationMinutes", |w, text| set(&mut w.duration, duration(&format!("{text}m")))),
    ("warmupDurationMinutes", |w, text| set(&mut w.warmup, duration(&format!("{text}m")))),
    // OpenMessaging Benchmark has none of the rest, or keeps them in a driver's file.
    ("duration", |w, text| set(&mut w.duration, duration(text))),
    ("warmup", |w, text| set(&mut w.warmup, duration(text))),
    ("replicationFactor", |w, text| set(&mut w.replicas, count(text).map(Some))),
    ("consumerGroups", |w, text| set(&mut w.groups, text.to_lowercase().parse().context("use true or false"))),
    ("sessionTimeout", |w, text| set(&mut w.session_timeout, duration(text))),
    ("transactionalProducers", |w, text| set(&mut w.transactional, count(text))),
    ("transactionSize", |w, text| set(&mut w.transaction_size, count(text))),
    ("abortRatio", |w, text| set(&mut w.abort_ratio, fraction(text))),
    ("acks", |w, text| set(&mut w.acks, choice(text))),
    ("compression", |w, text| set(&mut w.compression, choice(text))),
    ("batchSize", |w, text| set(&mut w.batch_bytes, bytes(text).map(|size| size as usize))),
    ("linger", |w, text| set(&mut w.linger, duration(text))),
    ("deliveryTimeout", |w, text| set(&mut w.delivery_timeout, duration(text))),
    ("faults", |w, text| text.parse().map(|fault| w.faults.push(fault))),
    ("topicConfig", |w, text| {
        crate::split_setting(text).map(|(key, value)| w.topic_settings.extend([(key.into(), value.into())]))
    }),
];

fn set<T>(field: &mut T, value: Result<T>) -> Result<()> {
    *field = value?;
    Ok(())
}

fn count<T: FromStr>(text: &str) -> Result<T> {
    text.parse().ok().with_context(|| format!("{text:?} is not a whole number in range"))
}

/// Also returns warnings.
pub(super) fn load(path: &Path) -> Result<(Workload, Vec<String>)> {
    let text = crate::read_text(path)?;
    let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let mut workload = parse(&text, name).with_context(|| format!("in {}", path.display()))?;
    let mut warnings = Vec::new();
    if let Some(named) = workload.payload_file.take() {
        workload.payload_file = find_near(path, &named);
        if workload.payload_file.is_none() {
            warnings.push(format!("The payload file {} is missing, so values are random bytes.", named.display()));
        }
    }
    Ok((workload, warnings))
}

/// OpenMessaging Benchmark's files name it from the root of their repository, which is one level above them.
fn find_near(workload: &Path, named: &Path) -> Option<PathBuf> {
    let beside = workload.parent()?;
    [beside.join(named), beside.join("..").join(named), named.to_owned()].into_iter().find(|path| path.is_file())
}

pub(super) fn parse(text: &str, name: String) -> Result<Workload> {
    let mut draft = Draft { workload: Workload { name, ..Workload::default() }, randomized: None };
    let mut open_list = None;
    for (index, line) in text.lines().enumerate() {
        draft.read_line(without_comment(line).trim(), &mut open_list).with_context(|| format!("line {}", index + 1))?;
    }
    match draft.randomized {
        Some(true) => draft.workload.payload_file = None,
        Some(false) => (draft.workload.random_ratio, draft.workload.payload_pool) = (1.0, None),
        None => {}
    }
    Ok(draft.workload)
}

impl Draft {
    fn read_line(&mut self, line: &str, open_list: &mut Option<Setter>) -> Result<()> {
        if line.is_empty() || line == "---" {
            return Ok(());
        }
        if let Some(item) = line.strip_prefix("- ") {
            let add = open_list.context("a list item must follow faults: or topicConfig:")?;
            return add(&mut self.workload, unquoted(item));
        }
        let (name, value) = line.split_once(':').with_context(|| format!("{line:?} is not `field: value`"))?;
        let (name, value) = (unquoted(name), value.trim());
        *open_list = None;
        if name == RANDOMIZED {
            let randomized = value.parse().ok().with_context(|| format!("{name} must be true or false"))?;
            self.randomized = Some(randomized);
            return Ok(());
        }
        let setter = setter(name)?;
        let mut apply = |text| setter(&mut self.workload, unquoted(text)).context(name.to_owned());
        if !LISTS.contains(&name) {
            ensure!(!value.is_empty(), "{name} has no value");
            return apply(value);
        }
        *open_list = Some(setter);
        let items = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(value);
        items.split(',').filter(|item| !item.trim().is_empty()).try_for_each(apply)
    }
}

fn setter(name: &str) -> Result<Setter> {
    if let Some((_, setter)) = FIELDS.iter().find(|(known, _)| *known == name) {
        return Ok(*setter);
    }
    let given = name.to_lowercase();
    let likeness = |known: &&str| {
        let known = known.to_lowercase();
        (strsim::jaro_winkler(&known, &given) * 100.0) as u32 + if known.contains(&given) { 100 } else { 0 }
    };
    let nearest = FIELDS.iter().map(|(known, _)| *known).chain([RANDOMIZED]).max_by_key(likeness).unwrap_or_default();
    bail!("there is no field {name:?}. Did you mean {nearest}?")
}

fn without_comment(line: &str) -> &str {
    let (mut quote, mut previous) = (None, ' ');
    for (at, character) in line.char_indices() {
        match (quote, character) {
            (None, '#') if previous.is_whitespace() => return &line[..at],
            (None, '"' | '\'') if previous.is_whitespace() || previous == '[' => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            _ => {}
        }
        previous = character;
    }
    line
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}
