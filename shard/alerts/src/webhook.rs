//! Alerts as JSON, posted to a URL.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::notice::Letter;
use crate::post::{Channel, Failure, TIMEOUT};

pub struct Webhook {
    agent: Agent,
    url: Uri,
}

#[derive(Serialize)]
struct Payload<'a> {
    /// What a chat service shows.
    text: String,
    #[serde(flatten)]
    letter: &'a Letter,
}

impl Webhook {
    pub fn new(url: &str, ca: Option<&[u8]>) -> Result<Self> {
        let is_web = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
        // The text is not repeated, since such a URL is a secret.
        let url = url.trim().parse().ok().filter(is_web);
        let url = url.context("a webhook must be an http:// or https:// URL")?;
        let mut tls = TlsConfig::builder();
        if let Some(pem) = ca {
            let authorities = Vec::from_iter(parse_pem(pem).filter_map(|item| match item {
                Ok(PemItem::Certificate(certificate)) => Some(certificate),
                _ => None,
            }));
            ensure!(!authorities.is_empty(), "the CA holds no certificate in PEM form");
            tls = tls.root_certs(RootCerts::new_with_certs(&authorities));
        }
        let config = Agent::config_builder()
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(0)
            .proxy(None)
            .user_agent("roundhouse")
            .tls_config(
                tls.unversioned_rustls_crypto_provider(roundhouse_io::tls::provider()).build(),
            );
        Ok(Self { agent: config.build().into(), url })
    }
}

impl Channel for Webhook {
    fn name(&self) -> String {
        format!("the webhook at {}", self.url.host().unwrap_or_default())
    }

    fn deliver(&self, letter: &Letter) -> Result<(), Failure> {
        // Slack would read `<...>` in a file's name as a link or a mention.
        let text = letter.body().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let json = serde_json::to_vec(&Payload { text, letter }).expect("strings are always JSON");
        match self.agent.post(&self.url).content_type("application/json").send(&json) {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) => Err(Failure {
                cause: format!("it answered {}", reply.status()),
                is_final: !matches!(reply.status().as_u16(), 408 | 429 | 500..),
            }),
            Err(error) => Err(Failure { cause: error.to_string(), is_final: false }),
        }
    }
}
