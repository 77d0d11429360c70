//! Making, opening and restoring a volume.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures::channel::oneshot;
use roundhouse_formats::config::{
    BucketUrl, Compression, DatabaseUrl, Mount, Size, Time, VolumeName,
};
use roundhouse_formats::stored::volume::VolumeId;
use roundhouse_formats::stored::volume::journal::Remembered;
use roundhouse_formats::stored::volume::object::ObjectId;
use roundhouse_formats::stored::volume::shipment::{Lease, Shipment};
use roundhouse_io::bucket::{self, Bucket, Objects};
use roundhouse_io::cache::Cache;
use roundhouse_io::database::{self, Database, Login};
use roundhouse_io::lanes::Lanes;
use roundhouse_io::{At, Fault, Io};

use crate::data::{Chunks, Outbox};
use crate::local::{self, Contents, Local, Staged};
use crate::shared::{self, Mirror};
use crate::ship::{Shipper, chain, claim};
use crate::tasks::Tasks;
use crate::volume::Home;
use crate::{Errno, Volume};

/// In the data folder.
pub const VOLUMES: &str = "volumes";
/// In a volume's folder: the bucket, if it was given none.
pub(crate) const OBJECTS: &str = "objects";
const CACHE: &str = "cache";
const PASSWORD_VARIABLE: &str = "ROUNDHOUSE_META_PASSWORD";

pub fn volume_dir(data: &Path, name: &VolumeName) -> PathBuf {
    data.join(VOLUMES).join(name.to_string())
}

pub struct Setup {
    pub io: Io,
    /// The volume's folder, which exists and is locked.
    pub dir: PathBuf,
    pub settings: Mount,
    /// Replaces `settings` with those of the last mount, as far as they are remembered.
    pub as_before: bool,
    /// Where checksums and the cache's transfers run. With none, they run on this core.
    pub cpus: Vec<usize>,
    /// Stands in for the bucket that the settings name.
    pub objects: Option<Rc<dyn Objects>>,
    /// And for their database.
    pub database: Option<Rc<dyn Database>>,
}

/// A volume's metadata and bucket, once this run may use them.
struct Opened {
    home: Home,
    id: VolumeId,
    bucket: Bucket,
    /// Of a shared volume it has only the epoch.
    head: Shipment,
    staged: BTreeMap<ObjectId, Staged>,
}

fn remember(settings: &Mount) -> Remembered {
    Remembered {
        bucket: settings.bucket.as_ref().map(ToString::to_string),
        instance_credentials: settings.instance_credentials,
        cache_bytes: settings.cache_size.0,
        trash_seconds: settings.trash.0.as_secs(),
        is_compressed: settings.compression != Compression::None,
    }
}

pub(crate) fn connect(io: &Io, url: &BucketUrl, settings: &Mount) -> Result<Bucket, Fault> {
    let objects = bucket::connect(url, settings.instance_credentials)
        .map_err(|refusal| Fault::Unusable(format!("cannot use the bucket {url}: {refusal}")))?;
    Ok(Bucket::new(io, objects, url.to_string(), settings.upload_limit.0))
}

impl Setup {
    pub fn new(io: &Io, dir: &Path, settings: Mount) -> Self {
        Self {
            io: io.clone(),
            dir: dir.into(),
            settings,
            as_before: false,
            cpus: Vec::new(),
            objects: None,
            database: None,
        }
    }

    fn recall(&mut self, remembered: &Remembered) {
        let settings = &mut self.settings;
        settings.bucket =
            settings.bucket.take().or_else(|| remembered.bucket.as_ref()?.parse().ok());
        if self.as_before {
            settings.instance_credentials = remembered.instance_credentials;
            settings.cache_size = Size(remembered.cache_bytes);
            settings.trash = Time(Duration::from_secs(remembered.trash_seconds));
            settings.compression =
                if remembered.is_compressed { Compression::Lz4 } else { Compression::None };
        }
    }

    async fn bucket(&self) -> Result<Bucket, Fault> {
        let (io, own) = (&self.io, self.dir.join(OBJECTS));
        if self.settings.bucket.is_none() {
            io.make_dir(&own).await.at("create", &own)?;
        }
        let url = self.settings.bucket.clone().unwrap_or(BucketUrl::Folder(own));
        match &self.objects {
            Some(objects) => {
                Ok(Bucket::new(io, objects.clone(), url.to_string(), self.settings.upload_limit.0))
            }
            None => connect(io, &url, &self.settings),
        }
    }

