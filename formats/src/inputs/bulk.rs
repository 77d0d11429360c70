//! Elasticsearch's `_bulk` request and its reply. A document's index is its category.

use std::borrow::Cow;
use std::io::Write;

use serde::Deserialize;

use super::http::{check_json, json_lines, json_mistake};
use super::{Rejection, Sink, malformed, put_json_string};

/// As in Elasticsearch.
const INDEX_BYTES_MAX: usize = 255;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action<'a> {
    Index(#[serde(borrow)] Target<'a>),
    Create(#[serde(borrow)] Target<'a>),
    Update(#[serde(borrow)] Target<'a>),
    Delete(#[serde(borrow)] Target<'a>),
}

#[derive(Deserialize)]
struct Target<'a> {
    #[serde(rename = "_index", borrow)]
    index: Option<Cow<'a, str>>,
    #[serde(rename = "_id")]
    id: Option<Id>,
    pipeline: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "_id must be a string")]
enum Id {
    Text(String),
    Number(i64),
}

/// An action line, which is most often the same as the one before.
struct Item<'a> {
    line: &'a [u8],
    index: Cow<'a, str>,
    has_document: bool,
    names_pipeline: bool,
    refusal: Option<&'static str>,
    /// Its reply, up to the status.
    opening: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub document_bytes: usize,
    pub reply_bytes: usize,
}

impl<'a> Item<'a> {
    fn parse(line: &'a [u8], default_index: &'a str) -> Result<Self, serde_json::Error> {
        let (verb, target) = match serde_json::from_slice(line)? {
            Action::Index(target) => ("index", target),
            Action::Create(target) => ("create", target),
            Action::Update(target) => ("update", target),
            Action::Delete(target) => ("delete", target),
        };
        let index = target.index.unwrap_or(default_index.into());
        let refusal = match verb {
            "update" | "delete" => Some("a log can only be added to: use index or create"),
            _ => check_index(&index).err(),
        };
        let mut opening = [b"{\"", verb.as_bytes(), b"\":{\"_index\":"].concat();
        put_json_string(&mut opening, index.as_bytes());
        if let Some(id) = target.id {
            opening.extend_from_slice(b",\"_id\":");
            match id {
                Id::Text(text) => put_json_string(&mut opening, text.as_bytes()),
                Id::Number(number) => drop(write!(opening, "\"{number}\"")),
            }
        }
        Ok(Self {
            line,
            index,
            has_document: verb != "delete",
            names_pipeline: target.pipeline.is_some(),
            refusal,
            opening,
        })
    }
}

pub fn check_index(name: &str) -> Result<(), &'static str> {
    match name.len() {
        0 => Err("no index is named"),
        1..=INDEX_BYTES_MAX => Ok(()),
        _ => Err("the name of an index can have at most 255 bytes"),
    }
}

pub fn check_document(text: &[u8]) -> Result<(), String> {
    check_json(text)?;
    if text.starts_with(b"{") { Ok(()) } else { Err("a document must be a JSON object".into()) }
}

pub struct Outcome {
    /// To give once the documents are stored.
    pub reply: Vec<u8>,
    pub names_pipeline: bool,
}

/// A bad document fails alone.
pub fn decode(
    body: &[u8],
    default_index: &str,
    limits: Limits,
    mut sink: impl Sink,
) -> Result<Outcome, Rejection> {
    // Clients that look for the word near the start expect it there. It is filled in last.
    const OPENING: &[u8] = br#"{"errors":false,"took":0,"items":["#;
    let (mut reply, mut has_errors, mut last) = (OPENING.to_vec(), false, None::<Item>);
    let (mut lines, mut names_pipeline) = (json_lines(body), false);
    while let Some((line, number)) = lines.next() {
        let not_an_action = |error| {
            malformed(format_args!("line {number} is not a bulk action: {}", json_mistake(error)))
        };
        let item = match last.take().filter(|item| item.line == line) {
            Some(item) => last.insert(item),
            None => last.insert(Item::parse(line, default_index).map_err(not_an_action)?),
        };
        names_pipeline |= item.names_pipeline;
        let document = match item.has_document.then(|| lines.next()) {
            Some(None) => return Err(malformed(format_args!("no document follows line {number}"))),
            document => document.flatten().map_or(&[][..], |(document, _)| document),
        };
        let verdict = match item.refusal {
            Some(cause) => Err(("illegal_argument_exception", cause.into())),
            None if document.len() > limits.document_bytes => {
                let too_large = Rejection::TooLarge { what: "it", limit: limits.document_bytes };
                Err(("illegal_argument_exception", too_large.to_string()))
            }
            None => check_document(document).map_err(|cause| ("document_parsing_exception", cause)),
        };
        reply.extend_from_slice(&item.opening);
        if let Err((kind, cause)) = verdict {
            has_errors = true;
            let _ = write!(reply, r#","status":400,"error":{{"type":"{kind}","reason":"#);
            put_json_string(&mut reply, cause.as_bytes());
            reply.extend_from_slice(b"}}},");
        } else {
            sink(item.index.as_bytes(), document)?;
            reply.extend_from_slice(br#","status":201,"result":"created"}},"#);
        }
        if reply.len() > limits.reply_bytes {
            return Err(Rejection::TooLarge { what: "the reply", limit: limits.reply_bytes });
        }
    }
    if reply.pop() != Some(b',') {
        return Err(malformed("the request holds no action"));
    }
    reply.extend_from_slice(b"]}");
    if has_errors {
        reply.splice(..br#"{"errors":false"#.len(), *br#"{"errors":true"#);
    }
    Ok(Outcome { reply, names_pipeline })
}
