//! Matching what the user wrote to the table's rows.

use std::collections::BTreeMap;

use millrace_wire::Setting;

use super::ConfigError;
use super::table::{Key, ROWS, Reach, Row};
use super::value::Parsed;

/// Names and values come from sockets too, so errors repeat only so much of them.
const SHOWN_CHARS: usize = 200;
const SHOWN_ERRORS: usize = 20;

/// One `name=value`, as it was written.
#[derive(Debug)]
pub(super) struct Entry {
    pub name: String,
    pub value: String,
    /// A file and line, or `-X`.
    pub place: Option<String>,
}

impl From<&Setting> for Entry {
    fn from(Setting { name, value }: &Setting) -> Self {
        Self { name: name.clone(), value: value.clone(), place: None }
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
            ConfigError(self.complain(format!("{} cannot be {:?}: {fix}{hint}", self.name, shorten(value))))
        })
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

    fn explain_unknown(self, name: &str) -> String {
        let name = shorten(name);
        let spelling = name.to_ascii_lowercase().replace(['_', '-'], ".");
        // A row's name in the other scope leads to its name in this one.
        let candidates = ROWS.iter().filter_map(|row| {
            let known = Self::Broker.names(row).chain(row.topic);
            Some((known.map(|known| strsim::osa_distance(&spelling, known)).min()?, self.names(row).next()?))
        });
        let advice = match candidates.min().filter(|(distance, _)| *distance <= (spelling.len() / 6).max(2)) {
            Some((_, nearest)) => format!("did you mean {nearest}?"),
            None if self == Self::Broker => "remove it, or find its name in docs/configuration.md".to_owned(),
            None => format!("there are {}", ROWS.iter().filter_map(|row| row.topic).collect::<Vec<_>>().join(", ")),
        };
        format!("{name:?} is not a {} setting: {advice}", if self == Self::Broker { "broker" } else { "topic" })
    }
}

pub(super) fn shorten(text: &str) -> String {
    text.chars().take(SHOWN_CHARS).collect()
}

/// The last entry for each row, by the row's name.
pub(super) struct Values(BTreeMap<&'static str, Entry>);

impl Values {
    /// Reports the unknown names together, since a file written for Kafka may have many.
    pub fn new(scope: Scope, entries: Vec<Entry>) -> Result<Self, ConfigError> {
        let (mut values, mut unknown) = (BTreeMap::new(), Vec::new());
        for entry in entries {
            match ROWS.iter().find(|row| scope.names(row).any(|name| name == entry.name)) {
                Some(row) => drop(values.insert(row.name, entry)),
                None if unknown.len() < SHOWN_ERRORS => {
                    unknown.push(entry.complain(scope.explain_unknown(&entry.name)))
                }
                None => break,
            }
        }
        if !unknown.is_empty() {
            return Err(ConfigError(unknown.join("\n")));
        }
        let values = Self(values);
        for row in values.rows() {
            values.0[row.name].parse(row, row.check)?;
        }
        Ok(values)
    }

    /// The values that are set, by the row's name.
    pub fn texts(&self) -> BTreeMap<&'static str, String> {
        let texts = self.rows().map(|row| (row, self.0[row.name].value.trim()));
        let set = texts.filter(|(row, text)| !text.is_empty() || row.default.is_some());
        set.map(|(row, text)| (row.name, text.to_owned())).collect()
    }

    pub fn rows(&self) -> impl Iterator<Item = &'static Row> {
        ROWS.iter().filter(|row| self.0.contains_key(row.name))
    }

    pub fn given<T>(&self, key: &Key<T>) -> Result<Option<T>, ConfigError> {
        self.0.get(key.row.name).map_or(Ok(None), |entry| entry.parse(&key.row, key.parse))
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
