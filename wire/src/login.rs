//! The tables of `schemas/login.fbs`, which documents their fields.

use crate::generated::client_generated::ClientKind;
use crate::generated::login_generated as fb;
use crate::sasl::Token;

/// By which a broker tells an `AuthenticateRequest` before it decodes a stranger's frame.
pub const REQUEST_KIND: u16 = ClientKind::AuthenticateRequest.0;

tables! {
    pub struct AuthenticateRequest: AuthenticateRequestArgs {
        mechanism: Option<String>,
        token: Token,
    }

    pub struct AuthenticateResponse: AuthenticateResponseArgs {
        token: Token,
        done: bool,
        session_lifetime_ms: u64,
    }
}
