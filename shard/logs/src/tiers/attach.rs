//! Taking in the cold packs that another server wrote, from what they say of themselves.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use futures::{StreamExt, stream};
use roundhouse_formats::stored::catalog::{Home, Pack, Writer};
use roundhouse_formats::stored::journal::Note;
use roundhouse_formats::stored::pack::{Summary, TRAILER_BYTES, decode_trailer};
use roundhouse_formats::stored::segment::Place;

use super::Archive;
use super::packs::PackReader;
use crate::category::{State, overlap};
use crate::collector::Sequel;
use crate::settings::{locked, owner, shown, weight};
use crate::{Collector, Failure, Logs};

const DESCRIBED_AT_ONCE: usize = 32;
const PROBLEMS_MAX: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct Attach {
    /// Needed if several other servers have written to the bucket.
    pub writer: Option<Writer>,
    /// Put before each category's name.
    pub prefix: Vec<u8>,
    /// The other server is gone, and this one's policies may delete its objects.
    pub takes_over: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attached {
    pub packs: u64,
    pub messages: u64,
    /// About packs that were left out.
    pub problems: Vec<String>,
}

impl Logs {
    pub async fn attach(&self, attach: Attach) -> Result<Attached, Failure> {
        self.ready().await;
        let _alone = self.0.tiers.by_hand.lock().await;
        self.in_archive(false, async move |archive| archive.attach(attach).await).await
    }
}

impl Archive {
    async fn describe(
        &self,
        writer: Writer,
        id: u64,
        bytes: u64,
    ) -> Result<(Summary, Pack), Failure> {
        let (place, nothing) = (Place { store: 0, segment: id }, 0..0);
        let unknown = Pack {
            place,
            offsets: nothing.clone(),
            first_time: 0,
            last_time: 0,
            bytes,
            summary: nothing,
            home: Home::Bucket,
            writer,
        };
        let reader = PackReader { archive: self, pack: &unknown, downloaded_bytes: &Cell::new(0) };
        let no_pack =
            |damage| Failure::Disk(format!("{} is no pack: {damage}", unknown.object_name()));
        let trailer = reader.fetch(bytes.saturating_sub(TRAILER_BYTES)..bytes).await?;
        let at = decode_trailer(&trailer, bytes).map_err(no_pack)?;
        let summary = Summary::decode(&reader.fetch(at.clone()).await?).map_err(no_pack)?;
        if summary.place.segment != id {
            return Err(no_pack(roundhouse_formats::stored::Damage::Foreign));
        }
        let pack = Pack { writer, ..Pack::new(&summary, at, bytes, Home::Bucket) };
        Ok((summary, pack))
    }

    /// The writer to attach, and the id and size of each of its objects.
    async fn choose_writer(
        &self,
        named: Option<Writer>,
    ) -> Result<(Writer, Vec<(u64, u64)>), Failure> {
        let folder = named.map(|writer| format!("{writer:016x}")).unwrap_or_default();
        let mut writers = BTreeMap::<_, Vec<_>>::new();
        for (name, bytes) in self.request("list packs", async |it| it.list(&folder).await).await? {
            let (writer, file) = name.split_once('/').unwrap_or_default();
            if let Some((writer, id)) =
                Writer::from_str_radix(writer, 16).ok().zip(Pack::id_in(file))
            {
                writers.entry(writer).or_default().push((id, bytes));
            }
        }
        writers.retain(|&writer, _| named.is_some() || Some(writer) != self.writer());
        if writers.len() <= 1 {
            let none = || Failure::Invalid("the bucket has no packs of such a server".into());
            return writers.pop_first().ok_or_else(none);
        }
        let mut choices = Vec::new();
        for (&writer, objects) in &writers {
            let described = self.describe(writer, objects[0].0, objects[0].1).await;
            let host =
                described.map_or("unknown".into(), |(summary, _)| shown(summary.host.as_bytes()));
            choices.push(format!("{writer:016x} (host {host}, {} packs)", objects.len()));
        }
        Err(Failure::Invalid(format!("name the server to attach: {}", choices.join(", "))))
    }

    async fn attach(self: &Rc<Self>, attach: Attach) -> Result<Attached, Failure> {
        let unsaved = &mut *self.unsaved.lock().await;
        let (writer, mut objects) = self.choose_writer(attach.writer).await?;
        let known: HashSet<_> = locked(&self.desk().catalog).packs().map(Pack::id).collect();
        objects.retain(|(id, _)| !known.contains(id));
        let described = stream::iter(objects).map(|(id, bytes)| self.describe(writer, id, bytes));
        let mut described = described.buffered(DESCRIBED_AT_ONCE);
        let (mut found, mut done) = (BTreeMap::<_, Vec<_>>::new(), Attached::default());
        while let Some(object) = described.next().await {
            match object {
                Ok((it, pack)) => found
                    .entry([attach.prefix.clone(), it.category].concat())
                    .or_default()
                    .push(pack),
                Err(failure) => done.problems.push(failure.to_string()),
            }
        }
        self.prepare(unsaved).await.map_err(|it| self.settle(it))?;
        for (name, mut packs) in found {
            packs.sort_by_key(|pack| (pack.offsets.start, !pack.offsets.end));
            let (count, category) = (packs.len(), name.clone());
            let admit = async move |core: Rc<Collector>| core.admit_packs(&category, packs).await;
            let admitted = self.logs.on(owner(&name, self.settings().cores), admit).await?;
            if admitted.len() < count {
                let (left, name) = (count - admitted.len(), shown(&name));
                done.problems.push(format!(
                    "{left} packs of {name} have offsets or times that it has used; attach them with a prefix"
                ));
            }
            for pack in admitted {
                done.packs += 1;
                done.messages += pack.offsets.end - pack.offsets.start;
                self.change(unsaved, &name, |catalog| catalog.put(&name, pack));
            }
        }
        {
            let writers = &mut locked(&self.desk().catalog).writers;
            writers.extend(Some(writer).filter(|it| attach.takes_over && !writers.contains(it)));
        }
        self.save(unsaved).await.map_err(|it| self.settle(it))?;
        done.problems.truncate(PROBLEMS_MAX);
        Ok(done)
    }
}

impl State {
    /// Whether the store should have these offsets, and has none of them.
    fn lacks(&self, pack: &Pack) -> bool {
        pack.offsets.end <= self.tail.start().offset
            && self.standing.kept.iter().any(|kept| overlap(kept, &pack.offsets))
            && !self.segments.iter().any(|it| overlap(&(it.first..it.end), &pack.offsets))
            && !self.packed.iter().any(|packed| overlap(packed, &pack.offsets))
    }

    fn may_continue_with(&self, pack: &Pack) -> bool {
        self.tail.start() == self.tail.end
            && self.tail.end.offset <= pack.offsets.start
            && self.last_time <= pack.first_time
    }
}

impl Collector {
    /// Makes the category reach past those of `packs` that fit it, and returns them. Should the
    /// catalog never get them, they fit again.
    async fn admit_packs(
        self: &Rc<Self>,
        name: &[u8],
        packs: Vec<Pack>,
    ) -> Result<Vec<Pack>, Failure> {
        let limit = u64::from(self.shared.settings.config.max_categories);
        let used = self.shared.category_weight.load(Ordering::Relaxed);
        if self.find(name).is_none() && used + weight(name) > limit {
            let name = shown(name);
            return Err(Failure::Invalid(format!(
                "{name} would be over logs.max_categories, {limit}"
            )));
        }
        let (category, mut admitted) = (self.find_or_add(name), Vec::<Pack>::new());
        if category.state.borrow().tail.from(0).next().is_some() {
            self.flush_tails().await?;
        }
        for pack in packs {
            let mut fits =
                admitted.last().is_none_or(|last| last.offsets.end <= pack.offsets.start);
            let admit = || {
                if fits && !category.state.borrow().lacks(&pack) {
                    self.try_bind(&category)?;
                    fits = category.state.borrow().may_continue_with(&pack);
                    if fits {
                        self.try_note(
                            &category,
                            &Note::Attached(pack.offsets.clone(), pack.last_time),
                        )?;
                        let end = category.state.borrow().tail.end;
                        self.after_commit(Sequel::Show(category.clone(), end));
                    }
                }
                Ok(())
            };
            self.with_room(admit).await.map_err(Failure::Disk)?;
            admitted.extend(fits.then_some(pack));
        }
        self.committed().await;
        Ok(admitted)
    }
}
