//! Log lines as the bodies of HTTP requests, and a sender that posts them in a closed loop.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use roundhouse_formats::inputs::otlp;
use serde_json::json;

use super::flood::connect;
use super::{LINE_BYTES, Lines, Tally};
use crate::interrupt;
use crate::server::Endpoint;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Lines,
    Ndjson,
    Bulk,
    Otlp,
}

pub struct Http {
    address: String,
    login: String,
}

/// A whole request, and what the server should store for it.
pub struct Post {
    request: Vec<u8>,
    stored: Tally,
}

impl Http {
    pub fn new(address: &str, Endpoint { user, password, .. }: &Endpoint) -> Self {
        let login = base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}"));
        Self { address: address.into(), login }
    }

    fn request(&self, line: &str, kind: &str, body: &[u8]) -> Vec<u8> {
        let (Self { address, login }, len) = (self, body.len());
        let head = format!(
            "{line} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Basic {login}\r\n\
             Content-Type: {kind}\r\nContent-Length: {len}\r\n\r\n"
        );
        [head.as_bytes(), body].concat()
    }

    /// How many messages have been synced, in all categories.
    pub fn stored(&self) -> Result<u64> {
        let (mut socket, mut reply) = (BufReader::new(connect(&self.address)?), Vec::new());
        socket.get_mut().write_all(&self.request("GET /logs", "text/plain", b""))?;
        read_reply(&mut socket, &mut reply)?;
        let categories: Vec<serde_json::Value> = serde_json::from_slice(&reply)?;
        Ok(categories.iter().filter_map(|category| category["end"].as_u64()).sum())
    }

    pub fn prepare(
        &self,
        dialect: Dialect,
        category: &str,
        lines: &Lines,
        per_post: usize,
    ) -> Result<Vec<Post>> {
        let documents =
            matches!(dialect, Dialect::Ndjson | Dialect::Bulk).then(|| lines.map(document));
        let post = |lines: &[Vec<u8>]| {
            let after = |opening: &str| {
                Vec::from_iter(lines.iter().flat_map(|line| [opening.as_bytes(), line, b"\n"]))
                    .concat()
            };
            let (mut stored, to_category) = (Tally::of(lines), format!("POST /logs/{category}"));
            let request = match dialect {
                Dialect::Lines => self.request(&to_category, "text/plain", &after("")),
                Dialect::Ndjson => self.request(&to_category, "application/x-ndjson", &after("")),
                Dialect::Bulk => {
                    let action = format!("{}\n", json!({"index": {"_index": category}}));
                    self.request("POST /_bulk", "application/x-ndjson", &after(&action))
                }
                Dialect::Otlp => {
                    let (body, mut records) = (export(category, lines)?, Vec::new());
                    otlp::decode(&body, |_: &[u8], record: &[u8]| {
                        records.push(record.to_vec());
                        Ok(())
                    })?;
                    stored = Tally::of(&records);
                    self.request("POST /v1/logs", "application/x-protobuf", &body)
                }
            };
            Ok(Post { request, stored })
        };
        documents.as_ref().unwrap_or(lines).all().chunks_exact(per_post).map(post).collect()
    }

    /// Keeps one request under way on each connection. Returns what was stored, and the bytes sent.
    pub fn flood(
        &self,
        posts: &[Post],
        connections: usize,
        duration: Duration,
    ) -> Result<(Tally, u64)> {
        let socket = |_| Ok((BufReader::with_capacity(64 << 10, connect(&self.address)?), false));
        let mut sockets = (0..connections).map(socket).collect::<Result<Vec<_>>>()?;
        let (start, mut tally, mut bytes, mut reply) =
            (Instant::now(), Tally::default(), 0, Vec::new());
        for (at, post) in (0..connections).cycle().zip(posts.iter().cycle()) {
            interrupt::check()?;
            let (socket, is_owed) = &mut sockets[at];
            if std::mem::take(is_owed) {
                read_reply(socket, &mut reply)?;
                ensure!(!reply.starts_with(br#"{"errors":true"#), "a document was refused");
            }
            if bytes == 0 || start.elapsed() < duration {
                socket.get_mut().write_all(&post.request)?;
                (*is_owed, bytes) = (true, bytes + post.request.len() as u64);
                tally.add(post.stored);
            } else if sockets.iter().all(|(_, is_owed)| !is_owed) {
                break;
            }
        }
        Ok((tally, bytes))
    }
}

fn read_reply(socket: &mut BufReader<TcpStream>, body: &mut Vec<u8>) -> Result<()> {
    let head = socket.lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = head.collect::<Result<Vec<_>, _>>()?;
    let len = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    body.resize(len.context("no answer to an HTTP request")?, 0);
    socket.read_exact(body)?;
    ensure!(head[0].ends_with("200 OK"), "{}: {}", head[0], body.escape_ascii());
    Ok(())
}

/// A JSON object as long as the line, with as much of the line as fits.
fn document(line: &[u8]) -> Vec<u8> {
    let mut message = String::from_utf8_lossy(line).into_owned();
    let text = |message: &str| {
        json!({"@timestamp": "2026-03-09T14:05:00.000Z", "host": "web1", "message": message})
            .to_string()
    };
    while let excess @ 1.. = text(&message).len().saturating_sub(LINE_BYTES) {
        message.truncate(message.len() - excess.div_ceil(2));
    }
    text(&(message.clone() + &" ".repeat(LINE_BYTES - text(&message).len()))).into()
}

/// Each line is the body of a record that has a time, a severity and two attributes.
fn export(service: &str, lines: &[Vec<u8>]) -> Result<Vec<u8>> {
    let pair = |key: &str, value| json!({"key": key, "value": value});
    let record = |(number, line): (usize, &Vec<u8>)| {
        json!({
            "timeUnixNano": 1_773_065_100_000_000_000 + 900_001 * number as u64,
            "severityNumber": 9,
            "severityText": "INFO",
            "body": {"stringValue": String::from_utf8_lossy(line)},
            "attributes": [pair("thread", json!({"stringValue": "main"})), pair("line", json!({"intValue": number}))],
        })
    };
    let resource = json!({"attributes": [pair("service.name", json!({"stringValue": service}))]});
    let scope = json!({"logRecords": Vec::from_iter(lines.iter().enumerate().map(record))});
    let request = json!({"resourceLogs": [{"resource": resource, "scopeLogs": [scope]}]});
    Ok(otlp::to_protobuf(request.to_string().as_bytes())?)
}
