//! Requests that run on the first core: schema changes, and calls of the built-in functions.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::iproto::{Header, key, kind};
use roundhouse_formats::msgpack::{self, Value};
use roundhouse_formats::{Code, Result, refuse, tuple};
use roundhouse_io::Fault;
use roundhouse_io::folder::Setback;
use roundhouse_spaces::schema::Right;
use roundhouse_store::{Client, Core, Replies};

pub fn is_call(header: &Header) -> bool {
    matches!(header.kind, kind::CALL | kind::CALL_16)
}

pub fn run_on_first_core(
    origin: &Core,
    client: Arc<Client>,
    user: u32,
    header: Header,
    body: Vec<u8>,
    request_bytes: usize,
) {
    let connection_core = origin.id();
    origin.run_on(0, move |first| {
        let core = first.clone();
        first.spawn(async move {
            let mut fatal = None;
            let result = match is_call(&header) {
                true => call(&core, user, &header, &body, connection_core, &mut fatal).await,
                false => core.change_schema(user, &header, &body).await,
            };
            fatal.map_or(Ok(()), Err)?;
            let (to, mut replies) =
                (core.catalog().reply_to(&header), Replies { request_bytes, ..Replies::default() });
            match result.map(|values| (values.len() as u32, values.concat())) {
                Ok((count, values)) => {
                    replies.tail = [&to.data_head(count, values.len(), false)[..], &values].concat()
                }
                Err(error) => to.error(&error, &mut replies.tail),
            }
            core.reply(&client, replies);
            Ok(())
        });
    });
}

/// A fault that must stop the process is left in `fatal`.
async fn call(
    core: &Rc<Core>,
    user: u32,
    header: &Header,
    body: &[u8],
    connection_core: usize,
    fatal: &mut Option<Fault>,
) -> Result<Vec<Vec<u8>>> {
    let request = NamedRequest::decode(key::FUNCTION, body)?;
    let catalog = core.catalog();
    catalog.check_version(header, &core.shared)?;
    catalog.schema.check_universe(user, Right::EXECUTE)?;
    let failed = |setback| match setback {
        Setback::Harmless(fault) => Code::WAL_IO.because(fault.to_string()),
        Setback::Fatal(fault) => Code::WAL_IO.because(fatal.insert(fault).to_string()),
    };
    let value = match request.name {
        b"box.snapshot" => core.checkpoint().await.map(|()| Value::from("ok")).map_err(failed)?,
        b"roundhouse.backup" => {
            catalog.schema.check_universe(user, Right::READ)?;
            let arguments = msgpack::decode(request.arguments)?;
            let Some(folder) =
                arguments[0].as_str().map(Path::new).filter(|folder| folder.is_absolute())
            else {
                refuse!(
                    ILLEGAL_PARAMS,
                    "roundhouse.backup takes the absolute path of a folder on the server"
                );
            };
            core.backup(folder).await.map_err(failed)?.into()
        }
        b"roundhouse.status" => {
            let own = [
                ("version", env!("CARGO_PKG_VERSION").into()),
                ("connection_core", connection_core.into()),
            ];
            Value::Map(
                own.into_iter()
                    .chain(core.status().await)
                    .map(|(name, value)| (name.into(), value))
                    .collect(),
            )
        }
        name => refuse!(
            NO_SUCH_PROC,
            "Procedure '{}' is not defined",
            name[..name.len().min(256)].escape_ascii()
        ),
    };
    Ok(vec![msgpack::encode(&if header.kind == kind::CALL_16 { tuple![value] } else { value })])
}
