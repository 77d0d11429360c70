//! The alert flags of `roundhouse serve` and `roundhouse tail`.

use roundhouse_formats::config::{Alerts, Time, Words};

#[derive(clap::Args)]
#[group(id = "alerts")]
pub struct Args {
    /// Mail alerts to these addresses
    #[arg(long, value_name = "ADDRESS", env = "ROUNDHOUSE_ALERT_EMAIL", value_delimiter = ',')]
    alert_email: Vec<String>,
    /// The SMTP server for those [default: 127.0.0.1:25]
    #[arg(long, value_name = "HOST:PORT", env = "ROUNDHOUSE_ALERT_SMTP")]
    alert_smtp: Option<String>,
    /// Post alerts to this URL as JSON
    #[arg(long, value_name = "URL", env = "ROUNDHOUSE_ALERT_WEBHOOK", hide_env_values = true)]
    alert_webhook: Vec<String>,
    /// How long a problem lasts before its alert, and is gone before its recovery notice [default: 10s]
    #[arg(long, value_name = "TIME", env = "ROUNDHOUSE_ALERT_DELAY")]
    alert_delay: Option<Time>,
}

impl Args {
    pub fn over(self, file: Alerts) -> Alerts {
        let either = |flags: Vec<String>, file| if flags.is_empty() { file } else { Words(flags) };
        Alerts {
            email: either(self.alert_email, file.email),
            smtp: self.alert_smtp.or(file.smtp),
            webhook: either(self.alert_webhook, file.webhook),
            delay: self.alert_delay.unwrap_or(file.delay),
            ..file
        }
    }
}
