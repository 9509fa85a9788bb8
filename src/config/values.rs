//! Matching what the user wrote to the table's rows.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::Setting;
use millrace_wire::secret::HIDDEN;

use super::ConfigError;
use super::environment::variable_of;
use super::foreign::{self, Family};
use super::security;
use super::table::{self, Key, Reach, Row};
use super::value::Parsed;

/// Names and values come from sockets too, so errors repeat only so much of them.
const SHOWN_CHARS: usize = 200;
const SHOWN_ERRORS: usize = 20;

/// Each overrides those before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Origin {
    File,
    Environment,
    CommandLine,
    /// A client's request.
    Request,
}

/// One `name=value`, as it was written.
pub(super) struct Entry {
    pub name: String,
    pub value: String,
    /// A file and line, a variable, or `-X`.
    pub place: Option<String>,
    pub origin: Origin,
}

impl From<&Setting> for Entry {
    fn from(Setting { name, value }: &Setting) -> Self {
        Self { name: name.clone(), value: value.clone(), place: None, origin: Origin::Request }
    }
}

impl Entry {
    /// An empty value unsets a setting that has no fixed default.
    fn parse<T>(&self, row: &Row, parse: fn(&str) -> Parsed<T>) -> Result<Option<T>, ConfigError> {
        let value = self.value.trim();
        if value.is_empty() && row.default.is_none() {
            return Ok(None);
        }
        parse(value).map(Some).map_err(|fix| {
            let hint = if value.contains('#') && !fix.contains("comment") {
                " (a comment needs a line of its own)"
            } else {
                ""
            };
            let shown = if row.is_secret() { HIDDEN.to_owned() } else { format!("{:?}", shorten(value)) };
            ConfigError(self.complain(format!("{} cannot be {shown}: {fix}{hint}", self.name)))
        })
    }

    /// Kafka does not take the last of two spellings, so neither is guessed at. A later origin still overrides.
    fn contradicts(&self, earlier: &Self) -> Option<String> {
        let differ = self.name != earlier.name && self.value.trim() != earlier.value.trim();
        (differ && self.origin == earlier.origin)
            .then(|| self.complain(format!("{} and {} are one setting: remove one of them", self.name, earlier.name)))
    }

    fn complain(&self, complaint: String) -> String {
        self.place.as_ref().map(|place| format!("{place}: ")).unwrap_or_default() + &complaint
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Broker,
    Topic,
}

impl Scope {
    fn names(self, row: &Row) -> impl Iterator<Item = &'static str> + use<> {
        let names = match self {
            Self::Broker if row.reach() == Reach::Topic => [None, None],
            Self::Broker => [Some(row.name), row.alias],
            Self::Topic => [row.topic, None],
        };
        names.into_iter().flatten()
    }

    fn nearest(self, name: &str) -> Option<&'static str> {
        let spelling = name.to_ascii_lowercase().replace(['_', '-'], ".");
        let (length, tolerance) = (spelling.chars().count(), (spelling.len() / 6).max(2));
        // Comparing is slow, and the lengths alone rule out most names.
        let distance = |known: &str| {
            let distance = (known.len().abs_diff(length) <= tolerance).then(|| strsim::osa_distance(&spelling, known));
            distance.filter(|&distance| distance <= tolerance)
        };
        // A row's name in the other scope leads to its name in this one.
        let candidates = table::rows().filter_map(|row| {
            let known = Self::Broker.names(row).chain(row.topic);
            Some((known.filter_map(distance).min()?, self.names(row).next()?))
        });
        let foreign = foreign::whole_names().filter(|_| self == Self::Broker);
        let candidates = candidates.chain(foreign.filter_map(|known| Some((distance(known)?, known))));
        candidates.min_by_key(|(distance, _)| *distance).map(|(_, nearest)| nearest)
    }

    fn explain_unknown(self, entry: &Entry) -> String {
        let name = shorten(&entry.name);
        let advice = match (self.nearest(&name), entry.origin) {
            (Some(nearest), Origin::Environment) => format!("did you mean {}?", variable_of(nearest)),
            (Some(nearest), _) => format!("did you mean {nearest}?"),
            (None, Origin::Environment) => "unset it, or find its name in docs/configuration.md".to_owned(),
            (None, _) => "remove it, or find its name in docs/configuration.md".to_owned(),
        };
        format!("{name:?} is not a {} setting: {advice}", if self == Self::Broker { "broker" } else { "topic" })
    }
}

pub(super) fn shorten(text: &str) -> String {
    text.chars().take(SHOWN_CHARS).collect()
}

