//! The functions that the command line calls.

use std::path::PathBuf;
use std::rc::Rc;

use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::msgpack::{self, Pack, Value};
use roundhouse_formats::{Result, refuse, tuple};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::Right;
use roundhouse_store::Access;

use super::{Procedures, Request};

impl Procedures {
    /// Appends the one value that the function returns.
    pub(super) fn call_builtin(
        &self,
        access: &Rc<Access>,
        request: &Request,
        call: &NamedRequest<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (database, schema) = (&self.database, &self.core().catalog().schema);
        let logs = self.logs.borrow().clone().zip(call.name.strip_prefix(b"roundhouse.log."));
        if let Some((logs, name)) = logs {
            let (arguments, allows) = (msgpack::decode(call.arguments)?, |right| {
                schema.check_universe(access.user(), right)
            });
            out.pack_value(
                &database.fibers.block_on(crate::logs::call(&logs, name, &arguments, allows))?,
            );
            return Ok(());
        }
        schema.check_universe(access.user(), Right::EXECUTE)?;
        let hub = self.hub.borrow().clone();
        if let Some((hub, name)) =
            hub.as_ref().zip(call.name.strip_prefix(b"roundhouse.replication."))
        {
            schema.check_universe(access.user(), Right::READ | Right::WRITE)?;
            let arguments = msgpack::decode(call.arguments)?;
            out.pack_value(
                &database.fibers.block_on(crate::replication::call(hub, name, &arguments))?,
            );
            return Ok(());
        }
        let value = match call.name {
            b"box.snapshot" => database.snapshot().map(|()| Value::from("ok"))?,
            b"roundhouse.backup" => {
                // It writes any folder that the server can, and shows all data to whoever reads that.
                schema.check_universe(access.user(), Right::READ | Right::WRITE)?;
                let arguments = msgpack::decode(call.arguments)?;
                let Some(folder) =
                    arguments[0].as_str().map(PathBuf::from).filter(|folder| folder.is_absolute())
                else {
                    refuse!(
                        ILLEGAL_PARAMS,
                        "roundhouse.backup takes the absolute path of a folder on the server"
                    );
                };
                let logs = self.logs.borrow().clone();
                let bytes = database.backup(folder, async move |core, to| {
                    let data = &core.shared.settings.data;
                    let volumes = roundhouse_files::backup::copy_volumes(data, to).await?;
                    let Some(logs) = logs else { return Ok(volumes) };
                    Ok(volumes + logs.backup(&core.io, &to.join(roundhouse_logs::FOLDER)).await?)
                })?;
                database.run(async |core| crate::monitor::note_backup(&core).await);
                bytes.into()
            }
            b"roundhouse.status" => {
                schema.check_universe(access.user(), Right::READ)?;
                let own = [
                    ("version", env!("CARGO_PKG_VERSION").into()),
                    ("connection_core", request.batch.connection.client.core.into()),
                ];
                let own = own
                    .into_iter()
                    .chain(hub.iter().flat_map(|hub| crate::replication::describe(hub)));
                let all = own.chain(database.run(async |core| core.status().await));
                let tiers = self.logs.borrow().as_ref().map(crate::logs::cost_table);
                let all = all.chain(tiers.map(|table| ("log_tiers", table)));
                Value::Map(all.map(|(name, value)| (name.into(), value)).collect())
            }
            name => refuse!(
                NO_SUCH_PROC,
                "Procedure '{}' is not defined",
                name[..name.len().min(256)].escape_ascii()
            ),
        };
        out.pack_value(&if request.header.kind == kind::CALL_16 { tuple![value] } else { value });
        Ok(())
    }
}
