//! Searching categories across their tiers. A search goes a page at a time and keeps no state here,
//! so it stops when its reader stops asking.

mod findings;
mod saved;

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use findings::Findings;
use futures::future::ready;
use futures::{StreamExt, TryStreamExt, stream};
use roundhouse_formats::search::{Conditions, Filter, fits};
use roundhouse_io::workers::Urgency;
pub use saved::SavedStatus;

use crate::settings::owner;
use crate::text::Format;
use crate::tiers::Archive;
use crate::tiers::sources::{Fetch, Stretch, Wanted};
use crate::{Failure, Logs};

/// A page starts no further piece once it has taken this long, or has this much to show.
const PAGE_TIME: Duration = Duration::from_millis(400);
const PAGE_BYTES: usize = 4 << 20;
const PIECES_AT_ONCE: usize = 8;
/// How many categories are located, and how many packs' indexes are read, ahead of the scan.
const LOOKS_AHEAD: usize = 16;
const PATTERNS_MAX: usize = 64;
const LAST_MAX: u64 = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Show {
    #[default]
    All,
    /// The search stops at so many.
    First(u64),
    /// The newest of all categories, once the search is over. With 0 it only counts.
    Last(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Search {
    /// Patterns.
    pub categories: Vec<Vec<u8>>,
    pub conditions: Conditions,
    /// Milliseconds since 1970.
    pub times: Range<u64>,
    /// Matches are counted for each period of so many milliseconds.
    pub every: Option<u64>,
    pub show: Show,
    pub format: Format,
    /// The last that has been searched.
    pub done: Option<Stretch>,
}

impl Search {
    pub fn new(categories: Vec<Vec<u8>>, conditions: Conditions) -> Self {
        let (show, format) = Default::default();
        Self { categories, conditions, times: 0..u64::MAX, every: None, show, format, done: None }
    }

    /// Shows no match, unless the last ones are asked for.
    pub fn only_count(&mut self) -> Result<(), String> {
        match self.show {
            Show::All => self.show = Show::Last(0),
            Show::First(_) => return Err("a search that stops at a limit cannot count".into()),
            Show::Last(_) => {}
        }
        Ok(())
    }

    /// Lines then start with their category.
    fn may_span_categories(&self) -> bool {
        self.categories.len() > 1 || self.categories.iter().any(|it| it.contains(&b'*'))
    }

    fn check(&self) -> Result<(), String> {
        if !(1..=PATTERNS_MAX).contains(&self.categories.len()) {
            Err(format!("a search takes 1 to {PATTERNS_MAX} category patterns"))
        } else if self.times.is_empty() {
            Err("the search ends before it starts".into())
        } else if self.every.is_some_and(|millis| millis < 1000) {
            Err("matches can be counted for periods of 1s or more".into())
        } else if matches!(self.show, Show::Last(count) if count > LAST_MAX) {
            Err(format!("at most the last {LAST_MAX} matches can be shown"))
        } else {
            Ok(())
        }
    }
}

/// A search as its reader goes through it.
pub struct Searching {
    /// `None` once it is over.
    pub search: Option<Search>,
    /// All that was found, but for the text that has been handed out.
    pub total: Findings,
}

impl Searching {
    pub fn new(search: Search) -> Self {
        Self { search: Some(search), total: Findings::default() }
    }

    /// Takes in the next page, and returns the text that can be shown now.
    pub fn advance(&mut self, mut page: Findings) -> Result<Vec<u8>, Failure> {
        let mut search = self.search.take().expect("the search is not over");
        search.done = page.done.take();
        let mut text = std::mem::take(&mut page.text);
        if let Show::First(count) = &mut search.show {
            *count -= page.hits.len() as u64;
            text.extend(page.hits.drain(..).flat_map(|(_, hit)| hit));
        }
        self.total.add(page, &search)?;
        if search.done.is_some() && search.show != Show::First(0) {
            self.search = Some(search);
        } else {
            text.extend(self.total.hits.drain(..).flat_map(|(_, hit)| hit));
        }
        Ok(text)
    }
}

impl Logs {
    /// The next page.
    pub async fn search(&self, search: Search) -> Result<Findings, Failure> {
        search.check().map_err(Failure::Invalid)?;
        self.ready().await;
        for name in
            search.categories.iter().filter(|it| search.done.is_none() && !it.contains(&b'*'))
        {
            let name = name.clone();
            self.on(owner(&name, self.0.settings.cores), async move |core| {
                core.existing(&name).map(drop)
            })
            .await?;
        }
        self.next_page(search).await
    }

    async fn next_page(&self, search: Search) -> Result<Findings, Failure> {
        let _turn = self.0.tiers.searches.acquire().await;
        self.in_archive(true, async move |archive| archive.search(search).await).await
    }

    /// In order, from `first` on.
    async fn names(&self, patterns: Vec<Vec<u8>>, first: Arc<[u8]>) -> Vec<Arc<[u8]>> {
        let found = self.on_all(async move |core| {
            let mut names = Vec::new();
            let is_wanted =
                |name: &[u8]| *name >= *first && patterns.iter().any(|it| fits(it, name));
            core.each_category(async |it| {
                names.extend(is_wanted(&it.name).then(|| Arc::from(&*it.name)))
            })
            .await;
            names
        });
        let mut names = found.await.concat();
        names.sort_unstable();
        names
    }
}

impl Archive {
    async fn search(self: &Rc<Self>, search: Search) -> Result<Findings, Failure> {
        let conditions = search.conditions.clone();
        let filter = self.compute(Urgency::Soon, move || Filter::new(&conditions)).await;
        let (search, filter) = (Arc::new(search), filter.map_err(Failure::Invalid)?);
        // The first attempt may have met a file that a move has just deleted.
        match self.search_page(&search, &filter).await {
            Err(Failure::Disk(_)) => self.search_page(&search, &filter).await,
            page => page,
        }
    }

    async fn search_page(
        self: &Rc<Self>,
        search: &Arc<Search>,
        filter: &Filter,
    ) -> Result<Findings, Failure> {
        let (start, done) = (self.io.now(), search.done.clone());
        let first = done.as_ref().map(|it| it.category.clone()).unwrap_or_default();
        let names = self.logs.names(search.categories.clone(), first).await;
        let (this, times) = (self.clone(), search.times.clone());
        let locate = move |name: Arc<[u8]>| {
            let resumed = done.as_ref().filter(|done| done.category == name);
            let offsets = resumed.map_or(0..u64::MAX, |done| done.offsets.end..done.end);
            let (this, times) = (this.clone(), times.clone());
            async move { this.sources(name, offsets, times).await.map(|it| stream::iter(it).map(Ok)) }
        };
        let sources = stream::iter(names).map(locate).buffered(LOOKS_AHEAD).try_flatten();
        let wanted = Wanted::new(search.times.clone(), filter.terms.clone());
        // Once the page is full, no more sources are looked at, and what is under way is finished.
        let (is_full, was_cut) = (Rc::new(Cell::new(false)), Cell::new(false));
        let fetches = self.fetches(sources, wanted.clone(), LOOKS_AHEAD).take_while(|_| {
            was_cut.set(is_full.get());
            ready(!is_full.get())
        });
        let scan = |fetch: Result<Fetch, Failure>| async move {
            let (piece, search, filter) = (fetch?.await?, search.clone(), filter.clone());
            self.compute(Urgency::Soon, move || Findings::of(&piece, &search, &filter)).await
        };
        let (mut scanned, mut page) =
            (fetches.map(scan).buffered(PIECES_AT_ONCE), Findings::default());
        let mut is_over = true;
        while let Some(found) = scanned.next().await {
            match found {
                // What came before is shown, and the next page meets the failure again.
                Err(_) if page.done.is_some() => is_over = false,
                found => page.add(found?, search)?,
            }
            if !is_over || matches!(search.show, Show::First(count) if page.matches >= count) {
                is_over = false;
                break;
            }
            let is_large =
                !matches!(search.show, Show::Last(_)) && page.shown_bytes() >= PAGE_BYTES;
            is_full.set(is_large || self.io.now() - start >= PAGE_TIME);
        }
        drop(scanned);
        Ok(Findings {
            done: page.done.take().filter(|_| !is_over || was_cut.get()),
            skipped_blocks: wanted.skipped_blocks.get(),
            downloaded_bytes: wanted.downloaded_bytes.get(),
            ..page
        })
    }
}
