//! The unit in which users, ACLs and quotas are changed, stored and handed to brokers.

use std::fmt;

use flatbuffers::{FlatBufferBuilder, WIPOffset};
use serde::{Deserialize, Serialize};

use super::{Acl, MAX_NAME_BYTES, Quota, QuotaEntity, UserCredential, check_name};
use crate::codec::{Field, Table};
use crate::generated::access_generated as fb;
use crate::sample::Sample;
use crate::secret::Secret;
use crate::{DecodeError, ErrorCode, Refusal};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessEntry {
    Acl(Acl),
    Credential(UserCredential),
    Quota(Quota),
    Seeded(String),
    DecoyKey(Secret),
}

impl AccessEntry {
    /// About what it takes in a message.
    pub fn bytes(&self) -> usize {
        let length = |name: &Option<String>| name.as_ref().map_or(0, String::len);
        64 + match self {
            Self::Acl(acl) => acl.name.len() + acl.principal.len() + acl.host.len(),
            Self::Credential(credential) => credential.user.len() + credential.verifier.0.len(),
            Self::Quota(Quota { entity, .. }) => length(&entity.user) + length(&entity.client_id),
            Self::Seeded(text) | Self::DecoyKey(Secret(text)) => text.len(),
        }
    }

    /// Checks what tells it from other entries.
    pub(super) fn check_key(&self) -> Result<(), Refusal> {
        let invalid = |cause: String| ErrorCode::INVALID_REQUEST.because(cause);
        let check_user =
            |user| check_name("a user's name", user).map_err(|cause| ErrorCode::UNACCEPTABLE_CREDENTIAL.because(cause));
        match self {
            Self::Acl(acl) => acl.check().map_err(invalid),
            Self::Credential(credential) => check_user(&credential.user).and(credential.mechanism().map(drop)),
            Self::Quota(Quota { entity: QuotaEntity { user, client_id }, direction, .. }) => {
                let longest = user.iter().chain(client_id).map(String::len).max();
                if direction.name().is_none() {
                    Err(invalid(format!("the direction {direction} is neither 1 (produce) nor 2 (fetch)")))
                } else if longest.is_none_or(|bytes| bytes > MAX_NAME_BYTES) {
                    Err(invalid(format!("a quota is for a user, a client id or both, of up to {MAX_NAME_BYTES} bytes")))
                } else {
                    Ok(())
                }
            }
            Self::Seeded(user) => check_user(user),
            Self::DecoyKey(_) => Ok(()),
        }
    }

    pub(super) fn check_value(&self) -> Result<(), Refusal> {
        match self {
            Self::Credential(credential) => credential.credential().map(drop),
            Self::Quota(Quota { bytes_per_second: 0, .. }) => {
                Err(ErrorCode::INVALID_REQUEST.because("a quota is at least 1 byte a second"))
            }
            _ => Ok(()),
        }
    }
}

/// Shows no secret.
impl fmt::Display for AccessEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Acl(acl) => write!(f, "the ACL to {acl}"),
            Self::Credential(credential) => {
                let mechanism = credential.mechanism().map_or("unknown", |mechanism| mechanism.name());
                write!(f, "the {mechanism} credential of the user {:?}", credential.user)
            }
            Self::Quota(Quota { entity, direction, .. }) => write!(f, "the {direction} quota of {entity}"),
            Self::Seeded(user) => write!(f, "the note that {user:?} has been the initial user"),
            Self::DecoyKey(_) => write!(f, "the key for unknown users' salts"),
        }
    }
}

impl Sample for AccessEntry {
    fn sample(count: &mut u8) -> Self {
        match u8::sample(count) % 3 {
            0 => Self::Acl(Sample::sample(count)),
            1 => Self::Credential(Sample::sample(count)),
            _ => Self::Quota(Sample::sample(count)),
        }
    }
}

impl Table for AccessEntry {
    type Generated<'a> = fb::AccessEntry<'a>;

    fn build<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> WIPOffset<fb::AccessEntry<'a>> {
        let mut args = fb::AccessEntryArgs::default();
        match self {
            Self::Acl(acl) => args.acl = acl.pack(builder),
            Self::Credential(credential) => args.credential = credential.pack(builder),
            Self::Quota(quota) => args.quota = quota.pack(builder),
            Self::Seeded(user) => args.seeded = Some(builder.create_string(user)),
            Self::DecoyKey(key) => args.decoy_key = Some(builder.create_string(&key.0)),
        }
        fb::AccessEntry::create(builder, &args)
    }

    fn read(table: fb::AccessEntry<'_>) -> Result<Self, DecodeError> {
        match (table.acl(), table.credential(), table.quota(), table.seeded(), table.decoy_key()) {
            (Some(acl), None, None, None, None) => Table::read(acl).map(Self::Acl),
            (None, Some(credential), None, None, None) => Table::read(credential).map(Self::Credential),
            (None, None, Some(quota), None, None) => Table::read(quota).map(Self::Quota),
            (None, None, None, Some(user), None) => Ok(Self::Seeded(user.to_owned())),
            (None, None, None, None, Some(key)) => Ok(Self::DecoyKey(Secret(key.to_owned()))),
            _ => Err(DecodeError::BadField("AccessEntry")),
        }
    }
}
