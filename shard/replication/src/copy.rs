//! Joining: a copy of the leader's snapshots, and of its logs up to one instant, while it writes on.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use roundhouse_formats::replication::{Id, Kind, Piece, Request, Standing};
use roundhouse_formats::stored::BLOCK_BYTES;
use roundhouse_formats::stored::manifest::Manifest;
use roundhouse_formats::stored::membership::{Membership, Repair};
use roundhouse_io::folder::{self, MANIFEST, listed_files};
use roundhouse_io::stream::{FileReader, FileWriter};
use roundhouse_io::{Access, At, Fault, File, Io, yield_now};
use roundhouse_store::Core;

use crate::inbound::{Accepted, SILENCE_MAX};
use crate::link::{Dialed, Link};
use crate::trouble::{Outcome, refused, within};
use crate::{Hub, MEMBERSHIP, Settings};

const PIECE_BYTES: usize = 256 << 10;
/// The log is kept this long after a copy, and as long again as the copy took, for the replica to
/// load it and go on.
const GRACE: Duration = Duration::from_secs(60);
/// All that a copy fills, within the data folder.
const DIRS: [&str; 6] =
    ["wal", "snapshots", "logs/wal", "logs/snapshots", "logs/segments", "logs/warm"];

/// Of the spaces' folder and of the logs', in that order.
pub(crate) fn roots(data: &Path) -> [PathBuf; 2] {
    [data.into(), data.join(roundhouse_logs::FOLDER)]
}

fn catalog_name() -> PathBuf {
    Path::new(roundhouse_logs::FOLDER).join(roundhouse_logs::PackPin::CATALOG)
}

pub(crate) async fn send(core: &Rc<Core>, hub: &Hub, link: &mut Link<Accepted>) -> Outcome {
    let (io, began) = (&core.io, core.io.now());
    let Some(lanes) = hub.state().roster().map(|roster| roster.lanes.clone()) else {
        return link.send_record(&hub.standing()).await;
    };
    let (pins, segments) = (hub.folders().map(|it| it.retention.pin()), hub.logs.pin_segments());
    let (packs, logs) = (hub.logs.pin_packs().await, Path::new(roundhouse_logs::FOLDER));
    let (mut manifests, mut ends, mut files) = (Vec::new(), Vec::new(), Vec::new());
    for (folder, is_journal) in hub.folders().into_iter().zip([false, true]) {
        let (mut manifest, mut cut) = folder.manifest_with(|| lanes.cut()).await;
        cut.retain(|(lane, ..)| lane.is_journal == is_journal);
        manifest
            .cut_logs(|log| cut.iter().find_map(|(.., end)| Some(end.filter(|it| it.0 == log)?.1)));
        if !is_journal {
            manifest.snapshots = manifest.newest_snapshots();
        }
        ends.extend(cut.iter().map(|(lane, offset, _)| (*lane, *offset)));
        files.extend(
            listed_files(&manifest).map(|(kind, id, bytes)| (folder.path(kind, id), bytes)),
        );
        manifests.push(manifest);
    }
    files.extend(hub.logs.segment_files(io).await?);
    let mut standing = hub.standing();
    match standing.history.0.last_mut() {
        Some(era) if standing.is_leader && era.term == lanes.term => {
            era.ends = ends.into_iter().collect()
        }
        _ => return refused("it has just stopped leading"),
    }
    link.send_record(&standing).await?;
    for (path, bytes) in files {
        let name = path.strip_prefix(hub.root()).expect("it is in the folder");
        send_file(io, &path, name, bytes - bytes % BLOCK_BYTES as u64, link).await?;
    }
    for (path, name, bytes) in packs.files() {
        send_file(io, &path, &logs.join(name), bytes, link).await?;
    }
    let (path, catalog) = (catalog_name().display().to_string(), packs.catalog());
    link.send_record(&Piece::File { path, bytes: catalog.len() as u64 }).await?;
    for piece in catalog.chunks(PIECE_BYTES) {
        link.send(Kind::Bytes, piece).await?;
    }
    link.send_record(&Piece::End).await?;
    for manifest in manifests {
        link.send(Kind::Bytes, &manifest.encode()).await?;
    }
    drop((segments, packs));
    let grace = io.sleep(GRACE + (io.now() - began));
    core.spawn(async move {
        grace.await;
        drop(pins);
        Ok(())
    });
    Ok(())
}

