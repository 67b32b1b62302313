//! Where the store is, who we are to it and how long to wait, from the environment's variables.
//!
//! No error here quotes a variable's value.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredentialProvider};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use reqwest::Url;

use super::bucket::Bucket;
use super::failure;
use super::runtime::Task;

const TIMEOUT: &str = "DISTKIT_STORE_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A retry has its first attempt's signature, which S3 takes for 15 minutes.
const MAX_TIMEOUT_SECONDS: f64 = 600.0;
/// Short enough that a holder counts again, after an outage, before another job takes it for dead.
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// Outside a cloud nothing answers for credentials, and that mistake should show in seconds.
const CREDENTIAL_RETRIES: usize = 4;
const PART_BYTES: usize = 16 << 20;
/// Some stores take only one write to an object each second.
const BEAT: Duration = Duration::from_secs(2);

const KEY_ID: &str = "AWS_ACCESS_KEY_ID";
const SECRET_KEY: &str = "AWS_SECRET_ACCESS_KEY";
/// The first that is set counts.
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
/// Each has `object_store` get a role's credentials elsewhere than from the instance's metadata.
const ROLE_SOURCES: [&str; 3] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
];

/// The variables that bear on a store, without the empty ones.
pub(super) struct Settings(BTreeMap<String, String>);

fn refusal(variable: &str, reason: &str) -> io::Error {
    io::Error::other(format!("{variable}: {reason}"))
}

impl Settings {
    pub(super) fn new(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> io::Result<Self> {
        let mut kept = BTreeMap::new();
        for (name, value) in variables {
            let name = name.to_string_lossy();
            if (name.starts_with("AWS_") || name == TIMEOUT) && !value.is_empty() {
                kept.insert(name.into_owned(), value.to_string_lossy().into_owned());
            }
        }
        let settings = Self(kept);
        let regions = ["AWS_REGION", "AWS_DEFAULT_REGION"];
        for name in [KEY_ID, SECRET_KEY, "AWS_SESSION_TOKEN"].into_iter().chain(regions) {
            if settings.get(name).is_some_and(|it| !it.bytes().all(|byte| byte.is_ascii_graphic()))
            {
                return Err(refusal(
                    name,
                    "it has a blank, a line's end or a character beyond ASCII",
                ));
            }
        }
        if settings.get(KEY_ID).is_some() != settings.get(SECRET_KEY).is_some() {
            return Err(refusal(&format!("{KEY_ID} and {SECRET_KEY}"), "set both, or neither"));
        }
        Ok(settings)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    /// How long a request is tried again.
    fn timeout(&self) -> io::Result<Duration> {
        let Some(text) = self.get(TIMEOUT) else { return Ok(DEFAULT_TIMEOUT) };
        let seconds = text.parse().ok().filter(|it| (1.0..=MAX_TIMEOUT_SECONDS).contains(it));
        let mistake = || refusal(TIMEOUT, "it must be a number of seconds from 1 to 600");
        seconds.map(Duration::from_secs_f64).ok_or_else(mistake)
    }

    /// `None` for Amazon's own.
    fn endpoint(&self) -> io::Result<Option<Url>> {
        let set = ENDPOINTS.into_iter().find_map(|name| Some((name, self.get(name)?)));
        let Some((name, text)) = set else { return Ok(None) };
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| refusal(name, "it must be a URL such as https://host:9000"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(refusal(name, "it cannot hold credentials or a query"));
        }
        Ok(Some(url))
    }

    pub(super) fn connect(&self, bucket: &str) -> io::Result<Bucket> {
        let timeout = self.timeout()?;
        let endpoint = self.endpoint()?;
        let label = match &endpoint {
            Some(url) => format!("the store at {}", url.origin().ascii_serialization()),
            None => "Amazon S3".to_owned(),
        };
        // An attempt that hangs must leave time for another. As with Amazon's tools, naming an
        // endpoint with `http://` is the choice of no encryption.
        let client = ClientOptions::new()
            .with_timeout(timeout / 2)
            .with_allow_http(endpoint.as_ref().is_some_and(|url| url.scheme() == "http"));
        let mut builder = AmazonS3Builder::new().with_client_options(client);
        // Not every store has the request that removes many objects.
        builder = builder.with_disable_bulk_delete(true);
        for (name, value) in &self.0 {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        if let Some(url) = endpoint {
            builder = builder
                .with_config(AmazonS3ConfigKey::S3Endpoint, url.as_str().trim_end_matches('/'));
        }
        builder = builder.with_bucket_name(bucket);

        // reqwest takes its ciphers only from this default. It fails if the program has set one.
        #[allow(deprecated)]
        rustls::crypto::ring::default_provider().install_default().ok();
        let retry = RetryConfig {
            backoff: BackoffConfig { max_backoff: MAX_BACKOFF, ..BackoffConfig::default() },
            max_retries: usize::MAX,
            retry_timeout: timeout,
        };
        if self.get(KEY_ID).is_none() && !self.is_on("AWS_SKIP_SIGNATURE") {
            let retry = RetryConfig { max_retries: CREDENTIAL_RETRIES, ..retry.clone() };
            let role = self.role(builder.clone().with_retry(retry))?;
            builder = builder.with_credentials(role);
        }
        let client = builder.with_retry(retry).build();
        Ok(Bucket {
            client: Arc::new(
                client.map_err(|error| failure::explain("the AWS_ variables", &error))?,
            ),
            label: label.into(),
            // The last attempt may start just before the timeout, after a pause.
            deadline: 2 * timeout + MAX_BACKOFF,
            part_bytes: PART_BYTES,
            beat: BEAT,
        })
    }

    /// The credentials of the pod, the container or the instance, which are renewed as they expire.
    fn role(&self, mut builder: AmazonS3Builder) -> io::Result<AwsCredentialProvider> {
        if self.get("AWS_PROFILE").is_some() {
            let reason = "profiles are not read; `aws configure export-credentials --format env` \
                          prints the variables that are";
            return Err(refusal("AWS_PROFILE", reason));
        }
        let advice =
            format!("there are no credentials for the store: set {KEY_ID} and {SECRET_KEY}");
        let has_source = ROLE_SOURCES.iter().any(|name| self.get(name).is_some());
        if !has_source && self.is_on("AWS_EC2_METADATA_DISABLED") {
            return Err(io::Error::other(advice));
        }
        if let Some(url) = self.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
            builder = builder.with_metadata_endpoint(url.trim_end_matches('/'));
        }
        let client =
            builder.build().map_err(|error| failure::explain("the AWS_ variables", &error))?;
        let provider = client.credentials().clone();
        let fetch = async move {
            let fetched = provider.get_credential().await;
            fetched
                .map_err(|error| failure::explain("the service for this host's role", &error))?;
            Ok(provider)
        };
        Task::start(fetch)?.wait().map_err(|cause| io::Error::other(format!("{advice} ({cause})")))
    }
}
