//! Deleting objects that no file needs. An object goes only once the bucket's own metadata is done
//! with it too, and never while a writer here may yet name it.

use roundhouse_formats::stored::volume::object::{FOLDER, ObjectId};
use roundhouse_formats::stored::volume::rows::Table;

use crate::kv::Transaction;
use crate::{Result, Volume};

const OBJECTS_PER_ROUND: usize = 1000;

impl Volume {
    /// Returns the count and the size of what was deleted.
    async fn delete_objects(&self, objects: &[(ObjectId, u64)]) -> Result<(u64, u64)> {
        for objects in objects.chunks(OBJECTS_PER_ROUND) {
            self.ship_all().await?;
            let names: Vec<_> = objects.iter().map(|(object, _)| object.name()).collect();
            self.bucket.delete(&names).await.map_err(|refusal| self.complain(refusal))?;
            self.transact(async |it| {
                objects.iter().for_each(|(id, _)| it.delete(Table::Dead.key(id.0)));
                Ok(())
            })
            .await?;
            objects.iter().for_each(|&(object, bytes)| self.chunks.forget(object, bytes as usize));
            self.counts.borrow_mut().collected_objects += objects.len() as u64;
        }
        Ok((objects.len() as u64, objects.iter().map(|(_, bytes)| bytes).sum()))
    }

    /// Whether nothing names the object, and nothing ever will.
    pub(super) async fn is_unwanted(&self, object: ObjectId) -> Result<bool> {
        // In this order: only a living parcel can bring an object into use, here or at its writer.
        let (key, epoch) = (Table::Objects.key(object.0), object.epoch());
        // On a volume that is not shared, a later epoch is a writer that has taken over.
        let is_ours = epoch == self.epoch || epoch < self.epoch && !self.is_shared();
        let is_unnamed = async |it: &mut Transaction<'_>| {
            Ok(it.get_bytes(&key).await?.is_none() && (is_ours || it.has_left(epoch).await?))
        };
        Ok(!self.outbox.is_alive(object) && self.transact(is_unnamed).await?)
    }

    pub(super) async fn collect_dead(&self) -> Result<(u64, u64)> {
        let (mut keys, mut dead) = (Table::Dead.all(), Vec::new());
        while let Some(page) = self.page::<u64>(&mut keys).await? {
            for (object, bytes) in
                page.into_iter().map(|(key, bytes)| (ObjectId(key.owner()), bytes))
            {
                if self.is_unwanted(object).await? {
                    dead.push((object, bytes));
                }
            }
        }
        self.delete_objects(&dead).await
    }

    /// The data objects in the bucket, and their sizes.
    pub(super) async fn list_objects(&self) -> Result<Vec<(ObjectId, u64)>> {
        let names = self.bucket.list(FOLDER).await.map_err(|refusal| self.complain(refusal))?;
        Ok(names
            .iter()
            .filter_map(|(name, bytes)| Some((ObjectId::from_name(name)?, *bytes)))
            .collect())
    }

    /// Deletes what was uploaded and never committed, as before a crash.
    pub(super) async fn sweep(&self) -> Result<(u64, u64)> {
        let mut stray = Vec::new();
        for page in self.list_objects().await?.chunks(64) {
            for &(object, bytes) in page {
                if self.is_unwanted(object).await? {
                    stray.push((object, bytes));
                }
            }
            roundhouse_io::yield_now().await;
        }
        self.delete_objects(&stray).await
    }
}
