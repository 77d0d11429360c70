//! What an alert says.

use std::fmt::{self, Write};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

const TEXT_CHARS_MAX: usize = 500;
const SUBJECT_NAME_CHARS_MAX: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    DestinationDown,
    SpoolNearlyFull,
    DiskNearlyFull,
    FileUnreadable,
    CheckpointUnwritable,
    FileLost,
    CheckpointDamaged,
    SearchMatches,
}

impl Kind {
    pub(crate) fn headline(self) -> &'static str {
        match self {
            Self::DestinationDown => "destination is down",
            Self::SpoolNearlyFull => "spool is nearly full",
            Self::DiskNearlyFull => "disk is nearly full",
            Self::FileUnreadable => "file cannot be read",
            Self::CheckpointUnwritable => "checkpoint cannot be written",
            Self::FileLost => "file was lost",
            Self::CheckpointDamaged => "checkpoint is damaged",
            Self::SearchMatches => "saved search has too many matches",
        }
    }

    fn recovery(self) -> &'static str {
        match self {
            Self::DestinationDown => "destination is back",
            Self::SpoolNearlyFull => "spool has room again",
            Self::DiskNearlyFull => "disk has room again",
            Self::FileUnreadable | Self::FileLost => "file is in order again",
            Self::CheckpointUnwritable | Self::CheckpointDamaged => "checkpoint is written again",
            Self::SearchMatches => "saved search is calm again",
        }
    }
}

/// Each text is one short line, whatever it was made from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub(crate) name: String,
    pub(crate) detail: String,
}

impl Problem {
    pub fn new(name: impl fmt::Display, detail: impl fmt::Display) -> Self {
        Self { name: one_line(&name.to_string()), detail: one_line(&detail.to_string()) }
    }

    /// Says which part of the named thing the detail is about.
    pub fn within(self, part: &str) -> Self {
        Self { detail: format!("of {part}, {}", self.detail), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.name, self.detail)
    }
}

pub(crate) fn one_line(text: &str) -> String {
    let mut line = String::new();
    for character in text.chars().take(TEXT_CHARS_MAX) {
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Raised,
    Recovered,
    Happened,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Notice {
    pub kind: Kind,
    pub state: State,
    /// At least one.
    pub problems: Vec<Problem>,
    /// How many more there are than those listed.
    pub more: usize,
}

impl Notice {
    fn headline(&self) -> &'static str {
        if self.state == State::Recovered { self.kind.recovery() } else { self.kind.headline() }
    }

    pub fn log(&self) {
        for problem in &self.problems {
            match self.state {
                State::Raised => tracing::warn!("{}: {problem}", self.headline()),
                State::Recovered => tracing::info!("{}: {problem}", self.headline()),
                // These were logged as they happened.
                State::Happened => {}
            }
        }
    }
}

#[derive(Clone, Serialize)]
pub(crate) struct Sender {
    pub role: &'static str,
    pub host: String,
}

#[derive(Serialize)]
pub(crate) struct Letter {
    #[serde(flatten)]
    notice: Notice,
    #[serde(flatten)]
    sender: Sender,
    time: String,
}

impl Letter {
    pub fn new(notice: Notice, sender: Sender) -> Self {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Self { notice, sender, time }
    }

    pub fn subject(&self) -> String {
        let Self { notice, sender: Sender { role, host }, .. } = self;
        let name: String = notice.problems[0].name.chars().take(SUBJECT_NAME_CHARS_MAX).collect();
        let mut subject = format!("roundhouse {role} on {host}: {}: {name}", notice.headline());
        if let others @ 1.. = notice.problems.len() + notice.more - 1 {
            let _ = write!(subject, " and {others} more");
        }
        // A mail reader would decode an encoded word, line ends included.
        one_line(&subject).replace("=?", "= ?")
    }

    pub fn body(&self) -> String {
        let Self { notice, sender: Sender { role, host }, time } = self;
        let mut body = format!("{time}, roundhouse {role} on {host}: {}\n\n", notice.headline());
        notice.problems.iter().for_each(|problem| body += &format!("- {problem}\n"));
        if notice.more > 0 {
            let _ = writeln!(body, "- and {} more", notice.more);
        }
        body
    }
}
