//! The requests with which a client logs in.

use crate::ErrorCode;
use crate::sasl::Token;

structs! {
    /// After version 0, SASL's messages follow with only a size before each. After version 1, they are in requests.
    pub struct SaslHandshakeRequest {
        mechanism: String,
    }

    pub struct SaslHandshakeResponse {
        code: ErrorCode,
        mechanisms: Vec<String>,
    }

    pub struct SaslAuthenticateRequest {
        token: Token,
    }

    pub struct SaslAuthenticateResponse {
        code: ErrorCode,
        message: Option<String>,
        token: Token,
        session_lifetime_ms: i64 [1..],
    }
}