pub(super) struct Values {
    /// The last for each row, by the row's name.
    entries: BTreeMap<&'static str, Entry>,
    /// The same for single listeners, by their names too.
    of_listeners: BTreeMap<(String, &'static str), Entry>,
    warnings: Vec<String>,
}

impl Values {
    /// Reports the faults together, since a file written for Kafka may have many.
    pub fn new(scope: Scope, given: Vec<Entry>) -> Result<Self, ConfigError> {
        let (mut entries, mut foreign, mut faults) = (BTreeMap::<_, Entry>::new(), Vec::new(), Vec::new());
        let mut of_listeners = BTreeMap::new();
        for entry in given {
            if faults.len() >= SHOWN_ERRORS {
                break;
            }
            if let Some(row) = table::rows().find(|row| scope.names(row).any(|name| name == entry.name)) {
                faults.extend(entries.get(row.name).and_then(|earlier| entry.contradicts(earlier)));
                entries.insert(row.name, entry);
            } else if let Some((listener, row)) = security::of_listener(&entry.name).filter(|_| scope == Scope::Broker)
            {
                faults.extend(entry.parse(row, row.check).err().map(|fault| fault.0));
                of_listeners.insert((listener, row.name), entry);
            } else if let Some(family) = Family::of(&entry.name).filter(|_| scope == Scope::Broker) {
                foreign.push((entry, family));
            } else {
                faults.push(entry.complain(scope.explain_unknown(&entry)));
            }
        }
        let mut seen = BTreeSet::new();
        foreign.reverse();
        foreign.retain(|(entry, _)| seen.insert(entry.name.clone()));
        let mut warnings = Vec::new();
        // The value is not repeated, since it may be a password.
        for (entry, family) in foreign.iter().rev() {
            let say = |verdict| entry.complain(format!("{:?} {verdict}: {}", shorten(&entry.name), family.advice));
            match family.refuses(entry.value.trim()) {
                true => faults.push(say("is not supported")),
                false => warnings.push(say("has no effect here")),
            }
        }
        let values = Self { entries, of_listeners, warnings };
        faults.extend(values.rows().filter_map(|row| Some(values.entries[row.name].parse(row, row.check).err()?.0)));
        faults.truncate(SHOWN_ERRORS);
        if faults.is_empty() { Ok(values) } else { Err(ConfigError(faults.join("\n"))) }
    }

    /// One for each of Kafka's settings that was ignored.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The values that are set, by the row's name.
    pub fn texts(&self) -> BTreeMap<&'static str, String> {
        let texts = self.rows().map(|row| (row, self.entries[row.name].value.trim()));
        let set = texts.filter(|(row, text)| !text.is_empty() || row.default.is_some());
        set.map(|(row, text)| (row.name, if row.is_secret() { HIDDEN } else { text }.to_owned())).collect()
    }

    pub fn rows(&self) -> impl Iterator<Item = &'static Row> {
        table::rows().filter(|row| self.entries.contains_key(row.name))
    }

    pub fn given<T>(&self, key: &Key<T>) -> Result<Option<T>, ConfigError> {
        self.entries.get(key.row.name).map_or(Ok(None), |entry| entry.parse(&key.row, key.parse))
    }

    /// Only what was given for this listener by name.
    pub fn given_for<T>(&self, listener: &str, key: &Key<T>) -> Result<Option<T>, ConfigError> {
        let entry = self.of_listeners.get(&(listener.to_owned(), key.row.name));
        entry.map_or(Ok(None), |entry| entry.parse(&key.row, key.parse))
    }

    /// Each such setting's listener, and its name as it was written.
    pub fn of_listeners(&self) -> impl Iterator<Item = (&str, &str)> {
        self.of_listeners.iter().map(|((listener, _), entry)| (listener.as_str(), entry.name.as_str()))
    }

    /// Leaves `field` as it is if no value was given.
    pub fn set<T: Into<F>, F>(&self, key: &Key<T>, field: &mut F) -> Result<(), ConfigError> {
        if let Some(value) = self.given(key)? {
            *field = value.into();
        }
        Ok(())
    }

    pub fn get<T>(&self, key: &Key<T>) -> Result<T, ConfigError> {
        self.get_or(key, None)
    }

    /// The value given, else `inherited`, else the table's default.
    pub fn get_or<T>(&self, key: &Key<T>, inherited: Option<T>) -> Result<T, ConfigError> {
        let default = || (key.parse)(key.row.default?).ok();
        Ok(self.given(key)?.or(inherited).or_else(default).expect("the row has a valid default"))
    }
}
