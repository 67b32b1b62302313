//! The three requests that the hub is sent: list a commit, describe a file, and send a file.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{HeaderValue, Method, Request, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::MAX_JSON_BYTES;
use super::failure::{Failure, Outcome, refuse, retry};
use super::name::{is_commit, is_plain};
use super::settings::Hub;

const MAX_REDIRECTS: usize = 10;
/// People set timeouts of years to mean "be patient", but no wait may be endless.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// A download that only trickles never stands still, so it is given no more time than this needs.
const MIN_BYTES_PER_SECOND: u64 = 10_000;

type Response = ureq::http::Response<Body>;

/// A commit, with the names of its files.
pub(super) struct Listing {
    pub(super) commit: String,
    pub(super) files: BTreeSet<String>,
}

/// A file on the hub.
pub(super) struct RemoteFile {
    pub(super) name: String,
    /// The name of its blob. For a large file, which git keeps in LFS, this is its SHA-256.
    pub(super) etag: String,
    pub(super) bytes: u64,
    url: String,
}

/// Asks about one model.
pub(super) struct Client<'a> {
    pub(super) hub: &'a Hub,
    pub(super) repository: &'a str,
    agent: Agent,
    /// The endpoint's scheme, host and port.
    origin: String,
    authorization: Option<HeaderValue>,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub, repository: &'a str) -> Outcome<Self> {
        let Some(origin) = origin_of(&hub.endpoint) else {
            return refuse("HF_ENDPOINT is not a URL that starts with https:// or http://");
        };
        let authorization = hub.token.as_deref().map(bearer).transpose()?;
        let is_https = origin.starts_with("https:");
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .https_only(is_https)
            .tls_config(tls_config(is_https)?)
            .user_agent(concat!("distkit/", env!("CARGO_PKG_VERSION")))
            // A compressed answer would have other lengths and ranges than the file.
            .accept_encoding("identity");
        if !hub.use_system_proxy {
            config = config.proxy(None);
        }
        Ok(Self { hub, repository, agent: config.build().into(), origin, authorization })
    }

    pub(super) fn list(&self, revision: &str) -> Outcome<Listing> {
        #[derive(Deserialize)]
        struct Model {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let escaped = revision.replace('/', "%2F");
        let url = self.url(format_args!("api/models/{}/revision/{escaped}", self.repository));
        let body = retry(self.hub.retry_pause, || {
            let mut response = self.send(Method::GET, &url, None)?;
            self.check_model_exists(&response, revision)?;
            self.check_status(&response, "the list of its files")?;
            let body = response.body_mut().with_config().limit(MAX_JSON_BYTES).read_to_vec();
            body.map_err(|error| broken(&url, error))
        })?;
        let origin = &self.origin;
        let model: Model = serde_json::from_slice(&body)
            .or_else(|error| refuse(format!("{origin} does not answer like a hub: {error}")))?;
        if !is_commit(&model.sha) || (is_commit(revision) && model.sha != revision) {
            return refuse(format!(
                "{origin} gave \"{:.80}\" as the commit of {revision}",
                model.sha
            ));
        }
        let files = model.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Listing { commit: model.sha, files })
    }

    pub(super) fn describe(&self, commit: &str, file: &str) -> Outcome<RemoteFile> {
        let url = self.url(format_args!("{}/resolve/{commit}/{file}", self.repository));
        let response = retry(self.hub.retry_pause, || {
            let response = self.send(Method::HEAD, &url, None)?;
            self.check_status(&response, file)?;
            Ok(response)
        })?;
        let origin = &self.origin;
        if header(&response, "x-repo-commit").is_some_and(|given| given != commit) {
            return refuse(format!("{origin} offers the {file} of another commit than {commit}"));
        }
        let etag = header(&response, "x-linked-etag")
            .or(header(&response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned())
            .filter(|etag| is_plain(etag) && !etag.contains('.'));
        let bytes = header(&response, "x-linked-size")
            .or(header(&response, "content-length"))
            .and_then(|bytes| bytes.parse().ok());
        match etag.zip(bytes) {
            Some((etag, bytes)) => Ok(RemoteFile { name: file.to_owned(), etag, bytes, url }),
            None => refuse(format!("{origin} gave no valid ETag and size for {file}")),
        }
    }

    /// Asks once for `file` from the byte `start` on. It returns where the answer really starts,
    /// which is 0 if the server knows no ranges.
    pub(super) fn open(&self, file: &RemoteFile, start: u64) -> Outcome<(u64, impl Read + use<>)> {
        let part = Part { start, end: file.bytes };
        let response = self.send(Method::GET, &file.url, Some(part))?;
        self.check_status(&response, &file.name)?;
        let start = if response.status() == 206 {
            let range = header(&response, "content-range").unwrap_or_default();
            if !range.starts_with(&format!("bytes {start}-")) {
                return refuse(format!("the server sent another part of {} than asked", file.name));
            }
            start
        } else {
            0
        };
        Ok((start, response.into_body().into_reader()))
    }

    fn url(&self, path: impl Display) -> String {
        format!("{}/{path}", self.hub.endpoint.trim_end_matches('/'))
    }

    /// Follows redirects itself, so that the token goes to the endpoint and nowhere else, and so
    /// that the headers are not lost which the hub puts on a redirect to its storage.
    fn send(&self, method: Method, url: &str, part: Option<Part>) -> Outcome<Response> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let Some(origin) = origin_of(&url) else {
                return refuse(format!("{} redirects to something that is no URL", self.origin));
            };
            let mut request = Request::builder().method(&method).uri(&url);
            if let Some(token) = self.authorization.as_ref().filter(|_| origin == self.origin) {
                request = request.header("authorization", token);
            }
            if let Some(Part { start: start @ 1.., .. }) = part {
                request = request.header("range", format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|error| broken(&url, error.into()))?;
            let response = self.run(request, part).map_err(|error| broken(&url, error))?;
            let describes_file =
                method == Method::HEAD && header(&response, "x-linked-size").is_some();
            if !response.status().is_redirection() || describes_file {
                return Ok(response);
            }
            let location = header(&response, "location").unwrap_or_default();
            let is_relative = location.starts_with('/');
            url = if is_relative { origin + location } else { location.to_owned() };
        }
        refuse(format!("{} redirects more than {MAX_REDIRECTS} times", self.origin))
    }

    /// Sends one request, with a deadline on each of its phases.
    fn run(&self, request: Request<()>, part: Option<Part>) -> Result<Response, ureq::Error> {
        let config = self.agent.configure_request(request);
        let config = match part {
            None => config.timeout_global(Some(self.hub.metadata_timeout.min(MAX_TIMEOUT))),
            Some(Part { start, end }) => {
                let timeout = self.hub.download_timeout.min(MAX_TIMEOUT);
                let transfer = Duration::from_secs((end - start) / MIN_BYTES_PER_SECOND);
                config
                    .timeout_resolve(Some(timeout))
                    .timeout_connect(Some(timeout))
                    .timeout_send_request(Some(timeout))
                    .timeout_recv_response(Some(timeout))
                    .timeout_per_read(Some(timeout))
                    .timeout_recv_body(Some(timeout + transfer))
            }
        };
        self.agent.run(config.build())
    }

    fn check_model_exists(&self, response: &Response, revision: &str) -> Outcome<()> {
        let origin = &self.origin;
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("RevisionNotFound")) => {
                refuse(format!("it has no revision {revision} at {origin}; @main is the newest"))
            }
            (_, Some("GatedRepo")) => Ok(()),
            // The hub does not tell a stranger whether a model is private or does not exist.
            (status @ (401 | 403 | 404), _) => refuse(format!(
                "it is neither a folder nor a model at {origin} (HTTP {status}); \
                 if it is private or gated, {}",
                self.advice_on_token()
            )),
            _ => Ok(()),
        }
    }

    fn check_status(&self, response: &Response, what: &str) -> Outcome<()> {
        let status = response.status();
        let answer = format!("{} answered HTTP {status} for {what}", self.origin);
        match status.as_u16() {
            200 | 206 | 300..=399 => Ok(()),
            401 | 403 => refuse(format!(
                "{answer}; if the model is gated, accept its terms there and {}",
                self.advice_on_token()
            )),
            408 | 429 | 500.. => Err(Failure::Transient(answer)),
            _ => refuse(answer),
        }
    }

    fn advice_on_token(&self) -> &'static str {
        match self.authorization {
            Some(_) => "check that HF_TOKEN or the saved token has access",
            None => "set HF_TOKEN",
        }
    }
}

