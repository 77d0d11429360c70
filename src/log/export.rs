//! `roundhouse log export`

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::os::unix::ffi::OsStringExt;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roundhouse_formats::config::{BucketUrl, Size};
use roundhouse_formats::scribe::files::path_name;
use roundhouse_formats::search::fits;
use roundhouse_formats::tuple;
use roundhouse_io::bucket::{self, Bucket};
use roundhouse_io::client::Client;
use roundhouse_io::{Io, executor};
use roundhouse_logs::text::{Format, Printer};
use roundhouse_logs::{Page, Query, Start};

use super::search::Period;
use super::{call, read_page};
use crate::connect::Target;

const PART_BYTES_MAX: u64 = 1 << 30;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, clap::ValueEnum)]
enum Compression {
    Zstd,
    Gzip,
}

#[derive(clap::Args)]
pub struct Args {
    /// Names, in which `*` stands for anything
    #[arg(required = true)]
    categories: Vec<OsString>,
    /// A folder, or s3://BUCKET/PREFIX with the usual AWS_* variables
    #[arg(long, value_name = "FOLDER|URL")]
    to: String,
    #[command(flatten)]
    period: Period,
    /// Go on from where this name left off, and keep its offset on the server
    #[arg(long, value_name = "NAME", conflicts_with = "since")]
    consumer: Option<OsString>,
    /// Write the bare messages, not a JSON object a line
    #[arg(long)]
    plain: bool,
    #[arg(long, value_enum, default_value = "zstd")]
    compression: Compression,
    /// Start a new file once one is this large
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    part_size: Size,
    /// Ask the cloud's instance metadata service for the bucket's keys
    #[arg(long)]
    instance_credentials: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(args.part_size.0 <= PART_BYTES_MAX, "--part-size can be at most 1GiB");
    let url = match args.to.contains("://") {
        true => args.to.parse().map_err(|cause: String| anyhow!(cause))?,
        false => BucketUrl::Folder(std::path::absolute(&args.to)?),
    };
    if let BucketUrl::Folder(path) = &url {
        std::fs::create_dir_all(path)
            .with_context(|| format!("cannot create {}", path.display()))?;
    }
    let objects =
        bucket::connect(&url, args.instance_credentials).with_context(|| url.to_string())?;
    let mut client = args.target.connect()?;
    let names = names(&mut client, &args.categories)?;
    executor::run(None, async |ring| {
        let bucket = Bucket::new(&(Rc::new(ring) as Io), objects, url.to_string(), 0);
        bucket.set_patience(PATIENCE);
        for name in names {
            args.export(&mut client, &bucket, name).await?;
        }
        Ok(())
    })?
}

fn names(client: &mut Client, patterns: &[OsString]) -> Result<Vec<Vec<u8>>> {
    let patterns = patterns.iter().map(|pattern| pattern.clone().into_vec());
    let (patterns, mut names): (Vec<_>, Vec<_>) = patterns.partition(|it| it.contains(&b'*'));
    let known = call(client, "names", &tuple![])?;
    let known = known.as_array().into_iter().flatten().filter_map(|name| name.as_slice());
    names.extend(known.filter(|name| patterns.iter().any(|it| fits(it, name))).map(Vec::from));
    names.sort();
    names.dedup();
    Ok(names)
}

impl Args {
    /// Prints the name of each file once it is whole.
    async fn export(&self, client: &mut Client, bucket: &Bucket, category: Vec<u8>) -> Result<()> {
        let read = |client: &mut Client, start| -> Result<Page> {
            read_page(client, &Query { category: category.clone(), start, wait: Duration::ZERO })
        };
        let end = read(client, self.period.until.map_or(Start::End, Start::Time))?.from;
        let consumer = self.consumer.clone().map(OsString::into_vec);
        let start = consumer.clone().map(Start::Consumer).or(self.period.since.map(Start::Time));
        let mut page = read(client, start.unwrap_or(Start::Offset(0)))?;
        let mut printer = Printer::new(if self.plain { Format::Lines } else { Format::Json });
        if !self.plain {
            printer.name(&category);
        }
        let (mut first, mut part, mut text) = (page.from, Vec::new(), Vec::new());
        while page.from < end {
            text.clear();
            page.print(end, &mut printer, &mut text)?;
            self.compress(&text, &mut part)?;
            let next = page.next.min(end);
            page = match next < end {
                true => read(client, Start::Offset(next))?,
                false => Page { from: end, ..Page::default() },
            };
            if part.len() as u64 >= self.part_size.0 || page.from >= end {
                // After a crash the same part is written again, under the same name.
                let name = format!("{}/{first:020}.{}", path_name(&category), self.ending());
                let stored = bucket.put(&name, vec![std::mem::take(&mut part).into()]).await;
                stored.with_context(|| format!("cannot write {name} in {}", bucket.address))?;
                if let Some(consumer) = &consumer {
                    call(client, "commit", &tuple![&category[..], &consumer[..], next])?;
                }
                writeln!(stdout(), "{name}")?;
                first = page.from;
            }
        }
        Ok(())
    }

    /// Both formats allow one stream after another in a file.
    fn compress(&self, text: &[u8], out: &mut Vec<u8>) -> std::io::Result<()> {
        match self.compression {
            Compression::Zstd => zstd::stream::copy_encode(text, out, 3),
            Compression::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::new(3));
                encoder.write_all(text).and_then(|()| encoder.try_finish())
            }
        }
    }

    fn ending(&self) -> String {
        let packing = if let Compression::Zstd = self.compression { "zst" } else { "gz" };
        format!("{}.{packing}", if self.plain { "log" } else { "ndjson" })
    }
}
