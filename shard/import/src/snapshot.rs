//! Copies one snapshot of the source.

use anyhow::{Context, Result};
use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::replication::{self, Vclock};
use roundhouse_formats::iproto::request::{SpaceRequest, space_of};
use roundhouse_formats::msgpack::{Malformed, Value, decode, encode};
use roundhouse_io::client::Client;
use roundhouse_spaces::schema::ids::{SCHEMA, SPACE};

use crate::filter::{describe, key_of};
use crate::plan::{Plan, Step};
use crate::progress::Progress;
use crate::{Import, source};

const TUPLES_PER_REPORT: u64 = 4096;

pub struct Copied {
    pub spaces: usize,
    pub tuples: u64,
    pub vclock: Vclock,
    pub(crate) replica_set: String,
}

/// A snapshot as it arrives.
struct Snapshot {
    source: Client,
    /// The space of the present row, or `None` at the end.
    space: Option<u32>,
    body: Vec<u8>,
}

impl Snapshot {
    fn advance(&mut self) -> Result<()> {
        let row = source::next_row(&mut self.source).context("the source's snapshot broke off")?;
        self.space = match row.kind {
            replication::OK => None,
            _ => Some(space_of(row.body).ok_or(Malformed::WrongType)?),
        };
        row.body.clone_into(&mut self.body);
        Ok(())
    }

    fn system_rows(&mut self) -> Result<Vec<(u32, Value)>> {
        let mut rows = Vec::new();
        loop {
            self.advance()?;
            let Some(space) = self.space.filter(|space| is_system_space(*space)) else {
                return Ok(rows);
            };
            rows.push((space, decode(SpaceRequest::decode(kind::INSERT, &self.body)?.tuple)?));
        }
    }
}

pub fn copy(import: &mut Import<'_>) -> Result<Copied> {
    let held = import.target.system_rows()?;
    let mut source = source::ask(import.connect, &replication::fetch_snapshot())?;
    let first = source::next_row(&mut source).context(
        "the source gives no snapshot (it must be a Tarantool with anonymous replicas and a log, \
         and the user must have the role 'replication')",
    );
    let vclock = first?.vclock()?;
    let mut snapshot = Snapshot { source, space: None, body: Vec::new() };
    let rows = snapshot.system_rows()?;
    let names_replica_set = |(space, row): &&(u32, Value)| {
        *space == SCHEMA && matches!(row[0].as_str(), Some("cluster" | "replicaset_uuid"))
    };
    let replica_set = rows.iter().find(names_replica_set).and_then(|(_, row)| row[1].as_str());
    let replica_set = replica_set.context("the source's snapshot names no replica set")?.into();

    let plan = Plan::new(rows, &held, &mut import.filter)?;
    let spaces = plan.steps.iter().filter(|step| step.space == SPACE).count();
    let tuples = write(import, &plan, snapshot, spaces)
        .context("the import stopped partway, so empty the target before the next one")?;
    Ok(Copied { spaces, tuples, vclock, replica_set })
}

/// Returns the number of tuples.
fn write(
    import: &mut Import<'_>,
    plan: &Plan,
    mut snapshot: Snapshot,
    spaces: usize,
) -> Result<u64> {
    let Import { target, filter, .. } = import;
    let mut progress = Progress::new("{bar:30} {elapsed} {wide_msg}", plan.steps.len() + spaces);
    plan.unsupported.iter().for_each(|what| progress.note(&format!("skipping {what}")));
    let take_steps = |early: bool, target: &mut crate::target::Target, progress: &mut Progress| {
        for Step { kind, space, row } in
            plan.steps.iter().filter(|step| step.precedes_tuples() == early)
        {
            let what = describe(*space, row, &plan.schema);
            progress.show(format!("writing {what}"));
            let (key, tuple) = (&encode(&key_of(*space, row)), &encode(row));
            let request = SpaceRequest { space: *space, key, tuple, ..Default::default() };
            let written = target.change_schema(*kind, &request)?;
            written.with_context(|| format!("the target refused {what}"))?;
            progress.bar.inc(1);
        }
        anyhow::Ok(())
    };

    take_steps(true, target, &mut progress)?;
    let mut tuples = 0;
    while let Some(space) = snapshot.space {
        let def = plan.schema.space(space).filter(|_| filter.takes_tuples(space));
        while snapshot.space == Some(space) {
            if let Some(def) = def {
                target.load(space, &snapshot.body)?;
                tuples += 1;
                if tuples % TUPLES_PER_REPORT == 0 {
                    progress.show(format!("{tuples} tuples copied, now in '{}'", def.name));
                }
            }
            snapshot.advance()?;
        }
        progress.bar.inc(def.is_some().into());
    }
    drop(snapshot);
    target.commit()?;
    take_steps(false, target, &mut progress)?;
    Ok(tuples)
}
