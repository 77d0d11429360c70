//! [`Objects`] in S3 or in a folder, through `object_store` on the side runtime.

use std::error::Error as _;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, Error, GetOptions, ObjectStore, PutMode, RetryConfig};
use roundhouse_formats::config::BucketUrl;

use super::{Attempt, Objects, Refusal};
use crate::side;

/// Long enough for the largest object over a slow link that other uploads share.
const ATTEMPT_TIME_MAX: Duration = Duration::from_secs(90);

/// What S3 answers when a setting is wrong, and what to tell the user.
const MISTAKES: [(&str, &str); 4] = [
    ("NoSuchBucket", "the bucket does not exist"),
    ("InvalidAccessKeyId", "the server does not know the access key in AWS_ACCESS_KEY_ID"),
    ("SignatureDoesNotMatch", "the secret key in AWS_SECRET_ACCESS_KEY is wrong"),
    ("AuthorizationHeaderMalformed", "the bucket is not in the region that AWS_REGION names"),
];

struct Remote(Arc<dyn ObjectStore>);

/// Sends no request. S3 takes its settings from the `AWS_*` variables, and asks the cloud for keys
/// only with `instance_credentials`.
pub fn connect(url: &BucketUrl, instance_credentials: bool) -> Result<Rc<dyn Objects>, Refusal> {
    connect_with(url, AmazonS3Builder::from_env(), instance_credentials)
}

/// As [`connect`], to the server at `endpoint` and whatever the variables say.
pub fn connect_at(
    url: &BucketUrl,
    endpoint: &str,
    (access_key, secret_key): (&str, &str),
) -> Result<Rc<dyn Objects>, Refusal> {
    let settings = AmazonS3Builder::new().with_endpoint(endpoint).with_access_key_id(access_key);
    connect_with(url, settings.with_secret_access_key(secret_key), false)
}

fn connect_with(
    url: &BucketUrl,
    settings: AmazonS3Builder,
    instance_credentials: bool,
) -> Result<Rc<dyn Objects>, Refusal> {
    let store: Arc<dyn ObjectStore> = match url {
        BucketUrl::Folder(path) if !path.is_dir() => {
            return Err(Refusal::Denied("the folder does not exist".into()));
        }
        BucketUrl::Folder(path) => {
            Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true))
        }
        BucketUrl::S3 { bucket, prefix } => {
            let prefix = Path::parse(prefix).map_err(Error::from)?;
            let s3 = complete(settings, instance_credentials)?.with_bucket_name(bucket).build()?;
            Arc::new(PrefixStore::new(s3, prefix))
        }
    };
    Ok(Rc::new(Remote(store)))
}

fn complete(
    settings: AmazonS3Builder,
    instance_credentials: bool,
) -> Result<AmazonS3Builder, Refusal> {
    let given = |setting| settings.get_config_value(&setting).filter(|value| !value.is_empty());
    if !instance_credentials
        && given(Setting::AccessKeyId).and(given(Setting::SecretAccessKey)).is_none()
    {
        return Err(Refusal::Denied(
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ask for instance credentials"
                .into(),
        ));
    }
    let endpoint = given(Setting::S3Endpoint).or(given(Setting::Endpoint));
    let is_plain = match endpoint.as_deref().map(reqwest::Url::parse) {
        None => false,
        Some(Ok(url)) if matches!(url.scheme(), "http" | "https") => url.scheme() == "http",
        Some(_) => return Err(Refusal::Denied("AWS_ENDPOINT_URL is not an HTTP address".into())),
    };
    crate::tls::install_provider();
    let client = Setting::Client;
    Ok(settings
        .with_allow_http(is_plain)
        .with_config(client(ClientConfigKey::NoSystemCertificates), is_plain.to_string())
        .with_config(client(ClientConfigKey::Timeout), format!("{}s", ATTEMPT_TIME_MAX.as_secs()))
        // Every frame has its own checksum, and a signature of the body costs both sides a hash.
        .with_unsigned_payload(true)
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() }))
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let mut text = error.to_string().replace(char::is_control, " ");
        if let Some((_, mistake)) = MISTAKES.iter().find(|(code, _)| text.contains(code)) {
            return Self::Denied((*mistake).into());
        }
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        if let Some(root) = root.map(ToString::to_string).filter(|root| !text.contains(root)) {
            text = format!("{text}: {root}");
        }
        match error {
            Error::NotFound { .. } => Self::Missing,
            Error::AlreadyExists { .. } => Self::Exists,
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => Self::Denied(text),
            // The range starts past the end, so the object is cut short.
            _ if text.contains("InvalidRange") || text.contains("but object was only") => {
                Self::Missing
            }
            _ => Self::Failed(text),
        }
    }
}

impl Remote {
    fn attempt<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        request: impl FnOnce(Arc<dyn ObjectStore>) -> F,
    ) -> Attempt<T> {
        side::run(request(self.0.clone())).map(|answer| Ok(answer?)).boxed_local()
    }
}

impl Objects for Remote {
    fn put(&self, name: &str, parts: Vec<Bytes>, only_if_new: bool) -> Attempt<()> {
        let (path, mode) =
            (Path::from(name), if only_if_new { PutMode::Create } else { PutMode::Overwrite });
        self.attempt(|store| async move {
            store.put_opts(&path, parts.into_iter().collect(), mode.into()).await.map(drop)
        })
    }

    fn get(&self, name: &str, range: Option<Range<u64>>) -> Attempt<Bytes> {
        let (path, range) = (Path::from(name), range.map(Into::into));
        self.attempt(|store| async move {
            store
                .get_opts(&path, GetOptions { range, ..GetOptions::default() })
                .await?
                .bytes()
                .await
        })
    }

    fn list(&self, folder: &str) -> Attempt<Vec<(String, u64)>> {
        let folder = Path::from(folder);
        self.attempt(|store| async move {
            let found = store.list(Some(&folder));
            found.map_ok(|object| (object.location.into(), object.size)).try_collect().await
        })
    }

    fn delete(&self, names: Vec<String>) -> Attempt<()> {
        self.attempt(|store| async move {
            let paths = stream::iter(names).map(|name| Ok(Path::from(name)));
            let mut deleted = store.delete_stream(paths.boxed());
            while let Some(outcome) = deleted.next().await {
                if !matches!(outcome, Err(Error::NotFound { .. })) {
                    outcome?;
                }
            }
            Ok(())
        })
    }
}
