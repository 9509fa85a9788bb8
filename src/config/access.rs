//! The settings of ACLs, and of the first user.

use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use millrace_wire::access::{USER_PREFIX, check_name};

use super::value::Parsed;
use super::values::Values;
use super::{ConfigError, table};

const AUTHORIZERS: [&str; 3] =
    ["standard", "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "kafka.security.authorizer.AclAuthorizer"];
const MAX_PASSWORD_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccessSettings {
    pub enforces_acls: bool,
    /// Principals.
    pub super_users: Vec<String>,
    pub allows_without_acl: bool,
    /// Its name, and the file of its password.
    pub initial_user: Option<(String, PathBuf)>,
}

impl AccessSettings {
    pub(super) fn resolve(values: &Values) -> Result<Self, ConfigError> {
        let (user, file) = (values.given(&table::INITIAL_USER)?, values.given(&table::INITIAL_PASSWORD_FILE)?);
        if user.is_some() != file.is_some() {
            return Err(ConfigError("give both initial.user and initial.user.password.file, or neither".to_owned()));
        }
        Ok(Self {
            enforces_acls: values.given(&table::AUTHORIZER)?.is_some(),
            super_users: values.given(&table::SUPER_USERS)?.unwrap_or_default(),
            allows_without_acl: values.get(&table::ALLOW_WITHOUT_ACL)?,
            initial_user: user.zip(file),
        })
    }

    pub(super) fn warning(&self) -> Option<String> {
        let text =
            "super.users has no effect, and every client may do anything, since authorizer.class.name is not set";
        (!self.enforces_acls && !self.super_users.is_empty()).then(|| text.to_owned())
    }
}

pub(super) fn authorizer(text: &str) -> Parsed<()> {
    let is_known = AUTHORIZERS.iter().any(|known| known.eq_ignore_ascii_case(text));
    is_known
        .then_some(())
        .ok_or_else(|| "give standard, for Kafka's own ACLs, since no Java class can be run".to_owned())
}

/// Apart by semicolons, since a certificate's subject has commas.
pub(super) fn principals(text: &str) -> Parsed<Vec<String>> {
    let parse = |item: &str| match item.strip_prefix(USER_PREFIX) {
        Some(name) if !name.is_empty() && !name.contains(USER_PREFIX) => Ok(item.to_owned()),
        _ => Err(format!("write {item:?} as {USER_PREFIX}NAME, with ; between users")),
    };
    text.split(';').map(str::trim).filter(|item| !item.is_empty()).map(parse).collect()
}

pub(super) fn user(text: &str) -> Parsed<String> {
    if text.starts_with(USER_PREFIX) {
        return Err(format!("give the name without {USER_PREFIX}"));
    }
    check_name("a user's name", text).map(|()| text.to_owned())
}

/// The first line, as an editor saves it or a pipe brings it.
pub fn read_password(source: impl Read) -> io::Result<String> {
    let mut line = Vec::new();
    BufReader::new(source.take(2 * MAX_PASSWORD_BYTES as u64)).read_until(b'\n', &mut line)?;
    match millrace_wire::properties::decode(&line).lines().next().unwrap_or_default() {
        password if (1..=MAX_PASSWORD_BYTES).contains(&password.len()) => Ok(password.to_owned()),
        _ => Err(io::Error::other(format!("its first line must be a password of 1 to {MAX_PASSWORD_BYTES} bytes"))),
    }
}