    /// Rebuilds the volume's metadata from its bucket, which is only read.
    pub async fn restore(self) -> Result<(), Fault> {
        if local::has_metadata(&self.io, &self.dir).await? {
            return Err(Fault::Unusable(format!(
                "{} holds a volume already; restore into another data folder, or move its `meta` folder away",
                self.dir.display()
            )));
        }
        let bucket = self.bucket().await?;
        let empty = || Fault::Unusable(format!("the bucket {} holds no volume", bucket.address));
        self.download(&bucket, &chain::head(&bucket).await?.ok_or_else(empty)?).await
    }

    async fn download(&self, bucket: &Bucket, head: &Shipment) -> Result<(), Fault> {
        bucket.set_patience(self.settings.bucket_timeout.0);
        let mut contents = chain::download(bucket, head).await?;
        contents.remembered = remember(&self.settings);
        local::install(&self.io, &self.dir, contents.image()).await.map(drop)
    }

    /// Replaces metadata that another server has gone on from. Nothing in it that the bucket lacks
    /// was acknowledged.
    async fn follow_bucket(&self) -> Result<(), Fault> {
        let (io, dir, bucket) = (&self.io, &self.dir, self.bucket().await?);
        let Some(head) = chain::head(&bucket).await? else { return Ok(()) };
        if local::has_metadata(io, dir).await? {
            let Contents { volume, version, .. } = local::recover(io, dir).await?.contents;
            if volume != head.volume || claim::is_current(&head, version) {
                return Ok(());
            }
        }
        self.download(&bucket, &head).await
    }

