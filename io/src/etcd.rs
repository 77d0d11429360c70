//! A client for etcd 3, through its JSON gateway. Any executor can await its calls.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use serde_json::{Value, json};

use crate::side;
use crate::tls::{self, ClientTls};

const CALL_TIME_MAX: Duration = Duration::from_millis(900);

pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// That of its last change.
    pub revision: i64,
}

pub struct Put {
    pub key: String,
    pub value: Vec<u8>,
    pub lease: Option<i64>,
}

/// After a call has failed, which leaves its effect open, the next goes to another member.
#[derive(Clone)]
pub struct Etcd {
    client: reqwest::Client,
    members: Arc<[Url]>,
    current: Arc<AtomicUsize>,
}

/// The gateway writes 64-bit numbers as strings, and leaves out zeros.
fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn bytes(value: &Value) -> Vec<u8> {
    value.as_str().and_then(|text| BASE64_STANDARD.decode(text).ok()).unwrap_or_default()
}

fn member_url(text: &str, has_tls: bool) -> Result<Url, String> {
    let text = text.trim();
    let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
    match Url::parse(&whole) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => {
            Err("etcd logins are not supported; use a client certificate".into())
        }
        Ok(url) if url.scheme() == "https" && !has_tls => {
            Err(format!("{text} needs replication.etcd_ca"))
        }
        Ok(url) if ["http", "https"].contains(&url.scheme()) && url.path() == "/" => Ok(url),
        _ => Err(format!("`{text}` is not an address of etcd, such as http://10.0.0.1:2379")),
    }
}

impl Etcd {
    /// `members` must not be empty.
    pub fn new(members: &[String], tls: Option<ClientTls>) -> Result<Self, String> {
        let members =
            members.iter().map(|it| member_url(it, tls.is_some())).collect::<Result<_, _>>()?;
        let tls = Arc::unwrap_or_clone(tls.unwrap_or_else(tls::trusting_no_one));
        let builder = reqwest::Client::builder().tls_backend_preconfigured(tls).no_proxy();
        let builder = builder.redirect(reqwest::redirect::Policy::none()).timeout(CALL_TIME_MAX);
        let client = builder.build().map_err(|cause| cause.to_string())?;
        Ok(Self { client, members, current: Arc::default() })
    }

    async fn call(&self, method: &str, request: Value) -> Result<Value, String> {
        let at = self.current.load(Ordering::Relaxed);
        let member = &self.members[at % self.members.len()];
        let post = self.client.post(format!("{member}v3/{method}")).body(request.to_string());
        let body = side::run(async move { post.send().await?.bytes().await }).await;
        let reply = body.map_err(|error| {
            let causes = std::iter::successors(Some(&error as &dyn Error), |&it| it.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        });
        let reply = reply.and_then(|body| {
            let reply: Value =
                serde_json::from_slice(&body).map_err(|_| "its reply is not JSON")?;
            let reply = reply.get("result").unwrap_or(&reply);
            match reply.get("header") {
                Some(_) => Ok(reply.clone()),
                None => {
                    Err(reply.get("message").or(reply.get("error")).unwrap_or(reply).to_string())
                }
            }
        });
        reply.map_err(|cause| {
            self.current.store(at + 1, Ordering::Relaxed);
            format!("etcd at {member}: {cause}")
        })
    }

    /// The keys under `prefix`, which ends with a slash, as of now.
    pub async fn read(&self, prefix: &str) -> Result<Vec<Entry>, String> {
        let end = format!("{}0", prefix.trim_end_matches('/'));
        let range = json!({"key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(end)});
        let entry = |found: &Value| Entry {
            key: String::from_utf8_lossy(&bytes(&found["key"])).into(),
            value: bytes(&found["value"]),
            revision: number(&found["mod_revision"]),
        };
        Ok(self.call("kv/range", range).await?["kvs"]
            .as_array()
            .into_iter()
            .flatten()
            .map(entry)
            .collect())
    }

    /// Makes all `puts` if `key` was last changed at `revision`, which is 0 for an absent key.
    pub async fn swap(&self, key: &str, revision: i64, puts: Vec<Put>) -> Result<bool, String> {
        let put = |Put { key, value, lease }| {
            let [key, value] = [key.into_bytes(), value].map(|it| BASE64_STANDARD.encode(it));
            json!({"request_put": {"key": key, "value": value, "lease": lease.unwrap_or(0).to_string()}})
        };
        let key = BASE64_STANDARD.encode(key);
        let transaction = json!({
            "compare": [{"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string()}],
            "success": Vec::from_iter(puts.into_iter().map(put)),
        });
        Ok(self.call("kv/txn", transaction).await?["succeeded"] == true)
    }

    /// A new lease, and how long it lasts, which etcd may have made longer.
    pub async fn grant(&self, time: Duration) -> Result<(i64, Duration), String> {
        let lease = self.call("lease/grant", json!({"TTL": time.as_secs()})).await?;
        Ok((number(&lease["ID"]), time_left(&lease)))
    }

    /// How long the lease now lasts: not at all, if it had run out.
    pub async fn renew(&self, lease: i64) -> Result<Duration, String> {
        Ok(time_left(&self.call("lease/keepalive", json!({"ID": lease.to_string()})).await?))
    }

    pub async fn revoke(&self, lease: i64) -> Result<(), String> {
        self.call("lease/revoke", json!({"ID": lease.to_string()})).await.map(drop)
    }
}

fn time_left(lease: &Value) -> Duration {
    Duration::from_secs(number(&lease["TTL"]).clamp(0, u32::MAX.into()) as u64)
}
