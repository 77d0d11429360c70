//! The options of `serve` for the ways in that are off by default.

use anyhow::{Context, Result, ensure};
use roundhouse_formats::config::{Address, Addresses, Config};
use roundhouse_formats::inputs::syslog::CategoryRule;
use roundhouse_io::tls::ServerTls;
use roundhouse_server::{LineInput, LogPort};

#[derive(clap::Args)]
#[group(id = "inputs")]
pub struct Args {
    /// Where syslog listens, on TCP and UDP [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_SYSLOG")]
    syslog: Option<Addresses>,
    /// Its category, which may hold {app}, {host}, {facility} and {severity} [default: syslog]
    #[arg(long, value_name = "NAME", env = "ROUNDHOUSE_SYSLOG_CATEGORY")]
    syslog_category: Option<CategoryRule>,
    /// Where plain lines are taken, on TCP and UDP [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_LINES")]
    lines: Option<Addresses>,
    /// Their category [default: lines]
    #[arg(long, value_name = "NAME", env = "ROUNDHOUSE_LINES_CATEGORY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    lines_category: Option<String>,
    /// Where syslog listens with TLS [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_SYSLOG_TLS")]
    syslog_tls: Option<Addresses>,
    /// Where plain lines are taken with TLS [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_LINES_TLS")]
    lines_tls: Option<Addresses>,
    /// Where Scribe's protocol listens with TLS [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_SCRIBE_TLS")]
    scribe_tls: Option<Addresses>,
    /// Where HTTP listens with TLS [default: off]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_HTTP_TLS")]
    http_tls: Option<Addresses>,
}

impl Args {
    /// Adds to `ports`, and returns where HTTP listens with TLS.
    pub fn resolve(
        self,
        config: &Config,
        tls: Option<&ServerTls>,
        ports: &mut Vec<LogPort>,
    ) -> Result<Vec<(Address, ServerTls)>> {
        let (mut file, allow) = (config.inputs.clone(), config.allow.clone().unwrap_or_default());
        file.syslog_category = self.syslog_category.unwrap_or(file.syslog_category);
        file.lines_category = self.lines_category.unwrap_or(file.lines_category);
        let (syslog, lines) = (LineInput::syslog(&file), LineInput::lines(&file));
        let plain =
            |flag: Option<Addresses>, file| flag.or(file).map_or(Vec::new(), |given| given.0);
        let secure = |name: &str, flag, file| {
            let with_tls = |address| {
                let tls =
                    tls.with_context(|| format!("{name} needs --tls-certificate and --tls-key"))?;
                ensure!(matches!(address, Address::Tcp(_)), "{name} needs a TCP address");
                Ok((address, tls.clone()))
            };
            plain(flag, file).into_iter().map(with_tls).collect::<Result<Vec<_>>>()
        };
        for (input, plain, secure) in [
            (
                syslog,
                plain(self.syslog, file.syslog),
                secure("--syslog-tls", self.syslog_tls, file.syslog_tls)?,
            ),
            (
                lines,
                plain(self.lines, file.lines),
                secure("--lines-tls", self.lines_tls, file.lines_tls)?,
            ),
        ] {
            ports.extend(plain.into_iter().map(|at| input.port(at, None, allow.clone())));
            ports.extend(
                secure.into_iter().map(|(at, tls)| input.port(at, Some(tls), allow.clone())),
            );
        }
        for (at, tls) in secure("--scribe-tls", self.scribe_tls, file.scribe_tls)? {
            ports.push(LogPort {
                name: "scribe+tls",
                tls: Some(tls),
                ..LogPort::scribe(at, allow.clone())
            });
        }
        secure("--http-tls", self.http_tls, file.http_tls)
    }
}
