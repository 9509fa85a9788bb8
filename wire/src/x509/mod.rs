//! The little of X.509 that rustls leaves to us: naming a certificate's subject, and issuing for local clusters.

mod issue;
mod subject;

pub use issue::Authority;
pub use subject::subject;

const INTEGER: u8 = 0x02;
const OID: u8 = 0x06;
const UTF8_STRING: u8 = 0x0c;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
/// The first field of a certificate, which the oldest leave out.
const VERSION: u8 = 0xa0;
const COMMON_NAME: &[u8] = b"\x55\x04\x03";
