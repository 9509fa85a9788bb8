//! The tables of `schemas/settings.fbs`, which documents their fields.

use crate::BrokerId;
use crate::generated::settings_generated as fb;

tables! {
    pub struct DescribeSettingsRequest: DescribeSettingsRequestArgs {
        topic: Option<String>,
        broker: BrokerId,
    }

    pub struct SettingInForce: SettingInForceArgs {
        name: String,
        value: Option<String>,
        source: String,
        read_only: bool,
    }

    pub struct DescribeSettingsResponse: DescribeSettingsResponseArgs {
        settings: Vec<SettingInForce>,
    }
}
