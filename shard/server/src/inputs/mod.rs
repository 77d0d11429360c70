//! The ways in for logs other than Scribe's, each a decoder in front of the collector's intake.

mod datagrams;
mod elastic;
mod http;
mod otlp;
mod streams;

use std::sync::Arc;

use roundhouse_formats::config::{Address, Inputs, Networks};
use roundhouse_formats::inputs::frames::Framing;
use roundhouse_formats::inputs::syslog::CategoryRule;
use roundhouse_io::tls::ServerTls;
use roundhouse_logs::Logs;

pub(crate) use datagrams::{Datagrams, dropped_datagrams};
pub(crate) use elastic::answer_at_root;
pub(crate) use http::routes;

use crate::LogPort;

/// Syslog or plain lines: a protocol with no login and no replies.
pub struct LineInput {
    framing: Framing,
    category: CategoryRule,
    bytes_max: usize,
}

impl LineInput {
    pub fn syslog(settings: &Inputs) -> Arc<Self> {
        Self::new(Framing::Syslog, settings.syslog_category.clone(), settings)
    }

    pub fn lines(settings: &Inputs) -> Arc<Self> {
        Self::new(Framing::Lines, CategoryRule::fixed(&settings.lines_category), settings)
    }

    fn new(framing: Framing, category: CategoryRule, settings: &Inputs) -> Arc<Self> {
        Arc::new(Self { framing, category, bytes_max: settings.max_line_size.0 as usize })
    }

    /// A TCP port without TLS takes datagrams as well.
    pub fn port(
        self: &Arc<Self>,
        address: Address,
        tls: Option<ServerTls>,
        allow: Networks,
    ) -> LogPort {
        let name = match (self.framing, &tls) {
            (Framing::Syslog, None) => "syslog",
            (Framing::Syslog, Some(_)) => "syslog+tls",
            (Framing::Lines, None) => "lines",
            (Framing::Lines, Some(_)) => "lines+tls",
        };
        let (input, datagrams) = (self.clone(), tls.is_none().then(|| self.clone()));
        let protocol =
            Arc::new(move |logs| Box::new(streams::Stream::new(input.clone(), logs)) as _);
        LogPort { name, address, tls, allow, protocol, datagrams }
    }

    fn bytes_max(&self, logs: &Logs) -> usize {
        self.bytes_max.min(logs.message_bytes_max())
    }
}