/// The bytes of a file that a request asks for.
#[derive(Clone, Copy)]
struct Part {
    start: u64,
    end: u64,
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A URL's scheme, host and port. Errors show only these, since the rest may hold a secret.
fn origin_of(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{scheme}://{}{port}", uri.host()?.to_lowercase()))
}

fn broken(url: &str, error: ureq::Error) -> Failure {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Timeout};

    let reason = format!("the request to {} failed: {error}", origin_of(url).unwrap_or_default());
    match error {
        Io(_) | Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) => {
            Failure::Transient(reason)
        }
        _ => Failure::Permanent(reason),
    }
}

fn bearer(token: &str) -> Outcome<HeaderValue> {
    let mut value = HeaderValue::from_str(&format!("Bearer {token}"))
        .or_else(|_| refuse("HF_TOKEN or the saved token has a line break or the like in it"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Trusts the system's certificates, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR` if one is set.
fn tls_config(is_needed: bool) -> Outcome<TlsConfig> {
    let found = rustls_native_certs::load_native_certs();
    if found.certs.is_empty() && is_needed {
        let cause = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
        return refuse(format!(
            "no certificates were found{cause}; install ca-certificates or set SSL_CERT_FILE"
        ));
    }
    let roots = found.certs.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    // rustls prefers aws-lc for its post-quantum key exchange, but that is a large C library to build.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    Ok(TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots)))
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build())
}
