//! A MinIO on loopback, and what it can do without a file system in between.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use roundhouse_formats::config::BucketUrl;
use roundhouse_io::bucket::{self, Objects};
use roundhouse_io::side;
use tempfile::TempDir;

use super::{Running, bare_command, free_port, http};

pub(super) const USER: &str = "bench";
const OBJECT_BYTES: usize = 8 << 20;
const TRANSFERS_AT_ONCE: usize = 8;

pub struct Minio {
    _process: Running,
    pub(super) endpoint: String,
    pub(super) secret: String,
    folder: TempDir,
}

impl Minio {
    pub fn start(scratch: &Path) -> Result<Self> {
        let folder = TempDir::with_prefix_in("minio-", scratch)?;
        let address = format!("127.0.0.1:{}", free_port()?);
        let secret = format!("{:016x}", getrandom::u64().map_err(anyhow::Error::msg)?);
        let mut command = bare_command("minio", folder.path());
        command.arg("server").arg(folder.path().join("data")).args(["--address", &address]);
        command.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", &secret)]);
        command
            .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|it| (it, "off")));
        command.env("MINIO_PROMETHEUS_AUTH_TYPE", "public");
        let endpoint = format!("http://{address}");
        let is_ready = || http().get(format!("{endpoint}/minio/health/cluster")).call().is_ok();
        let _process = Running::start(&mut command, &folder.path().join("log"), is_ready)?;
        Ok(Self { _process, endpoint, secret, folder })
    }

    pub fn variables(&self) -> [(&str, &str); 3] {
        [
            ("AWS_ENDPOINT_URL", &self.endpoint),
            ("AWS_ACCESS_KEY_ID", USER),
            ("AWS_SECRET_ACCESS_KEY", &self.secret),
        ]
    }

    /// The endpoint of a proxy that holds up each request, until the process ends.
    pub fn delayed(&self, delay: Duration) -> Result<String> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (own, target) = (listener.local_addr()?, self.endpoint.replace("http://", ""));
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(&target);
                std::thread::spawn(move || relay(&client, &server?, delay));
            }
        });
        Ok(format!("http://{own}"))
    }

    /// On one drive, a bucket is a folder.
    pub fn new_bucket(&self) -> Result<(String, TempDir)> {
        let name = format!("bench-{:08x}", fastrand::u32(..));
        let folder = tempfile::Builder::new()
            .prefix(&name)
            .rand_bytes(0)
            .tempdir_in(self.folder.path().join("data"))?;
        Ok((name, folder))
    }

    fn client(&self, bucket: &str) -> Result<Rc<dyn Objects>> {
        let url = BucketUrl::S3 { bucket: bucket.into(), prefix: String::new() };
        Ok(bucket::connect_at(&url, &self.endpoint, (USER, &self.secret))?)
    }

    pub fn stored_bytes(&self, bucket: &str) -> Result<u64> {
        let objects = side::runtime().block_on(self.client(bucket)?.list(""))?;
        Ok(objects.iter().map(|(_, bytes)| bytes).sum())
    }

    /// How many requests have written an object or a part of one, by MinIO's own count.
    pub fn puts(&self) -> Result<f64> {
        let mut page =
            http().get(format!("{}/minio/metrics/v3/api/requests", self.endpoint)).call()?;
        let is_put = |line: &&str| {
            line.starts_with("minio_api_requests_total{")
                && ["PutObject", "CopyObject"].iter().any(|it| line.contains(it))
        };
        let count = |line: &str| line.rsplit(' ').next()?.parse::<f64>().ok();
        let page = page.body_mut().read_to_string()?;
        page.lines()
            .filter(is_put)
            .map(count)
            .sum::<Option<f64>>()
            .context("MinIO's metrics are unreadable")
    }

    /// The times of parallel PUTs of `bytes` in all, and of the GETs that read them back.
    pub fn time_directly(&self, bytes: u64) -> Result<[Duration; 2]> {
        let (bucket, _folder) = self.new_bucket()?;
        let (client, mut noise) = (self.client(&bucket)?, vec![0; OBJECT_BYTES]);
        fastrand::fill(&mut noise);
        let noise = Bytes::from(noise);
        let objects = || {
            let size = |start: u64| (start.to_string(), OBJECT_BYTES.min((bytes - start) as usize));
            stream::iter((0..bytes).step_by(OBJECT_BYTES).map(size)).map(anyhow::Ok)
        };
        let put = async |(name, len): (String, usize)| {
            Ok(client.put(&name, vec![noise.slice(..len)], false).await?)
        };
        let get = async |(name, len): (String, usize)| {
            ensure!(client.get(&name, None).await?.len() == len, "MinIO cut an object short");
            Ok(())
        };
        let start = Instant::now();
        side::runtime().block_on(objects().try_for_each_concurrent(TRANSFERS_AT_ONCE, put))?;
        let written = start.elapsed();
        nix::unistd::sync();
        let start = Instant::now();
        side::runtime().block_on(objects().try_for_each_concurrent(TRANSFERS_AT_ONCE, get))?;
        Ok([written, start.elapsed()])
    }
}

fn relay(mut client: &TcpStream, mut server: &TcpStream, delay: Duration) -> io::Result<()> {
    [client, server].iter().try_for_each(|it| it.set_nodelay(true))?;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            io::copy(&mut io::BufReader::with_capacity(1 << 20, server), &mut client)
                .and(client.shutdown(Shutdown::Both))
        });
        let mut request = vec![0; 1 << 20];
        while let Ok(len @ 1..) = client.read(&mut request) {
            std::thread::sleep(delay);
            if server.write_all(&request[..len]).is_err() {
                break;
            }
        }
        server.shutdown(Shutdown::Both)
    })
}
