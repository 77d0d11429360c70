//! Matches the files of a family to the logs that are known, and starts logs for the rest.
//!
//! Files are renamed, copied and truncated meanwhile. So a family is listed, then glanced at, then
//! listed again, and is matched only if the two listings agree.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use roundhouse_alerts::Problem;
use roundhouse_formats::stored::tail::{FileId, Fingerprint, Log};

use crate::family::Family;
use crate::fingerprint::{self, Likeness};
use crate::names::Generation;
use crate::records::Cutter;
use crate::source::{Facts, Source};
use crate::stream::{self, Place, Stream, Trouble};
use crate::survey::Member;

/// A shorter file that agrees in fewer bytes may merely open with the same banner.
const CONVINCING_BYTES: u64 = 512;
const CLEARLY_LATER_NS: u64 = 2_000_000_000;

/// The family changed while it was examined.
pub struct Unsettled;

pub struct Glance {
    files: Vec<(Member, Facts)>,
    /// The start of the live file, if that holds no known log. It is read between the listings, so
    /// that the second one has the copy of whatever the file held before.
    live_print: Option<Fingerprint>,
}

pub struct Context<'a> {
    pub cutter: &'a Cutter,
    pub next_id: &'a mut u64,
    /// Files that hold the logs of other families.
    pub is_foreign: &'a dyn Fn(FileId) -> bool,
}

/// A file that holds no known log, as far as its inode tells.
struct Stranger {
    member: Member,
    facts: Facts,
}

impl Glance {
    pub fn files(&self) -> impl Iterator<Item = FileId> {
        self.files.iter().map(|(_, facts)| facts.id)
    }
}

impl Family {
    pub fn glance(&mut self) -> Result<Glance, Unsettled> {
        self.problems.clear();
        let mut files = Vec::new();
        for member in self.listing.members.clone() {
            let facts = self.attempt(&member.path, Facts::at(&member.path))?;
            files.extend(facts.filter(|facts| facts.is_regular).map(|facts| (member, facts)));
        }
        for stream in &mut self.streams {
            match files.iter().find(|(_, facts)| facts.id == stream.log.file) {
                Some((member, facts)) => stream.settle_in(&member.path, *facts, None),
                None if stream.is_missing() => continue,
                None => stream.place = Place::Departed,
            }
            match stream.poll() {
                Err(Trouble::Moved) if files.iter().any(|(_, it)| it.id == stream.log.file) => {
                    return Err(Unsettled);
                }
                Err(Trouble::Moved) => stream.go_missing(),
                // Reading it reports a failure.
                Ok(_) | Err(Trouble::Replaced | Trouble::Failed(_)) => {}
            }
        }
        let mut live_print = None;
        if let Some((member, facts)) = files.iter().find(|(member, _)| member.path == self.base)
            && !self.holds(facts.id)
        {
            let print =
                Source::open(&member.path, facts.id).and_then(|mut it| fingerprint::begin(&mut it));
            live_print = self.attempt(&member.path, print)?.flatten();
        }
        Ok(Glance { files, live_print })
    }

    pub fn identify(&mut self, glance: Glance, context: &mut Context) -> Result<(), Unsettled> {
        self.watched.clear();
        let (mut live, mut strangers, mut seen) = (None, Vec::new(), HashSet::new());
        for (member, facts) in glance.files.iter().cloned() {
            if self.holds(facts.id) || (context.is_foreign)(facts.id) || !seen.insert(facts.id) {
                continue;
            } else if member.path != self.base {
                strangers.push(Stranger { member, facts });
            } else if let Some(print) = glance.live_print.clone() {
                live = self.start_live(Stranger { member, facts }, print, context)?;
            } else {
                self.watched.push((member.path, facts));
            }
        }
        sort_oldest_first(&mut strangers);
        for stranger in strangers {
            let path = stranger.member.path.clone();
            let placed = self.place(&stranger, &glance, live.as_mut(), context);
            if self.attempt(&path, placed)? != Some(true) {
                self.watched.push((path, stranger.facts));
            }
        }
        self.find_strays(&glance, context);
        if let Some(mut live) = live {
            live.log.id = next(context.next_id);
            self.streams.push(live);
        }
        self.arrange(&glance);
        (self.needs_survey, self.is_in_round) = (false, false);
        Ok(())
    }