async fn send_file(
    io: &Io,
    path: &Path,
    name: &Path,
    bytes: u64,
    link: &mut Link<Accepted>,
) -> Outcome {
    let name = name.display().to_string();
    let mut reader = FileReader::new(File::open(io, path.into(), Access::Read).await?, 0..bytes);
    link.send_record(&Piece::File { path: name, bytes: reader.remaining() }).await?;
    while reader.remaining() > 0 {
        let piece = reader.peek(PIECE_BYTES).await?;
        let len = piece.len();
        link.send(Kind::Bytes, piece).await?;
        reader.consume(len);
        yield_now().await;
    }
    Ok(())
}

pub(crate) enum Copied {
    Done(Membership),
    /// The server that was asked does not lead, but may know who does.
    Elsewhere(Option<String>),
}

/// Replaces what `data` holds with a copy from `address`, under a new id. Nothing is deleted unless
/// that server leads the set of `before`, if there is one.
pub(crate) async fn receive(
    io: &Io,
    settings: &Settings,
    data: &Path,
    address: &str,
    before: Option<&Membership>,
) -> Outcome<Copied> {
    let mut link = Link::dial(io, address, &settings.login).await?;
    if let Some(before) = before {
        let standing = link.ask(&Request::Ask, SILENCE_MAX).await?;
        if standing.set != before.set || standing.promised < before.promised {
            return refused("it does not lead this server's replica set");
        }
    }
    let request = Request::Copy { uses_etcd: settings.etcd.is_some(), is_async: settings.is_async };
    let standing = link.ask(&request, SILENCE_MAX).await?;
    standing.check_can_be_followed()?;
    let Standing { is_leader: true, set, promised, history, covered, .. } = standing else {
        return Ok(Copied::Elsewhere(standing.leader));
    };
    tracing::info!("copying the data of {address}");
    let unfinished = Membership {
        set,
        member: Id(io.random() as u64),
        promised,
        repair: Some(Repair::Copy),
        leader: Some(address.into()),
        others: before.map(|it| it.others.clone()).unwrap_or_default(),
        ..Membership::default()
    };
    folder::replace(io, data, MEMBERSHIP, &unfinished.encode()).await?;
    empty(io, data).await?;
    let mut total = 0;
    while let Piece::File { path, bytes } = within(io, SILENCE_MAX, link.receive_record()).await? {
        receive_file(io, data, Path::new(&path), bytes, &mut link).await?;
        total += bytes;
    }
    for dir in DIRS.map(|dir| data.join(dir)) {
        io.sync_dir(&dir).await.at("sync", &dir)?;
    }
    for root in roots(data) {
        let manifest = Manifest::decode(within(io, SILENCE_MAX, link.receive(Kind::Bytes)).await?);
        let manifest = manifest.map_err(|damage| format!("its manifest is damaged: {damage}"))?;
        folder::write_manifest(io, &root, &Manifest { instance: io.random(), ..manifest }).await?;
    }
    let membership = Membership { history, covered, repair: None, ..unfinished };
    folder::replace(io, data, MEMBERSHIP, &membership.encode()).await?;
    tracing::info!("copied {total} bytes");
    Ok(Copied::Done(membership))
}

async fn empty(io: &Io, data: &Path) -> Result<(), Fault> {
    for root in roots(data) {
        folder::make_dirs(io, &root).await?;
        let path = root.join(MANIFEST);
        match io.remove(&path).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            removed => removed.at("remove", &path)?,
        }
    }
    for dir in DIRS.map(|dir| data.join(dir)) {
        io.make_dir(&dir).await.at("create", &dir)?;
        for (name, _) in io.list(&dir).await.at("list", &dir)? {
            io.remove(&dir.join(&name)).await.at("remove", &dir.join(name))?;
        }
    }
    Ok(())
}

async fn receive_file(
    io: &Io,
    data: &Path,
    name: &Path,
    bytes: u64,
    link: &mut Link<Dialed>,
) -> Outcome {
    let is_in = |dir: &&str| name.file_name().is_some() && name.parent() == Some(Path::new(dir));
    if !DIRS.iter().any(is_in) && name != catalog_name() {
        return refused(format!("it sent {name:?}, which is no file of a data folder"));
    }
    let mut writer = FileWriter::new(File::open(io, data.join(name), Access::Create).await?);
    let mut left = bytes;
    while left > 0 {
        let piece = within(io, SILENCE_MAX, link.receive(Kind::Bytes)).await?;
        left =
            left.checked_sub(piece.len() as u64).ok_or_else(|| "a file is too long".to_owned())?;
        writer.append(piece).await?;
    }
    writer.finish().await?;
    Ok(())
}
