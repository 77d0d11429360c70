//! The category of a syslog message, from its header in either form (RFC 3164 and RFC 5424).

use std::str::FromStr;

const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv",
    "ftp", "ntp", "audit", "alert", "clock", "local0", "local1", "local2", "local3", "local4",
    "local5", "local6", "local7",
];
const SEVERITIES: [&str; 8] =
    ["emerg", "alert", "crit", "err", "warning", "notice", "info", "debug"];
/// `user.notice`, which RFC 3164 gives a message that has none.
const DEFAULT_PRIORITY: usize = 13;
const NAME_BYTES_MAX: usize = 64;
const UNKNOWN: &[u8] = b"unknown";

#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Text(String),
    Facility,
    Severity,
    Host,
    App,
}

/// A name with `{facility}`, `{severity}`, `{host}` or `{app}` in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CategoryRule(Vec<Piece>);

impl FromStr for CategoryRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut pieces, mut rest) = (Vec::new(), text);
        while let Some((before, after)) = rest.split_once('{') {
            let (piece, after) = match after.split_once('}') {
                Some(("facility", after)) => (Piece::Facility, after),
                Some(("severity", after)) => (Piece::Severity, after),
                Some(("host", after)) => (Piece::Host, after),
                Some(("app", after)) => (Piece::App, after),
                _ => {
                    let known = "{facility}, {severity}, {host} and {app}";
                    return Err(format!("the category `{text}` may hold only {known} in braces"));
                }
            };
            pieces.extend([Piece::Text(before.into()), piece]);
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        if text.is_empty() { Err("the category is empty".into()) } else { Ok(Self(pieces)) }
    }
}

impl CategoryRule {
    pub fn fixed(name: &str) -> Self {
        Self(vec![Piece::Text(name.into())])
    }

    /// `room` holds the result, unless that is the same for every message.
    #[inline]
    pub fn category<'a>(&'a self, message: &[u8], room: &'a mut Vec<u8>) -> &'a [u8] {
        if let [Piece::Text(name)] = &self.0[..] {
            return name.as_bytes();
        }
        let (priority, rest) = priority(message).unwrap_or((DEFAULT_PRIORITY, b""));
        let (host, app) = names(rest).unwrap_or_default();
        room.clear();
        for piece in &self.0 {
            room.extend_from_slice(match piece {
                Piece::Text(text) => text.as_bytes(),
                Piece::Facility => FACILITIES[priority / 8].as_bytes(),
                Piece::Severity => SEVERITIES[priority % 8].as_bytes(),
                Piece::Host => or_unknown(host),
                Piece::App => or_unknown(app),
            });
        }
        room
    }
}

fn or_unknown(name: &[u8]) -> &[u8] {
    let is_name = name.len() <= NAME_BYTES_MAX && name.iter().all(u8::is_ascii_graphic);
    if is_name && !matches!(name, b"" | b"-") { name } else { UNKNOWN }
}

fn priority(message: &[u8]) -> Option<(usize, &[u8])> {
    let rest = message.strip_prefix(b"<")?;
    let len = rest.iter().take(4).position(|&byte| byte == b'>')?;
    let priority = str::from_utf8(&rest[..len]).ok()?.parse().ok()?;
    (priority < 8 * FACILITIES.len()).then(|| (priority, &rest[len + 1..]))
}

/// The host and the program, from what follows the priority.
fn names(header: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut words = header.split(|&byte| byte == b' ').filter(|word| !word.is_empty());
    let first = words.next()?;
    let is_month =
        |word: &[u8]| b"JanFebMarAprMayJunJulAugSepOctNovDec".chunks(3).any(|it| it == word);
    let word = match first {
        b"1" => return Some((words.nth(1)?, words.next()?)),
        _ if is_month(first) => words.nth(2)?,
        [b'0'..=b'9', _, _, _, b'-', ..] => words.next()?,
        _ => return Some((b"", tag(first)?)),
    };
    // A message from the same machine often names no host.
    Some(match tag(word) {
        Some(app) => (b"", app),
        None => (word, words.next().map(|word| tag(word).unwrap_or(word)).unwrap_or_default()),
    })
}

/// The program in `sshd[12]:` or `cron:`.
fn tag(word: &[u8]) -> Option<&[u8]> {
    word.iter().position(|&byte| byte == b'[').map(|at| &word[..at]).or(word.strip_suffix(b":"))
}
