//! Recognises a log by its content, in whichever file it turns up.

use std::io;

use roundhouse_formats::stored::tail::Fingerprint;

use crate::source::Source;

const HEAD_BYTES: usize = 256;
const SAMPLE_BYTES: u64 = 512;
/// A gzipped file is judged by this much, since all before a sample has to be unpacked.
pub const PACKED_BYTES_MAX: u64 = 4 << 20;
/// Fewer zeros than this at the start are content.
const HOLE_BYTES_MIN: u64 = 16;
const BOMS: [&[u8]; 3] = [b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Likeness {
    Differs,
    /// It ends before the fingerprint does, and agrees in the samples of this many bytes.
    Shorter(u64),
    Same,
}

/// `None` while the file has too little to tell where its first line starts.
pub fn begin(source: &mut Source) -> io::Result<Option<Fingerprint>> {
    let Some(mut start) = source.first_data()? else { return Ok(None) };
    let mut block = [0; 4096];
    loop {
        let len = source.read(start, &mut block)?;
        let zeros = block[..len].iter().take_while(|&&byte| byte == 0).count();
        start += zeros as u64;
        match len {
            0 => return Ok(None),
            _ if zeros < len => break,
            _ => {}
        }
    }
    let start = if start < HOLE_BYTES_MIN { 0 } else { start };
    let mut print = Fingerprint { start, end: start, ..Fingerprint::default() };
    source.append(start, HEAD_BYTES, &mut print.head)?;
    print.end += print.head.len() as u64;
    print.anchor = crc32fast::hash(&print.head);
    let is_open = |bom: &&[u8]| bom.len() > print.head.len() && bom.starts_with(&print.head);
    Ok((!BOMS.iter().any(is_open)).then_some(print))
}

/// The fingerprint that reaches `end`, or `None` if the file does not.
pub fn extended(
    print: &Fingerprint,
    source: &mut Source,
    end: u64,
) -> io::Result<Option<Fingerprint>> {
    let mut print = print.clone();
    if end <= print.end {
        return Ok(Some(print));
    }
    let missing =
        (HEAD_BYTES.saturating_sub(print.head.len()) as u64).min(end - print.end) as usize;
    if missing > 0 && source.append(print.end, missing, &mut print.head)? < missing {
        return Ok(None);
    }
    while let Some(rung) = rung_end(&print, print.rungs.len()).filter(|&rung| rung <= end) {
        let Some(checksum) = sample(&print, source, rung)? else { return Ok(None) };
        print.rungs.push(checksum);
    }
    Ok(sample(&print, source, end)?.map(|anchor| Fingerprint { end, anchor, ..print }))
}

pub fn compare(print: &Fingerprint, source: &mut Source) -> io::Result<Likeness> {
    let mut head = Vec::new();
    let mut agreed = source.append(print.start, print.head.len(), &mut head)? as u64;
    if head.is_empty() || !print.head.starts_with(&head) {
        return Ok(Likeness::Differs);
    }
    let rungs = (0..).map_while(|at| rung_end(print, at)).zip(&print.rungs);
    for (end, &checksum) in rungs.chain([(print.end, &print.anchor)]) {
        if source.is_packed() && end - print.start > PACKED_BYTES_MAX {
            break;
        }
        match sample(print, source, end)? {
            None => return Ok(Likeness::Shorter(agreed)),
            Some(found) if found != checksum => return Ok(Likeness::Differs),
            Some(_) => agreed = end - print.start,
        }
    }
    Ok(Likeness::Same)
}

/// The quick check that a plain file has not been truncated or rewritten.
pub fn still_holds(print: &Fingerprint, source: &mut Source) -> io::Result<bool> {
    let mut head = [0; HEAD_BYTES];
    let len = source.read(print.start, &mut head[..print.head.len().min(HEAD_BYTES)])?;
    Ok(head[..len] == print.head && sample(print, source, print.end)? == Some(print.anchor))
}

fn rung_end(print: &Fingerprint, rung: usize) -> Option<u64> {
    (rung < 50).then(|| print.start + (SAMPLE_BYTES << rung))
}

/// The checksum of the bytes just before `end`.
fn sample(print: &Fingerprint, source: &mut Source, end: u64) -> io::Result<Option<u32>> {
    let mut bytes = [0; SAMPLE_BYTES as usize];
    let bytes = &mut bytes[..SAMPLE_BYTES.min(end - print.start) as usize];
    let len = source.read(end - bytes.len() as u64, bytes)?;
    Ok((len == bytes.len()).then(|| crc32fast::hash(bytes)))
}
