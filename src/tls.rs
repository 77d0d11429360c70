//! The TLS flags of `roundhouse serve`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use roundhouse_formats::config::{self, Address, Addresses};
use roundhouse_io::tls::{self, Identity, ServerTls};

#[derive(clap::Args)]
#[group(id = "tls")]
pub struct Args {
    /// A PEM certificate chain, which turns TLS on
    #[arg(long, value_name = "FILE", env = "ROUNDHOUSE_TLS_CERTIFICATE")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", env = "ROUNDHOUSE_TLS_KEY")]
    tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate from these PEM authorities
    #[arg(long, value_name = "FILE", env = "ROUNDHOUSE_TLS_CLIENT_CA")]
    tls_client_ca: Option<PathBuf>,
    /// Where IPROTO listens with TLS, leaving --listen plain [default: each TCP address of --listen]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_TLS_LISTEN")]
    tls_listen: Option<Addresses>,
}

impl Args {
    /// The server's certificate and its key, if it has both.
    pub fn identity<'a>(&'a self, file: &'a config::Tls) -> Option<Identity<'a>> {
        let certificate = self.tls_certificate.as_ref().or(file.certificate.as_ref())?;
        Some(Identity { certificate, key: self.tls_key.as_ref().or(file.key.as_ref())? })
    }

    /// Returns the settings and IPROTO's addresses that use them, and leaves the plain ones in `listen`.
    pub fn resolve(
        self,
        file: config::Tls,
        listen: &mut Vec<Address>,
    ) -> Result<(Option<ServerTls>, Vec<(Address, ServerTls)>)> {
        let client_ca = self.tls_client_ca.or(file.client_ca);
        let addresses = self.tls_listen.or(file.listen);
        let (certificate, key) =
            match (self.tls_certificate.or(file.certificate), self.tls_key.or(file.key)) {
                (Some(certificate), Some(key)) => (certificate, key),
                (None, None) if client_ca.is_none() && addresses.is_none() => {
                    return Ok((None, Vec::new()));
                }
                _ => bail!("TLS needs both a certificate and a key"),
            };
        let tls =
            tls::server(Identity { certificate: &certificate, key: &key }, client_ca.as_deref())?;
        let addresses = match addresses {
            Some(Addresses(addresses)) => addresses,
            None => {
                let is_tcp = |address: &mut Address| matches!(address, Address::Tcp(_));
                listen.extract_if(.., is_tcp).collect()
            }
        };
        let addresses = addresses.into_iter().map(|address| (address, tls.clone())).collect();
        Ok((Some(tls), addresses))
    }
}
