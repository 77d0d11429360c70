//! The searches that the configuration names, each counted again and again.

use std::rc::Rc;

use futures::future::join_all;
use roundhouse_formats::config::SavedSearch;

use super::{Search, Searching, Show};
use crate::settings::locked;
use crate::tiers::Archive;
use crate::{Failure, Logs};

#[derive(Clone, Debug)]
pub struct SavedStatus {
    pub search: SavedSearch,
    /// In its last period, or why they could not be counted.
    pub matches: Result<u64, String>,
}

impl SavedStatus {
    /// What to alert about, if anything.
    pub fn problem(&self) -> Option<String> {
        let SavedSearch { above, period, .. } = self.search;
        match &self.matches {
            Ok(matches) if *matches <= above => None,
            Ok(matches) => {
                Some(format!("{matches} matches in {:?}, which is above {above}", period.0))
            }
            Err(cause) => Some(format!("it cannot be counted: {cause}")),
        }
    }
}

impl Logs {
    pub fn saved_searches(&self) -> Vec<SavedStatus> {
        let outcomes = locked(&self.0.tiers.saved).clone();
        let status =
            |(search, matches): (&SavedSearch, _)| SavedStatus { search: search.clone(), matches };
        self.0.settings.config.searches().zip(outcomes).map(status).collect()
    }
}

impl Archive {
    pub(crate) async fn run_saved_searches(self: &Rc<Self>) {
        let repeat = async |(at, saved): (usize, &SavedSearch)| {
            let problem = || self.logs.saved_searches()[at].problem();
            loop {
                let (next, was_calm) = (self.io.sleep(saved.every.0), problem().is_none());
                let counted = self.count(saved).await.map_err(|failure| failure.to_string());
                locked(&self.desk().saved)[at] = counted;
                if let Some(problem) = problem().filter(|_| was_calm) {
                    tracing::warn!("the saved search {:?}: {problem}", saved.name);
                }
                next.await;
            }
        };
        join_all(self.settings().config.searches().enumerate().map(repeat)).await;
    }

    async fn count(&self, saved: &SavedSearch) -> Result<u64, Failure> {
        let start = self.time().saturating_sub(saved.period.0.as_millis() as u64);
        let categories = saved.category.0.iter().map(|it| it.as_bytes().into()).collect();
        let search = Search::new(categories, saved.conditions());
        let mut searching =
            Searching::new(Search { times: start..u64::MAX, show: Show::Last(0), ..search });
        while let Some(search) = searching.search.clone() {
            searching.advance(self.logs.next_page(search).await?)?;
        }
        Ok(searching.total.matches)
    }
}
