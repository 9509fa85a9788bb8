//! A throwaway certificate authority, so that a local cluster can use TLS with no other tool.

use std::net::IpAddr;

use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as ALGORITHM, EcdsaKeyPair, KeyPair};

use super::{COMMON_NAME, INTEGER, OID, SEQUENCE, SET, UTF8_STRING, VERSION};
use crate::pem;
use crate::scram::random_bytes;

const BIT_STRING: u8 = 0x03;
const OCTET_STRING: u8 = 0x04;
const EXTENSIONS: u8 = 0xa3;
const DNS_NAME: u8 = 0x82;
const IP_ADDRESS: u8 = 0x87;
const KEY_ID: u8 = 0x80;

// These are whole elements.
const TRUE: &[u8] = b"\x01\x01\xff";
const ECDSA_WITH_SHA256: &[u8] = b"\x30\x0a\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02";
const P256_KEY: &[u8] = b"\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
/// From 2020, with no end.
const VALIDITY: &[u8] = b"\x30\x20\x17\x0d200101000000Z\x18\x0f99991231235959Z";
const SIGNS_CERTIFICATES: &[u8] = b"\x03\x02\x02\x04";
const SERVER_AUTH: &[u8] = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x01";
const CLIENT_AUTH: &[u8] = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x02";

/// The last numbers of their identifiers, which begin with 2.5.29.
enum Extension {
    SubjectKeyId = 14,
    KeyUsage = 15,
    AlternativeNames = 17,
    BasicConstraints = 19,
    AuthorityKeyId = 35,
    ExtendedKeyUsage = 37,
}

impl Extension {
    fn of(self, value: &[u8]) -> Vec<u8> {
        let critical = if matches!(self, Self::KeyUsage | Self::BasicConstraints) { TRUE } else { &[] };
        element(SEQUENCE, &[&element(OID, &[&[0x55, 29, self as u8]]), critical, &element(OCTET_STRING, &[value])])
    }
}

/// Its key is never stored, so it can issue only while it lives.
pub struct Authority {
    name: String,
    key: EcdsaKeyPair,
}

impl Authority {
    pub fn new(common_name: &str) -> Self {
        Self { name: common_name.to_owned(), key: generate().0 }
    }

    /// Its own, in PEM.
    pub fn certificate(&self) -> String {
        let extensions = [
            Extension::BasicConstraints.of(&element(SEQUENCE, &[TRUE])),
            Extension::KeyUsage.of(SIGNS_CERTIFICATES),
            Extension::SubjectKeyId.of(&element(OCTET_STRING, &[&self.key_id()])),
        ];
        self.sign(&self.name, &self.key, &extensions.concat())
    }

    /// A new key and its certificate in PEM, for a client, or for a server with these names and addresses.
    pub fn issue(&self, common_name: &str, hosts: &[&str]) -> String {
        let host = |host: &&str| match host.parse() {
            Ok(IpAddr::V4(address)) => element(IP_ADDRESS, &[&address.octets()]),
            Ok(IpAddr::V6(address)) => element(IP_ADDRESS, &[&address.octets()]),
            Err(_) => element(DNS_NAME, &[host.as_bytes()]),
        };
        let mut extensions = Extension::AuthorityKeyId.of(&element(SEQUENCE, &[&element(KEY_ID, &[&self.key_id()])]));
        extensions.extend(Extension::ExtendedKeyUsage.of(&element(SEQUENCE, &[SERVER_AUTH, CLIENT_AUTH])));
        if !hosts.is_empty() {
            let names: Vec<_> = hosts.iter().flat_map(host).collect();
            extensions.extend(Extension::AlternativeNames.of(&element(SEQUENCE, &[&names])));
        }
        let (key, text) = generate();
        text + &self.sign(common_name, &key, &extensions)
    }

    fn key_id(&self) -> Vec<u8> {
        digest(&SHA256, self.key.public_key().as_ref()).as_ref()[..20].to_vec()
    }

    fn sign(&self, subject: &str, key: &EcdsaKeyPair, extensions: &[u8]) -> String {
        let name = |name: &str| {
            let pair = element(SEQUENCE, &[&element(OID, &[COMMON_NAME]), &element(UTF8_STRING, &[name.as_bytes()])]);
            element(SEQUENCE, &[&element(SET, &[&pair])])
        };
        let bits = |bytes: &[u8]| element(BIT_STRING, &[&[0], bytes]);
        let fields = [
            element(VERSION, &[&element(INTEGER, &[&[2]])]),
            element(INTEGER, &[&[1], &random_bytes::<15>()]),
            ECDSA_WITH_SHA256.to_vec(),
            name(&self.name),
            VALIDITY.to_vec(),
            name(subject),
            element(SEQUENCE, &[P256_KEY, &bits(key.public_key().as_ref())]),
            element(EXTENSIONS, &[&element(SEQUENCE, &[extensions])]),
        ];
        let signed = element(SEQUENCE, &[&fields.concat()]);
        let signature = self.key.sign(&SystemRandom::new(), &signed).expect("the system has a source of randomness");
        pem::encode(pem::CERTIFICATE, &element(SEQUENCE, &[&signed, ECDSA_WITH_SHA256, &bits(signature.as_ref())]))
    }
}

/// A key, and the same in PEM.
fn generate() -> (EcdsaKeyPair, String) {
    let random = SystemRandom::new();
    let stored = EcdsaKeyPair::generate_pkcs8(&ALGORITHM, &random).expect("the system has a source of randomness");
    let key = EcdsaKeyPair::from_pkcs8(&ALGORITHM, stored.as_ref(), &random).expect("it was just made");
    (key, pem::encode(pem::PRIVATE_KEY, stored.as_ref()))
}

/// One element in DER.
pub(super) fn element(tag: u8, contents: &[&[u8]]) -> Vec<u8> {
    let contents = contents.concat();
    let length: Vec<_> = contents.len().to_be_bytes().into_iter().skip_while(|&byte| byte == 0).collect();
    match contents.len() {
        short @ ..0x80 => [&[tag, short as u8][..], &contents].concat(),
        _ => [&[tag, 0x80 | length.len() as u8][..], &length, &contents].concat(),
    }
}
