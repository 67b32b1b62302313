//! How rustls is set up: TLS 1.3 alone, with no certificates and nothing kept between sessions.
//!
//! TLS needs the accepting end to have a key, so that end makes one for each connection and shows
//! it bare (RFC 7250). The key says nothing about who holds it: the proof of the secret does.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, ServerConfig,
    ServerConnection, SignatureScheme, SupportedCipherSuite,
};

/// The fastest of TLS 1.3's ciphers on processors with instructions for AES, as servers have.
pub(super) static CIPHER: &SupportedCipherSuite = &ring::cipher_suite::TLS13_AES_128_GCM_SHA256;

/// An Ed25519 key is any 32 random bytes. With these before them, it is in the form that rustls
/// reads (RFC 8410, section 7).
const KEY_PREFIX: &[u8; 16] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Which end of a connection this is.
#[derive(Clone, Copy)]
pub(in crate::net) enum Role {
    Dialler,
    Acceptor,
}

/// One end of a session whose handshake is yet to run.
pub(super) fn start(role: Role, cipher: &SupportedCipherSuite) -> io::Result<Connection> {
    // rustls prefers aws-lc for its post-quantum key exchange, but that is a large C library to build.
    #[allow(deprecated)]
    let defaults = ring::default_provider();
    let provider = Arc::new(CryptoProvider {
        cipher_suites: vec![*cipher],
        kx_groups: vec![ring::kx_group::X25519],
        ..defaults
    });
    let started = match role {
        Role::Dialler => client(provider),
        Role::Acceptor => server(provider),
    };
    started.map_err(|error| io::Error::other(format!("cannot start TLS: {error}")))
}

fn client(provider: Arc<CryptoProvider>) -> Result<Connection, Error> {
    let verifier = AnyKey(provider.signature_verification_algorithms);
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    // rustls wants to know whom it dials, and does not send a name that is an address.
    let nobody = ServerName::from(Ipv4Addr::UNSPECIFIED);
    Ok(ClientConnection::new(Arc::new(config), nobody)?.into())
}

fn server(provider: Arc<CryptoProvider>) -> Result<Connection, Error> {
    let key = AlwaysResolvesServerRawPublicKeys::new(Arc::new(throwaway_key()?));
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(key));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(ServerConnection::new(Arc::new(config))?.into())
}

fn throwaway_key() -> Result<CertifiedKey, Error> {
    let mut random = [0; 32];
    getrandom::fill(&mut random).map_err(|_| Error::FailedToGetRandomBytes)?;
    let encoded = PrivatePkcs8KeyDer::from([&KEY_PREFIX[..], &random].concat());
    let private = ring::sign::any_eddsa_type(&encoded)?;
    let public = private.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec();
    Ok(CertifiedKey::new(vec![public.into()], private))
}

/// Accepts any key, provided that the other end holds it.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _key: &CertificateDer<'_>,
        _chain: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _revocations: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _key: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = key.as_ref().into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
