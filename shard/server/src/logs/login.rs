//! HTTP's Basic login, against the server's users.

use std::rc::Rc;
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use roundhouse_spaces::schema::{Right, ids};
use roundhouse_store::{Catalog, Core};
use tokio::sync::{mpsc, oneshot};

use crate::password;

const QUESTIONS_MAX: usize = 256;

/// Asks the first core for the current users and rights.
#[derive(Clone)]
pub struct Logins(mpsc::Sender<oneshot::Sender<Option<Arc<Catalog>>>>);

impl Logins {
    pub fn new(first_core: &Rc<Core>) -> Self {
        let (core, (questions, mut asked)) = (first_core.clone(), mpsc::channel(QUESTIONS_MAX));
        let logins = Self(questions);
        first_core.spawn(async move {
            while let Some(answer) = asked.recv().await {
                drop(answer.send(core.shared.progress().is_none().then(|| core.catalog())));
            }
            Ok(())
        });
        logins
    }

    /// Whether the request's user, or `guest` if it names none, has `right` on the universe.
    pub async fn check(&self, headers: &HeaderMap, right: Right) -> Result<(), Response> {
        let (question, answer) = oneshot::channel();
        drop(self.0.send(question).await);
        let Ok(Some(catalog)) = answer.await else {
            return Err(
                (StatusCode::SERVICE_UNAVAILABLE, "the server is starting\n").into_response()
            );
        };
        let user = match headers.get(AUTHORIZATION) {
            None => Some(ids::GUEST),
            Some(header) => credentials(header.as_bytes()).and_then(|both| {
                let (name, given) = both.split_at(both.iter().position(|&byte| byte == b':')?);
                password::user_with(&catalog.schema, name, &given[1..])
            }),
        };
        match user.map(|user| (user, catalog.schema.check_universe(user, right))) {
            Some((_, Ok(()))) => Ok(()),
            None | Some((ids::GUEST, _)) => {
                let challenge =
                    [(WWW_AUTHENTICATE, r#"Basic realm="Roundhouse", charset="UTF-8""#)];
                Err((StatusCode::UNAUTHORIZED, challenge, "give a user and its password\n")
                    .into_response())
            }
            Some((_, Err(error))) => {
                Err((StatusCode::FORBIDDEN, format!("{error}\n")).into_response())
            }
        }
    }
}

fn credentials(header: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = header.split_at_checked(6)?;
    scheme.eq_ignore_ascii_case(b"basic ").then(|| STANDARD.decode(encoded.trim_ascii()).ok())?
}
