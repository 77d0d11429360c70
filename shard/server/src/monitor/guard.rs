//! Keeping other sites' pages away from a server that the visitor's browser can reach.
//!
//! A page that asks across origins says so in `Origin`. One that has pointed its own name at this
//! address needs no such request, and is told by that name in `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use roundhouse_formats::config::Address;

const ADVICE: &str = "If that name is yours, add it to http_hosts in the server's configuration.";

/// The names, beside `localhost` and IP addresses, that the server goes by.
#[derive(Clone)]
pub struct Guard(Arc<[String]>);

impl Guard {
    /// The names in `listening` count too.
    pub fn new(names: &[String], listening: &[Address]) -> Self {
        let own =
            listening.iter().filter_map(|address| address.to_string().parse::<Authority>().ok());
        let own = own.map(|own| own.host().to_owned()).filter(|host| !is_local(host));
        Self(names.iter().cloned().chain(own).collect())
    }

    fn is_named(&self, host: &str) -> bool {
        self.0.iter().any(|name| name.eq_ignore_ascii_case(host))
    }

    fn knows_host(&self, host: &HeaderValue) -> bool {
        let host = Authority::try_from(host.as_bytes());
        host.is_ok_and(|host| is_local(host.host()) || self.is_named(host.host()))
    }

    /// A proxy may have replaced `Host`, so a configured name need not match it.
    fn knows_origin(&self, origin: &HeaderValue, host: Option<&HeaderValue>) -> bool {
        let site = origin.to_str().ok().and_then(|text| text.split_once("://")?.1.parse().ok());
        site.is_some_and(|site: Authority| {
            let is_same = host.is_some_and(|host| host == site.as_str());
            self.is_named(site.host()) || is_same && is_local(site.host())
        })
    }

    pub async fn check_host(State(guard): State<Self>, request: Request, next: Next) -> Response {
        match request.headers().get(HOST) {
            Some(host) if !guard.knows_host(host) => refuse("Host"),
            _ => next.run(request).await,
        }
    }

    pub async fn check_origin(State(guard): State<Self>, request: Request, next: Next) -> Response {
        match request.headers().get(ORIGIN) {
            Some(origin) if !guard.knows_origin(origin, request.headers().get(HOST)) => {
                refuse("Origin")
            }
            _ => next.run(request).await,
        }
    }
}

/// Whether no one's DNS decides what `host` means.
fn is_local(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

fn refuse(header: &str) -> Response {
    let text = format!("The {header} header names another site. {ADVICE}\n");
    (StatusCode::FORBIDDEN, text).into_response()
}
