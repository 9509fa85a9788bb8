//! The requests about ACLs, quotas and users' credentials.

use bytes::Bytes;

use super::{Field, Malformed, Reader, Writer};
use crate::ErrorCode;
use crate::access::{Operation, Pattern, Permission, ResourceType};
use crate::secret::Secret;

/// Values of `entity_type`.
pub const USER_ENTITY: &str = "user";
pub const CLIENT_ID_ENTITY: &str = "client-id";

/// Values of `match_type`.
pub const MATCH_NAME: i8 = 0;
pub const MATCH_DEFAULT: i8 = 1;
pub const MATCH_ANY: i8 = 2;

/// Values of a quota's `key`.
pub const PRODUCER_BYTE_RATE: &str = "producer_byte_rate";
pub const CONSUMER_BYTE_RATE: &str = "consumer_byte_rate";

/// The bits of an `f64`, so that messages can be compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Float(u64);

newtype_sample!(Float);

impl From<f64> for Float {
    fn from(value: f64) -> Self {
        Self(value.to_bits())
    }
}

impl From<Float> for f64 {
    fn from(value: Float) -> Self {
        Self::from_bits(value.0)
    }
}

impl Field for Float {
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        i64::read(reader).map(|bits| Self(bits as u64))
    }

    fn write(&self, writer: &mut Writer) {
        (self.0 as i64).write(writer);
    }
}

structs! {
    /// Also each filter of a `DeleteAclsRequest`.
    pub struct DescribeAclsRequest {
        resource_type: ResourceType,
        name: Option<String>,
        pattern: Pattern [1..] = Pattern::LITERAL,
        principal: Option<String>,
        host: Option<String>,
        operation: Operation,
        permission: Permission,
    }

    pub struct DescribeAclsResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        message: Option<String>,
        resources: Vec<AclResource>,
    }

    pub struct AclResource {
        resource_type: ResourceType,
        name: String,
        pattern: Pattern [1..] = Pattern::LITERAL,
        acls: Vec<DescribedAcl>,
    }

    pub struct DescribedAcl {
        principal: String,
        host: String,
        operation: Operation,
        permission: Permission,
    }

    pub struct CreateAclsRequest {
        creations: Vec<AclCreation>,
    }

    pub struct AclCreation {
        resource_type: ResourceType,
        name: String,
        pattern: Pattern [1..] = Pattern::LITERAL,
        principal: String,
        host: String,
        operation: Operation,
        permission: Permission,
    }

    pub struct CreateAclsResponse {
        throttle_time_ms: i32,
        results: Vec<CreatedAcl>,
    }

    pub struct CreatedAcl {
        code: ErrorCode,
        message: Option<String>,
    }

    pub struct DeleteAclsRequest {
        filters: Vec<DescribeAclsRequest>,
    }

    pub struct DeleteAclsResponse {
        throttle_time_ms: i32,
        results: Vec<DeletedAcls>,
    }

    pub struct DeletedAcls {
        code: ErrorCode,
        message: Option<String>,
        acls: Vec<DeletedAcl>,
    }

    pub struct DeletedAcl {
        code: ErrorCode,
        message: Option<String>,
        resource_type: ResourceType,
        name: String,
        pattern: Pattern [1..] = Pattern::LITERAL,
        principal: String,
        host: String,
        operation: Operation,
        permission: Permission,
    }

    pub struct DescribeClientQuotasRequest {
        components: Vec<QuotaComponent>,
        /// Leaves out the entities that have a part which no component names.
        strict: bool,
    }

    pub struct QuotaComponent {
        entity_type: String,
        match_type: i8,
        name: Option<String>,
    }

    pub struct DescribeClientQuotasResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        message: Option<String>,
        entries: Option<Vec<DescribedQuotas>>,
    }

    pub struct DescribedQuotas {
        entity: Vec<EntityPart>,
        values: Vec<QuotaValue>,
    }

    pub struct EntityPart {
        entity_type: String,
        /// Null for the default.
        name: Option<String>,
    }

    pub struct QuotaValue {
        key: String,
        value: Float,
    }

    pub struct AlterClientQuotasRequest {
        entries: Vec<QuotaAlteration>,
        validate_only: bool,
    }

    pub struct QuotaAlteration {
        entity: Vec<EntityPart>,
        edits: Vec<QuotaEdit>,
    }

    pub struct QuotaEdit {
        key: String,
        value: Float,
        remove: bool,
    }

    pub struct AlterClientQuotasResponse {
        throttle_time_ms: i32,
        entries: Vec<AlteredQuotas>,
    }

    pub struct AlteredQuotas {
        code: ErrorCode,
        message: Option<String>,
        entity: Vec<EntityPart>,
    }

    pub struct DescribeUserScramCredentialsRequest {
        /// Every user if it is null or empty.
        users: Option<Vec<UserName>>,
    }

    pub struct UserName {
        name: String,
    }

    pub struct DescribeUserScramCredentialsResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        message: Option<String>,
        users: Vec<DescribedUser>,
    }

    pub struct DescribedUser {
        user: String,
        code: ErrorCode,
        message: Option<String>,
        credentials: Vec<DescribedCredential>,
    }

    pub struct DescribedCredential {
        mechanism: i8,
        iterations: i32,
    }

    pub struct AlterUserScramCredentialsRequest {
        deletions: Vec<CredentialDeletion>,
        upsertions: Vec<CredentialUpsertion>,
    }

    pub struct CredentialDeletion {
        user: String,
        mechanism: i8,
    }

    pub struct CredentialUpsertion {
        user: String,
        mechanism: i8,
        iterations: i32,
        salt: Bytes,
        salted_password: Secret<Bytes>,
    }

    pub struct AlterUserScramCredentialsResponse {
        throttle_time_ms: i32,
        users: Vec<AlteredUser>,
    }

    pub struct AlteredUser {
        user: String,
        code: ErrorCode,
        message: Option<String>,
    }
}
