//! Finding the sound frames in a file, with no help from the manifest and whatever lies between.

use std::io::ErrorKind;
use std::path::Path;

use roundhouse_formats::stored::{BLOCK_BYTES, Damage, FRAME_HEAD_BYTES, Frame, frame_bytes};
use roundhouse_io::folder::{Kind, files_of};
use roundhouse_io::stream::FileReader;
use roundhouse_io::{Access, Fault, File, Io};

/// How much is given up when the device cannot read a part of a file.
const UNREADABLE_BYTES: u64 = 1 << 20;

/// Passes each frame to `visit` with its offset, and likewise the start of each stretch that holds
/// neither a frame nor zeros.
pub(super) async fn scan(
    io: &Io,
    path: &Path,
    mut visit: impl FnMut(u64, Result<Frame<'_>, String>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let file = File::open(io, path.into(), Access::Read).await?;
    let mut reader = FileReader::new(file.clone(), 0..file.bytes());
    let (mut unpacked, mut in_damage) = (Vec::new(), false);
    while reader.remaining() > 0 {
        let offset = reader.offset();
        match look(&mut reader, &mut unpacked).await {
            Ok((_, Some(Err(newer @ Damage::Newer(_))))) => {
                return Err(Fault::Unusable(format!("{}: {newer}", path.display())));
            }
            Ok((len, found)) => {
                if let Some(found) = found
                    && !(std::mem::replace(&mut in_damage, found.is_err()) && in_damage)
                {
                    visit(offset, found.map_err(|damage| damage.to_string()))?;
                }
                reader.consume(len);
            }
            Err(unreadable) => {
                visit(offset, Err(unreadable.to_string()))?;
                let next = (offset + 1).next_multiple_of(UNREADABLE_BYTES);
                reader = FileReader::new(file.clone(), next..file.bytes());
            }
        }
    }
    Ok(())
}

/// How many bytes to step over, and what they hold unless it is zeros.
async fn look<'a>(
    reader: &'a mut FileReader,
    unpacked: &'a mut Vec<u8>,
) -> Result<(usize, Option<Result<Frame<'a>, Damage>>), Fault> {
    let remaining = reader.remaining();
    let head = reader.peek(FRAME_HEAD_BYTES).await?;
    if Frame::may_start(head) {
        let Some(len) = frame_bytes(head).ok().filter(|&len| len as u64 <= remaining) else {
            return Ok((1, Some(Err(Damage::CutShort))));
        };
        let frame = Frame::decode(reader.peek(len).await?, unpacked);
        return Ok((if frame.is_ok() { len } else { 1 }, Some(frame)));
    }
    let ahead = reader.peek(BLOCK_BYTES).await?;
    Ok(match ahead.iter().take_while(|&&byte| byte == 0).count() {
        0 => {
            let other = ahead[1..].iter().take_while(|&&byte| byte != Frame::FIRST_BYTE);
            (1 + other.count(), Some(Err(Damage::Undecodable)))
        }
        zeros => (zeros, None),
    })
}

/// The ids of the files of one kind, even if their folder is gone.
pub(super) async fn files_left(io: &Io, root: &Path, kind: Kind) -> Result<Vec<u64>, Fault> {
    match files_of(io, root, kind).await {
        Err(Fault::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed,
    }
}