    /// Opens the volume, or makes it, and runs `work` beside its own tasks. Unless `work` has
    /// [closed](Volume::close) it, the end is like a crash.
    pub async fn run<T>(
        self,
        work: impl AsyncFnOnce(Rc<Volume>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        Tasks::run(async |tasks| work(self.open(tasks).await?).await).await
    }

    async fn create(&self) -> Result<(), Fault> {
        if self
            .io
            .list(&self.dir)
            .await
            .at("list", &self.dir)?
            .iter()
            .any(|(name, _)| name == shared::MACHINE)
        {
            return Err(Fault::Unusable(format!(
                "{} is the folder of a shared volume; name its database with --meta",
                self.dir.display()
            )));
        }
        let (bucket, dir) = (self.bucket().await?, self.dir.display());
        if chain::head(&bucket).await?.is_some() {
            return Err(Fault::Unusable(format!(
                "the bucket {} holds a volume that {dir} does not, and takes no second writer; to move the volume here, stop its writer and run `roundhouse fs restore`",
                bucket.address
            )));
        } else if !bucket
            .list(shared::MARKS)
            .await
            .map_err(|it| chain::refused(&bucket, it))?
            .is_empty()
        {
            return Err(Fault::Unusable(format!(
                "the bucket {} holds a shared volume; name its database with --meta",
                bucket.address
            )));
        } else if self.settings.read_only || self.as_before {
            return Err(Fault::Unusable(format!("there is no volume in {dir}")));
        }
        let contents =
            Contents { remembered: remember(&self.settings), ..Contents::empty(self.io.random()) };
        local::install(&self.io, &self.dir, contents.image()).await.map(drop)
    }

    async fn open_shared(&self, tasks: &Tasks, mut url: DatabaseUrl) -> Result<Opened, Fault> {
        let Self { io, dir, settings, .. } = self;
        if local::has_metadata(io, dir).await? {
            return Err(Fault::Unusable(format!(
                "{} holds a volume that is not shared; give the shared one another --volume or --data",
                dir.display()
            )));
        }
        if url.password.0.is_empty() {
            url.password.0 = std::env::var(PASSWORD_VARIABLE).unwrap_or_default();
        }
        let (address, bucket) = (url.to_string(), self.bucket().await?);
        let login = Login {
            url,
            name: format!("volume_{}", settings.volume),
            authorities: settings.meta_ca.clone(),
        };
        let database = self.database.clone().map_or_else(|| database::connect(login), Ok);
        let mirror = Mirror::load(io, database.at("start a thread for", dir)?, address).await?;
        tasks.spawn(mirror.clone().run_rounds());
        let (id, writer_epoch) =
            shared::join(io, &mirror, &bucket, (dir, holder(dir)), settings).await?;
        let head = Shipment { writer_epoch, ..Shipment::default() };
        Ok(Opened { home: Home::Shared(mirror), id, bucket, head, staged: BTreeMap::new() })
    }

    async fn open_local(&mut self) -> Result<Opened, Fault> {
        let io = self.io.clone();
        if self.settings.is_replicated {
            self.follow_bucket().await?;
        }
        if !local::has_metadata(&io, &self.dir).await? {
            self.create().await?;
        }
        let recovered = local::recover(&io, &self.dir).await?;
        self.recall(&recovered.contents.remembered);
        let (local, Contents { volume, version, staged, .. }) = Local::new(&io, recovered).await?;
        let (bucket, lease) = (self.bucket().await?, lease(&self.dir, &self.settings, &local));
        let head = chain::head(&bucket).await?;
        let head = if self.settings.read_only {
            claim::check_volume(&bucket, head.as_ref(), volume, version)?;
            head.unwrap_or_default()
        } else {
            let waits = !self.settings.is_replicated;
            claim::claim(&io, &bucket, head, (volume, version), &lease, waits).await?
        };
        Ok(Opened { home: Home::Local(local), id: volume, bucket, head, staged })
    }

    async fn open(mut self, tasks: Tasks) -> Result<Rc<Volume>, Fault> {
        let Opened { home, id, bucket, head, staged } = match self.settings.meta.clone() {
            Some(url) => self.open_shared(&tasks, url).await?,
            None => self.open_local().await?,
        };
        let (Self { io, dir, settings, cpus, .. }, bucket) = (self, Rc::new(bucket));
        bucket.set_patience(settings.bucket_timeout.0);
        let lanes = Rc::new(Lanes::start(&io, &cpus).at("start threads for", &dir)?);
        let cache =
            Cache::open(&io, lanes.clone(), dir.join(CACHE), settings.cache_size.0, id).await?;
        let volume = Rc::new_cyclic(|this| Volume {
            this: this.clone(),
            chunks: Chunks::new(&io, &tasks, &lanes, &bucket, cache, id),
            outbox: Outbox::new(&settings, staged),
            epoch: head.writer_epoch,
            shipper: Shipper::new(head),
            io,
            tasks,
            lanes,
            settings,
            id,
            rows: match &home {
                Home::Local(local) => local.rows.clone(),
                Home::Shared(mirror) => mirror.rows.clone(),
            },
            home,
            bucket,
            writes: Default::default(),
            changed: Default::default(),
            collecting: Default::default(),
            checkpointing: Default::default(),
            holds: Default::default(),
            counts: Default::default(),
            is_closing: Default::default(),
            lease_given_up: Default::default(),
        });
        volume.tasks.spawn(volume.clone().tend_cache());
        if let Some(mirror) = volume.mirror() {
            volume.tasks.spawn(volume.clone().follow_others());
            volume.tasks.spawn(volume.clone().stay_a_member(mirror.clone()));
        }
        if !volume.settings.read_only {
            volume.start_writing(&dir).await.map_err(std::io::Error::from).at("write to", &dir)?;
        }
        Ok(volume)
    }
}

fn holder(dir: &Path) -> String {
    format!("{}:{}", nix::unistd::gethostname().unwrap_or_default().display(), dir.display())
}

fn lease(dir: &Path, settings: &Mount, local: &Local) -> Lease {
    let millis = settings.lease.0.as_millis() as u32;
    Lease { holder: holder(dir), instance: local.folder.instance, nonce: 0, millis }
}

impl Volume {
    async fn start_writing(self: &Rc<Self>, dir: &Path) -> Result<(), Errno> {
        if let Some(local) = self.local() {
            self.start_shipping(local, lease(dir, &self.settings, local)).await?;
        }
        let objects_in_buffer = self.settings.buffer_size.0 as usize / self.outbox.object_bytes;
        for _ in 0..(objects_in_buffer / 2).clamp(4, 64) {
            self.tasks.spawn(self.clone().upload_parcels());
        }
        self.tasks.spawn(self.clone().push_along());
        self.tasks.spawn(self.clone().keep_tidy());
        Ok(())
    }

    async fn start_shipping(self: &Rc<Self>, local: &Rc<Local>, lease: Lease) -> Result<(), Errno> {
        let (tasks, shipped) = (&self.tasks, self.shipper.head.borrow().version);
        local.write_as(tasks, self.epoch, shipped, remember(&self.settings)).await?;
        // Every epoch begins with a commit, by which other copies can tell that they are outdated.
        self.transact(async |it| it.make_root().await).await?;
        local.durable().await;

        let ((done, given_up), keeping) =
            (oneshot::channel::<()>(), self.clone().keep_lease(local.clone(), lease));
        self.lease_given_up.set(Some(given_up));
        tasks.spawn(async move {
            keeping.await;
            drop(done);
        });
        tasks.spawn(self.clone().ship(local.clone()));
        tasks.spawn_vital(self.clone().keep_log_short(local.clone()));
        self.ship_soon();
        Ok(())
    }
}