    fn holds(&self, file: FileId) -> bool {
        let mut present = self.streams.iter().filter(|stream| !stream.is_missing());
        present.any(|stream| stream.log.file == file || stream.copy == Some(file))
    }

    /// A file that is gone unsettles the family. Any other failure is a problem of that file.
    fn attempt<T>(&mut self, path: &Path, result: io::Result<T>) -> Result<Option<T>, Unsettled> {
        match result.map_err(Trouble::from) {
            Ok(value) => Ok(Some(value)),
            Err(Trouble::Failed(error)) => {
                self.problems.push(Problem::new(path.display(), error));
                Ok(None)
            }
            Err(_) => Err(Unsettled),
        }
    }

    fn start(
        &self,
        file: &Stranger,
        source: Source,
        print: Fingerprint,
        cutter: &Cutter,
    ) -> Stream {
        let path = &file.member.path;
        if cutter.format().encoding.is_none()
            && matches!(print.head[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
        {
            tracing::warn!("{path:?} is UTF-16, and is sent as bytes: give it the encoding utf-16");
        }
        let (family, origin) = (stream::bytes(&self.base), stream::bytes(&self.listing.origin));
        let mut stream = Stream::new(Log { family, origin, print, ..Log::default() }, cutter);
        stream.settle_in(path, file.facts, Some(source));
        stream
    }

    /// A new inode under the live name is a new log, however it reads. A new device number is not.
    fn start_live(
        &mut self,
        file: Stranger,
        print: Fingerprint,
        context: &Context,
    ) -> Result<Option<Stream>, Unsettled> {
        let Stranger { member: Member { path, .. }, facts } = &file;
        let Some(mut source) = self.attempt(path, Source::open(path, facts.id))? else {
            return Ok(None);
        };
        let is_remounted = |stream: &&mut Stream| {
            stream.is_missing() && FileId { device: facts.id.device, ..stream.log.file } == facts.id
        };
        if let Some(stream) = self.streams.iter_mut().find(is_remounted)
            && fingerprint::compare(&stream.log.print, &mut source).ok() == Some(Likeness::Same)
        {
            stream.settle_in(path, *facts, Some(source));
            return Ok(None);
        }
        Ok(Some(self.start(&file, source, print, context.cutter)))
    }

    /// Returns false for a file that is to be watched, since it has nothing of its own yet.
    fn place(
        &mut self,
        file: &Stranger,
        glance: &Glance,
        new_live: Option<&mut Stream>,
        context: &mut Context,
    ) -> io::Result<bool> {
        let Stranger { member: Member { path, .. }, facts } = file;
        let mut source = Source::open(path, facts.id)?;
        let Some(print) = fingerprint::begin(&mut source)? else { return Ok(false) };
        if facts.size == 0 {
            // A copy may have been made since the glance, and its original truncated.
            return Err(io::ErrorKind::NotFound.into());
        }
        if is_being_packed(path, &print, glance)? {
            return Ok(false);
        }
        if let Some((at, likeness)) = self.likest(path, &mut source)? {
            let stream = &mut self.streams[at];
            if stream.is_deleted() {
                stream.copy = Some(facts.id);
            } else {
                adopt(stream, file, source, print, likeness)?;
            }
            return Ok(true);
        }
        let at_base = |stream: &&mut Stream| !stream.is_missing() && stream.path() == self.base;
        let is_live = |stream: &&mut Stream| {
            at_base(stream) && glance.files().any(|id| id == stream.log.file)
        };
        if let Some(live) = new_live.or(self.streams.iter_mut().find(is_live)) {
            let is_copy = is_copy_of(live, *facts, &mut source, &print)?;
            // Had it been truncated just now, its copy would have passed for a new log.
            match live.verify() {
                Err(Trouble::Moved | Trouble::Replaced) => {
                    return Err(io::ErrorKind::NotFound.into());
                }
                _ if is_copy => return Ok(false),
                _ => {}
            }
            if is_outgrown(live, *facts, &mut source)? {
                live.settle_in(path, *facts, Some(source));
                return Err(io::ErrorKind::NotFound.into());
            }
        }
        let mut stream = self.start(file, source, print, context.cutter);
        stream.log.id = next(context.next_id);
        self.streams.push(stream);
        Ok(true)
    }

    /// The log without a file that `source` most surely holds.
    fn likest(&self, path: &Path, source: &mut Source) -> io::Result<Option<(usize, Likeness)>> {
        let mut shorter = None;
        for (at, stream) in self.streams.iter().enumerate() {
            let is_homeless = stream.is_missing() || stream.is_deleted() && stream.copy.is_none();
            // Rotation never packs a file twice, so such a likeness is that of two equal logs.
            if !is_homeless || stream.is_packed() && source.is_packed() && stream.path() != path {
                continue;
            }
            match fingerprint::compare(&stream.log.print, source)? {
                Likeness::Same => return Ok(Some((at, Likeness::Same))),
                Likeness::Shorter(agreed)
                    if agreed >= CONVINCING_BYTES
                        || stream.path() == self.base
                        || stream.was_deleted() =>
                {
                    shorter.get_or_insert((at, Likeness::Shorter(agreed)));
                }
                _ => {}
            }
        }
        Ok(shorter)
    }

    /// Looks for unfinished logs among the folder's other files, such as `app.log.bak`.
    fn find_strays(&mut self, glance: &Glance, context: &Context) {
        let is_sought = |stream: &Stream| {
            let is_unfinished = stream.path() == self.base || stream.log.offset < stream.log.size;
            stream.is_missing()
                && stream.log.missing_since.is_none()
                && is_unfinished
                && !stream.was_deleted()
        };
        let sought =
            Vec::from_iter((0..self.streams.len()).filter(|&at| is_sought(&self.streams[at])));
        let folder = self.base.parent().filter(|_| !sought.is_empty());
        let stem = self.base.file_stem().unwrap_or_default().as_encoded_bytes();
        for entry in folder.into_iter().flat_map(Path::read_dir).flatten().map_while(Result::ok) {
            let Ok(facts) = entry.metadata().map(Facts::from) else { continue };
            let is_listed = glance.files().any(|id| id == facts.id);
            if !facts.is_regular
                || is_listed
                || self.holds(facts.id)
                || (context.is_foreign)(facts.id)
            {
                continue;
            }
            let is_akin = entry.file_name().as_encoded_bytes().starts_with(stem);
            for &at in &sought {
                let stream = &mut self.streams[at];
                if stream.is_missing()
                    && (is_akin || stream.log.file == facts.id)
                    && let Ok(mut source) = Source::open(&entry.path(), facts.id)
                    && fingerprint::compare(&stream.log.print, &mut source).ok()
                        == Some(Likeness::Same)
                {
                    stream.settle_in(&entry.path(), facts, Some(source));
                    break;
                }
            }
        }
    }

    fn arrange(&mut self, glance: &Glance) {
        let member = |stream: &Stream| {
            let listed = glance.files.iter().find(|(_, facts)| facts.id == stream.log.file);
            listed.map(|(member, _)| member).filter(|_| !stream.is_missing())
        };
        let is_at_base = |stream: &Stream| member(stream).is_some_and(|it| it.generation.is_none());
        self.streams.sort_by_key(|stream| (is_at_base(stream), stream.log.id));
        let has_base = glance.files.iter().any(|(member, _)| member.generation.is_none());
        let newest = self.streams.last().map(|stream| stream.log.id);
        for stream in &mut self.streams {
            let Some(member) = member(stream) else { continue };
            // Some programs write straight to a name with the date in it.
            let is_newest = !has_base && member.is_named && Some(stream.log.id) == newest;
            let is_dated = matches!(member.generation, Some(Generation::Date(_)));
            let is_live = member.generation.is_none() || is_newest && is_dated;
            stream.place = if is_live { Place::Live } else { Place::Rotated };
        }
    }
}

fn next(counter: &mut u64) -> u64 {
    std::mem::replace(counter, *counter + 1)
}

/// The log was read further than this copy goes, if the copy is shorter. Its offset stays.
fn adopt(
    stream: &mut Stream,
    file: &Stranger,
    mut source: Source,
    print: Fingerprint,
    likeness: Likeness,
) -> io::Result<()> {
    if likeness != Likeness::Same && !source.is_packed() {
        stream.log.print =
            fingerprint::extended(&print, &mut source, file.facts.size)?.unwrap_or(print);
    }
    stream.settle_in(&file.member.path, file.facts, Some(source));
    Ok(())
}

/// Whether this is `NAME.gz`, and is made from a `NAME` that still exists.
fn is_being_packed(path: &Path, print: &Fingerprint, glance: &Glance) -> io::Result<bool> {
    let plain = path.extension().filter(|&ending| ending == "gz").map(|_| path.with_extension(""));
    let original = glance.files.iter().find(|(member, _)| Some(&member.path) == plain.as_ref());
    let Some((member, facts)) = original else { return Ok(false) };
    // Too short to show that it is gzipped.
    if b"\x1f\x8b".starts_with(&print.head) {
        return Ok(true);
    }
    Ok(fingerprint::compare(print, &mut Source::open(&member.path, facts.id)?)? == Likeness::Same)
}

/// Whether the file was made after the live one, and holds nothing that the live one lacks.
fn is_copy_of(
    live: &mut Stream,
    facts: Facts,
    source: &mut Source,
    print: &Fingerprint,
) -> io::Result<bool> {
    if facts.id.born_ns.min(facts.modified_ns) < live.log.file.born_ns {
        return Ok(false);
    }
    let mut original = Source::open(live.path(), live.log.file)?;
    let end = match source.is_packed() {
        false => facts.size,
        true if fingerprint::compare(print, &mut original)? != Likeness::Same => return Ok(false),
        true => {
            let len = fingerprint::PACKED_BYTES_MAX as usize;
            print.start + source.append(print.start, len, &mut Vec::new())? as u64
        }
    };
    let Some(whole) = fingerprint::extended(print, source, end)? else { return Ok(false) };
    Ok(fingerprint::compare(&whole, &mut original)? == Likeness::Same)
}

/// Whether the live file was copied here and truncated, and then began with the same bytes again.
fn is_outgrown(live: &Stream, facts: Facts, source: &mut Source) -> io::Result<bool> {
    Ok(live.log.offset > live.begin
        && facts.id.born_ns >= live.log.file.born_ns
        && fingerprint::compare(&live.log.print, source)? == Likeness::Same)
}

/// Dates rise with time. Numbers fall, as logrotate gives them, unless the files' times clearly
/// rise with them. Where the two are mixed, only the files' times can tell.
fn sort_oldest_first(files: &mut [Stranger]) {
    let is_numbered =
        |file: &Stranger| matches!(file.member.generation, Some(Generation::Number(_)));
    let is_dated = |file: &Stranger| matches!(file.member.generation, Some(Generation::Date(_)));
    files.sort_by(|a, b| a.member.generation.cmp(&b.member.generation));
    if files.iter().all(is_numbered) {
        let is_packed = |file: &Stranger| file.member.path.extension().is_some_and(|it| it == "gz");
        // A file that was packed later has the later time for that reason alone.
        let rises = |pair: &[Stranger]| {
            pair[1].facts.modified_ns.saturating_sub(pair[0].facts.modified_ns) > CLEARLY_LATER_NS
                && (is_packed(&pair[0]) || !is_packed(&pair[1]))
        };
        if !files.windows(2).all(rises) {
            files.reverse();
        }
    } else if !files.iter().all(is_dated) {
        files.sort_by_key(|file| file.facts.modified_ns);
    }
}
