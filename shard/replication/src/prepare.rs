//! Getting a data folder ready before it is opened: a first copy, or the repair that was due.

use std::path::Path;
use std::time::Duration;

use roundhouse_formats::replication::{Id, Member};
use roundhouse_formats::stored::membership::{Membership, Repair};
use roundhouse_io::folder::{self, Folder};
use roundhouse_io::{At, Fault, Io};

use crate::copy::{self, Copied};
use crate::election::Ballot;
use crate::rewind::rewind;
use crate::trouble::{Outcome, Trouble, refused};
use crate::{MEMBERSHIP, Settings};

const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Returns the folder's membership, unless it is in no set. It waits for as long as it takes a
/// leader to appear.
pub async fn prepare(
    io: &Io,
    settings: &Settings,
    data: &Path,
) -> Result<Option<Membership>, Fault> {
    let mut membership = read(io, data).await?;
    if membership.is_none() && settings.replica_of.is_none() && settings.etcd.is_none() {
        return Ok(None);
    }
    if let Some(obstacle) = &settings.obstacle {
        return Err(Fault::Unusable(format!("this server cannot be in a replica set: {obstacle}")));
    }
    if let Some(due) = membership.as_mut().filter(|it| it.repair == Some(Repair::Rewind)) {
        due.repair = (!rewind(io, data, &due.history).await?).then_some(Repair::Copy);
        folder::replace(io, data, MEMBERSHIP, &due.encode()).await?;
    }
    let (mut hint, mut last_problem) = (None, String::new());
    for attempt in 0.. {
        let began = io.now();
        let trouble = match read(io, data).await? {
            Some(sound) if sound.repair.is_none() && sound.history.last().is_some() => {
                return match Folder::open(io, data).await? {
                    Some(_) => Ok(Some(sound)),
                    None => {
                        Err(Fault::damaged(&data.join(folder::MANIFEST), 0, "the file is missing"))
                    }
                };
            }
            before => match join(io, settings, data, before, attempt, &mut hint).await {
                Ok(membership) => return Ok(Some(membership)),
                Err(trouble) => trouble.survive()?,
            },
        };
        if std::mem::replace(&mut last_problem, trouble) != last_problem {
            tracing::warn!("cannot join the replica set yet: {last_problem}");
        }
        // A copy pins the leader's log, so one that keeps failing must leave it time to be trimmed.
        io.sleep(RETRY_AFTER.max(io.now() - began)).await;
    }
    unreachable!("the attempts never run out")
}

async fn read(io: &Io, data: &Path) -> Result<Option<Membership>, Fault> {
    let path = data.join(MEMBERSHIP);
    if !io.list(data).await.at("list", data)?.iter().any(|(name, _)| name == MEMBERSHIP) {
        return Ok(None);
    }
    let membership = Membership::decode(&folder::read_whole(io, &path).await?);
    membership.map(Some).map_err(|damage| Fault::damaged(&path, 0, damage))
}

/// One attempt. `before` is that of a member which needs a copy, or of one that is founding a set.
async fn join(
    io: &Io,
    settings: &Settings,
    data: &Path,
    before: Option<Membership>,
    attempt: usize,
    hint: &mut Option<String>,
) -> Outcome<Membership> {
    let (due, founder) = match before {
        Some(due) if due.repair.is_some() => (Some(due), None),
        founder => (None, founder),
    };
    let mut sources = Vec::from_iter(hint.take());
    if let Some(ballot) = Ballot::new(settings) {
        let view = ballot.read().await?;
        match (view.set, founder) {
            (Some(set), Some(founder)) if set.id == founder.set => return Ok(founder),
            (None, founder)
                if due.is_none() && settings.replica_of.is_none() && !settings.is_async =>
            {
                return found(io, &ballot, data, founder).await;
            }
            _ => sources.extend(view.leader.map(|leader| leader.address)),
        }
    } else if let Some(founder) = founder.filter(|it| it.in_sync.is_some()) {
        return Ok(founder);
    }
    if due.is_none() && Folder::open(io, data).await.map_err(Trouble::Fatal)?.is_some() {
        let data = data.display();
        return Err(Trouble::Fatal(Fault::Unusable(format!(
            "{data} holds data that is not from this replica set; a replica starts with an empty data folder"
        ))));
    }
    let known = due.iter().flat_map(|due| due.leader.iter().chain(&due.others));
    let known = Vec::from_iter(known.chain(&settings.replica_of));
    if known.is_empty() && settings.etcd.is_none() {
        let cause = "this server was starting a replica set through etcd, and needs --etcd";
        return Err(Trouble::Fatal(Fault::Unusable(cause.into())));
    }
    let Some(source) = sources.first().or(known.get(attempt % known.len().max(1)).copied()) else {
        return refused("it has no leader");
    };
    match copy::receive(io, settings, data, source, due.as_ref()).await {
        Ok(Copied::Done(membership)) => Ok(membership),
        Ok(Copied::Elsewhere(leader)) => {
            *hint = leader.filter(|_| settings.etcd.is_none());
            refused(format!("{source} does not lead it"))
        }
        Err(trouble) => {
            refused(format!("{source}: {}", trouble.survive().map_err(Trouble::Fatal)?))
        }
    }
}

/// Of several new servers, the one that first names itself in etcd starts the set.
async fn found(
    io: &Io,
    ballot: &Ballot,
    data: &Path,
    before: Option<Membership>,
) -> Outcome<Membership> {
    let new = || Membership {
        set: Id(io.random() as u64),
        member: Id(io.random() as u64),
        ..Membership::default()
    };
    let membership = before.unwrap_or_else(new);
    folder::replace(io, data, MEMBERSHIP, &membership.encode()).await?;
    let own = Member { id: membership.member, address: String::new() };
    match ballot.found(membership.set, membership.promised, vec![own]).await? {
        true => Ok(membership),
        false => refused("another server has just started it"),
    }
}
