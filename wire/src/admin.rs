//! The tables of `schemas/admin.fbs`, which documents their fields.

use crate::access::AccessChange;
use crate::common::ReplicaSet;
use crate::generated::admin_generated as fb;
use crate::{BrokerId, ErrorCode, Refusal, Revision};

/// What a [`SettingEdit`] does, by Kafka's numbers. Open-ended, so that an unknown one is refused with its item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EditOperation(pub u8);

newtype_field!(EditOperation(u8));

impl EditOperation {
    pub const SET: Self = Self(0);
    pub const DELETE: Self = Self(1);
    pub const APPEND: Self = Self(2);
    pub const SUBTRACT: Self = Self(3);
}

tables! {
    pub struct Reassignment: ReassignmentArgs {
        topic: String,
        index: i32,
        replicas: Vec<BrokerId>,
        cancel: bool,
    }

    pub struct NamedPartition: NamedPartitionArgs {
        topic: String,
        index: i32,
    }

    pub struct Election: ElectionArgs {
        unclean: bool,
        all: bool,
        partitions: Vec<NamedPartition>,
    }

    pub struct NewPartitions: NewPartitionsArgs {
        topic: String,
        count: i32,
        assignments: Vec<ReplicaSet>,
    }

    pub struct SettingEdit: SettingEditArgs {
        name: String,
        operation: EditOperation,
        value: String,
    }

    pub struct SettingsChange: SettingsChangeArgs {
        topic: Option<String>,
        /// `BrokerId::NONE` for the default of every broker.
        broker: BrokerId,
        replace: bool,
        edits: Vec<SettingEdit>,
    }

    pub struct AdminRequest: AdminRequestArgs {
        timeout_ms: u32,
        validate_only: bool,
        reassign: Vec<Reassignment>,
        elect: Option<Election>,
        add_partitions: Vec<NewPartitions>,
        alter_settings: Vec<SettingsChange>,
        resign_controller: bool,
        alter_access: Vec<AccessChange>,
    }

    pub struct AdminResult: AdminResultArgs {
        topic: String,
        index: i32,
        code: ErrorCode,
        message: String,
    }

    pub struct AdminResponse: AdminResponseArgs {
        results: Vec<AdminResult>,
        revision: Revision,
    }
}

impl AdminResult {
    pub fn new(topic: &str, index: i32, outcome: Result<(), Refusal>) -> Self {
        let Refusal { code, message } = outcome.err().unwrap_or(ErrorCode::NONE.because(""));
        Self { topic: topic.to_owned(), index, code, message }
    }

    pub fn outcome(&self) -> Result<(), Refusal> {
        if self.code.is_ok() { Ok(()) } else { Err(self.code.because(&self.message)) }
    }
}
