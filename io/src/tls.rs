//! TLS settings from PEM files, for servers and clients.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ClientConnection, ConfigBuilder, ConfigSide, RootCertStore, ServerConfig,
    WantsVerifier, WantsVersions,
};

pub type ServerTls = Arc<ServerConfig>;
pub type ClientTls = Arc<ClientConfig>;

/// A certificate chain, and the private key of its first certificate.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub certificate: &'a Path,
    pub key: &'a Path,
}

/// With `client_ca`, every client must show a certificate that it signed.
pub fn server(identity: Identity<'_>, client_ca: Option<&Path>) -> io::Result<ServerTls> {
    let builder = versions(ServerConfig::builder_with_provider(provider()));
    let builder = match client_ca {
        None => builder.with_no_client_auth(),
        Some(path) => {
            let verifier =
                WebPkiClientVerifier::builder_with_provider(authorities(path)?.into(), provider());
            let verifier = verifier.build().map_err(|cause| unusable("CA", path, cause))?;
            builder.with_client_cert_verifier(verifier)
        }
    };
    identity.load(|chain, key| builder.with_single_cert(chain, key))
}

pub fn client(ca: &Path, identity: Option<Identity<'_>>) -> io::Result<ClientTls> {
    let builder = versions(ClientConfig::builder_with_provider(provider()));
    let builder = builder.with_root_certificates(authorities(ca)?);
    match identity {
        None => Ok(builder.with_no_client_auth().into()),
        Some(identity) => identity.load(|chain, key| builder.with_client_auth_cert(chain, key)),
    }
}

/// For a library that insists on settings, although it will speak no TLS.
pub(crate) fn trusting_no_one() -> ClientTls {
    let builder = versions(ClientConfig::builder_with_provider(provider()));
    builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth().into()
}

/// The client's side of a new connection. The server's certificate must name the host.
pub(crate) fn begin(tls: ClientTls, host_and_port: &str) -> io::Result<ClientConnection> {
    let host = host_and_port.rsplit_once(':').map_or(host_and_port, |(host, _)| host);
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
    ClientConnection::new(tls, name.map_err(io::Error::other)?).map_err(io::Error::other)
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with cc alone")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// For libraries that take the process's default.
pub(crate) fn install_provider() {
    // It fails only if it has been done already.
    let _ = Arc::unwrap_or_clone(provider()).install_default();
}

fn versions<S: ConfigSide>(
    builder: ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    builder.with_safe_default_protocol_versions().expect("the provider has every version")
}

type Chain = Vec<CertificateDer<'static>>;

impl Identity<'_> {
    fn load<T>(
        self,
        build: impl FnOnce(Chain, PrivateKeyDer<'static>) -> Result<T, rustls::Error>,
    ) -> io::Result<Arc<T>> {
        let chain = read_pem("certificate", self.certificate)?;
        let key = read_pem("key", self.key)?.swap_remove(0);
        build(chain, key).map(Arc::new).map_err(|cause| match cause {
            rustls::Error::InconsistentKeys(_) => {
                let cause = format!("it is not the key of {}", self.certificate.display());
                unusable("key", self.key, cause)
            }
            rustls::Error::InvalidCertificate(_) => {
                unusable("certificate", self.certificate, cause)
            }
            _ => unusable("key", self.key, cause),
        })
    }
}

fn authorities(path: &Path) -> io::Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    for certificate in read_pem("CA", path)? {
        store.add(certificate).map_err(|cause| unusable("CA", path, cause))?;
    }
    Ok(store)
}

/// At least one item.
fn read_pem<T: PemObject>(what: &str, path: &Path) -> io::Result<Vec<T>> {
    let bytes = std::fs::read(path).map_err(|cause| unusable(what, path, cause))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    match T::pem_slice_iter(text).collect::<Result<Vec<_>, pem::Error>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        Ok(_) => Err(unusable(what, path, format!("it holds no unencrypted {what} in PEM form"))),
        // The parser's message may quote a line of the key.
        Err(_) => Err(unusable(what, path, "its PEM is damaged")),
    }
}

fn unusable(what: &str, path: &Path, cause: impl Display) -> io::Error {
    io::Error::other(format!("cannot use the TLS {what} {}: {cause}", path.display()))
}
