//! Alerts by SMTP.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use lettre::message::Mailbox;
use lettre::message::header::ContentType;
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Certificate, CertificateStore, Tls, TlsParameters};
use lettre::transport::smtp::extension::ClientId;
use lettre::{Message, SmtpTransport, Transport};
use roundhouse_formats::config::{self, SmtpTls};

use crate::notice::Letter;
use crate::post::{Channel, Failure, TIMEOUT};

const DEFAULT_SERVER: &str = "127.0.0.1:25";

pub struct Email {
    server: String,
    transport: SmtpTransport,
    from: Mailbox,
    to: Vec<Mailbox>,
}

impl Email {
    pub fn new(settings: &config::Alerts, host: &str, ca: Option<&[u8]>) -> Result<Option<Self>> {
        if settings.email.0.is_empty() {
            ensure!(settings.smtp.is_none(), "alerts have an SMTP server, but no address to mail");
            return Ok(None);
        }
        let to = settings.email.0.iter().map(|to| mailbox(to)).collect::<Result<_>>()?;
        let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let from = mailbox(settings.from.as_ref().unwrap_or(&format!("roundhouse@{host}")))?;
        let server = settings.smtp.as_deref().unwrap_or(DEFAULT_SERVER).trim();
        let Some((name, Ok(port))) = server.rsplit_once(':').map(|(at, port)| (at, port.parse()))
        else {
            bail!("the SMTP server `{server}` is not HOST:PORT");
        };
        let name = name.trim_matches(['[', ']']);
        let is_local = name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let tls = match settings.smtp_tls {
            Some(tls) => tls,
            None if port == 465 => SmtpTls::Implicit,
            None if is_local => SmtpTls::None,
            None => SmtpTls::Starttls,
        };
        let mut transport = SmtpTransport::builder_dangerous(name)
            .port(port)
            .timeout(Some(TIMEOUT))
            .hello_name(ClientId::Domain(host))
            .tls(match tls {
                SmtpTls::None => Tls::None,
                SmtpTls::Starttls => Tls::Required(parameters(name, ca)?),
                SmtpTls::Implicit => Tls::Wrapper(parameters(name, ca)?),
            });
        match (&settings.smtp_user, &settings.smtp_password_file) {
            (None, None) => {}
            (Some(user), Some(path)) => {
                ensure!(is_local || tls != SmtpTls::None, "an SMTP password needs TLS");
                let text = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                let password = text.trim_start_matches('\u{feff}').lines().next().unwrap_or("");
                transport = transport.credentials(Credentials::new(user.clone(), password.into()));
            }
            _ => bail!("an SMTP login needs both smtp_user and smtp_password_file"),
        }
        Ok(Some(Self { server: server.into(), transport: transport.build(), from, to }))
    }
}

fn mailbox(text: &str) -> Result<Mailbox> {
    let mailbox = text.trim().parse().ok().filter(|_| !text.contains(char::is_control));
    mailbox.with_context(|| format!("{text:?} is not an email address"))
}

fn parameters(server: &str, ca: Option<&[u8]>) -> Result<TlsParameters> {
    let mut parameters = TlsParameters::builder(server.into());
    if let Some(pem) = ca {
        parameters = parameters
            .certificate_store(CertificateStore::None)
            .add_root_certificate(Certificate::from_pem(pem).context("the CA is not PEM")?);
    }
    parameters.build_rustls().context("cannot set up TLS for SMTP")
}

impl Channel for Email {
    fn name(&self) -> String {
        format!("the SMTP server {}", self.server)
    }

    fn deliver(&self, letter: &Letter) -> Result<(), Failure> {
        let head = Message::builder().from(self.from.clone()).subject(letter.subject());
        let head = self.to.iter().fold(head, |head, to| head.to(to.clone()));
        let message = head.message_id(None).header(ContentType::TEXT_PLAIN).body(letter.body());
        let message =
            message.map_err(|error| Failure { cause: error.to_string(), is_final: true })?;
        let sent = self.transport.send(&message).map(drop);
        sent.map_err(|error| Failure { cause: error.to_string(), is_final: error.is_permanent() })
    }
}
