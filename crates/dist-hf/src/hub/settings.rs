//! The settings, and the environment variables that they come from.

use std::ffi::OsString;
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use dist_core::{Error, Result};

/// Where models come from and where they are kept. The variables named here are those of Python's
/// `huggingface_hub`, and [`Hub::from_env`] reads them.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The cache's folder. It is the first that is set of `$HF_HUB_CACHE`, `$HF_HOME/hub`,
    /// `$XDG_CACHE_HOME/huggingface/hub` and `~/.cache/huggingface/hub`.
    pub cache: PathBuf,
    /// The URL of the hub or of a mirror (`HF_ENDPOINT`). The default is `https://huggingface.co`.
    pub endpoint: String,
    /// The token for private and gated models, which only the endpoint itself is sent. It is
    /// `HF_TOKEN`, or else what `hf auth login` saved in `$HF_TOKEN_PATH` or `$HF_HOME/token`.
    pub token: Option<String>,
    /// Whether only the cache is used, and the hub is never asked (`HF_HUB_OFFLINE`). The default
    /// is false.
    pub offline: bool,
    /// Whether downloads show no progress on standard error (`HF_HUB_DISABLE_PROGRESS_BARS`). The
    /// default is false.
    pub quiet: bool,
    /// Whether `ALL_PROXY`, `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` apply. Of the constructors,
    /// only [`Hub::from_env`] turns it on.
    pub use_system_proxy: bool,
    /// How long the hub may take to describe a model or a file (`HF_HUB_ETAG_TIMEOUT`). The
    /// default is 10 seconds, and more than an hour counts as an hour.
    pub metadata_timeout: Duration,
    /// How long a download may stand still (`HF_HUB_DOWNLOAD_TIMEOUT`). The default is 10 seconds,
    /// and more than an hour counts as an hour.
    pub download_timeout: Duration,
    /// How long to wait for another process that is fetching the same model and gets no further.
    /// The default is 10 minutes.
    pub lock_timeout: Duration,
    /// The pause after a request's first failure. It doubles with each of the three further tries.
    /// The default is a second.
    pub retry_pause: Duration,
}

impl Hub {
    /// Creates settings for the public hub, with `cache` as the cache's folder, no token and no
    /// proxy.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            cache: cache.into(),
            endpoint: "https://huggingface.co".to_owned(),
            token: None,
            offline: false,
            quiet: false,
            use_system_proxy: false,
            metadata_timeout: Duration::from_secs(10),
            download_timeout: Duration::from_secs(10),
            lock_timeout: Duration::from_secs(600),
            retry_pause: Duration::from_secs(1),
        }
    }

    /// Reads the settings from this process's environment variables, and uses its proxy. It fails
    /// if a variable's value is invalid, or if none says where the cache is.
    pub fn from_env() -> Result<Self> {
        let hub = Self::from_variables(|name| std::env::var_os(name))?;
        Ok(Self { use_system_proxy: true, ..hub })
    }

    /// Reads the settings from the variables whose values `lookup` returns, in place of the
    /// process's environment. An empty variable counts as unset, and an invalid value is an error.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variables = Variables(&lookup);
        let home = variables
            .path("HF_HOME")
            .or_else(|| Some(variables.path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(variables.path("HOME")?.join(".cache/huggingface")));
        let cache = variables
            .path("HF_HUB_CACHE")
            .or_else(|| variables.path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .ok_or_else(|| Error::invalid("the hub's cache", "neither HF_HOME nor HOME is set"))?;
        dist_core::paths::require_local("the hub's cache", &cache)?;
        let token_file = variables.path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));

        let mut hub = Self::new(cache);
        hub.endpoint = variables.text("HF_ENDPOINT").unwrap_or(hub.endpoint);
        hub.offline =
            variables.flag("HF_HUB_OFFLINE")? || variables.flag("TRANSFORMERS_OFFLINE")?;
        hub.quiet = variables.flag("HF_HUB_DISABLE_PROGRESS_BARS")?;
        hub.metadata_timeout = variables.seconds("HF_HUB_ETAG_TIMEOUT", hub.metadata_timeout)?;
        hub.download_timeout =
            variables.seconds("HF_HUB_DOWNLOAD_TIMEOUT", hub.download_timeout)?;
        if !variables.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")? {
            hub.token = match (variables.text("HF_TOKEN"), token_file) {
                (None, Some(file)) => read_token(&file)?,
                (token, _) => token,
            };
        }
        Ok(hub)
    }
}

/// The token is left out, and so is the endpoint, which may have a password in it.
impl fmt::Debug for Hub {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Hub")
            .field("cache", &self.cache)
            .field("has_token", &self.token.is_some())
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}

fn read_token(path: &Path) -> Result<Option<String>> {
    if !path.is_file() {
        return Ok(None);
    }
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(trimmed(&text)),
        // In an `HF_HOME` that several people share, the token is somebody else's.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        Err(error) => Err(Error::invalid(path.display(), error)),
    }
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        trimmed(&self.0(name)?.to_string_lossy())
    }

    /// Expands a leading `~` as Python does, since the two must arrive at the same cache.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let path = PathBuf::from(self.0(name).filter(|value| !value.is_empty())?);
        match (path.strip_prefix("~"), self.0("HOME")) {
            (Ok(rest), Some(home)) => Some(Path::new(&home).join(rest)),
            _ => Some(path),
        }
    }

    fn flag(&self, name: &str) -> Result<bool> {
        let Some(text) = self.text(name) else { return Ok(false) };
        match text.to_lowercase().as_str() {
            "1" | "on" | "yes" | "true" => Ok(true),
            "0" | "off" | "no" | "false" => Ok(false),
            _ => Err(Error::mismatch(name, "1 or 0", format_args!("{text:?}"))),
        }
    }

    /// Zero means the `default`, as it does in Python.
    fn seconds(&self, name: &str, default: Duration) -> Result<Duration> {
        let Some(text) = self.text(name) else { return Ok(default) };
        match text.parse() {
            Ok(0) => Ok(default),
            Ok(seconds) => Ok(Duration::from_secs(seconds)),
            Err(_) => Err(Error::mismatch(name, "whole seconds", format_args!("{text:?}"))),
        }
    }
}
