//! The settings of one mounted volume: a `[[mount]]` table, or the flags of `roundhouse mount`.

use std::fmt;
use std::path::{Component, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use super::{DatabaseUrl, MIB, Size, Time};

/// Room for two whole objects, so that one can fill while the other is uploaded.
const BUFFER_SIZE_MIN: u64 = 16 * MIB;
const UPLOAD_LIMIT_MIN: u64 = 16 << 10;
const VOLUME_NAME_BYTES_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [[mount]] table")]
pub struct Mount {
    pub path: PathBuf,
    pub volume: VolumeName,
    /// `None` is the bucket of the last mount, or for a new volume a folder of its own.
    pub bucket: Option<BucketUrl>,
    /// Makes the volume a shared one, whose metadata is there.
    pub meta: Option<DatabaseUrl>,
    /// The authorities of that database's certificate. Without them there is no TLS.
    pub meta_ca: Option<PathBuf>,
    /// The volume's directory that the mount shows.
    pub subdir: PathBuf,
    pub cache_size: Size,
    /// The most data that waits for its upload.
    pub buffer_size: Size,
    pub compression: Compression,
    /// How long deleted files are kept.
    #[serde(deserialize_with = "trash_time")]
    pub trash: Time,
    /// Bytes a second. Zero is no limit.
    pub upload_limit: Size,
    /// How long a call waits for a failing bucket or database.
    pub bucket_timeout: Time,
    /// How long a silent mount keeps other writers out, or keeps its locks if it is shared.
    pub lease: Time,
    pub allow_other: bool,
    pub read_only: bool,
    pub instance_credentials: bool,
    /// Set by a server that has or is a replica, any of which may mount the volume next. The
    /// bucket then has whatever was closed, and a mount starts from it and takes over at once.
    #[serde(skip)]
    pub is_replicated: bool,
}

impl Default for Mount {
    fn default() -> Self {
        Self {
            path: PathBuf::new(),
            volume: VolumeName::default(),
            bucket: None,
            meta: None,
            meta_ca: None,
            subdir: PathBuf::new(),
            cache_size: Size(10 << 30),
            buffer_size: Size(128 * MIB),
            compression: Compression::None,
            trash: Time(Duration::from_secs(24 * 3600)),
            upload_limit: Size(0),
            bucket_timeout: Time(Duration::from_secs(600)),
            lease: Time(Duration::from_secs(15)),
            allow_other: false,
            read_only: false,
            instance_credentials: false,
            is_replicated: false,
        }
    }
}

impl Mount {
    pub fn parse_trash(text: &str) -> Result<Time, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            Ok(Time(Duration::ZERO))
        } else {
            text.parse()
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let second = Duration::from_secs(1);
        let problem = if self.path.as_os_str().is_empty() {
            "a mount needs a path"
        } else if self.buffer_size.0 < BUFFER_SIZE_MIN {
            "the buffer size must be at least 16MiB"
        } else if (1..UPLOAD_LIMIT_MIN).contains(&self.upload_limit.0) {
            "the upload limit is in bytes a second, and must be 0 or at least 16KiB"
        } else if !(second..=3600 * second).contains(&self.lease.0) {
            "the lease must be from 1s to 1h"
        } else if self.bucket_timeout.0 < second {
            "the bucket timeout must be at least 1s"
        } else if self.subdir.components().any(|part| part == Component::ParentDir) {
            "the subdir is a path from the volume's root, without `..`"
        } else if self.meta.is_some() && self.bucket.is_none() {
            "a shared volume needs a bucket that all its machines reach"
        } else if self.meta_ca.is_some() && self.meta.is_none() {
            "the database's authorities are given, but no database"
        } else if self.is_replicated
            && self.meta.is_none()
            && !matches!(self.bucket, Some(BucketUrl::S3 { .. }))
        {
            return Err(format!(
                "the volume `{}` keeps its objects in a folder, which cannot be replicated; give it an s3:// bucket",
                self.volume
            ));
        } else {
            return Ok(());
        };
        Err(problem.into())
    }
}

fn trash_time<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Time, D::Error> {
    let value = toml::Value::deserialize(input)?;
    Mount::parse_trash(&value.as_str().map_or_else(|| value.to_string(), Into::into))
        .map_err(serde::de::Error::custom)
}

/// Reads the `[[mount]]` tables, no two of which may share a volume or a path.
pub(super) fn distinct_mounts<'de, D>(input: D) -> Result<Vec<Mount>, D::Error>
where
    D: serde::Deserializer<'de>,
{
    #[derive(Deserialize)]
    #[serde(try_from = "Mount")]
    struct Checked(Mount);

    impl TryFrom<Mount> for Checked {
        type Error = String;

        fn try_from(mount: Mount) -> Result<Self, Self::Error> {
            mount.check().map(|()| Self(mount))
        }
    }

    let mut mounts = Vec::<Mount>::new();
    for Checked(mount) in Vec::deserialize(input)? {
        let clash = if mounts.iter().any(|other| other.path == mount.path) {
            format!("two mounts have the path {}", mount.path.display())
        } else if mounts.iter().any(|other| other.volume == mount.volume) {
            format!("two mounts have the volume `{}`; give each its own `volume`", mount.volume)
        } else {
            mounts.push(mount);
            continue;
        };
        return Err(serde::de::Error::custom(clash));
    }
    Ok(mounts)
}

/// Names a folder, so it holds nothing that means something in a path.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct VolumeName(String);

impl Default for VolumeName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for VolumeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim();
        let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        if is_plain && (1..=VOLUME_NAME_BYTES_MAX).contains(&name.len()) {
            return Ok(Self(name.into()));
        }
        Err(format!("a volume's name is 1 to {VOLUME_NAME_BYTES_MAX} letters, digits, - or _"))
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum BucketUrl {
    Folder(PathBuf),
    S3 { bucket: String, prefix: String },
}

impl FromStr for BucketUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("file", text));
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = bucket.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
        match scheme.to_ascii_lowercase().as_str() {
            "file" if rest.starts_with('/') => Ok(Self::Folder(rest.into())),
            "s3" if is_name && !bucket.is_empty() => {
                Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() })
            }
            // The text is not repeated, since people put keys into such addresses.
            _ => Err("a bucket is s3://BUCKET/PREFIX or file:///FOLDER; the server and the keys \
                      go in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                .into()),
        }
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => write!(out, "file://{}", path.display()),
            Self::S3 { bucket, prefix } => write!(out, "s3://{bucket}/{prefix}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Compression {
    None,
    Lz4,
}

impl FromStr for Compression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "none" | "off" => Ok(Self::None),
            "lz4" => Ok(Self::Lz4),
            _ => Err(format!("`{text}` is not a compression: write none or lz4")),
        }
    }
}

macro_rules! try_from_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
    )*};
}

try_from_text!(VolumeName, BucketUrl, Compression, DatabaseUrl);
