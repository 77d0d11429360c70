//! Working on a data folder that no server has open. The folder that is read is never changed.

mod check;
mod inspect;
mod json;
mod logs;
mod salvage;
mod scan;

use std::path::Path;
use std::sync::Arc;

pub use check::{Finding, Verdict, check};
pub use inspect::{inspect_file, inspect_folder};
pub use json::Passwords;
use roundhouse_io::folder::Folder;
use roundhouse_io::{Fault, Io};
use roundhouse_spaces::{Limits, Memory};
pub use salvage::{Salvage, SpaceReport, salvage};

/// What was stored once was within the limits of its day.
fn no_limits(folder: &Folder) -> Limits {
    Limits {
        memory: Arc::new(Memory::new(usize::MAX)),
        tuple_bytes_max: usize::MAX,
        hash_seed: folder.store as u64,
        clock: Arc::default(),
    }
}

fn no_store(root: &Path) -> Fault {
    Fault::Unusable(format!(
        "{} is not a data folder or a finished backup: it has no manifest",
        root.display()
    ))
}

/// Verifies `backup`, copies it into the empty folder `to`, and returns the copy's size. `rest`
/// copies what is not in spaces.
pub async fn restore(
    io: &Io,
    backup: &Path,
    to: &Path,
    rest: impl Future<Output = Result<u64, Fault>>,
) -> Result<u64, Fault> {
    let names = io.list(backup).await;
    if names
        .is_ok_and(|names| !names.iter().any(|(name, _)| name == roundhouse_io::folder::MANIFEST))
    {
        return Err(no_store(backup));
    }
    if let Some(finding) = check(io, backup).await?.damage.first() {
        return Err(Fault::Unusable(format!("{finding}; nothing was restored")));
    }
    let folder = Folder::open(io, backup).await?.ok_or_else(|| no_store(backup))?;
    let copy = async { Ok(folder.copy(io, &folder.manifest().await, to).await? + rest.await?) };
    roundhouse_io::folder::fill(io, to, copy).await
}
